"""`try`, around errors that only the compiled code can tell of.

    try: y = a / b                     if b == 0: (the statement, with its error raised)
    except ZeroDivisionError: ...  ->  else: (the statement, without)

The statement is traced up to the first such error, to find its condition, and then again for each
outcome.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control.regions import Region, Uncarried
from gradmesh.api.lengths.checks import checked
from gradmesh.api.python.branches import Ending, Variables, choose, if_, truth
from gradmesh.api.python.deferred import raising
from gradmesh.api.python.growth import Attempts
from gradmesh.api.python.replays import (
    GIVEN_UP,
    REPLAYED,
    Handler,
    Replay,
    Undecided,
    can_decide,
    handler_of,
)
from gradmesh.api.python.session import Retry, Session, current_session
from gradmesh.api.scope import current_scope
from gradmesh.errors import TraceError
from gradmesh.ir import Equation, Program, Value, evaluate

# Each is one more trace of the statement, and one more run of the code before the error.
_MOST_DECISIONS = 16


@contextmanager
def catching(kinds: Callable[[], Any], site: int | None = None) -> Iterator[None]:
    handlers = session.handlers if (session := current_session()) else []
    handlers.append(Handler(kinds, site, current_scope()))
    try:
        yield
    finally:
        handlers.pop()


def _needed(equations: Sequence[Equation], result: Value) -> list[Equation]:
    wanted, found = {result}, []
    for equation in reversed(equations):
        if not wanted.isdisjoint(equation.results):
            wanted.update(equation.operands)
            found.append(equation)
    return found[::-1]


def _first_undecided(
    session: Session, run: Callable[[], Ending], variables: Variables
) -> tuple[int, Value] | None:
    """The number and condition of a branch that may raise. Nothing else of the trace is kept."""
    regions, attempts = list[Region](), Attempts(session)

    def attempt() -> None:
        regions.append(Region("a try statement", is_strict=True))
        with regions[-1].recording(variables.places):
            run()

    try:
        attempts.run(attempt)
        attempts.undo()
    except Undecided as undecided:
        program, captured = regions[-1].builder.finish([undecided.holds])
        equations = _needed(program.equations, program.outputs[0])
        if any(equation.op.has_effects for equation in equations):
            raise Uncarried("its condition would have an effect twice") from None
        (holds,) = evaluate(Program(program.inputs, equations, program.outputs), captured)
        return undecided.number, holds
    except Exception as error:
        # The program's own errors come again.
        if isinstance(error, TraceError):
            raise
    return None


def _replayed(
    session: Session, site: int, block: Callable[[], Ending], variables: Variables, known: Any
) -> Ending:
    def run() -> Ending:
        outer, session.replay = session.replay, Replay(current_scope(), known)
        try:
            return block()
        finally:
            session.replay = outer

    try:
        if (found := _first_undecided(session, run, variables)) is None:
            return run()
        if len(known) == _MOST_DECISIONS:
            raise Uncarried("it has too many ways to fail")
    except Uncarried:
        session.lessons.tries[site] = GIVEN_UP
        raise Retry from None
    number, holds = found

    def given(outcome: bool) -> Callable[[], Ending]:
        return lambda: _replayed(session, site, block, variables, known | {number: outcome})

    return if_(truth(Array(holds)), given(True), given(False), variables)


def try_(site: int, block: Callable[[], Ending], variables: Variables) -> Ending:
    session = current_session()
    if session is None or session.lessons.tries.get(site) != REPLAYED:
        return block()
    if session.replay is not None and session.replay.is_within_reach():
        return block()
    return _replayed(session, site, block, variables, {})


def is_caught(kind: type[Exception]) -> bool:
    session = current_session()
    return session is not None and handler_of(session, kind()) is not None


def required(x: Array, holds: Array, kind: type[Exception], message: str) -> Array:
    """`x`, where Python would raise unless a condition holds."""
    session, error = current_session(), kind(message)
    handler = session and handler_of(session, error)
    if session and handler and can_decide(session, handler):

        def fail() -> None:
            raise raising(error)

        choose(truth(holds), lambda: None, fail)
        return x
    if handler:
        message = (
            f"compiled code met a {kind.__name__} ({message}), which a try statement cannot "
            "catch from outside a traced loop; move the statement into the loop"
        )
        kind = TraceError
    return Array(checked(x._read(), holds._read(), kind, message, list), x.weak)
