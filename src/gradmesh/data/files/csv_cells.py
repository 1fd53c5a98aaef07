"""From the text of a CSV column to its dtype and values."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmesh.data.files.base import unreadable
from gradmesh.data.files.csv_header import Options
from gradmesh.ir import DType, NDArray

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", r"\N"]
_TRUTHS = ["true", "false"]
_TEXT = np.dtype(object)
# A number as people format it: with grouped digits, a unit sign, brackets or a leading apostrophe.
_FORMATTED = (
    r"^(?i)['=\"(]*[-+−–]?\pZ*(\p{Sc}|[A-Z]{3}\pZ)?\pZ*[-+−–]?"  # noqa: RUF001
    r"(\d+([.,'’\pZ]\d{2,3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?"  # noqa: RUF001
    r"\pZ*(\p{Sc}|%|\pZ[A-Z]{3})?[-)\"]*$"
)
_DATE = r"^\d{1,4}\.\d\d?\.\d{1,4}$"
_PLAIN = r"^(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"


def _cast(cells: Any, kind: Any) -> Any:
    """The cells in another type, or None if some do not fit."""
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _count(mask: Any) -> int:
    return int(pc.sum(mask, min_count=0).as_py())


class Column:
    """Looks at every cell before choosing a dtype, so that all batches have the same."""

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._options = options
        self._missing = pa.array([*_MISSING, *options.missing])
        self._filled = self._numbers = self._truths = self._formatted = 0
        self._has_gaps = self._has_fractions = self._is_huge = False
        self._oddity: tuple[str, int, str] | None = None
        declared = options.dtypes.get(name)
        self._declared = None if declared is None else np.dtype(declared)
        self.dtype: DType = _TEXT

    def _as_numbers(self, cells: Any) -> Any:
        """Trimmed cells spelled as pyarrow reads numbers, with nulls for the missing ones."""
        cells = pc.if_else(pc.is_in(cells, self._missing), None, cells)
        if (thousands := self._options.thousands) is not None:
            mark = re.escape(thousands)
            groups = rf"^[-+]?\d{{1,3}}({mark}\d{{2,3}})*{mark}\d{{3}}(\D|$)"
            is_grouped = pc.match_substring_regex(cells, groups)
            cells = pc.if_else(is_grouped, pc.replace_substring(cells, thousands, ""), cells)
        if self._options.decimal != ".":
            # A point is then no decimal mark, and must not be read as one.
            cells = pc.replace_substring(cells, ".", "'")
            cells = pc.replace_substring(cells, self._options.decimal, ".")
        return pc.ascii_ltrim(cells, "+")

    def observe(self, cells: Any, path: str, first_row: int) -> None:
        if self._declared is not None:
            return
        spelled = self._as_numbers(cells)
        filled = len(cells) - spelled.null_count
        self._filled += filled
        self._has_gaps |= filled < len(cells)
        # A cast that fails is slow, so one cell is tried first.
        if (
            _cast(spelled[:1], pa.float64()) is not None
            and _cast(spelled, pa.float64()) is not None
        ):
            self._numbers += filled
            if not self._has_fractions:
                digits = pc.ascii_is_decimal(pc.ascii_ltrim(spelled, "-"))
                self._has_fractions = _count(digits) < filled
                self._is_huge |= not self._has_fractions and _cast(spelled, pa.int64()) is None
            return
        is_number = pc.match_substring_regex(spelled, _PLAIN)
        self._numbers += _count(is_number)
        is_other = pc.or_(is_number, pc.match_substring_regex(cells, _DATE))
        self._formatted += _count(pc.and_not(pc.match_substring_regex(cells, _FORMATTED), is_other))
        self._truths += _count(pc.is_in(pc.ascii_lower(cells), pa.array(_TRUTHS)))
        if self._oddity is None:
            row = max(0, pc.index(is_number, False).as_py())
            self._oddity = path, first_row + row + 1, cells[row].as_py()

    def decide(self, path: str) -> None:
        """Choose the dtype. Numbers mixed with a little text are more likely a fault than text."""
        if self._declared is not None:
            self.dtype = _TEXT if self._declared.kind in "OUS" else self._declared
        elif self._oddity is None:
            if self._is_huge and not self._has_fractions:
                raise unreadable(
                    path,
                    f"the integers in column {self._name!r} do not fit int64; pass "
                    f"dtypes={{{self._name!r}: str}}, or float or 'uint64' in place of str",
                )
            is_whole = self._filled and not (self._has_gaps or self._has_fractions)
            self.dtype = np.dtype(np.int64 if is_whole else np.float64)
        elif self._truths == self._filled:
            self.dtype = np.dtype(np.float64 if self._has_gaps else np.bool_)
        elif 2 * (self._numbers + self._formatted) >= self._filled:
            path, row, cell = self._oddity
            raise unreadable(
                path,
                f"column {self._name!r} holds numbers, but data row {row} has {cell!r}; "
                f"{self._remedy(cell)}dtypes={{{self._name!r}: str}} to read the column as text",
            )

    def _remedy(self, cell: str) -> str:
        if cell == self._name:
            return "remove the repeated header, or pass "
        if marks := re.fullmatch(r"[-+]?\d+(?:([.,'\s])\d{2,3})*?(?:([.,])\d+)?", cell):
            grouping, last = marks.groups()
            if grouping and last and grouping != last:
                return f"pass thousands={grouping!r} and decimal={last!r}, or "
            mark = grouping or last
            if not grouping:
                return f"pass decimal={mark!r} or thousands={mark!r}, whichever it means, or "
            return f"pass thousands={mark!r}, or "
        if any(map(str.isdigit, cell)):
            return "save it as plain numbers, or pass "
        return (
            f"remove the row if it is a total, or pass missing=[{cell!r}] if it means no value, "
            "skip_rows= if it is the header, or "
        )

    def convert(self, raw: Any, cells: Any, path: str) -> NDArray:
        """The values, from the cells as they are and as trimmed."""
        if self.dtype == _TEXT:
            return np.asarray(raw.to_numpy(zero_copy_only=False))
        spelled = self._as_numbers(cells)
        try:
            if self._truths or self.dtype.kind == "b":
                spelled = spelled.cast(pa.bool_())
            # NumPy has floats that pyarrow lacks, such as bfloat16.
            exact = self.dtype if self.dtype.kind in "biuM" else np.dtype(np.float64)
            if spelled.null_count and self.dtype.kind in "biu":
                raise ValueError("some values are missing")
            values = spelled.cast(pa.from_numpy_dtype(exact)).to_numpy(zero_copy_only=False)
        except ValueError as error:
            raise unreadable(path, f"column {self._name!r} is not {self.dtype}: {error}") from None
        return np.array(values, self.dtype)
