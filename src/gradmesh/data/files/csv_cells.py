"""From the text of a CSV column to its dtype and values."""

import enum
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmesh.data.files.base import unreadable
from gradmesh.data.files.csv_header import MISSING, Options
from gradmesh.ir import DType, NDArray

_TEXT = np.dtype(object)
# A cast that fails is slow, so this many cells are tried first.
_TRIAL = 8
_is_prose = re.compile(r"[^\W\d]{4}| \w*[^\W\d]\w* ").search
# Also as people format one: with grouped digits, a unit sign, brackets or a leading apostrophe.
_LIKE_A_NUMBER = (
    r"^['=\"(]*[-–]?\pZ*(\p{Sc}|[A-Z]{3}\pZ)?\pZ*[-–]?"  # noqa: RUF001
    r"(\p{Nd}+([.,'’\pZ]\d{3})*([.,．]\p{Nd}*)?|[.,]\d+|inf)([eE][-+]?\d+)?"  # noqa: RUF001
    r"\pZ*(\p{Sc}|%|\pZ[A-Z]{3})?[-)\"]*$"
)
# What cells are; a column is the last that any of its chunks is. LONG is beyond float64's digits.
Kind = enum.IntEnum("Kind", "WHOLE LONG HUGE FRACTION TEXT")


class Style(NamedTuple):
    """The marks with which numbers are written."""

    decimal: str
    thousands: str

    def plain(self, cells: Any) -> Any:
        if self.thousands:
            mark = "[" + "".join(f"\\x{{{ord(x):x}}}" for x in self.thousands) + "]"
            groups = rf"^-?[1-9]\d{{0,2}}({mark}\d{{2,3}})*{mark}\d{{3}}(\D|$)"
            is_grouped = pc.match_substring_regex(cells, groups)
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, mark, ""), cells)
        if self.decimal == ".":
            return cells
        # A point is no decimal mark then, and must not be read as one.
        return pc.replace_substring(pc.replace_substring(cells, ".", "'"), self.decimal, ".")


_POINT, _COMMA = Style(".", ",'\u2019\xa0\u202f"), Style(",", ".\xa0\u202f")


def _cast(cells: Any, kind: Any) -> Any:
    try:
        cells[:_TRIAL].cast(kind)
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _kind(cells: Any) -> Kind:
    if (values := _cast(cells, pa.int64())) is not None:
        ends = pc.min_max(values).as_py().values()
        return Kind.LONG if any(abs(x or 0) > 1 << 53 for x in ends) else Kind.WHOLE
    if (values := _cast(cells, pa.float64())) is None or pc.is_nan(values).true_count:
        return Kind.TEXT
    digits = (pc.ascii_is_decimal(pc.ascii_ltrim(x, "+-")) for x in (cells[:_TRIAL], cells))
    return Kind.FRACTION if any(x.false_count for x in digits) else Kind.HUGE


