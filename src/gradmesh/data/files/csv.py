"""CSV files. A first pass checks the quotes, counts the rows and finds each column's dtype."""

import contextlib
import functools
import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gradmesh.data.blocks import Columns
from gradmesh.data.files import text as texts
from gradmesh.data.files.base import chosen_columns, index_name, unreadable
from gradmesh.data.files.csv_cells import Column
from gradmesh.data.files.csv_header import COMMENT, Header, Options, read_header

# A chunk of a wide table has this many characters for each column, as each costs some calls.
_COLUMN_LENGTH = 1 << 13
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+'
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum):?\s*$"


class _Chunk(NamedTuple):
    """Whole rows, after `line` lines of the file."""

    text: str
    line: int

    def line_at(self, position: int) -> int:
        return self.line + _count_lines(self.text[:position]) + 1


def _count_lines(text: str) -> int:
    return text.count("\n") or text.count("\r")


class _Misfit(Exception):
    """The rows do not make a table, with quotes read as they were."""


class CsvFile:
    def __init__(
        self, path: str, header: Header, options: Options, keys: Mapping[str, str]
    ) -> None:
        self.path, self.rows, self.has_empty_rows = path, 0, False
        self.header, self._options = header, options
        self._keys = {name: value for name, value in keys.items() if name not in header.names}
        self.names = [*header.names, *self._keys]
        # pandas leaves the column of its row labels unnamed.
        self.names[0] = self.names[0] or index_name(self.names)
        self.columns: Mapping[str, Column] = {}
        self._is_quoted = options.quoted is not False
        self._last_label = ""
        self._lengths: list[int] = []
        self._counts: list[int] = []
        mark = re.escape(header.delimiter)
        edge = rf"{mark}\r\n" + " \t" * header.is_padded
        # A quote opens a cell only at its start, and then must close it. pyarrow checks neither.
        self._well_quoted = re.compile(
            rf'[^"]*+(?:(?:(?<![^{edge}]){_QUOTED}"(?= *(?![^{edge}]))|(?<=[^{edge}])")[^"]*+)*+'
        )
        spaces = (
            r"(?<![^\r\n])[ \t]+|[ \t]+(?![^\r\n])|[ \t]*([ \t])"
            if mark == r"\ "
            else f"({mark}) +"
        )
        self._padding = re.compile(rf'((?<![^{edge}]){_QUOTED}")|{spaces}')

    @contextlib.contextmanager
    def _body(self) -> Iterator[TextIO]:
        with texts.open_text(self.path, self._options.encoding) as text:
            for _ in range(self.header.lines):
                text.readline()
            yield text

    def _cut(self) -> Iterator[_Chunk]:
        line, length = self.header.lines, max(texts.CHUNK_LENGTH, _COLUMN_LENGTH * len(self.names))
        with self._body() as text:
            while part := text.read(length) + texts.read_line(text, self.path):
                end = 0 if self._is_quoted and '"' in part else len(part)
                while (end := self._well_quoted.match(part, end).end()) < len(part):  # type: ignore[union-attr]
                    is_open = re.compile(_QUOTED).fullmatch(part, end)
                    if (
                        not is_open
                        or not (more := self._rest_of_cell(text))
                        or len(part) - end > texts.LONGEST_ROW
                    ):
                        line = _Chunk(part, line).line_at(end)
                        raise _Misfit(
                            f"the quote that opens a cell in line {line} does not close it; "
                            "correct it, or pass quoted=False if quotes are text"
                        )
                    part += more
                yield _Chunk(part, line)
                line += _count_lines(part)

    def _rest_of_cell(self, text: TextIO) -> str:
        """The lines up to one that may close a quote."""
        lines, length = [], 0
        while length <= texts.LONGEST_ROW and (line := texts.read_line(text, self.path)):
            lines.append(line)
            length += len(line)
            if '"' in line.replace('""', ""):
                break
        return "".join(lines)

    def _parse(self, chunk: _Chunk) -> tuple[list[Any], Any]:
        """The cells of each column, and which rows hold something, unless all do."""
        header, text, misfits = self.header, chunk.text, list[Any]()
        if header.is_padded:
            text = self._padding.sub(
                r"\1\2", text.replace("\t", " ") if header.delimiter == " " else text
            )

        def on_misfit(row: Any) -> str:
            is_note = row.text.startswith("#") and (
                header.starts_with_numbers or row.actual_columns == 1
            )
            if is_note or not row.text.strip(f'{header.delimiter}"` \t\x1a'):
                return "skip"
            misfits.append(row)
            return "error"

        data, labels = (text or "\n").encode(), list(map(str, range(len(header.names))))
        try:
            table = csv.read_csv(
                pa.py_buffer(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=labels),
                csv.ParseOptions(
                    delimiter=header.delimiter,
                    quote_char=self._is_quoted and '"',
                    invalid_row_handler=on_misfit,
                ),
                csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(labels, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            if not misfits:
                raise
            row = misfits[0]
            found = re.search(rf"(?<![^\r\n]){re.escape(row.text)}(?![^\r\n])", text)
            raise _Misfit(
                f"its header has {row.expected_columns} columns, but line "
                f"{_Chunk(text, chunk.line).line_at(found.start() if found else 0)}, "
                f"{row.text[:80]!r}, has {row.actual_columns}; correct that line, or pass "
                "delimiter=, skip_rows= for lines above the header, or quoted=False"
            ) from None
        if self._options.skip_totals:
            table = table.filter(pc.invert(pc.match_substring_regex(table[0], _TOTAL)))
        is_filled = None
        if pc.any(pc.match_substring_regex(table[0], r"^\s*$|^#")).as_py():
            blanks = [r"^\s+$"] * (len(labels) == 1) + [f"^{COMMENT}"] * header.starts_with_numbers
            for pattern in blanks:
                table = table.filter(pc.invert(pc.match_substring_regex(table[0], pattern)))
            cells = (pc.match_substring_regex(column, r"\S") for column in table.columns)
            is_filled = functools.reduce(pc.or_, cells).combine_chunks()
            if self._options.skip_empty_rows:
                table, is_filled = table.filter(is_filled), None
        columns = [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]
        return columns + [pa.repeat(x, len(table)) for x in self._keys.values()], is_filled

    def _survey(self, wanted: Container[str], chunk: _Chunk) -> tuple[Any, ...]:
        cells, is_filled = self._parse(chunk)
        seen = {
            number: Column(name, self._options).observe(cells[number], self.path)
            for number, name in enumerate(self.names)
            if not name or name in wanted
        }
        count, joins = len(cells[0]), None
        if '"' in chunk.text and count < _count_lines(chunk.text):
            lines = enumerate(chunk.text.split("\n"), chunk.line + 1)
            joins = next((number for number, line in lines if line.count('"') % 2), None)
        filled = range(count) if is_filled is None else pc.indices_nonzero(is_filled).to_pylist()
        return len(chunk.text), count, filled, seen, joins, filled and cells[0][filled[-1]].as_py()

    def _scan(self, wanted: Container[str]) -> tuple[dict[int, Column], int | None]:
        """What the columns hold, and the first line whose quote takes in the next."""
        self._lengths, self._counts, self.rows = [], [], 0
        totals, total, held, first_join = dict[int, Column](), 0, 0, None
        surveys = texts.in_parallel(functools.partial(self._survey, wanted), self._cut())
        for length, count, filled, seen, joins, label in surveys:
            self._last_label = label if filled else self._last_label
            for number, column in seen.items():
                totals.setdefault(number, Column("", self._options)).add(column, total)
            self._lengths.append(length)
            self._counts.append(count)
            # Empty rows at the end are no rows.
            self.rows = total + filled[-1] + 1 if filled else self.rows
            total, held, first_join = total + count, held + len(filled), first_join or joins
        self.has_empty_rows = held < self.rows
        return totals, first_join

    def scan(self, wanted: Container[str]) -> dict[int, Column]:
        """Quotes are text where only that makes a table, as in most files with tabs."""
        may_be_text = self._options.quoted is None and not self.header.has_quotes
        try:
            columns, join = self._scan(wanted)
        except _Misfit as error:
            self._is_quoted = False
            with contextlib.suppress(_Misfit):
                if may_be_text:
                    return self._scan(wanted)[0]
            raise unreadable(self.path, str(error)) from None
        if join and may_be_text and len(self.header.names) > 1:
            other = CsvFile(self.path, self.header, self._options, {})
            other._is_quoted = False
            with contextlib.suppress(_Misfit):
                other._scan([])
                if other.rows > self.rows:
                    raise unreadable(
                        self.path,
                        f"the quote in line {join} takes in lines that could be rows; pass "
                        f"quoted=False if quotes are text ({other.rows} rows), or quoted=True "
                        f"({self.rows} rows)",
                    )
        return columns

    def refuse_totals(self) -> None:
        if self._options.skip_totals is None and re.match(_TOTAL, self._last_label):
            raise unreadable(
                self.path,
                f"its last row, {self._last_label!r}, may hold totals; pass skip_totals=True to "
                "leave such rows out, or skip_totals=False if it is data",
            )

    def blocks(self, start: int) -> Iterator[Columns]:
        firsts = list(itertools.accumulate(self._counts, initial=0))
        room = [max(0, self.rows - first) for first in firsts]

        def block(job: tuple[str, int]) -> Columns:
            try:
                cells, _ = self._parse(_Chunk(job[0], 0))
            except _Misfit:
                raise unreadable(self.path, "it has changed since it was opened") from None
            return self._converted([column[: job[1]] for column in cells])

        with self._body() as text:
            # Text beyond the known length makes one chunk too many.
            jobs = zip(filter(None, map(text.read, [*self._lengths, 1])), room, strict=False)
            yield from texts.rows_from(
                start, self.path, block, jobs, list(map(min, self._counts, room))
            )

    def empty(self) -> Columns:
        return self._converted([pa.array([], pa.string())] * len(self.names))

    def _converted(self, cells: Sequence[Any]) -> Columns:
        found = dict(zip(self.names, cells, strict=True))
        return Columns.of(
            {name: x.convert(found[name], self.path) for name, x in self.columns.items()}
        )


def open_csv(
    paths: Sequence[tuple[str, Mapping[str, str]]],
    wanted: Sequence[str] | None,
    given: Mapping[str, Any],
) -> list[CsvFile]:
    options = Options.of(given)
    headers = [(path, read_header(path, options), keys) for path, keys in paths]
    files = [CsvFile(path, header, options, keys) for path, header, keys in headers if header]
    if not files:
        raise unreadable(paths[0][0], "it is empty, with not even a header")
    found = [[name for name in file.names if name] for file in files]
    names = chosen_columns([file.path for file in files], found, wanted)
    if unknown := [name for name in options.dtypes if name not in found[0]]:
        raise unreadable(files[0].path, f"dtypes= names {unknown[0]!r}, but it has only {found[0]}")
    columns = {name: Column(name, options) for name in names}
    for file in files:
        file.columns = columns
        for number, seen in file.scan(columns.keys()).items():
            if name := file.names[number]:
                columns[name].add(seen)
            elif wanted is None and seen.filled:
                raise unreadable(
                    file.path,
                    f"column {number + 1} has values but no name; pass skip_rows= if there are "
                    "lines above the header, or columns=[...] to leave it out",
                )
        file.refuse_totals()
    if not files[0].header.names[0] and wanted is None and not columns[names[0]].filled:
        del columns[names[0]]
    proven = {x.styles[0] for x in columns.values() if len(x.styles) == 1}
    rows = sum(file.rows for file in files)
    for column in columns.values():
        column.decide(files[0].path, rows, proven, files[0].header.delimiter)
    return files
