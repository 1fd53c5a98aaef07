"""NumPy's `out=` and `casting=`."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import FLOAT16
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.numpy.arguments import fresh
from gradmesh.api.operands import cast, common_dtype, is_weak, shape_of
from gradmesh.api.standard.elementwise import where as select
from gradmesh.api.views.view import View
from gradmesh.ir import DType
from gradmesh.ir.types import BFLOAT16


def require_cast(x: ArrayLike, dtype: DType, casting: Any) -> None:
    """Raise unless NumPy's rule lets `x` take this dtype."""
    source = common_dtype(x, np.empty((), dtype)) if is_weak(x) else common_dtype(x)
    pair = [FLOAT16 if own == BFLOAT16 else own for own in (source, dtype)]
    if not np.can_cast(pair[0], pair[1], casting):
        raise TypeError(f"cannot cast {source} to {dtype} under the rule {casting!r}")


def stored(result: Array, out: Any, casting: str = "same_kind", where: ArrayLike = True) -> Array:
    """The result, which is no view; or `out`, once the result has been written to it."""
    if type(out) is tuple:
        (out,) = out
    if out is None:
        return fresh(result) if type(result._value) is View else result
    if not isinstance(out, Array | np.ndarray):
        raise TypeError(f"out= needs an array, got {type(out).__name__}")
    shapes = shape_of(result), shape_of(out)
    if shapes[0] != shapes[1] and not has_symbols(shapes):
        raise ValueError(f"cannot write a result of shape {result.shape} to shape {out.shape}")
    require_cast(result, out.dtype, casting)
    result = Array(cast(result, out.dtype))
    out[...] = result if where is True else select(where, result, out)
    return out  # type: ignore[return-value]
