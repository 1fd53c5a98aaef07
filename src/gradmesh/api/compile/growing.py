"""Running a call again, with more room, when a loop's state has outgrown what it was given.

Every call starts from the least room, so that its bits do not depend on earlier calls.
"""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from gradmesh.api.lengths.carrying import GROWTH
from gradmesh.errors import OutOfRoom
from gradmesh.ir import Equation, NDArray, Program
from gradmesh.primitives.control.callback import Callback
from gradmesh.transforms.effects import has_callbacks
from gradmesh.transforms.simplify import map_bodies

type Results = Sequence[NDArray]

# The factor on each guess of a capacity, in the function that is being traced.
room: ContextVar[int] = ContextVar("room", default=1)


class Journal:
    """Keeps a program's callbacks from happening twice: a later attempt gets what they returned."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entries: list[Results] = []
        self._numbers = itertools.count()

    def kept(self, program: Program) -> Program:
        def noted(equation: Equation) -> Equation:
            op = equation.op
            if isinstance(op, Callback) and op.function is not None:
                return replace(equation, op=replace(op, function=self._once(op.function)))
            return replace(equation, op=map_bodies(op, self.kept)) if op.has_effects else equation

        if not has_callbacks(program):
            return program
        return replace(program, equations=list(map(noted, program.equations)))

    def _once(self, function: Callable[..., Results]) -> Callable[..., Results]:
        def call(*arrays: NDArray) -> Results:
            if (number := next(self._numbers)) == len(self._entries):
                self._entries.append([x.copy() for x in function(*arrays)] or ())
            return self._entries[number]

        return call

    @contextmanager
    def replaying(self, entries: list[Results]) -> Iterator[None]:
        with self._lock:
            outer = self._entries, self._numbers
            self._entries, self._numbers = entries, itertools.count()
            try:
                yield
            finally:
                self._entries, self._numbers = outer


def with_enough_room[T](attempt: Callable[[int, list[Results]], T]) -> T:
    """Call `attempt(room, what the callbacks have returned so far)` until the room suffices."""
    entries: list[Results] = []
    for factor in (GROWTH**n for n in itertools.count()):
        try:
            return attempt(factor, entries)
        except OutOfRoom:
            continue
    raise AssertionError
