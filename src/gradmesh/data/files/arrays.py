"""NumPy's `.npy` and `.npz` files."""

import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from gradmesh.data.blocks import Columns
from gradmesh.data.files.base import blamed_on, chosen_columns, read_records, unreadable
from gradmesh.data.stage import BLOCK_BYTES
from gradmesh.ir import DType, NDArray, Shape

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)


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

    def read_columnwise(self, stream: IO[bytes], start: int, stop: int) -> NDArray:
        """Rows of an array saved in Fortran order, where each column is a record of its own."""
        columns = np.arange(math.prod(self.row_shape))[:, None] * self.rows
        cells = (columns + np.arange(start, stop)).ravel()
        data = read_records(stream.fileno(), self.offset, self.dtype.itemsize, cells)
        return self.decode(data, stop - start).reshape(*self.row_shape[::-1], stop - start).T


def _read_header(stream: IO[bytes], source: str, size: int) -> _Header:
    with blamed_on(source, ".npy", ValueError, SyntaxError, TypeError, tokenize.TokenError):
        is_old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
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


def _spans(start: int, rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, BLOCK_BYTES // max(row_bytes, 1))
    return ((low, min(low + step, rows)) for low in range(start, rows, step))


class NpyFile:
    def __init__(self, header: _Header, dtype: DType) -> None:
        self.path, self.rows = header.source, header.rows
        self.is_indexed = header.is_row_major
        self._header = header
        self._dtype = dtype

    def read(self, rows: NDArray) -> Columns:
        header = self._header
        with open(self.path, "rb", buffering=0) as stream:
            data = read_records(stream.fileno(), header.offset, header.row_bytes, rows)
        return Columns.of(_as_tree(header.decode(data, len(rows)), self._dtype))

    def blocks(self, start: int) -> Iterator[Columns]:
        for low, high in _spans(start, self.rows, self._header.row_bytes):
            if self.is_indexed:
                yield self.read(np.arange(low, high))
                continue
            with open(self.path, "rb", buffering=0) as stream:
                rows = self._header.read_columnwise(stream, low, high)
            yield Columns.of(_as_tree(rows, self._dtype))

    def empty(self) -> Columns:
        return self.read(np.arange(0))


def open_npy(paths: Sequence[str], columns: Sequence[str] | None) -> list[NpyFile]:
    if columns is not None:
        raise TypeError(f"from_files takes columns= for tables and .npz files, not {paths[0]}")
    headers = []
    for path in paths:
        with open(path, "rb") as stream:
            headers.append(_read_header(stream, path, os.path.getsize(path)))
    dtype = _common_dtype(headers)
    return [NpyFile(header, dtype) for header in headers]


class NpzFile:
    def __init__(self, path: str, headers: dict[str, _Header], dtypes: dict[str, DType]) -> None:
        lengths = {name: header.rows for name, header in headers.items()}
        if len(set(lengths.values())) > 1:
            raise unreadable(
                path,
                f"its arrays need one number of rows, got {lengths}; pass columns=[...] with "
                "those that belong together",
            )
        self.path, self.rows = path, max(lengths.values())
        self._headers = headers
        self._dtypes = dtypes

    def blocks(self, start: int) -> Iterator[Columns]:
        row_bytes = sum(header.row_bytes for header in self._headers.values())
        with blamed_on(self.path, ".npz", *_ZIP_ERRORS), ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(self.path))
            streams = {}
            for name, header in self._headers.items():
                stream = streams[name] = stack.enter_context(archive.open(f"{name}.npy"))
                if header.is_row_major:
                    stream.seek(header.offset + start * header.row_bytes)
                else:
                    # Its rows are scattered, and a compressed member can only be read in order.
                    streams[name] = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, streams[name])
                    streams[name].flush()
            for span in _spans(start, self.rows, row_bytes):
                yield Columns.of({name: self._read(name, streams[name], *span) for name in streams})

    def _read(self, name: str, stream: IO[bytes], low: int, high: int) -> Any:
        header = self._headers[name]
        if header.is_row_major:
            rows = header.decode(
                bytearray(stream.read((high - low) * header.row_bytes)), high - low
            )
        else:
            rows = header.read_columnwise(stream, low, high)
        return _as_tree(rows, self._dtypes[name])

    def empty(self) -> Columns:
        return Columns.of(
            {
                name: _as_tree(header.decode(bytearray(), 0), self._dtypes[name])
                for name, header in self._headers.items()
            }
        )


def _members(path: str) -> list[str]:
    with blamed_on(path, ".npz", *_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _member_headers(path: str, names: Sequence[str]) -> dict[str, _Header]:
    headers = {}
    with blamed_on(path, ".npz", *_ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        for name in names:
            member = archive.getinfo(f"{name}.npy")
            with archive.open(member) as stream:
                headers[name] = _read_header(stream, f"{name!r} in {path}", member.file_size)
    return headers


def open_npz(paths: Sequence[str], columns: Sequence[str] | None) -> list[NpzFile]:
    names = chosen_columns(paths, [_members(path) for path in paths], columns)
    headers = [_member_headers(path, names) for path in paths]
    dtypes = {name: _common_dtype([found[name] for found in headers]) for name in names}
    return [NpzFile(path, found, dtypes) for path, found in zip(paths, headers, strict=True)]
