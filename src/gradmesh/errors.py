"""The exceptions that gradmesh raises beyond Python's own."""

from collections.abc import Iterable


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
