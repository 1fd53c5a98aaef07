"""The top of a CSV file: its separator, any title or comments, and the names of its columns."""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradmesh.data.files.base import unreadable
from gradmesh.data.files.text import CHUNK_LENGTH, LONGEST_ROW, open_text, read_line, wrong_encoding

COMMENT = r"#+( +|$)"
_SAMPLE_LINES = 50
_YEARS = re.compile(r"(1[89]|2[01])\d\d")
_is_number = re.compile(r"(?i)[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?").fullmatch
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", r"\N"]
MISSING += ["nan", "NaN", "NAN", "Nan", "-nan"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `from_files` that concern CSV."""

    delimiter: str | None = None
    encoding: str = "utf-8"
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    quoted: bool | None = None
    skip_empty_rows: bool = False
    skip_totals: bool | None = None
    decimal: str | None = None
    thousands: str | None = None
    missing: Sequence[str] = ()
    dtypes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        known = [field.name for field in dataclasses.fields(Options)]
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"from_files takes {', '.join(known)} for CSV, got {name}")
            is_mark = value is None or (type(value) is str and len(value) == 1)
            if name in ("delimiter", "decimal", "thousands") and not is_mark:
                raise ValueError(f"from_files needs one character as {name}, got {value!r}")
            if name in ("names", "missing") and isinstance(value, str):
                raise TypeError(f"from_files needs a list as {name}, got {value!r}")
        options = Options(**given)
        if options.decimal and options.decimal == options.thousands:
            raise ValueError("from_files needs different characters as decimal and thousands")
        return options


class Header(NamedTuple):
    """`names` has "" for a column without one. The data starts after `lines` lines."""

    names: list[str]
    delimiter: str
    lines: int
    has_quotes: bool
    # Spaces around the separators are no part of the cells.
    is_padded: bool
    # No cell of the first column can begin with "# ", so a line that does is a comment.
    starts_with_numbers: bool


class _Row(NamedTuple):
    cells: list[str]
    line: int
    end: int


class _Sample:
    """The first rows that hold something, as one delimiter cuts them."""

    def __init__(self, lines: Sequence[str], delimiter: str, quoted: bool | None) -> None:
        self.delimiter = delimiter
        texts = (re.sub(f"^{COMMENT}", "", line) for line in lines)
        texts = (" ".join(x.split()) + "\n" if delimiter == " " else x for x in texts)
        quote = None if quoted is False else '"'
        reader = csv.reader(texts, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
        self.all: list[_Row] = []
        # A cell beyond the module's limit ends the sample.
        with contextlib.suppress(csv.Error):
            for cells in reader:
                line = self.all[-1].end if self.all else 0
                self.all.append(_Row([cell.strip() for cell in cells], line, reader.line_num))
        self.all = [row for row in self.all if any(row.cells)]
        widths = [len(row.cells) for row in self.all if not lines[row.line].startswith("#")]
        # The later rows decide a tie.
        self.width = Counter(reversed(widths or [1])).most_common(1)[0][0]
        self.rows = [
            row
            for row in self.all
            if not re.match(COMMENT if len(row.cells) == self.width else "#|```", lines[row.line])
        ]

    def below(self, row: _Row) -> list[list[str]]:
        """The values of each column under a row."""
        rows = [x.cells for x in self.rows if x.line > row.line and len(x.cells) == self.width]
        return [[x for x in column if x not in MISSING] for column in zip(*rows, strict=True)]

    def heads_numbers(self, row: _Row) -> bool:
        """Whether a word of the row stands above numbers, which only a header's does."""
        return any(
            any(map(str.isalpha, name)) and not _is_number(name) and name not in MISSING
            for name, column in zip(row.cells, self.below(row), strict=False)
            if column and all(map(_is_number, column))
        )

    def is_data(self, row: _Row) -> bool:
        """Numbers are names only if they are years, or count from 0 as pandas' do."""
        columns = list(itertools.zip_longest(row.cells, self.below(row), fillvalue=""))
        numbers = [name for name in row.cells if _is_number(name)]
        values = [x for name, column in columns if _is_number(str(name)) for x in column]
        if not numbers or self.heads_numbers(row):
            return False
        if numbers == list(map(str, range(len(numbers)))):
            is_alone = len(numbers) == 1 and bool(row.cells[0]) and "." not in "".join(values)
            return is_alone or any(name in own for name, own in columns if str(name).isalpha())
        return not all(map(_YEARS.fullmatch, numbers)) or any(map(_YEARS.fullmatch, values[:1]))

    def names_all(self, row: _Row) -> bool:
        """Whether the row names every column that has values. pandas leaves the first unnamed."""
        columns = itertools.zip_longest(row.cells, self.below(row))
        return all(name or not column for name, column in itertools.islice(columns, 1, None))

    def fit(self) -> tuple[float, ...]:
        """How well the delimiter makes a table of the rows: the greater, the better."""
        table = list(itertools.dropwhile(lambda row: len(row.cells) != self.width, self.rows))
        if self.width == 1 or not table:
            return ()
        if len(self.rows[0].cells) == 1 and not any(map(self.heads_numbers, table)):
            return ()
        cells = [cell for row in table for cell in row.cells]
        share = sum(len(row.cells) == self.width for row in table) / len(table)
        return share, table[0] is self.rows[0], sum(map(bool, map(_is_number, cells))) / len(cells)


def _first_lines(path: str, options: Options) -> list[str]:
    lines, count, length = list[str](), 0, 0
    with open_text(path, options.encoding) as text:
        every = iter(lambda: read_line(text, path), "")
        for line in itertools.islice(every, options.skip_rows, None):
            lines.append(line)
            count, length = (
                count + bool(re.match(r'(?!#[# ])[,;|"\s]*+[^,;|"\s]', line)),
                length + len(line),
            )
            if count >= (_SAMPLE_LINES if length < CHUNK_LENGTH else 3) or length > LONGEST_ROW:
                break
    if lines and "\0" in lines[0]:
        raise wrong_encoding(path, options.encoding)
    return lines


def _best_sample(path: str, lines: list[str], options: Options) -> _Sample:
    given = options.delimiter
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\1*\s*', lines[0])):
        given, lines[0] = given or stated[1], "\n"
    usual = "\t,;|" if re.search(r"(?i)\.tsv(\.\w+)?$", path) else ",\t;|"
    best = max((_Sample(lines, x, options.quoted) for x in given or usual), key=_Sample.fit)
    if given or best.width > 1:
        return best
    # Prose has spaces too, so they separate only where each row has a number or they align.
    spaced = _Sample(lines, " ", options.quoted)
    has_numbers = all(any(map(_is_number, row.cells)) for row in spaced.rows[2:] or spaced.rows[1:])
    is_table = len(spaced.all) > 1 and has_numbers and spaced.fit()[:1] == (1,)
    is_aligned = spaced.rows and re.search(r"\S  +\S", lines[spaced.rows[0].line])
    if is_table and not is_aligned:
        cells = spaced.rows[-1].cells
        if 2 * sum(map(bool, map(_is_number, cells))) <= len(cells):
            remedy = "pass delimiter=' ', or delimiter=',' if it has one column"
            raise unreadable(path, f"its separator may be a space; {remedy}")
    return spaced if is_table or is_aligned else best


def _header_row(path: str, lines: Sequence[str], sample: _Sample) -> _Row:
    rows = sample.rows or sample.all
    while len(rows) > 1 and rows[0].cells[0].startswith("#") and sample.heads_numbers(rows[1]):
        rows = rows[1:]
    first = row = rows[0]
    comments = [x for x in sample.all if x.line < first.line]
    if comments and not sample.heads_numbers(first):
        # np.savetxt writes the header as a comment, with any separator.
        last, has_numbers = comments[-1], any(map(_is_number, first.cells))
        words = re.split(r"[,;\s]+", " ".join(last.cells).strip())
        fitting = [x for x in (last.cells, words) if len(x) == sample.width]
        if fitting and has_numbers:
            return last._replace(cells=fitting[0])
        if len(last.cells if sample.width > 1 else words) == sample.width:
            raise _either(path, last, first)
    if not sample.names_all(first):
        whole = (x for x in rows if len(x.cells) == sample.width and sample.names_all(x))
        row = next(whole, first)
        row = first if sample.is_data(row) else row
    titles = [x for x in rows if x.line < row.line]
    if titles and titles[-1].end == row.line:
        # With no gap above the header, the lines before it may be a narrower table.
        is_plain = not any(_is_number(cell) for title in titles for cell in title.cells)
        is_prose = (
            all(not any(x.cells[1:]) for x in titles) and not lines[first.line].isidentifier()
        )
        is_sure = sample.heads_numbers(row) or any(map(_is_number, row.cells))
        if not (is_plain and is_sure) and not is_prose:
            raise _either(path, first, row)
    if sample.is_data(row):
        raise unreadable(
            path,
            f"line {row.line + 1}, {row.cells[:8]}, looks like data and not like a header; pass "
            f"names=[...] for the columns, or skip_rows={row.line} if it is the header",
        )
    return row


def _either(path: str, *rows: _Row) -> ValueError:
    choices = (f"line {x.line + 1}, {x.cells[:4]} (pass skip_rows={x.line})" for x in rows)
    return unreadable(path, f"its header may be {' or '.join(choices)}")


def read_header(path: str, options: Options) -> Header | None:
    """None for a file with no text at all."""
    lines = _first_lines(path, options)
    sample = _best_sample(path, lines, options)
    if not sample.all:
        return None
    if options.names is not None:
        row = (sample.rows or sample.all)[0]
        row = _Row(list(options.names), row.line - 1, row.line)
    elif options.skip_rows is not None:
        row = sample.all[0]
    else:
        row = _header_row(path, [line.strip("\r\n") for line in lines], sample)
    mark, top = sample.delimiter, lines[row.line if options.names is None else row.end]
    if mark == " ":
        # Where a space is given as the separator, two of them may also hold an empty cell.
        widths = {len(line.rstrip("\r\n").split(" ")) for line in lines[row.end :] if line.strip()}
        is_padded = options.delimiter is None or widths != {len(row.cells)}
    else:
        is_padded = 0 < top.count(mark) == top.count(f"{mark} ")
    column = next(iter(sample.below(row)), [])
    is_numeric = bool(column) and all(map(_is_number, column))
    start = (options.skip_rows or 0) + row.end
    return Header(row.cells, mark, start, '"' in top, is_padded, is_numeric)
