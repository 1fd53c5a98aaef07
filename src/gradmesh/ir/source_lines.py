"""Which line of the user's code an operation came from."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from gradmesh.errors import PACKAGE

# The demo is a user of the library, although it ships inside it.
_COMMANDS = PACKAGE + "cli" + os.sep

# Set while a transformation replays an equation, so that what it emits keeps the line.
replayed_source: ContextVar[str | None] = ContextVar("replayed_source", default=None)
# Whether this is inside `check_finite`.
watching: ContextVar[bool] = ContextVar("watching", default=False)


class Watched(str):
    """A line that ran under `check_finite`. What is derived from an equation keeps its line."""


def current_source() -> str:
    """`file:line` of the equation being replayed, or else of the nearest user frame."""
    return Watched(_line()) if watching.get() else _line()


def _line() -> str:
    if (replayed := replayed_source.get()) is not None:
        return replayed
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) or file.startswith(_COMMANDS):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"


@contextmanager
def source_line(source: str) -> Iterator[None]:
    """Attribute what is emitted in this scope to a line."""
    token = replayed_source.set(source)
    try:
        yield
    finally:
        replayed_source.reset(token)
