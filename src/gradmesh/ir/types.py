"""The types of values in a program."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
DType = np.dtype[Any]
NDArray = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INDEX: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
# These are only stored, moved and converted; arithmetic on them happens in float32.
HALVES = (np.dtype(np.float16), BFLOAT16)


def kind(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted as a float."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in "fc"


class TapeFamily(NamedTuple):
    """A tape, its later versions and its derivatives, which share a layout."""

    number: int
    # Whether its tapes may go to disk.
    spills: bool


class ArrayType(NamedTuple):
    """An array, or with `tape` set, a growing sequence of such arrays."""

    shape: Shape
    dtype: DType
    tape: TapeFamily | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> ArrayType:
        return ArrayType(shape, self.dtype, self.tape)

    def __repr__(self) -> str:
        array = f"{self.dtype}{list(self.shape)}"
        return f"tape of {array}" if self.tape else array
