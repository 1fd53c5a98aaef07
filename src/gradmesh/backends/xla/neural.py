"""Convolution, pooling, attention and top-k in XLA's operations."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla.rules import lower
from gradmesh.ir import ArrayType
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.arrays.top_k import TopK
from gradmesh.primitives.neural.attention import Attending, Attention, AttentionGradient
from gradmesh.primitives.neural.convolution import Convolution
from gradmesh.primitives.neural.pooling import AddToTaps, LargestTap, MaxPool, Pooling, ReadTaps
from gradmesh.primitives.neural.sliding import Slide, lengths_of


def _padded(x: Array, slides: Sequence[Slide], fill: Any = 0) -> Array:
    """All that the windows reach."""
    lead = x.ndim - len(slides)
    margins = [(max(0, s.before), max(0, s.after), 0) for s in slides]
    x = lax.pad(x, np.asarray(fill, x.dtype), [(0, 0, 0)] * lead + margins)
    return x[(..., *[slice(max(0, -s.before), max(0, -s.before) + s.reach) for s in slides])]


def _transposed(linear: Callable[[Array], Array], like: ArrayType, cotangent: Array) -> Array:
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return jnp.asarray(jax.linear_transpose(linear, shape)(cotangent)[0])


def _convolved(slides: Sequence[Slide], x: Array, w: Array) -> Array:
    (batch, groups, inputs), outputs = x.shape[:3], w.shape[1]
    margins = [(s.before, s.after) for s in slides]
    if min(min(pair) for pair in margins) < 0:
        x, margins = _padded(x, slides), [(0, 0)] * len(slides)
    y = lax.conv_general_dilated(
        x.reshape(batch, groups * inputs, *x.shape[3:]),
        w.reshape(groups * outputs, *w.shape[2:]),
        [s.stride for s in slides],
        margins,
        rhs_dilation=[s.dilation for s in slides],
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )
    return y.reshape(batch, groups, outputs, *y.shape[2:])


@lower.register
def _convolution(op: Convolution, a: Array, b: Array) -> Array:
    (result,) = op.infer(ArrayType(a.shape, a.dtype), ArrayType(b.shape, b.dtype))
    if not a.size or not b.size:
        return jnp.zeros(result.shape, result.dtype)
    if op.makes == "windows":
        return _convolved(op.slides, a, b)
    if op.makes == "image":
        return _transposed(lambda x: _convolved(op.slides, x, b), result, a)
    return _transposed(lambda w: _convolved(op.slides, a, w), result, b)


def _by_tap(op: Pooling, x: Array, fill: Any = 0) -> Array:
    """`(..., *image)` to `(taps, ..., *windows)`, by slices, whose transposes need no scatter."""
    x = _padded(x, op.slides, fill)[None]
    for axis, s in enumerate(op.slides, x.ndim - len(op.slides)):
        if s.size <= s.count:
            span = (s.count - 1) * s.stride + 1
            starts = range(0, s.extent, s.dilation)
            x = jnp.stack([lax.slice_in_dim(x, k, k + span, s.stride, axis) for k in starts], 1)
        else:
            starts = range(0, s.count * s.stride, s.stride)
            windows = [lax.slice_in_dim(x, p, p + s.extent, s.dilation, axis) for p in starts]
            x = jnp.moveaxis(jnp.stack(windows, axis), axis + 1, 1)
        x = x.reshape(x.shape[0] * s.size, *x.shape[2:])
    return x


def _numbers(op: Pooling, taps: Array) -> Array:
    return lax.broadcasted_iota(taps.dtype, (op.taps, *taps.shape), 0)


@lower.register
def _max_pool(op: MaxPool, x: Array) -> Array:
    lowest, ones = identity("maximum", x.dtype), [1] * (x.ndim - len(op.slides))
    sizes, strides, dilations = zip(
        *((s.size, s.stride, s.dilation) for s in op.slides), strict=True
    )
    result: Array = lax.reduce_window(
        _padded(x, op.slides, lowest),
        np.asarray(lowest, x.dtype),
        lax.max,
        [*ones, *sizes],
        [*ones, *strides],
        "VALID",
        window_dilation=[*ones, *dilations],
    )
    return result


@lower.register
def _largest_tap(op: LargestTap, x: Array) -> Array:
    values = _by_tap(op, x, identity("maximum", x.dtype))
    hits = ((values == values.max(0)) | (values != values)) & _by_tap(op, jnp.ones(x.shape, bool))
    return jnp.where(hits.any(0), hits.argmax(0), op.taps)


@lower.register
def _read_taps(op: ReadTaps, x: Array, taps: Array) -> Array:
    return jnp.where(taps == _numbers(op, taps), _by_tap(op, x), 0).sum(0)


@lower.register
def _add_to_taps(op: AddToTaps, y: Array, taps: Array) -> Array:
    image = ArrayType(y.shape[: -len(op.slides)] + lengths_of(op.slides, "image"), y.dtype)
    if not y.size:
        return jnp.zeros(image.shape, image.dtype)
    return _transposed(lambda x: _read_taps(ReadTaps(op.slides), x, taps), image, y)


def _in_blocks(
    op: Attending, block: Any, arrays: Sequence[Array], cut: Sequence[int], totals: Sequence[Array]
) -> list[Array]:
    """Run `block` on each run of the queries, which the arrays at the positions `cut` have.

    Its last results are added to `totals`, and the others are joined.
    """
    axis, step = arrays[0].ndim - 2, op.block_length(arrays[0].shape, arrays[1].shape)
    whole, rest = divmod(arrays[0].shape[axis], step)

    def run(sums: Sequence[Array], first: Any, size: int = step) -> tuple[Any, Any]:
        own = [
            lax.dynamic_slice_in_dim(x, first, size, axis) if position in cut else x
            for position, x in enumerate(arrays)
        ]
        with jax.default_matmul_precision("highest"):
            results = block(jnp, first, *own)
        joined = len(results) - len(sums)
        return list(map(jnp.add, sums, results[joined:])), results[:joined]

    parts = []
    if whole:
        totals, stacks = lax.scan(run, list(totals), jnp.arange(whole) * step)
        moved = [jnp.moveaxis(x, 0, axis) for x in stacks]
        parts.append([lax.collapse(x, axis, axis + 2) for x in moved])
    if rest or not whole:
        totals, last = run(totals, whole * step, rest)
        parts.append(last)
    return [*(jnp.concatenate(own, axis) for own in zip(*parts, strict=True)), *totals]


def _mask_positions(operands: Sequence[Array], first: int) -> list[int]:
    return [p for p in range(first, len(operands)) if operands[p].shape[-2] > 1]


@lower.register
def _attention(op: Attention, *operands: Array) -> Sequence[Array]:
    return _in_blocks(op, op.block, operands, [0, *_mask_positions(operands, 3)], [])


@lower.register
def _attention_gradient(op: AttentionGradient, *operands: Array) -> Sequence[Array]:
    cut = [0, 3, 4, 5, *_mask_positions(operands, 6)]
    return _in_blocks(op, op.block, operands, cut, list(map(jnp.zeros_like, operands[1:3])))


@lower.register
def _top_k(op: TopK, x: Array) -> Array:
    return lax.top_k(op.ranks(jnp, x), op.count)[1]
