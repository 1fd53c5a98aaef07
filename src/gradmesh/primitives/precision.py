"""The dtypes that go with a dtype."""

import numpy as np

from gradmesh.ir import FLOAT32, DType
from gradmesh.ir.types import HALVES

_WORKING = dict.fromkeys(HALVES, FLOAT32)


def working(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` happens."""
    return _WORKING.get(dtype, dtype)


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is its own."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex dtype that holds `dtype`."""
    return np.result_type(working(dtype), np.complex64)
