"""NumPy's functions, with NumPy's signatures, composed from those of `standard`."""

from gradmesh.api import dispatch as _dispatch
from gradmesh.api.array import Array as _Array
from gradmesh.api.numpy import (
    creation as _creation,
    queries as _queries,
    reductions as _reductions,
    universal as _universal,
)
from gradmesh.api.standard import elementwise as _elementwise, products as _products

for _chapter in (_creation, _queries, _reductions, _universal):
    _dispatch.register("numpy", {name: getattr(_chapter, name) for name in _chapter.__all__})
_dispatch.register("numpy", {"matmul": _products.matmul, "vecdot": _products.vecdot})
_dispatch.register("numpy", {"where": _elementwise.where})

_Array.__array_function__ = lambda self, *call: _dispatch.array_function(*call)  # type: ignore[attr-defined]
