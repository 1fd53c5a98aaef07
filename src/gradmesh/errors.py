"""The exceptions that gradmesh raises beyond Python's own."""

import contextlib
import os
import sys
from collections.abc import Iterable
from types import FrameType, TracebackType

PACKAGE = os.path.dirname(__file__) + os.sep


class Error(Exception):
    """Base of every gradmesh exception."""


class LayoutError(Error, ValueError):
    """A mesh or layout is invalid, or does not suit the operation."""


class TraceError(Error, TypeError):
    """Code does something that cannot be compiled or differentiated."""


class CollectiveMismatch(Error):
    """Devices disagree about the collective that they are in."""


class CollectiveTimeout(Error):
    """Some ranks did not join a collective in time; `missing` lists them."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class PeerFailure(Error):
    """Another device failed while this one waited for it."""


class SpoiledArray(Error):
    """A compiled call failed after it had begun to overwrite its arrays."""


class OutOfRoom(Error):
    """A loop's state has outgrown its capacity. A compiled call then runs again with more."""


class CheckpointError(Error):
    """A checkpoint is damaged, incomplete or from a newer release."""


def raised_at(source: str, error: BaseException) -> BaseException:
    """An error of compiled code, with the traceback that Python would give at that `file:line`."""
    file, _, line = source.rpartition(":")
    if not line.isdigit():
        return error
    if type(error) in (IndexError, ValueError) and len(error.args) == 1:
        error.args = (f"{error.args[0]} ({os.path.basename(file)}:{line})",)
    code = compile("frames.append(frame())", "<compiled>", "exec")
    frames: list[FrameType] = []
    exec(
        code.replace(co_filename=file, co_firstlineno=int(line), co_name="<compiled>"),
        {"frames": frames, "frame": sys._getframe},
    )
    # With no instruction, Python underlines no part of the line.
    return error.with_traceback(TracebackType(None, frames[0], -1, int(line)))


def brief_traceback(error: BaseException) -> TracebackType | None:
    """The traceback of a user's mistake with the library's own frames left out.

    `GRADMESH_TRACEBACK=full` keeps them, as does an exception that points to a fault of ours.
    """
    trace, entries = error.__traceback__, []
    is_misuse = isinstance(error, Error | TypeError | ValueError | IndexError)
    if not is_misuse or os.environ.get("GRADMESH_TRACEBACK") == "full":
        return trace
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__)):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
