"""Arrays as bits and bytes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.arguments import flat_unless, fresh, one_of, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.operands import as_axis, value_of
from gradmesh.api.standard import manipulation, statistics
from gradmesh.api.standard.compile_when_large import fused, made_together
from gradmesh.api.views.steps import Invertible, Strides
from gradmesh.ir import BOOL, ArrayType, DType, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Bitcast
from gradmesh.primitives.precision import real_dtype

__all__ = ["packbits", "unpackbits"]


def bitcast(x: Array, dtype: Any) -> Array:
    return Array(Bitcast(np.dtype(dtype))(value_of(x)))


def _shifts(bitorder: str) -> np.ndarray[Any, Any]:
    one_of("bitorder=", bitorder, "big", "little")
    return np.arange(8, dtype=np.uint8)[:: -1 if bitorder == "big" else 1]


def _grouped(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _ungrouped(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


@direct
@fused
def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: str = "big") -> Array:
    """Each eight truth values along an axis as one byte."""
    x = flat_unless(axis, a)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits needs integers or booleans, got {x.dtype}")
    bits = manipulation.moveaxis(typed(typed(x, BOOL), np.uint8), axis or 0, -1)
    bits = manipulation.pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, -bits.shape[-1] % 8)])
    packed = statistics.sum(_grouped(bits, 8) << _shifts(bitorder), -1, dtype=np.uint8)
    return fresh(manipulation.moveaxis(packed, -1, axis or 0))


@direct
def unpackbits(
    a: ArrayLike, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """Each byte along an axis as eight bits, cut or padded to `count`."""
    x = flat_unless(axis, a)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits needs uint8, got {x.dtype}")
    axis = as_axis(axis or 0, x.ndim)

    def make() -> Array:
        bits = _ungrouped((manipulation.moveaxis(x, axis, -1)[..., None] >> _shifts(bitorder)) & 1)
        missing = max(0, (count or 0) - bits.shape[-1])
        bits = manipulation.pad(bits[..., :count], [(0, 0)] * (x.ndim - 1) + [(0, missing)])
        return fresh(manipulation.moveaxis(bits, -1, axis))

    return made_together(8 * x.size, make)


def _reinterpreted(x: Array, dtype: DType) -> Array:
    """The bytes along the last axis as another dtype, with the least significant first."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c":
        return _reinterpreted(_ungrouped(manipulation.stack([x.real, x.imag], -1)), dtype)
    if dtype.kind == "c":
        parts = _grouped(_reinterpreted(x, real_dtype(dtype)), 2)
        return Array(scalar.make_complex(value_of(parts[..., 0]), value_of(parts[..., 1])))
    old, new = x.dtype.itemsize, dtype.itemsize
    words = typed(x, np.uint8) if x.dtype == BOOL else bitcast(x, f"u{old}")
    shifts = np.arange(0, 8 * max(old, new), 8 * min(old, new), dtype=f"u{max(old, new)}")
    if new < old:
        words = _ungrouped(typed(words[..., None] >> shifts, f"u{new}"))
    elif new > old:
        words = statistics.sum(_grouped(words, new // old) << shifts, -1, dtype=shifts.dtype)
    return typed(words, BOOL) if dtype == BOOL else bitcast(words, dtype)


@dataclass(frozen=True)
class Reinterpret(Invertible):
    dtype: DType = field(kw_only=True)
    # How many of its elements each of the array's makes.
    growth: float = field(kw_only=True)

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    def strides(self, strides: Strides) -> Strides:
        if self.growth == 1:
            return strides
        return (*(step * self.growth for step in strides[:-1]), 1)


def view_as(x: Array, dtype: Any) -> Array:
    """`x.view(dtype)`."""
    new = as_dtype(dtype)
    if new == x.dtype:
        return x[...]
    shape, growth = x.shape, x.dtype.itemsize / new.itemsize
    if new.itemsize != x.dtype.itemsize:
        if not x.ndim or x.shape[-1] * x.dtype.itemsize % new.itemsize:
            raise ValueError(f"the last axis of {x.dtype}{list(x.shape)} holds no whole {new}s")
        if x.shape[-1] != 1 and x.size and x._as_view().strides[-1] != 1:
            raise ValueError("a view in a dtype of another size needs a contiguous last axis")
        shape = (*shape[:-1], shape[-1] * x.dtype.itemsize // new.itemsize)

    def read(value: Value) -> Value:
        return value_of(_reinterpreted(Array(value), new))

    def write(old: Value, part: Value) -> Value:
        return value_of(_reinterpreted(Array(part), old.dtype))

    return x._viewed(Reinterpret(read, shape, inverse=write, dtype=new, growth=growth))
