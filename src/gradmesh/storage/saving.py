"""`save`. New shards are written beside the old, and one rename then switches between them."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.dtypes import host_array
from gradmesh.backends.lowered import checksum
from gradmesh.errors import CheckpointError
from gradmesh.ir import Constant, NDArray
from gradmesh.layout import UNPLACED, Box
from gradmesh.layout.job import process_count, process_index
from gradmesh.runtime.messenger import gather
from gradmesh.storage import folders, index, outline, tensors

# Writing may take far longer than any collective, and a process that fails says so.
PATIENCE_SECONDS = 24 * 3600.0


def together(step: str, action: Callable[[], Any]) -> list[Any]:
    """Each process's result of an action. If one fails, all raise."""
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    outcomes = gather(f"save, {step}", [result, failure and repr(failure)], PATIENCE_SECONDS)
    if failure:
        raise failure
    for process, (_, other) in enumerate(outcomes):
        if other:
            raise CheckpointError(f"save failed in process {process} with {other}")
    return [result for result, _ in outcomes]


def host_value(x: Any, path: str) -> Constant:
    try:
        return Constant.of(host_array(x))
    except TypeError as error:
        raise TypeError(f"save cannot store {path}: {error}; use .tolist()") from None


def _own_shards(x: Constant, number: int) -> Iterator[tuple[Box, NDArray]]:
    """The parts that this process writes. Of replicas, one process's is written."""
    mesh, own = x.layout.mesh, process_index()
    if mesh.is_local or x.layout.is_replicated:
        if number % process_count() == own:
            yield tuple((0, length) for length in x.shape), x.whole()
        return
    spare = [name for name in mesh.dims if name not in x.layout.split_dims]
    for device, shard in zip(mesh.local_device_ids, x.shards(), strict=True):
        replicas = mesh.group(device, spare)
        if replicas[number % len(replicas)] == device and shard.size:
            yield x.layout.box(x.shape, device), shard


class _Save:
    def __init__(self, folder: Path, tree: Any, cleanup: ExitStack) -> None:
        self._folder, self._given, self._cleanup = folder, tree, cleanup
        self._arrays: list[dict[str, Any]] = []
        self._values: list[Constant] = []
        self._outline: Any = None

    def _place(self, x: Any, path: str) -> int:
        if isinstance(x, Array):
            value = x._concrete("save", "save outside compiled code")
            kind = "number" if x.weak else "array"
        else:
            value = host_value(x, path)
            kind = "numpy scalar" if isinstance(x, np.generic) else "numpy"
        layout = None if value.layout == UNPLACED else str(value.layout)
        entry = {"name": path, "kind": kind, "dtype": value.dtype.name, "shape": value.shape}
        scalar = {"scalar": True} if kind == "array" and x._is_immutable else {}
        self._arrays.append({**entry, **scalar, "layout": layout, "shards": []})
        self._values.append(value)
        return len(self._values) - 1

    def prepare(self) -> list[str]:
        self._outline = outline.encode(self._given, self._place)
        hosts = [x for x in self._values if process_count() > 1 and x.layout.mesh.is_local]
        described = json.dumps([self._outline, self._arrays, list(map(checksum, hosts))])
        if process_index() == 0:
            self._claim()
        return [secrets.token_hex(8), hashlib.sha256(described.encode()).hexdigest()]

    def _claim(self) -> None:
        folder = self._folder
        if folder.is_file():
            raise FileExistsError(
                f"save makes a folder, but {folder} is a file; choose another path"
            )
        folder.mkdir(parents=True, exist_ok=True)
        if (
            (folder / index.NAME).exists()
            and index.FORMAT.encode() not in _head(folder / index.NAME)
            and not any(map(index.SHARD_NAME.fullmatch, os.listdir(folder)))
        ):
            raise FileExistsError(
                f"save would replace {folder / index.NAME}, which is not a checkpoint's"
            )
        # Two saves at once would remove each other's shards.
        self._cleanup.enter_context(folders.locked(folder))

    def write(self, token: str) -> list[Any]:
        shards = {
            f"{number} {entry['name']} {list(map(list, box))}": (number, box, array)
            for number, (entry, x) in enumerate(zip(self._arrays, self._values, strict=True))
            for box, array in _own_shards(x, number)
        }
        name = index.shard_name(token, process_index())
        if not shards:
            return []
        checksums = tensors.write(
            self._folder / name, {k: array for k, (_, _, array) in shards.items()}
        )
        return [
            [number, {"file": name, "key": key, "box": box, "crc32": checksums[key]}]
            for key, (number, box, _) in shards.items()
        ]

    def commit(self, token: str, written: list[Any]) -> None:
        if process_index():
            return
        for number, shard in (entry for own in written for entry in own):
            self._arrays[number]["shards"].append(shard)
        if missing := {shard["file"] for own in written for _, shard in own} - set(
            os.listdir(self._folder)
        ):
            raise CheckpointError(
                "save needs a file system that all processes share, but process 0 cannot see "
                f"{missing}"
            )
        try:
            index.commit(self._folder, token, {"tree": self._outline, "arrays": self._arrays})
        except OSError:
            # Shards that no index names only take up room.
            with suppress(OSError):
                path = self._folder / index.NAME
                if not path.exists() or token.encode() not in path.read_bytes():
                    self.remove(lambda name: token in name)
            raise
        folders.sync_folder(self._folder.parent)
        self.remove(lambda name: token not in name)

    def remove(self, chosen: Callable[[str], bool]) -> None:
        for name in os.listdir(self._folder):
            if (index.SHARD_NAME.fullmatch(name) or index.DRAFT_NAME.fullmatch(name)) and chosen(
                name
            ):
                (self._folder / name).unlink(missing_ok=True)


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(100)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree of arrays and JSON values to a folder. In a job, all processes call it.

    Whenever it is interrupted, the folder holds the whole of the old checkpoint or of the new.
    Each process writes only its own shards, and replicas are written once.
    """
    with ExitStack() as cleanup:
        job = _Save(Path(path).absolute(), tree, cleanup)
        tokens, digests = zip(*together("preparing", job.prepare), strict=True)
        if len(set(digests)) > 1:
            raise ValueError(
                "save needs the same tree in every process, but its structure, JSON values or host "
                f"arrays differ in process {[own == digests[0] for own in digests].index(False)}"
            )
        try:
            written = together("writing", lambda: job.write(tokens[0]))
        except BaseException:
            with suppress(OSError):
                job.remove(lambda name: tokens[0] in name)
            raise
        together("committing", lambda: job.commit(tokens[0], written))
