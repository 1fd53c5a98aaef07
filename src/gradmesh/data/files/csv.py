"""CSV files. A first pass counts the rows and finds each column's dtype."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gradmesh.data.blocks import Columns
from gradmesh.data.files.base import blamed_on, chosen_columns, unreadable
from gradmesh.data.files.csv_cells import Column
from gradmesh.data.files.csv_header import Header, Options, read_header, wrong_encoding

# pyarrow reads dozens of blocks ahead, so they start small and grow only for very long rows.
_FIRST_BLOCK_BYTES = 1 << 17
_LONGEST_ROW_BYTES = 1 << 26
# The name of a first column that has none, as pandas writes its row labels.
_UNNAMED = "index"


class _RowTooLong(Exception):
    """A row does not fit in a block."""


class CsvFile:
    def __init__(self, path: str, header: Header, options: Options) -> None:
        self.path, self.rows = path, 0
        self.names = list(header.names)
        self._header = header
        self._options = options
        self._block_bytes = max(_FIRST_BLOCK_BYTES, 1024 * len(self.names))
        self._columns: Mapping[str, Column] = {}
        if not self.names[0] and next(self._texts(), [pa.array([""])])[0][0].as_py().strip():
            self.names[0] = _UNNAMED

    def _texts(self) -> Iterator[list[Any]]:
        """Blocks of rows, as a string array for each column."""
        header, misfits = self._header, list[Any]()
        labels = [str(number) for number in range(len(header.names))]

        def on_misfit(row: Any) -> str:
            if not row.text.strip(f'{header.delimiter}" \t\x1a'):
                return "skip"
            misfits.append(row)
            return "error"

        with blamed_on(self.path, "CSV", pa.ArrowException, OSError):
            try:
                with csv.open_csv(
                    self.path,
                    csv.ReadOptions(
                        use_threads=False,
                        block_size=self._block_bytes,
                        skip_rows=header.lines,
                        column_names=labels,
                        encoding=self._options.encoding,
                    ),
                    csv.ParseOptions(
                        delimiter=header.delimiter,
                        newlines_in_values=True,
                        invalid_row_handler=on_misfit,
                    ),
                    csv.ConvertOptions(column_types=dict.fromkeys(labels, pa.string())),
                ) as reader:
                    yield from (batch.columns for batch in reader if len(batch))
            except UnicodeError:
                raise wrong_encoding(self.path, self._options.encoding) from None
            except pa.ArrowInvalid as error:
                self._explain(str(error), misfits)

    def _explain(self, complaint: str, misfits: Sequence[Any]) -> None:
        if misfits:
            row = misfits[0]
            raise unreadable(
                self.path,
                f"its header has {row.expected_columns} columns, but the row {row.text[:80]!r} has "
                f"{row.actual_columns}; fix that row, or pass delimiter= for another separator or "
                "skip_rows= for lines above the header",
            ) from None
        if "invalid UTF8" in complaint:
            raise wrong_encoding(self.path, self._options.encoding) from None
        if "straddl" in complaint:
            raise _RowTooLong
        if "Empty CSV file" not in complaint and "Could not skip initial" not in complaint:
            raise pa.ArrowInvalid(complaint)

    def _cells(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Blocks without empty rows, as they are and with the cells trimmed."""
        for raw in self._texts():
            trimmed = [pc.utf8_trim_whitespace(column) for column in raw]
            if pc.min(pc.binary_length(trimmed[0])).as_py() == 0:
                kept = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in trimmed))
                raw, trimmed = ([x.filter(kept) for x in each] for each in (raw, trimmed))
            if len(raw[0]):
                yield raw, trimmed

    def scan(self, columns: Mapping[str, Column], reads_all: bool) -> None:
        self._columns = columns
        while self._block_bytes <= _LONGEST_ROW_BYTES:
            try:
                return self._scan(reads_all)
            except _RowTooLong:
                self._block_bytes *= 8
        raise unreadable(self.path, "a row is longer than 64 MiB, or a quote is never closed")

    def _scan(self, reads_all: bool) -> None:
        seen, self.rows = self.rows, 0
        for _, cells in self._cells():
            known = max(0, seen - self.rows)
            for number, (name, column) in enumerate(zip(self.names, cells, strict=True)):
                if name in self._columns and known < len(column):
                    self._columns[name].observe(column[known:], self.path, self.rows + known)
                elif not name and reads_all and pc.max(pc.binary_length(column)).as_py():
                    raise unreadable(
                        self.path,
                        f"column {number + 1} has values but no name; pass skip_rows= if there are "
                        "lines above the header, or columns=[...] to leave it out",
                    )
            self.rows += len(cells[0])

    def blocks(self, start: int) -> Iterator[Columns]:
        count = 0
        for raw, cells in self._cells():
            skipped, count = max(0, start - count), count + len(raw[0])
            if skipped < len(raw[0]) and count <= self.rows:
                yield self._converted(raw, cells)[skipped:]
        if count != self.rows:
            raise unreadable(self.path, f"it had {self.rows} rows when opened, and has {count} now")

    def empty(self) -> Columns:
        nothing = [pa.array([], pa.string())] * len(self.names)
        return self._converted(nothing, nothing)

    def _converted(self, raw: Sequence[Any], cells: Sequence[Any]) -> Columns:
        place = {name: number for number, name in enumerate(self.names)}
        return Columns.of(
            {
                name: column.convert(raw[place[name]], cells[place[name]], self.path)
                for name, column in self._columns.items()
            }
        )


def open_csv(
    paths: Sequence[str], wanted: Sequence[str] | None, given: Mapping[str, Any]
) -> list[CsvFile]:
    options = Options.of(given)
    headers = [(path, read_header(path, options)) for path in paths]
    files = [CsvFile(path, header, options) for path, header in headers if header is not None]
    if not files:
        raise unreadable(paths[0], "it is empty, with not even a header")
    found = [[name for name in file.names if name] for file in files]
    names = chosen_columns([file.path for file in files], found, wanted)
    for name in options.dtypes:
        if name not in found[0]:
            raise unreadable(files[0].path, f"dtypes= names {name!r}, but it has only {found[0]}")
    columns = {name: Column(name, options) for name in names}
    for file in files:
        file.scan(columns, reads_all=wanted is None)
    for column in columns.values():
        column.decide(files[0].path)
    return files
