"""Text files, read in chunks that are parsed on several threads."""

import bisect
import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TextIO

from gradmesh.data.files.base import blamed_on, unreadable
from gradmesh.layout.job import core_count

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
# Enough to hide Python's work for each chunk, and little enough to stay in the cache.
CHUNK_LENGTH = 1 << 20
LONGEST_ROW = 1 << 26
_MOST_THREADS = 4
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)


@contextmanager
def open_text(path: str, encoding: str = "utf-8") -> Iterator[TextIO]:
    library = COMPRESSIONS.get(os.path.splitext(path)[1].lower(), io)
    with blamed_on(path, "text", *_DAMAGE), library.open(path, "rb") as stream:
        if codecs.lookup(encoding).name == "utf-8":
            is_wide = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding = "utf-16" if is_wide else "utf-8-sig"
        try:
            yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError:
            raise wrong_encoding(path, encoding.removesuffix("-sig")) from None


def wrong_encoding(path: str, encoding: str) -> ValueError:
    remedy = "save it as UTF-8, or for CSV pass the right one, such as encoding='cp1252'"
    return unreadable(path, f"its encoding is not {encoding}; {remedy}")


def read_line(text: TextIO, path: str) -> str:
    if len(line := text.readline(LONGEST_ROW)) == LONGEST_ROW:
        raise unreadable(path, f"a line has more than {LONGEST_ROW:,} characters")
    return line


def in_parallel[T, R](parse: Callable[[T], R], chunks: Iterable[T]) -> Iterator[R]:
    # One more thread than cores keeps them busy while another waits for the GIL.
    threads = min(core_count() + 1, _MOST_THREADS)
    with ThreadPoolExecutor(threads, "gradmesh-parse") as pool:
        yield from pool.map(parse, chunks, buffersize=threads + 1)


def rows_from[T](
    start: int, path: str, parse: Callable[[T], Any], chunks: Iterable[T], counts: Sequence[int]
) -> Iterator[Any]:
    """The parsed chunks from a row on, given how many rows each had when the file was opened."""
    first = bisect.bisect_right(list(itertools.accumulate(counts)), start)
    start -= sum(counts[:first])
    blocks = in_parallel(parse, itertools.islice(chunks, first, None))
    for count, block in itertools.zip_longest(counts[first:], blocks):
        if block is None or len(block) != count:
            raise unreadable(path, "it has changed since it was opened")
        if count:
            yield block[start:]
        start = 0
