"""To and from one component for each local device."""

from collections.abc import Iterable

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import value_of
from gradmesh.api.sharding.placement import require_layout
from gradmesh.backends.packing import from_components
from gradmesh.errors import TraceError
from gradmesh.ir import Constant, NDArray
from gradmesh.layout import Layout


def pack(components: Iterable[ArrayLike], layout: Layout) -> Array:
    """One array from a component for each local device, in id order. Eager only.

    Components whose lengths are not the layout's cuts are rebalanced. Replicas must be equal.
    """
    require_layout("pack", layout)
    return Array(from_components([_host(x) for x in components], layout))


def unpack(x: ArrayLike) -> list[Array]:
    """The shard of each local device, in id order, as single-device arrays. Eager only."""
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
    if isinstance(x, Array):
        return _concrete("pack", x).whole()
    host = np.asarray(x)
    return host.astype(as_dtype(host.dtype), copy=False)
