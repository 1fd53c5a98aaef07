"""What the readers of all formats share."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from gradmesh.data.blocks import Columns
from gradmesh.ir import NDArray


class File(Protocol):
    """An opened file. Those of one dataset give the same tree, dtypes and row shapes."""

    path: str
    rows: int

    def blocks(self, start: int) -> Iterator[Columns]:
        """The rows from `start` on."""

    def empty(self) -> Columns:
        """A block of no rows."""


def unreadable(path: str, cause: str) -> ValueError:
    return ValueError(f"from_files cannot read {path}: {cause}")


@contextmanager
def blamed_on(path: str, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Name the file in a library's complaints about its contents."""
    try:
        yield
    except errors as error:
        if isinstance(error, OSError) and error.errno is not None and error.filename:
            raise
        raise unreadable(path, f"it is damaged, or no {kind} file ({error})") from error


def chosen_columns(
    paths: Sequence[str], names: Sequence[Sequence[str]], wanted: Sequence[str] | None
) -> list[str]:
    """The columns to read, given each file's."""
    for path, found in zip(paths, names, strict=True):
        if wanted is None and set(found) != set(names[0]):
            raise unreadable(
                path,
                f"it has the columns {list(found)}, but {paths[0]} has {list(names[0])}; "
                "pass columns=[...] with those that they share",
            )
        for name in wanted or found:
            if name not in found:
                raise unreadable(path, f"it has no column {name!r}, only {list(found)}")
            if found.count(name) > 1:
                raise unreadable(
                    path, f"it has two columns named {name!r}; rename one, or pass columns=[...]"
                )
    if not (wanted or names[0]):
        raise unreadable(paths[0], "it is empty, with no columns")
    return list(wanted or names[0])


def index_name(taken: Sequence[str]) -> str:
    """A name for row labels that have none, as pandas' `reset_index` would choose."""
    return next(x for x in ["index", *map("level_{}".format, range(len(taken)))] if x not in taken)


def read_spans(descriptor: int, starts: Iterable[int], lengths: Iterable[int]) -> Iterator[bytes]:
    """Parts of a file. Mapping it instead would count every page touched as our memory."""
    return map(os.pread, itertools.repeat(descriptor), lengths, starts)


def read_records(descriptor: int, offset: int, width: int, rows: NDArray) -> bytearray:
    """Records of `width` bytes, with one system call for each run of consecutive ones."""
    if not len(rows):
        return bytearray()
    firsts = np.flatnonzero(np.diff(rows, prepend=rows[0]) != 1)
    lengths = np.diff(firsts, append=len(rows)) * width
    starts = rows[firsts] * width + offset
    if len(firsts) > 1:
        return bytearray().join(read_spans(descriptor, starts.tolist(), lengths.tolist()))
    data = bytearray(lengths[0])
    done = 0
    # One call returns at most 2 GiB.
    while count := os.preadv(descriptor, [memoryview(data)[done:]], starts[0] + done):
        done += count
    return data if done == len(data) else data[:done]
