"""The names of dtypes, which like NumPy's also convert numbers and serve in `isinstance`."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import creation
from gradmesh.api.numpy.arguments import typed
from gradmesh.api.operands import holds_arrays
from gradmesh.ir import DType
from gradmesh.ir.types import BFLOAT16

__all__ = [
    "bfloat16", "bool", "bool_", "byte", "cdouble", "complex64", "complex128", "csingle", "double",
    "float16", "float32", "float64", "half", "int8", "int16", "int32", "int64", "int_", "intc",
    "intp", "long", "longlong", "ndarray", "short", "single", "ubyte", "uint", "uint8", "uint16",
    "uint32", "uint64", "uintc", "uintp", "ulong", "ulonglong", "ushort",
]  # fmt: skip


class ScalarType(type):
    """Its instances equal their dtypes, hash as those do, and have their attributes."""

    dtype: DType

    @property
    def __numpy_dtype__(cls) -> DType:
        return cls.dtype

    def __call__(cls, x: ArrayLike = 0) -> Any:
        if isinstance(x, Array) and x.ndim and x.dtype == cls.dtype:
            return x
        return typed(x, cls.dtype) if holds_arrays(x) else cls.dtype.type(x)

    def __instancecheck__(cls, x: object) -> Any:
        if isinstance(x, Array):
            return x._is_scalar() and x.dtype == cls.dtype and not x.weak
        return isinstance(x, cls.dtype.type)

    def __subclasscheck__(cls, other: type) -> Any:
        return other is cls or issubclass(other, cls.dtype.type)

    def __eq__(cls, other: object) -> Any:
        return other is not None and cls.dtype == other

    def __ne__(cls, other: object) -> Any:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.dtype)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{cls!r} has no attribute {name!r}")
        return getattr(cls.dtype, name)

    def __str__(cls) -> str:
        return cls.dtype.name

    def __repr__(cls) -> str:
        return f"gradmesh.{cls}"


def _named(dtype: Any) -> Any:
    own = np.dtype(dtype)
    return ScalarType(own.name, (), {"dtype": own, "__module__": "gradmesh"})


bool = bool_ = _named(np.bool)
int8 = byte = _named(np.int8)
int16 = short = _named(np.int16)
int32 = intc = _named(np.int32)
int64 = int_ = intp = long = longlong = _named(np.int64)
uint8 = ubyte = _named(np.uint8)
uint16 = ushort = _named(np.uint16)
uint32 = uintc = _named(np.uint32)
uint64 = uint = uintp = ulong = ulonglong = _named(np.uint64)
bfloat16 = _named(BFLOAT16)
float16 = half = _named(np.float16)
float32 = single = _named(np.float32)
float64 = double = _named(np.float64)
complex64 = csingle = _named(np.complex64)
complex128 = cdouble = _named(np.complex128)


class _AnyArray(type):
    def __instancecheck__(cls, x: object) -> Any:
        return not x._is_scalar() if isinstance(x, Array) else isinstance(x, np.ndarray)


class ndarray(metaclass=_AnyArray):
    """Arrays of gradmesh and of NumPy count as its instances. Calling it is calling `empty`."""

    __class_getitem__ = np.ndarray.__class_getitem__

    def __new__(cls, shape: Any, dtype: Any = None, *, order: str = "C") -> Any:
        return creation.empty(shape, dtype, order)
