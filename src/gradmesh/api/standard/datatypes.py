"""Questions about dtypes, and about the namespace."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED, as_dtype, promote
from gradmesh.api.operands import is_weak
from gradmesh.api.sharding.defaults import current_default
from gradmesh.ir import DType
from gradmesh.ir.types import HALVES, kind
from gradmesh.layout import NO_MESH, Mesh

__all__ = ["finfo", "iinfo", "isdtype"]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
__array_api_version__ = API_VERSIONS[-1]
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal

    def __getattr__(self, name: str) -> Any:
        """NumPy's further limits, such as `resolution` and `nmant`."""
        return getattr(ml_dtypes.finfo(self.dtype), name)  # type: ignore[no-untyped-call]


def _dtype(x: Any) -> DType:
    is_array = isinstance(x, Array | np.ndarray | np.generic)
    return as_dtype(x.dtype if is_array else NUMBER_DTYPES.get(type(x), x))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arithmetic on these arrays, dtypes and Python numbers gives."""
    return promote(*[(_dtype(x), is_weak(x)) for x in arrays_and_dtypes])


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's."""
    info: Any = ml_dtypes.finfo(_dtype(type))  # type: ignore[no-untyped-call]
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, info.dtype))


def iinfo(type: Any, /) -> Any:
    """The `bits`, `min`, `max` and `dtype` of an integer dtype, or of an array's."""
    return np.iinfo(_dtype(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is another, of a named kind such as `"integral"`, or one of a tuple."""
    return any(_is(as_dtype(dtype), own) for own in (kind if isinstance(kind, tuple) else [kind]))


def _is(dtype: DType, wanted: Any) -> bool:
    if not isinstance(wanted, str):
        return bool(dtype == as_dtype(wanted))
    if wanted not in _KINDS:
        raise ValueError(f"isdtype needs a dtype or a kind among {list(_KINDS)}, got {wanted!r}")
    return kind(dtype) in _KINDS[wanted]


class __array_namespace_info__:
    """What the namespace supports."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Mesh:
        layout = current_default()
        return layout.mesh if layout else NO_MESH

    def devices(self) -> tuple[Mesh, ...]:
        """Any mesh is a device, so this lists only those that are in use by default."""
        return tuple(dict.fromkeys([NO_MESH, self.default_device()]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        kinds = {
            "real floating": float,
            "complex floating": complex,
            "integral": int,
            "indexing": int,
        }
        return {name: NUMBER_DTYPES[cls] for name, cls in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes, which leave out `float16` and `bfloat16`."""
        found = sorted(SUPPORTED.difference(HALVES), key=lambda dtype: dtype.num)
        return {dtype.name: dtype for dtype in found if kind is None or isdtype(dtype, kind)}
