"""Each primitive that is a plain function of its operands, in XLA's operations."""

from collections.abc import Sequence
from functools import singledispatch

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla.scalars import convert, scalar_rule
from gradmesh.ir import INDEX, Primitive
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.elementwise import Bitcast, Convert, Elementwise, StopGradient
from gradmesh.primitives.arrays.layout_constraints import Constraint
from gradmesh.primitives.arrays.movement import Broadcast, Flip, Iota, Reshape, Transpose
from gradmesh.primitives.arrays.partition import Partition
from gradmesh.primitives.arrays.ranges import OnlyWhere, Shift
from gradmesh.primitives.arrays.reduction import Reduce, identity
from gradmesh.primitives.arrays.sorting import Search, Sort
from gradmesh.primitives.arrays.window import Concatenate, Stride, Window
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.linalg.fourier import Fourier
from gradmesh.primitives.precision import working


@singledispatch
def lower(op: Primitive, *operands: Array) -> Array | Sequence[Array] | None:
    """The results of an operation, or None if the host must compute them."""
    return None


@lower.register
def _elementwise(op: Elementwise, *operands: Array) -> Array | None:
    rule = scalar_rule(op, operands[-1].dtype)
    return rule(*operands) if rule else None


@lower.register
def _convert(op: Convert, x: Array) -> Array:
    return convert(x, op.dtype)


@lower.register
def _bitcast(op: Bitcast, x: Array) -> Array:
    return lax.bitcast_convert_type(x, op.dtype)


@lower.register
def _unchanged(op: StopGradient | Constraint, x: Array, *others: Array) -> Array:
    return x


@lower.register
def _iota(op: Iota) -> Array:
    return lax.iota(INDEX, op.length) + op.start


@lower.register
def _broadcast(op: Broadcast, x: Array) -> Array:
    return jnp.broadcast_to(x, op.shape)


@lower.register
def _transpose(op: Transpose, x: Array) -> Array:
    return lax.transpose(x, op.order)


@lower.register
def _reshape(op: Reshape, x: Array) -> Array:
    return lax.reshape(x, op.shape)


@lower.register
def _flip(op: Flip, x: Array) -> Array:
    return lax.rev(x, [op.axis])


@lower.register
def _window(op: Window, x: Array) -> Array:
    if not all(span.size for span in op.spans):
        return lax.full([span.length for span in op.spans], 0, x.dtype)
    part = lax.slice(x, *zip(*(span.source for span in op.spans), strict=True))
    widths = [(span.offset, span.length - span.target[1], 0) for span in op.spans]
    return lax.pad(part, np.zeros((), x.dtype), widths) if op.pads else part


@lower.register
def _shift(op: Shift, x: Array, offset: Array) -> Array:
    widths = [(op.capacity, op.capacity, 0) if a == op.axis else (0, 0, 0) for a in range(x.ndim)]
    start = jnp.clip(offset, -op.capacity, x.shape[op.axis]) + op.capacity
    padded = lax.pad(x, np.zeros((), x.dtype), widths)
    return lax.dynamic_slice_in_dim(padded, start, op.capacity, op.axis)


@lower.register
def _concatenate(op: Concatenate, *pieces: Array) -> Array:
    return lax.concatenate(pieces, op.axis)


@lower.register
def _stride(op: Stride, x: Array) -> Array:
    return lax.slice_in_dim(x, 0, None, op.step, op.axis)


@lower.register
def _only_where(op: OnlyWhere, x: Array, holds: Array) -> Array:
    return jnp.where(holds, x, jnp.zeros((), x.dtype))


@lower.register
def _cumulative(op: Cumulative, x: Array) -> Array:
    accumulate = {
        "add": lax.cumsum,
        "multiply": lax.cumprod,
        "maximum": lax.cummax,
        "minimum": lax.cummin,
    }[op.op]
    return accumulate(x.astype(INDEX) if x.dtype.kind == "b" else x, op.axis, op.reverse)


@lower.register
def _sort(op: Sort, x: Array) -> Array:
    return (jnp.argsort if op.positions else jnp.sort)(x, op.axis, stable=True)


@lower.register
def _partition(op: Partition, x: Array) -> Array:
    return _sort(Sort(x.ndim - 1, op.positions), x)


@lower.register
def _search(op: Search, ordered: Array, x: Array) -> Array:
    return jnp.searchsorted(ordered, x, op.side)


@lower.register
def _fourier(op: Fourier, x: Array) -> Array:
    result: Array = getattr(jnp.fft, op.kind)(x, op.length, op.axis, op.norm)
    return result


_COMBINERS = {"add": lax.add, "multiply": lax.mul, "maximum": lax.max, "minimum": lax.min}


def reduce(op: str, x: Array, axes: Sequence[int]) -> Array:
    combine = _COMBINERS[op]
    if x.dtype.kind == "b":
        combine = lax.bitwise_or if op in ("add", "maximum") else lax.bitwise_and
    wide = working(x.dtype)
    result: Array = lax.reduce(x.astype(wide), np.asarray(identity(op, wide), wide), combine, axes)
    return result.astype(x.dtype)


@lower.register
def _reduce(op: Reduce, x: Array) -> Array:
    return reduce(op.op, x, op.axes)


@lower.register
def _dot(op: Dot, x: Array, y: Array) -> Array:
    if x.dtype.kind == "b":
        return _dot(op, x.astype(INDEX), y.astype(INDEX)) != 0
    batch, rows, inner, columns = op.roles
    if op.result == batch + columns + rows != batch + rows + columns:
        return _dot(Dot(op.right, op.left, op.result), y, x)
    contracted, batched = (
        ([op.left.index(label) for label in group], [op.right.index(label) for label in group])
        for group in (inner, batch)
    )
    # By default a GPU rounds float32 operands to ten bits.
    product = lax.dot_general(
        x,
        y,
        (contracted, batched),
        precision=lax.Precision.HIGHEST,
        preferred_element_type=working(x.dtype),
    )
    labels = [*batch, *(a for a in op.left if a in rows), *(a for a in op.right if a in columns)]
    return lax.transpose(product, [labels.index(label) for label in op.result])
