"""Finding files, and joining their rows into one stage."""

import glob
import importlib.util
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradmesh.data.blocks import Block, Positions, as_indices, joined, picked
from gradmesh.data.files.arrays import NpyFile, open_npy, open_npz
from gradmesh.data.files.base import File, unreadable
from gradmesh.data.files.spool import Spool
from gradmesh.data.order import Permutation
from gradmesh.data.stage import Epoch, Stage, spec_of_rows

_FORMATS = {".npy": "npy", ".npz": "npz", ".parquet": "Parquet", ".pq": "Parquet"} | {
    suffix + compression: "CSV"
    for suffix in (".csv", ".tsv", ".txt")
    for compression in ("", ".gz", ".bz2", ".zst")
}


class Files(Stage):
    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._starts = np.cumsum([0, *(file.rows for file in files)])
        self._arrays = [file for file in files if isinstance(file, NpyFile) and file.is_indexed]
        self._spool: Spool | None = None
        self._spooling = threading.Lock()
        self.size = int(self._starts[-1])
        self.is_indexed = len(self._arrays) == len(files)
        self.is_plain = not any(leaf.dtype.hasobject for leaf in files[0].empty().leaves)

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        for file, first in zip(self._files, self._starts.tolist(), strict=False):
            if start < first + file.rows:
                yield from file.blocks(max(0, start - first))

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        rows = as_indices(positions)
        if not self.is_indexed:
            return self._spooled().read(rows)
        if len(self._arrays) == 1 or not len(rows):
            return self._arrays[0].read(rows)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._arrays[owner].read(rows[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
        return picked(joined(parts), np.argsort(np.argsort(owners, kind="stable")))

    def _spooled(self) -> Spool:
        with self._spooling:
            if self._spool is None:
                blocks = (block for file in self._files for block in file.blocks(0))
                self._spool = Spool(self._files[0].empty(), blocks)
            return self._spool

    def indexed(self) -> Stage:
        return self if self.is_indexed else _Spooled(self)

    def reordered(self, key: int) -> Files:
        """The same files in a random order."""
        count = len(self._files)
        return Files([self._files[number] for number in Permutation(count, key)[range(count)]])

    def spec(self) -> Any:
        if self.is_plain or not self.size:
            return spec_of_rows(self._files[0].empty())
        return super().spec()


class _Spooled(Stage):
    """Files that can only be streamed, read in any order through their temporary copy."""

    is_indexed = True

    def __init__(self, files: Files) -> None:
        self.size, self.is_plain = files.size, files.is_plain
        self._files = files

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return self._files.read(epoch, positions)

    def spec(self) -> Any:
        return self._files.spec()


def _matches(pattern: str | os.PathLike[str]) -> list[str]:
    text = os.path.expanduser(os.fspath(pattern))
    if os.path.isdir(text):
        raise IsADirectoryError(
            f"from_files needs files, but {text} is a folder; pass a pattern such as "
            f"{os.path.join(text, '*.parquet')!r}"
        )
    # A name such as "run[1].csv" means itself where that file exists.
    found = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
    paths = [os.path.abspath(path) for path in found if not os.path.isdir(path)]
    if not paths:
        raise FileNotFoundError(f"from_files found no file that matches {text!r} in {os.getcwd()}")
    return paths


def _format_of(path: str) -> str:
    for suffix, name in _FORMATS.items():
        if path.lower().endswith(suffix):
            return name
    raise unreadable(path, "its name needs to end in .npy, .npz, .parquet, .csv or .tsv")


def open_files(pattern: Any, columns: Sequence[str] | None, csv: Mapping[str, Any]) -> Files:
    patterns = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
    if not patterns:
        raise FileNotFoundError("from_files needs at least one file, got an empty list")
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise TypeError(f"from_files needs a list of names as columns=, got {columns!r}")
    columns = None if columns is None else list(dict.fromkeys(columns))
    paths = [path for each in patterns for path in _matches(each)]
    kind = _format_of(paths[0])
    for path in paths:
        if _format_of(path) != kind:
            raise unreadable(path, f"it is not {kind} as {paths[0]} is; narrow the pattern")
    if csv and kind != "CSV":
        raise TypeError(f"from_files takes no {', '.join(csv)} for {kind} files like {paths[0]}")
    if kind in ("npy", "npz"):
        return Files(open_npy(paths, columns) if kind == "npy" else open_npz(paths, columns))
    if importlib.util.find_spec("pyarrow") is None:
        raise ImportError(f'from_files needs pyarrow for {kind}: pip install "gradmesh[data]"')
    from gradmesh.data.files.csv import open_csv
    from gradmesh.data.files.parquet import open_parquet

    return Files(open_csv(paths, columns, csv) if kind == "CSV" else open_parquet(paths, columns))
