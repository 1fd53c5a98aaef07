"""`load`: each process reads just the parts that its devices hold."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.dtypes import as_dtype
from gradmesh.backends.shard_memory import Storage
from gradmesh.errors import CheckpointError, LayoutError
from gradmesh.ir import ArrayType, NDArray
from gradmesh.layout import UNPLACED, Box, Layout, box_shape, box_slices, overlap, relative
from gradmesh.runtime import memory
from gradmesh.storage import index, outline, tensors, weights
from gradmesh.storage.errors import Missing, Unlike, damaged
from gradmesh.storage.tensors import Stored


class _Shard(NamedTuple):
    path: Path
    stored: Stored
    box: Box
    checksums: Sequence[int] | None


class _Saved:
    """An array in a checkpoint, and where it is to go."""

    def __init__(
        self, type: ArrayType, shards: Sequence[_Shard], kind: str, layout: str | None
    ) -> None:
        self.type, self._shards, self.kind, self._saved_layout = type, shards, kind, layout
        self.layout: Layout | None = None

    def _default_layout(self) -> Layout:
        try:
            return Layout.from_string(self._saved_layout) if self._saved_layout else UNPLACED
        except LayoutError:
            # This job cannot make the mesh that it was saved from.
            return UNPLACED

    def read(self, jobs: list[Callable[[], None]]) -> Any:
        """The array, which has its values once the jobs have run."""
        storage = Storage(self.type, self.layout or self._default_layout())
        blocks = [memory.empty(shape, self.type.dtype) for shape in storage.shapes]
        for goal, block in zip(storage.boxes, blocks, strict=True):
            for shard in self._shards:
                part = tuple(map(overlap, goal, shard.box))
                if all(box_shape(part)):
                    key: Any = (*box_slices(relative(part, goal)), ...)
                    jobs += _readers(shard, relative(part, shard.box), block[key])
        if self.kind.startswith("numpy") and self.layout is None:
            return blocks[0]
        x = Array(storage.wrap(blocks), weak=self.kind == "number")
        return x._boxed() if self.kind in ("array", "numpy") else x


def _readers(shard: _Shard, part: Box, target: NDArray) -> list[Callable[[], None]]:
    shape, (path, stored, _, checksums) = box_shape(shard.box), shard
    row_bytes = math.prod(shape[1:]) * target.itemsize
    first = part[0][0] if part else 0
    if target.flags.c_contiguous and target.shape[1:] == shape[1:]:
        return list(tensors.readers(path, stored, checksums, first * row_bytes, target))
    step = max(1, 16 * tensors.BLOCK_BYTES // row_bytes)

    def read_rows(start: int) -> None:
        place = target[start : start + step]
        rows = np.empty((len(place), *shape[1:]), target.dtype)
        for job in tensors.readers(path, stored, checksums, (first + start) * row_bytes, rows):
            job()
        place[...] = rows[(slice(None), *box_slices(part[1:]))]

    return [partial(read_rows, start) for start in range(0, len(target), step)]


def _from_index(folder: Path) -> Any:
    content = index.read(folder)
    contents = cache(lambda name: tensors.contents(index.shard_path(folder, name)))

    def array(number: int) -> _Saved:
        entry = content["arrays"][number]
        type, shards = ArrayType(tuple(entry["shape"]), as_dtype(entry["dtype"])), []
        for shard in entry["shards"]:
            stored, box = contents(shard["file"])[shard["key"]], tuple(map(tuple, shard["box"]))
            is_inside = all(0 <= a <= b <= n for (a, b), n in zip(box, type.shape, strict=True))
            if not is_inside or stored.type != tensors.stored_type(type.with_shape(box_shape(box))):
                raise ValueError(f"a shard of {entry['name']} is not what the index says")
            shards.append(_Shard(folder / shard["file"], stored, box, shard["crc32"]))
        if not _tile([shard.box for shard in shards], type):
            raise ValueError(f"the shards of {entry['name']} do not make up the array")
        kind = "scalar" if entry.get("scalar") else entry["kind"]
        return _Saved(type, shards, kind, entry["layout"])

    try:
        return outline.decode(content["tree"], array)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise damaged(folder / index.NAME, repr(error)) from None


def _tile(boxes: Sequence[Box], type: ArrayType) -> bool:
    """Whether distinct boxes form a grid over the array."""
    spans = [sorted(set(column)) for column in zip(*boxes, strict=True)]
    joins = all(a[1] == b[0] for own in spans for a, b in itertools.pairwise(own))
    covered = sum(math.prod(box_shape(box)) for box in set(boxes))
    return joins and covered == type.size and len(set(boxes)) == len(boxes)


def _from_weights(path: Path) -> dict[str, _Saved]:
    saved = {}
    for name, (file, stored) in weights.contents(path).items():
        whole = tuple((0, length) for length in stored.type.shape)
        saved[name] = _Saved(stored.type, [_Shard(file, stored, whole, None)], "array", None)
    return saved


def _take_after(saved: Any, like: Any, path: str) -> Any:
    if isinstance(saved, _Saved) and hasattr(like, "shape") and hasattr(like, "dtype"):
        if saved.type != ArrayType(tuple(like.shape), np.dtype(like.dtype)):
            raise Unlike(
                f"load needs like= to match the checkpoint, but {path} is "
                f"{like.dtype}{list(like.shape)} "
                f"there, and {saved.type} in the checkpoint"
            )
        saved.layout = getattr(like, "layout", None)
    return saved


def _assign(saved: Any, layouts: Any, path: str = "tree") -> None:
    """Give layouts to the arrays. A dict of layouts may leave out keys."""
    if layouts is None:
        return
    if isinstance(layouts, Layout):
        for leaf in tree.leaves(saved):
            if isinstance(leaf, _Saved):
                specs = layouts.specs[: None if leaf is saved else leaf.type.ndim]
                leaf.layout = Layout(specs, layouts.mesh)
        return
    if callable(layouts):
        for name, leaf in outline.named_leaves(saved):
            if isinstance(leaf, _Saved):
                _assign(leaf, layouts(name, leaf.type.shape), f"{path}, for {name!r},")
        return
    own, given = outline.entries_of(saved), outline.entries_of(layouts)
    if own is None or given is None or not dict(given[1]).keys() <= dict(own[1]).keys():
        raise Unlike(
            f"load needs layouts= to be a Layout or to match the checkpoint, but at {path} it is "
            f"{layouts}"
        )
    children = dict(own[1])
    for key, layout in given[1]:
        _assign(children[key], layout, f"{path}[{key!r}]")


def _load(path: Path, layouts: Any, like: Any) -> Any:
    file = weights.file_in(path) if path.is_dir() else path
    saved = _from_index(path) if file is None else _from_weights(file)
    if like is not None:
        saved = outline.shaped_like(saved, like, _take_after)
    _assign(saved, layouts)
    jobs: list[Callable[[], None]] = []
    leaves, structure = tree.flatten(saved)
    results = [x.read(jobs) if isinstance(x, _Saved) else x for x in leaves]
    tensors.in_parallel(jobs)
    scalars = [isinstance(x, _Saved) and x.kind == "numpy scalar" and not x.layout for x in leaves]
    return structure.unflatten(
        x[()] if scalar else x for x, scalar in zip(results, scalars, strict=True)
    )


def _version(path: Path) -> int | None:
    with suppress(OSError):
        return (path / index.NAME).stat().st_mtime_ns
    return None


def load(path: str | os.PathLike[str], layouts: Any = None, like: Any = None) -> Any:
    """The tree that `save` wrote to a folder, or the dict of arrays in safetensors files.

    Arrays get the layouts that they were saved with, if this job can make that mesh, and else none.

    Args:
        path: A checkpoint, a `.safetensors` file, a `.safetensors.index.json` that lists several,
            or a folder with either, as Hugging Face's models have.
        layouts: Other layouts, on any mesh: one for all arrays, a tree of them, or a function
            `layouts(name, shape)` that gives each array's, or `None` for the default. A name is
            the array's keys joined by dots.
        like: A tree whose classes and layouts the result takes. Its shapes and dtypes must match.
            Without it, dataclasses come back as dicts, and registered classes as lists.
    """
    place = Path(path)
    if not place.exists():
        raise Missing(f"load found no checkpoint at {place}")
    while True:
        version = _version(place)
        try:
            return _load(place, layouts, like)
        except CheckpointError, FileNotFoundError:
            # A save that finished meanwhile has removed the files that this was reading.
            if _version(place) == version:
                raise
