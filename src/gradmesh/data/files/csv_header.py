"""The top of a CSV file: its separator, any title, and the names of its columns."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from gradmesh.data.files.base import blamed_on, unreadable

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 50
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `from_files` that concern CSV."""

    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    decimal: str = "."
    thousands: str | None = None
    missing: Sequence[str] = ()
    dtypes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := [name for name in given if name not in known]:
            raise TypeError(f"from_files takes {', '.join(known)} for CSV, got {unknown[0]}")
        for name in ("delimiter", "decimal", "thousands"):
            if given.get(name) is not None and not (
                type(given[name]) is str and len(given[name]) == 1
            ):
                raise ValueError(f"from_files needs one character as {name}, got {given[name]!r}")
        for name in ("names", "missing"):
            if isinstance(given.get(name), str):
                raise TypeError(f"from_files needs a list as {name}, got {given[name]!r}")
        options = Options(**given)
        if options.decimal == options.thousands:
            raise ValueError("from_files needs different characters as decimal and thousands")
        return options


class Header(NamedTuple):
    """`names` has "" for a column without one. The data starts after `lines` lines."""

    names: list[str]
    delimiter: str
    lines: int


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    end_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def wrong_encoding(path: str, encoding: str) -> ValueError:
    return unreadable(
        path,
        f"its encoding is not {encoding}; pass the right one, such as encoding='cp1252' for "
        "Excel's CSV or encoding='utf-16' for its Unicode text",
    )


def _first_lines(path: str, options: Options) -> list[str]:
    """The lines after `skip_rows`, up to a number of those that hold something."""
    lines: list[str] = []
    wanted = _SAMPLE_LINES
    with (
        blamed_on(path, "CSV", OSError),
        io.TextIOWrapper(pa.input_stream(path), options.encoding, newline="") as text,
    ):
        try:
            for line in itertools.islice(text, options.skip_rows, None):
                lines.append(line.removeprefix("\ufeff"))
                wanted -= bool(line.strip(f'{_SEPARATORS}" \r\n'))
                if not wanted:
                    break
        except UnicodeError:
            raise wrong_encoding(path, options.encoding) from None
    if any("\0" in line for line in lines):
        raise wrong_encoding(path, options.encoding)
    return lines


def _rows(lines: Sequence[str], delimiter: str) -> list[_Row]:
    """The rows that are not empty. Very long cells are cut, since only their presence matters."""
    pattern = re.compile(f'([^"\r\n{re.escape(delimiter)}]{{1000}})[^"\r\n{re.escape(delimiter)}]+')
    reader = csv.reader((pattern.sub(r"\1", line) for line in lines), delimiter=delimiter)
    rows, start = [], 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append(_Row([cell.strip() for cell in cells], start, reader.line_num))
            start = reader.line_num
    return rows


def _usual_width(rows: Sequence[_Row]) -> int:
    """The most common number of cells, with the later rows deciding a tie."""
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 0


def _check_separator(path: str, lines: Sequence[str], delimiter: str) -> None:
    """Another separator is the real one if it alone cuts the header as it cuts the rows."""

    def fit(candidate: str) -> tuple[int, int]:
        rows = _rows(lines, candidate)
        width = _usual_width(rows)
        fitting = [row for row in rows if len(row.cells) == width]
        has_header = bool(rows) and (len(rows[0].cells) == width or len(fitting) >= len(rows) - 3)
        return (len(fitting), width) if width > 1 and has_header else (0, 0)

    rows = _rows(lines, delimiter)
    if len(rows[0].cells) == _usual_width(rows) > 1:
        return
    best = max(_SEPARATORS, key=fit)
    is_one_column = all(len(row.cells) == 1 for row in rows) and best not in rows[0].cells[0]
    if is_one_column and not any(map(str.isalpha, "".join(row.cells[0] for row in rows[1:2]))):
        is_one_column = False
    if fit(best) > fit(delimiter) and not is_one_column:
        raise unreadable(
            path, f"its separator seems to be {best!r}, not {delimiter!r}; pass delimiter={best!r}"
        )
    words = [row.cells[0].split() for row in rows if len(row.cells) == 1]
    has_words = len(words) == len(rows) > 1 and len(words[0]) > 1
    if has_words and all(
        len(row) == len(words[0]) and any(map(_NUMBER.fullmatch, row)) for row in words[1:]
    ):
        raise unreadable(
            path,
            "its separator seems to be a space; pass delimiter=' ', or delimiter=',' if it "
            "has one column",
        )


def _is_header(row: _Row, below: Sequence[_Row]) -> bool:
    """Whether the row names every column that has values. pandas leaves the first unnamed."""
    width = _usual_width(below)
    used = {
        n for other in below if len(other.cells) == width for n, x in enumerate(other.cells) if x
    }
    named = {n for n, cell in enumerate(row.cells) if cell}
    return used - {0} <= named and (0 in named or 0 not in used or len(used) > 1)


def read_header(path: str, options: Options) -> Header | None:
    """None for a file with no text at all."""
    lines, skipped = _first_lines(path, options), options.skip_rows or 0
    delimiter = options.delimiter or ("\t" if re.search(r"(?i)\.tsv(\.\w+)?$", path) else ",")
    rows = _rows(lines, delimiter)
    if not rows:
        return None
    if options.delimiter is None:
        _check_separator(path, lines, delimiter)
    first = rows[0]
    if options.names is not None:
        return Header(list(options.names), delimiter, skipped + first.first_line)
    if options.skip_rows is None and not _is_header(first, rows[1:]):
        for number, row in enumerate(rows[1:10], 1):
            if row.filled > first.filled and _is_header(row, rows[number + 1 :]):
                if any(map(_NUMBER.fullmatch, row.cells)):
                    break
                raise unreadable(
                    path,
                    f"it starts with a title, {lines[first.first_line].strip()[:60]!r}, and its "
                    f"header seems to be line {row.first_line + 1}; pass "
                    f"skip_rows={row.first_line}",
                )
    names = [cell for cell in first.cells if cell]
    is_counting = names == [str(number) for number in range(len(names))] and len(names) > 1
    if options.skip_rows is None and any(map(_NUMBER.fullmatch, names)) and not is_counting:
        raise unreadable(
            path,
            f"its first row, {names[:8]}, looks like data and not like a header; pass names=[...] "
            "for the columns, or skip_rows=0 if it is the header",
        )
    return Header(first.cells, delimiter, skipped + first.end_line)
