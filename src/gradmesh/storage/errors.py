"""The ways in which a checkpoint can fail its reader."""

from pathlib import Path

from gradmesh.errors import CheckpointError


class Missing(CheckpointError, FileNotFoundError):
    """There is no checkpoint at a path, or its first save never finished."""


class Unlike(CheckpointError, ValueError):
    """A checkpoint is whole, but not what the caller described."""


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"load cannot read {path}, which is damaged or incomplete: {cause}")
