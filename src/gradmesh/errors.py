"""The exceptions that gradmesh raises beyond Python's own."""

import os
from collections.abc import Iterable
from types import TracebackType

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


class CheckpointError(Error):
    """A checkpoint is damaged, incomplete or from a newer release."""


def brief_traceback(error: BaseException) -> TracebackType | None:
    """The traceback of a user's mistake with the library's own frames left out.

    `GRADMESH_TRACEBACK=full` keeps them, as does an exception that points to a fault of ours.
    """
    trace, entries = error.__traceback__, []
    is_misuse = isinstance(error, Error | TypeError | ValueError | IndexError)
    if not is_misuse or os.environ.get("GRADMESH_TRACEBACK") == "full":
        return trace
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(PACKAGE):
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
