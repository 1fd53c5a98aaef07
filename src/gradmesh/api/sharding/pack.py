"""To and from one component for each local device."""

from collections.abc import Iterable
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import host_array
from gradmesh.api.operands import value_of
from gradmesh.api.sharding import sparse, sparse_placing
from gradmesh.api.sharding.relayout import require_layout
from gradmesh.backends.packing import from_components
from gradmesh.errors import LayoutError, TraceError
from gradmesh.ir import Constant, NDArray
from gradmesh.layout import Layout


def pack(components: Iterable[ArrayLike], layout: Layout) -> Any:
    """One array from a component for each local device, in id order. Eager only.

    Components whose lengths are not the layout's cuts are rebalanced. Replicas must be equal.
    SciPy sparse matrices make a `SparseArray`.
    """
    require_layout("pack", layout)
    layout.mesh.require_own()
    given, count = list(components), len(layout.mesh.local_device_ids)
    if len(given) != count:
        raise LayoutError(
            f"pack needs one component for each of the {count} local devices of {layout.mesh}, "
            f"got {len(given)}"
        )
    kinds = list(map(sparse.is_sparse, given))
    if len(set(kinds)) > 1:
        raise MixedComponents(
            f"pack needs components that are all sparse or all dense, but component "
            f"{kinds.index(True)} is sparse and component {kinds.index(False)} is dense"
        )
    if kinds[0]:
        return sparse_placing.packed(given, layout)
    return Array(from_components(list(map(_host, given)), layout))


class MixedComponents(LayoutError, TypeError):
    """Sparse and dense components cannot make one array."""


def unpack(x: ArrayLike) -> list[Any]:
    """The shard of each local device, in id order, as single-device arrays. Eager only.

    A `SparseArray` gives SciPy's `csr_array`s.
    """
    if isinstance(x, sparse.SparseArray):
        return x._components()
    return [Array(Constant.of(shard)) for shard in _concrete("unpack", x).shards()]


def _concrete(what: str, x: ArrayLike) -> Constant:
    value = value_of(x)
    if not isinstance(value, Constant):
        raise TraceError(
            f"{what} needs concrete arrays, got a traced {value.type} array; under compile and "
            "grad, reach the shards with gm.per_device"
        )
    return value


def _host(x: ArrayLike) -> NDArray:
    return _concrete("pack", x).whole() if isinstance(x, Array) else host_array(x)