class Column:
    """What some cells of a column are. Those of all chunks add up, so batches have one dtype."""

    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        decimal = options.decimal or ("," if options.thousands == "." else ".")
        is_given = options.decimal or options.thousands
        styles = [Style(decimal, options.thousands or "")] if is_given else [_POINT, _COMMA]
        self._kinds = dict.fromkeys(styles, Kind.WHOLE)
        self.filled = self._numbers = self._truths = 0
        self._is_untidy = self._is_marked = self._has_codes = False
        # The first cells that are no number, and no plain one, with their file and row.
        self._words: dict[str, tuple[str, int]] = {}
        self._marked: dict[str, tuple[str, int]] = {}
        declared = options.dtypes.get(name)
        self._declared = None if declared is None else np.dtype(declared)
        self._style: Style | None = None
        self._dtype: DType = _TEXT

    def _tidied(self, cells: Any) -> Any:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(
            pc.is_in(cells, pa.array([*MISSING, *self._options.missing])), None, cells
        )
        return pc.ascii_ltrim(pc.replace_substring(cells, "\u2212", "-"), "+")

    def observe(self, cells: Any, path: str) -> Column:
        if self._declared is not None and self._declared.kind in "OUS":
            return self
        # Looking for numbers among sentences would take longer than reading them.
        first = {x[:80]: (path, n) for n, x in enumerate(cells[:_TRIAL].to_pylist())}
        if len(first) == _TRIAL and all(map(_is_prose, first)) and not self._options.missing:
            self._kinds = dict.fromkeys(self._kinds, Kind.TEXT)
            self.filled, self._words = len(cells), first
            return self
        kind = _kind(cells)
        if kind in (Kind.HUGE, Kind.TEXT) or self._options.missing:
            self._is_untidy, kind = True, _kind(cells := self._tidied(cells))
        self.filled = self._numbers = len(cells) - cells.null_count
        for style in self._kinds:
            if kind < Kind.FRACTION or (kind == Kind.FRACTION and style.decimal == "."):
                self._kinds[style] = kind
            else:
                trial = _kind(style.plain(cells[:_TRIAL]))
                self._kinds[style] = trial if trial == Kind.TEXT else _kind(style.plain(cells))
        zeros = cells.filter(pc.and_not(pc.starts_with(cells, "0"), pc.starts_with(cells, "0.")))
        self._has_codes = pc.match_substring_regex(zeros, r"^0(\d+$|[xX])").true_count > 0
        if kind == Kind.TEXT:
            is_number = pc.match_substring_regex(cells, _LIKE_A_NUMBER)
            self._is_marked, self._numbers = True, is_number.true_count
            self._truths = pc.match_substring_regex(cells, "(?i)^(true|false)$").true_count
            words = pc.unique(cells.filter(pc.invert(is_number))[: 1 << 12])[:_TRIAL]
            self._words = {x.as_py(): (path, pc.index(cells, x).as_py()) for x in words}
            if not self._words:
                row = pc.index(pc.match_substring_regex(cells, r"[^-.0-9]|.-|\..*\."), True).as_py()
                self._marked = {cells[row].as_py(): (path, row)}
        return self

    def add(self, other: Column, first_row: int = 0) -> None:
        self._kinds = {style: max(x, other._kinds[style]) for style, x in self._kinds.items()}
        self.filled += other.filled
        self._numbers += other._numbers
        self._truths += other._truths
        self._is_untidy |= other._is_untidy
        self._is_marked |= other._is_marked
        self._has_codes |= other._has_codes
        for own, new in ((self._words, other._words), (self._marked, other._marked)):
            for cell, (path, row) in itertools.islice(new.items(), _TRIAL - len(own)):
                own.setdefault(cell, (path, first_row + row))

    @property
    def styles(self) -> list[Style]:
        """Those in which every cell is a number."""
        return [style for style, kind in self._kinds.items() if kind < Kind.TEXT]

    def decide(self, path: str, rows: int, proven: Collection[Style], delimiter: str) -> None:
        """Choose the dtype. `proven` has the styles that are some column's only one."""
        styles, has_gaps, declared = self.styles, self.filled < rows, self._declared
        if len(styles) > 1 and len(proven) == 1:
            styles = list(proven)
        kind = max((self._kinds[style] for style in styles), default=Kind.TEXT)
        if styles and (self._is_marked or styles[0].decimal != "."):
            self._style = styles[0]
        if (declared is not None and declared.kind in "OUS") or (
            self._has_codes and declared is None
        ):
            return
        # "1,234" has two meanings, and outside a table with semicolons "1,2" may be a list.
        is_list = styles == [_COMMA] and delimiter != ";"
        if self._is_marked and ((len(styles) > 1 and kind == Kind.FRACTION) or is_list):
            raise self._refusal("pass decimal=',' or thousands=',', whichever it means, or")
        if declared is not None:
            self._dtype = declared
        elif kind == Kind.HUGE or (kind == Kind.LONG and has_gaps):
            cause = (
                "fit no int64" if kind == Kind.HUGE else "have gaps, and float64 would round them"
            )
            raise unreadable(
                path,
                f"the integers in column {self._name!r} {cause}; pass "
                f"dtypes={{{self._name!r}: str}}, or another dtype such as float",
            )
        elif styles:
            is_whole = kind < Kind.FRACTION and self.filled and not has_gaps
            self._dtype = np.dtype(np.int64 if is_whole else np.float64)
        elif self._truths == self.filled:
            self._dtype = np.dtype(np.float64 if has_gaps else np.bool_)
        elif self._hides_strays():
            raise self._refusal(
                "correct or remove that row, or pass missing=[...] if it means no value, or"
                if self._words
                else "save it as plain numbers, or pass decimal= and thousands=, or"
            )

    def _hides_strays(self) -> bool:
        """Whether numbers have one word among them, or very few: more likely a fault than text."""
        others = self.filled - self._numbers
        # Marks such as "?" are no words, and a phrase is more than one.
        words = sum(max(1, len(x.split()) - 1) for x in self._words if x[:1].isalnum())
        return self._numbers > others and (words <= 1 or 100 * others <= self.filled)

    def _refusal(self, remedy: str) -> ValueError:
        cell, (path, row) = next(iter((self._words or self._marked).items()))
        return unreadable(
            path,
            f"column {self._name!r} holds numbers, but data row {row + 1} has {cell[:80]!r}; "
            f"{remedy} dtypes={{{self._name!r}: str}} to read the column as text",
        )

    def convert(self, cells: Any, path: str) -> NDArray:
        if self._dtype == _TEXT:
            return np.asarray(cells.to_numpy(zero_copy_only=False))
        cells = self._tidied(cells) if self._is_untidy else cells
        cells = self._style.plain(cells) if self._style else cells
        try:
            if self._truths or self._dtype.kind == "b":
                cells = cells.cast(pa.bool_())
            if cells.null_count and self._dtype.kind in "biu":
                raise ValueError("some values are missing")
            # NumPy has floats that pyarrow lacks, such as bfloat16.
            exact = self._dtype if self._dtype.kind in "biuM" else np.dtype(np.float64)
            values = cells.cast(pa.from_numpy_dtype(exact)).to_numpy(zero_copy_only=False)
        except ValueError as error:
            raise unreadable(path, f"column {self._name!r} is not {self._dtype}: {error}") from None
        return np.array(values, self._dtype)
