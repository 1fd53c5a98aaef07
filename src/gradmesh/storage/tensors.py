"""Safetensors files, written and read a piece at a time so that threads can share the work.

The safetensors package checks a file's header. Its own writer and reader hold the GIL and copy each
tensor once more, and give no way to checksum data while it is in the cache.
"""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from safetensors import SafetensorError, safe_open

from gradmesh.errors import CheckpointError
from gradmesh.ir import ArrayType, NDArray
from gradmesh.ir.types import BFLOAT16
from gradmesh.layout.job import core_count
from gradmesh.runtime.mpi_link import raw
from gradmesh.storage.errors import damaged

# Each run of this many bytes of a tensor has a checksum, so that a part can be read alone.
BLOCK_BYTES = 1 << 20
_CODES = {np.dtype(bool): "BOOL", BFLOAT16: "BF16", np.dtype("c8"): "C64"} | {
    np.dtype(f"{kind}{size}"): f"{kind.upper()}{8 * size}"
    for kind, sizes in {"i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class Stored(NamedTuple):
    type: ArrayType
    offset: int


def stored_type(type: ArrayType) -> ArrayType:
    """The format has no complex128, so that is a pair of float64 along a last axis."""
    return ArrayType((*type.shape, 2), np.dtype("f8")) if type.dtype == np.complex128 else type


def in_parallel[T](jobs: Iterable[Callable[[], T]]) -> list[T]:
    # One more thread than cores keeps them busy while another waits for the disk.
    with ThreadPoolExecutor(min(8, core_count() + 1)) as pool:
        return list(pool.map(lambda job: job(), jobs))


def batches(start: int, stop: int) -> Iterator[range]:
    """The starts of the blocks in a span of bytes, a few at a time."""
    step = 16 * BLOCK_BYTES
    return (
        range(first, min(first + step, stop), BLOCK_BYTES) for first in range(start, stop, step)
    )


def header(types: Mapping[str, ArrayType], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """The start of a file, and the order in which its tensors must follow."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    # Wider elements come first, which keeps each tensor aligned.
    names, end = sorted(types, key=lambda name: -types[name].dtype.itemsize), 0
    for name in names:
        shape, dtype, _ = stored_type(types[name])
        span = [end, end := end + types[name].nbytes]
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, names


def write(path: Path, tensors: Mapping[str, NDArray]) -> dict[str, list[int]]:
    """Write a new file and sync it. Returns each tensor's checksums."""
    start, names = header({name: ArrayType(x.shape, x.dtype) for name, x in tensors.items()}, {})
    checksums: dict[str, list[int]] = {}
    with open(path, "xb") as file, ThreadPoolExecutor(1) as helper:
        file.write(start)
        for name in names:
            data = raw(np.ascontiguousarray(tensors[name]))
            blocks = [
                data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES)
            ]
            summing = helper.submit(list, map(zlib.crc32, blocks))
            file.write(data.data)
            checksums[name] = summing.result()
        file.flush()
        os.fsync(file.fileno())
    return checksums


def contents(path: Path) -> dict[str, Stored]:
    """The tensors of a file."""
    try:
        with safe_open(path, "np"), open(path, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise damaged(path, error) from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(
                f"load has no dtype for {name!r} in {path}, which is {entry['dtype']}"
            )
    return {
        name: Stored(
            ArrayType(tuple(x["shape"]), _DTYPES[x["dtype"]]), 8 + length + x["data_offsets"][0]
        )
        for name, x in header.items()
    }


def readers(
    path: Path, stored: Stored, checksums: Sequence[int] | None, start: int, target: NDArray
) -> Iterator[Callable[[], None]]:
    """Jobs that fill contiguous memory with a tensor's bytes from `start` on."""
    data, total = raw(target), stored.type.nbytes
    stop = start + len(data)
    if checksums is not None and len(checksums) != math.ceil(total / BLOCK_BYTES):
        raise damaged(path, "the index has the wrong number of checksums")

    def read(firsts: range) -> None:
        with open(path, "rb") as file:
            file.seek(stored.offset + firsts.start)
            for first in firsts:
                last = min(first + BLOCK_BYTES, total)
                low, high = max(first, start), min(last, stop)
                place = data[low - start : high - start]
                block = place if len(place) == last - first else np.empty(last - first, np.uint8)
                if file.readinto(block.data) != len(block):
                    raise damaged(path, "it is shorter than its header says")
                if (
                    checksums is not None
                    and zlib.crc32(block.data) != checksums[first // BLOCK_BYTES]
                ):
                    raise damaged(path, f"a checksum fails near byte {stored.offset + first:,}")
                if block is not place:
                    place[:] = block[low - first : high - first]

    for firsts in batches(start - start % BLOCK_BYTES, stop if len(data) else 0):
        yield partial(read, firsts)
