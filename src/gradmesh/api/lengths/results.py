"""Taking an array with run-time lengths out of the program that made it."""

from collections.abc import Iterator

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import Axis, as_shape, bounded, data_of, packed
from gradmesh.api.lengths.integers import rebound, symbols_in
from gradmesh.ir import Constant, Shape, Value
from gradmesh.runtime.memory import copied


def flattened(x: Value) -> list[Value]:
    """The padded data, and then each length that is found at run time."""
    return [data_of(packed(x)), *map(symbolic.value, symbols_in(x.shape))]


def rebuilt(shape: Shape, values: Iterator[Value]) -> Value:
    """The array, from what has become of the values that `flattened` gave."""
    data = next(values)
    return cut_short(
        data, as_shape(n if isinstance(n, int) else rebound(n, next(values)) for n in shape)
    )


def cut_short(data: Value, shape: Shape) -> Value:
    if (
        not isinstance(data, Constant)
        or symbolic.Symbolic in map(type, shape)
        or data.shape == shape
    ):
        return bounded(data, list(map(Axis, shape)))
    if not data.layout.mesh.is_local or data.layout.mesh.backend != "native":
        return bounded(data, list(map(Axis, shape)))
    # An operation would be planned anew for each length.
    part = data.whole()[tuple(map(slice, shape))]
    is_most = part.flags.c_contiguous and 2 * part.size >= data.type.size
    return Constant.of(part if is_most else copied(part), data.layout)
