"""Taking an array with run-time lengths out of the program that made it."""

from collections.abc import Iterator

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import Axis, as_shape, axes_of, bounded, data_of, packed
from gradmesh.api.lengths.integers import rebound, symbols_in
from gradmesh.ir import Constant, Shape, Value
from gradmesh.primitives.arrays.ranges import OnlyWhere
from gradmesh.runtime.memory import copied


def flattened(x: Value) -> list[Value]:
    """The padded data, and then each length that is found at run time."""
    data = data_of(x := packed(x))
    for position, axis in enumerate(axes_of(x)):
        # Nothing reads the padding, so machine code need not fill it.
        data = data if axis.is_fixed else OnlyWhere()(data, axis.counts(data.shape, position))
    return [data, *map(symbolic.value, symbols_in(x.shape))]


def rebuilt(shape: Shape, values: Iterator[Value]) -> Value:
    """The array, from what has become of the values that `flattened` gave."""
    data = next(values)
    lengths = [n if isinstance(n, int) else rebound(n, next(values)) for n in shape]
    return cut_short(data, as_shape(lengths))


def cut_short(data: Value, shape: Shape) -> Value:
    if isinstance(data, Constant) and symbolic.Symbolic not in map(type, shape):
        mesh = data.layout.mesh
        if data.type.shape == shape:
            return data
        if mesh.is_local and mesh.backend == "native":
            # An operation would be planned anew for each length.
            part = (whole := data.whole())[tuple(map(slice, shape))]
            is_most = part.flags.c_contiguous and 2 * part.size >= whole.size
            return Constant.of(part if is_most else copied(part), data.layout)
    return bounded(data, list(map(Axis, shape)))
