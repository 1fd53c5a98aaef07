"""Weights under their own names, in the safetensors files that other libraries read and write."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.sharding.relayout import relayout
from gradmesh.errors import CheckpointError
from gradmesh.ir import ArrayType
from gradmesh.layout import Layout
from gradmesh.layout.job import process_index
from gradmesh.runtime.mpi_link import raw
from gradmesh.storage import folders, index, outline, tensors
from gradmesh.storage.errors import damaged
from gradmesh.storage.saving import host_value, together

_WHAT = "save_safetensors"
# In the order in which transformers looks for them, and then under any name.
_PATTERNS = (
    "model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"
)  # fmt: skip


def file_in(folder: Path) -> Path | None:
    """The folder's weights or their index, unless it is a checkpoint or holds none."""
    if (folder / index.NAME).exists():
        return None
    for pattern in _PATTERNS:
        found = sorted(x for x in folder.glob(pattern) if not index.SHARD_NAME.fullmatch(x.name))
        if len(found) > 1 or (found and found[0].match("*-0*-of-0*.safetensors")):
            raise CheckpointError(
                f"load needs one model in {folder}, or an index of its parts, but found "
                f"{[x.name for x in found]}; pass the path of one file"
            )
        if found:
            return found[0]
    return None


def contents(path: Path) -> dict[str, tuple[Path, tensors.Stored]]:
    """Each tensor of a file, or of the files that an index lists, and where it is."""
    if path.suffix != ".json":
        return {name: (path, stored) for name, stored in tensors.contents(path).items()}
    try:
        owners = dict(json.loads(path.read_bytes())["weight_map"])
        files = {name: Path(name) for name in owners.values()}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(path, f"it has no weight_map of names and files ({error!r})") from None
    for name, file in files.items():
        if file.is_absolute() or ".." in file.parts:
            raise damaged(path, f"it names {name!r}, which is outside its folder")
        if not (path.parent / file).is_file():
            raise damaged(path, f"its part {name!r} is missing")
    parts = {
        name: contents(path.parent / file) for name, file in files.items() if file.suffix != ".json"
    }
    for name, owner in owners.items():
        if name not in parts.get(owner, {}):
            raise damaged(path, f"it lists {name!r} in {owner}, which has no such tensor")
    return {name: parts[owner][name] for name, owner in owners.items()}


class _Export:
    """Process 0 writes a draft beside the file, and renames it once it is whole."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.arrays: dict[str, Array] = {}
        self._path, self._cleanup = path, cleanup
        self._draft = path.with_name(f".{secrets.token_hex(8)}.draft")
        self._file: IO[bytes] | None = None

    def begin(self, weights: Any, metadata: Mapping[str, str]) -> list[Any]:
        if not all(isinstance(x, str) for pair in metadata.items() for x in pair):
            raise TypeError(f"{_WHAT} needs metadata of text alone, got {metadata!r}")
        for name, x in outline.named_leaves(weights):
            if x is None:
                continue
            if not isinstance(x, outline.ARRAYS) or x.dtype == np.complex128 or not name:
                raise TypeError(
                    f"{_WHAT} needs a dict of arrays, none complex128, but {name or 'it'} is a "
                    f"{getattr(x, 'dtype', '')} {type(x).__name__}; gm.save stores any tree"
                )
            if name in self.arrays or name == "__metadata__":
                raise ValueError(f"{_WHAT} needs a name for each array, but {name!r} is taken")
            if isinstance(x, Array):
                self.arrays[name] = Array(x._concrete(_WHAT, "save outside compiled code"))
            else:
                self.arrays[name] = Array(host_value(x, name))
        types = {name: ArrayType(x.shape, x.dtype) for name, x in self.arrays.items()}
        start, names = tensors.header(types, metadata)
        if process_index() == 0:
            if self._path.is_dir():
                raise IsADirectoryError(
                    f"{_WHAT} needs a file's path, such as {self._path / 'model.safetensors'}"
                )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._cleanup.callback(self._draft.unlink, missing_ok=True)
            self._file = self._cleanup.enter_context(self._draft.open("xb"))
            self._file.write(start)
        return [[name, str(types[name])] for name in names]

    def append(self, whole: Array) -> None:
        if self._file:
            self._file.write(raw(np.ascontiguousarray(whole)).data)

    def finish(self) -> None:
        if self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._draft.replace(self._path)
            folders.sync_folder(self._path.parent)


def save_safetensors(
    path: str | os.PathLike[str], weights: Any, metadata: Mapping[str, str] | None = None
) -> None:
    """Write arrays to one plain safetensors file. In a job, all processes call it.

    Whenever it is interrupted, the path holds the whole old file or the whole new one. Sharded
    arrays are gathered one at a time.

    Args:
        path: The file.
        weights: A dict of arrays by name. In a deeper tree, a name is the keys joined by dots.
        metadata: Text for the file's header, beside the `{"format": "pt"}` that transformers needs.
    """
    with ExitStack() as cleanup:
        export = _Export(Path(path).absolute(), cleanup)
        tags = {"format": "pt", **(metadata or {})}
        listings = together("preparing", lambda: export.begin(weights, tags))
        if any(own != listings[0] for own in listings):
            raise ValueError(f"{_WHAT} needs the same names, shapes and dtypes in every process")
        for name, _ in listings[0]:
            x = export.arrays[name]
            whole = x if x.layout.mesh.is_local else relayout(x, Layout([], x.layout.mesh))
            together("writing", partial(export.append, whole))
        together("committing", export.finish)
