"""NumPy's `.npy` and `.npz` files."""

import io
import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gradmesh.data.blocks import Columns
from gradmesh.data.files.base import blamed_on, chosen_columns, read_records, unreadable
from gradmesh.data.stage import BLOCK_BYTES
from gradmesh.ir import DType, NDArray, Shape

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
_HEADER_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError)
# Room for tens of thousands of fields.
_LONGEST_HEADER = 1 << 21


class _Header(NamedTuple):
    """An array in a file. `source` names it in messages."""

    source: str
    rows: int
    row_shape: Shape
    dtype: DType
    is_row_major: bool
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def decode(self, data: bytearray, rows: int) -> NDArray:
        if len(data) != rows * self.row_bytes:
            raise unreadable(self.source, "it has become shorter since it was opened")
        return np.ndarray((rows, *self.row_shape), self.dtype, data)

    def read(self, stream: IO[bytes], start: int, stop: int) -> NDArray:
        """The stream's next rows."""
        if self.is_row_major:
            return self.decode(
                bytearray(stream.read((stop - start) * self.row_bytes)), stop - start
            )
        # In Fortran's order, each column is a record of its own.
        columns = np.arange(math.prod(self.row_shape))[:, None] * self.rows
        cells = (columns + np.arange(start, stop)).ravel()
        data = read_records(stream.fileno(), self.offset, self.dtype.itemsize, cells)
        return self.decode(data, stop - start).reshape(*self.row_shape[::-1], stop - start).T


def _read_header(stream: IO[bytes], source: str, size: int) -> _Header:
    with blamed_on(source, ".npy", *_HEADER_ERRORS):
        width = 2 if (version := npy.read_magic(stream)) == (1, 0) else 4
        length = int.from_bytes(stream.read(width), "little")
        if length > _LONGEST_HEADER:
            raise ValueError(f"its header has more than {_LONGEST_HEADER:,} bytes")
        # NumPy has no public reader for version 3, which differs from 2 only in being UTF-8.
        text = stream.read(length).decode("utf-8" if version == (3, 0) else "latin-1")
        data = text.encode("latin-1", "backslashreplace")
        recoded = io.BytesIO(len(data).to_bytes(4, "little") + data)
        shape, is_fortran, dtype = npy.read_array_header_2_0(recoded, len(data))
    if dtype.hasobject:
        raise unreadable(source, "it holds pickled objects; save arrays of numbers or strings")
    if not shape:
        raise unreadable(source, "it is a scalar, so it has no rows")
    header = _Header(source, shape[0], shape[1:], dtype, not is_fortran, stream.tell())
    if min(shape) < 0 or size < header.offset + header.rows * header.row_bytes:
        raise unreadable(source, f"it is truncated: {size} bytes cannot hold {dtype}{list(shape)}")
    return header


def _common_dtype(headers: Sequence[_Header]) -> DType:
    first = headers[0]
    for header in headers:
        kinds = {"number" if x.dtype.kind in "biufc" else x.dtype.kind for x in (first, header)}
        is_alike = len(kinds) == 1 and header.dtype.names == first.dtype.names
        if header.row_shape != first.row_shape or not is_alike:
            raise unreadable(
                header.source,
                f"its rows are {header.dtype} of shape {header.row_shape}, but those of "
                f"{first.source} are {first.dtype} of shape {first.row_shape}",
            )
    return np.result_type(*{header.dtype for header in headers})


def _as_tree(rows: NDArray, dtype: DType) -> Any:
    """A structured array is a table, so its row is a dict."""
    rows = rows.astype(dtype, order="C", copy=False)
    if dtype.names is None:
        return rows
    return {name: _as_tree(rows[name], dtype[name].base) for name in dtype.names}


@contextmanager
def _member(path: str, name: str | None) -> Iterator[tuple[IO[bytes], int]]:
    """An `.npy` file, or an array of an `.npz` file, and its size."""
    if name is None:
        with open(path, "rb") as stream:
            yield stream, os.path.getsize(path)
        return
    with blamed_on(path, ".npz", *_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        info = archive.getinfo(f"{name}.npy")
        with archive.open(info) as member:
            yield member, info.file_size


class ArrayFile:
    """Arrays by name. The one of an `.npy` file has the name None."""

    def __init__(
        self, path: str, headers: Mapping[Any, _Header], dtypes: Mapping[Any, DType]
    ) -> None:
        lengths = {name: header.rows for name, header in headers.items()}
        if len(set(lengths.values())) > 1:
            raise unreadable(
                path,
                f"its arrays need one number of rows, got {lengths}; pass columns=[...] with "
                "those that belong together",
            )
        self.path, self.rows = path, max(lengths.values())
        self.is_indexed = None in headers and headers[None].is_row_major
        self._headers = headers
        self._dtypes = dtypes

    def _columns(self, arrays: Mapping[Any, NDArray]) -> Columns:
        trees = {name: _as_tree(rows, self._dtypes[name]) for name, rows in arrays.items()}
        return Columns.of(trees.get(None, trees))

    def read(self, rows: NDArray) -> Columns:
        header = self._headers[None]
        with open(self.path, "rb", buffering=0) as stream:
            data = read_records(stream.fileno(), header.offset, header.row_bytes, rows)
        return self._columns({None: header.decode(data, len(rows))})

    def blocks(self, start: int) -> Iterator[Columns]:
        step = max(1, BLOCK_BYTES // max(1, sum(x.row_bytes for x in self._headers.values())))
        with ExitStack() as stack:
            streams = {}
            for name, header in self._headers.items():
                stream = streams[name] = stack.enter_context(_member(self.path, name))[0]
                if header.is_row_major:
                    stream.seek(header.offset + start * header.row_bytes)
                elif name is not None:
                    # Its rows are scattered, and a compressed member can only be read in order.
                    streams[name] = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, streams[name])
                    streams[name].flush()
            for low in range(start, self.rows, step):
                span = low, min(low + step, self.rows)
                yield self._columns({x: self._headers[x].read(streams[x], *span) for x in streams})

    def empty(self) -> Columns:
        return self._columns({name: x.decode(bytearray(), 0) for name, x in self._headers.items()})


def _names_in(path: str) -> list[str]:
    with blamed_on(path, ".npz", *_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _header_of(path: str, name: str | None) -> _Header:
    with _member(path, name) as (stream, size):
        return _read_header(stream, path if name is None else f"{name!r} in {path}", size)


def open_arrays(
    paths: Sequence[str], wanted: Sequence[str] | None, is_archive: bool
) -> list[ArrayFile]:
    if wanted is not None and not is_archive:
        raise TypeError(f"from_files takes columns= for tables and .npz files, not {paths[0]}")
    names: Sequence[str | None]
    names = chosen_columns(paths, list(map(_names_in, paths)), wanted) if is_archive else [None]
    headers = [{name: _header_of(path, name) for name in names} for path in paths]
    dtypes = {name: _common_dtype([found[name] for found in headers]) for name in names}
    return [ArrayFile(path, found, dtypes) for path, found in zip(paths, headers, strict=True)]
