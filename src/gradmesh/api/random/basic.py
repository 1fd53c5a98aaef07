"""Keys, and the draws that are plain functions of random bits."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype, floating
from gradmesh.api.lengths.symbolic import capacity, value as value_for
from gradmesh.api.operands import as_axis, as_lengths, cast, common_dtype, value_of
from gradmesh.api.scope import known
from gradmesh.api.sharding.defaults import made_by_default, placed_by_default
from gradmesh.api.standard import searching
from gradmesh.api.standard.compile_when_large import made_together
from gradmesh.ir import FLOAT64, INDEX, DType, Shape, Value, literal
from gradmesh.ir.types import BFLOAT16, kind
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import iota
from gradmesh.primitives.arrays.sorting import Sort
from gradmesh.primitives.arrays.threefry import UINT64, threefry
from gradmesh.primitives.control.calls import require
from gradmesh.primitives.precision import working

ShapeLike = int | Sequence[int]
_LOW_WORD = 0xFFFFFFFF
# Each use of a key flips other bits of it, so that `split(k)[i]`, `fold_in(k, i)` and element `i`
# of a draw are unrelated. The digits are those of pi.
_SEED, _SPLIT, _FOLD = 0x243F6A8885A308D3, 0x13198A2E03707344, 0xA4093822299F31D0


def key(seed: ArrayLike) -> Array:
    """The key for an integer seed, which may be traced."""
    return Array(threefry(literal(_SEED, UINT64), _word("random.key", seed)))


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """An array of `num` new keys, as in `first, second = split(key)`."""
    parent = scalar.bitwise_xor(as_key("split", key), _SPLIT)
    return Array(threefry(parent, _counters(as_shape("split", num))))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key for an integer, such as a step number or a rank, which may be traced."""
    parent = scalar.bitwise_xor(as_key("fold_in", key), _FOLD)
    return Array(threefry(parent, _word("random.fold_in", data)))


def bits(key: ArrayLike, shape: ShapeLike = ()) -> Array:
    """Uniform uint64 values."""
    return draw("bits", key, shape, lambda words: words)


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    low: ArrayLike = 0.0,
    high: ArrayLike = 1.0,
    *,
    dtype: Any = None,
) -> Array:
    """Values spread evenly from `low` up to, but not including, `high`."""
    result = float_dtype("uniform", dtype)
    wide = working(result)
    is_unit = type(low) is float and type(high) is float and (low, high) == (0, 1)
    start, stop = (convert(cast(bound, result), wide) for bound in (low, high))

    def finish(words: Value) -> Value:
        unit = _unit(words, result)
        if is_unit:
            return convert(unit, result)
        check_broadcast("uniform", words.shape, start, stop)
        # Weighing the bounds cannot overflow as their difference can.
        values = scalar.add(
            scalar.multiply(start, scalar.subtract(1, unit)), scalar.multiply(stop, unit)
        )
        values = convert(convert(values, result), wide)
        # Rounding may land on `high`, or just outside.
        inside = scalar.bitwise_xor(scalar.less(values, start), scalar.less(values, stop))
        is_edge = scalar.bitwise_or(scalar.equal(values, stop), scalar.bitwise_invert(inside))
        is_edge = scalar.bitwise_and(is_edge, scalar.isfinite(values))
        return convert(scalar.where(is_edge, start, values), result)

    return draw("uniform", key, shape, finish)


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Standard normal values, by the Box-Muller transform."""
    result = float_dtype("normal", dtype)
    wide = working(result)

    def finish(words: Value) -> Value:
        # The angle takes the low bits, which barely move the radius.
        radius = scalar.sqrt(scalar.multiply(scalar.log(_open_unit(words, wide)), -2))
        turn = convert(convert(words, np.dtype(np.int32)), wide)
        angle = scalar.multiply(turn, math.pi / 2**31)
        return convert(scalar.multiply(radius, scalar.cos(angle)), result)

    return draw("normal", key, shape, finish)


def integers(
    key: ArrayLike,
    shape: ShapeLike,
    low: ArrayLike,
    high: ArrayLike | None = None,
    *,
    dtype: Any = None,
) -> Array:
    """Integers from `low` up to, but not including, `high`; with one bound, from 0 up to it."""
    result = INDEX if dtype is None else as_dtype(dtype)
    if result.kind not in "iu":
        raise TypeError(f"random.integers needs an integer dtype, got {result}")
    start, span = _range(0, low, result) if high is None else _range(low, high, result)
    counts = known(span)
    is_narrow = counts is not None and not span.ndim and 0 < int(counts.whole()) <= _LOW_WORD

    def finish(words: Value) -> Value:
        check_broadcast("integers", words.shape, start, span)
        offsets = _high_product(words, span)
        if not is_narrow:
            # 64 more bits keep the bias of a wide range below one part in 2**64.
            extra = _high_product(threefry(as_key("integers", key), words), span)
            carries = scalar.less(scalar.add(scalar.multiply(words, span), extra), extra)
            carries = scalar.bitwise_and(carries, scalar.less(_LOW_WORD, span))
            offsets = scalar.add(offsets, convert(carries, UINT64))
            # A span of 2**64 has wrapped to zero.
            offsets = scalar.where(scalar.equal(span, 0), words, offsets)
        return convert(scalar.add(offsets, start), result)

    return draw("integers", key, shape, finish)


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Booleans that are true with probability `p`. The shape defaults to that of `p`."""
    if isinstance(p, tuple):
        raise TypeError(f"random.bernoulli takes (key, p, shape), got the tuple {p} as p")
    chance = cast(p, FLOAT64)

    def finish(words: Value) -> Value:
        check_broadcast("bernoulli", words.shape, chance)
        return scalar.less(_unit(words, FLOAT64), chance)

    return draw("bernoulli", key, chance.shape if shape is None else shape, finish)


def categorical(
    key: ArrayLike, logits: ArrayLike, axis: int = -1, shape: ShapeLike | None = None
) -> Array:
    """Positions along `axis`, with probabilities `softmax(logits)`, by the Gumbel-max trick.

    The shape defaults to that of `logits` without `axis`, and may add leading axes to it.
    """
    dtype = working(floating(common_dtype(logits)))
    scores = StopGradient()(cast(logits, dtype))
    axis = as_axis(axis, scores.ndim)
    batch = scores.shape[:axis] + scores.shape[axis + 1 :]
    lengths = batch if shape is None else as_shape("categorical", shape)
    if not _fits(batch, lengths):
        raise ValueError(
            f"random.categorical needs a shape that ends like {batch}, that of the logits without "
            f"axis {axis}, got {lengths}"
        )
    position = len(lengths) - len(batch) + axis
    counters = _counters((*lengths[:position], scores.shape[axis], *lengths[position:]))
    unit = _open_unit(threefry(as_key("categorical", key), counters), dtype)
    # Winners come from values near 0, where floats are finest. A value of 1 must stay finite.
    waits = scalar.minimum(scalar.negative(scalar.log1p(scalar.negative(unit))), 64)
    return searching.argmax(Array(scalar.subtract(scores, scalar.log(waits))), axis=position)


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0) -> Array:
    """An array shuffled along `axis`; for an integer `x`, a shuffled `arange(x)`."""

    def order(length: int) -> Value:
        words = threefry(as_key("permutation", key), _counters(as_shape("permutation", length)))
        return Sort(0, positions=True)(words)

    values = value_of(x)
    if not values.ndim:
        count = operator.index(x)
        return made_together(count, lambda: Array(placed_by_default(order(count))))
    axis = as_axis(axis, values.ndim)
    places = made_together(capacity(length := values.shape[axis]), lambda: Array(order(length)))
    return Array(LayoutLike()(Gather(axis)(values, value_of(places)), values))


def draw(what: str, key: ArrayLike, shape: ShapeLike, finish: Callable[[Value], Value]) -> Array:
    own, lengths = as_key(what, key), as_shape(what, shape)

    def make() -> Value:
        return finish(threefry(own, placed_by_default(_counters(lengths))))

    return made_together(math.prod(lengths), lambda: Array(made_by_default(make)))


def _counters(shape: Shape) -> Value:
    """Row-major indices, as a sum over axes, so that any axis can be split without talk."""
    total: Value = literal(0, UINT64)
    for axis in range(len(shape)):
        own = convert(iota(shape, axis), UINT64)
        stride = math.prod(shape[axis + 1 :])
        own = own if stride == 1 else scalar.multiply(own, convert(value_for(stride), UINT64))
        total = scalar.add(total, own) if axis else own
    return total


def _unit(words: Value, dtype: DType) -> Value:
    """Multiples of the precision of `dtype` in [0, 1), in its working dtype."""
    digits = 8 if dtype == BFLOAT16 else np.finfo(dtype).nmant + 1
    whole = convert(scalar.right_shift(words, 64 - digits), INDEX)
    return scalar.multiply(convert(whole, working(dtype)), 2.0**-digits)


def _open_unit(words: Value, dtype: DType) -> Value:
    """Values in (0, 1] that keep full precision near 0."""
    whole = convert(scalar.right_shift(words, 1), INDEX)
    return scalar.multiply(scalar.add(convert(whole, dtype), 0.5), 2.0**-63)


def _high_product(x: Value, y: Value) -> Value:
    """The high 64 bits of a 128-bit product."""
    x_high, y_high = scalar.right_shift(x, 32), scalar.right_shift(y, 32)
    x_low, y_low = scalar.bitwise_and(x, _LOW_WORD), scalar.bitwise_and(y, _LOW_WORD)
    carry = scalar.right_shift(scalar.multiply(x_low, y_low), 32)
    first = scalar.add(scalar.multiply(x_high, y_low), carry)
    second = scalar.add(scalar.multiply(x_low, y_high), scalar.bitwise_and(first, _LOW_WORD))
    carries = scalar.add(scalar.right_shift(first, 32), scalar.right_shift(second, 32))
    return scalar.add(scalar.multiply(x_high, y_high), carries)


def _range(low: ArrayLike, high: ArrayLike, dtype: DType) -> tuple[Value, Value]:
    """The first value and the number of values, modulo 2**64."""
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    needs = f"random.integers needs {least} <= low < high <= {most + 1} for {dtype}"
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        low, high = int(low), int(high)
        if not least <= low < high <= most + 1:
            raise ValueError(f"{needs}, got low={low} and high={high}")
        return literal(low % 2**64, UINT64), literal((high - low) % 2**64, UINT64)
    if any(isinstance(x, tuple) or common_dtype(x).kind not in "iu" for x in (low, high)):
        raise TypeError(
            f"random.integers takes (key, shape, low, high) with integer bounds, got low={low!r} "
            f"and high={high!r}"
        )
    is_unsigned = dtype == UINT64 and UINT64 in (common_dtype(low), common_dtype(high))
    start, stop = (cast(x, UINT64 if is_unsigned else INDEX) for x in (low, high))
    valid = scalar.bitwise_and(scalar.less(start, stop), scalar.less_equal(least, start))
    if most < np.iinfo(stop.dtype).max:
        valid = scalar.bitwise_and(valid, scalar.less_equal(stop, most + 1))
    span = convert(scalar.subtract(stop, start), UINT64)
    return convert(start, UINT64), require(valid, span, needs)


def as_key(what: str, key: ArrayLike) -> Value:
    value = value_of(key)
    if value.dtype != UINT64:
        raise TypeError(
            f"random.{what} needs a key as its first argument, got {value.type}; make one with "
            "gm.random.key(seed), or use a generator from np.random.default_rng()"
        )
    if value.ndim:
        raise ValueError(
            f"random.{what} needs one key, got an array of {value.shape} keys; index it, or use "
            "gm.vmap"
        )
    return value


def _word(what: str, number: ArrayLike) -> Value:
    if type(number) is int and not -(2**63) <= number < 2**64:
        raise ValueError(f"{what} needs an integer that fits in 64 bits, got {number}")
    value = value_of(number)
    if value.dtype.kind not in "iu" or value.ndim:
        raise TypeError(f"{what} needs one integer, got {value.type}")
    return convert(value, UINT64)


def as_shape(what: str, shape: ShapeLike) -> Shape:
    return as_lengths(f"random.{what}", shape)


def float_dtype(what: str, dtype: Any) -> DType:
    result = FLOAT64 if dtype is None else as_dtype(dtype)
    if kind(result) != "f":
        raise TypeError(f"random.{what} needs a real floating-point dtype, got {result}")
    return result


def _fits(small: Shape, shape: Shape) -> bool:
    pairs = zip(reversed(small), reversed(shape), strict=False)
    return len(small) <= len(shape) and all(own in (1, length) for own, length in pairs)


def check_broadcast(what: str, shape: Shape, *parameters: Value) -> None:
    for parameter in parameters:
        if not _fits(parameter.shape, shape):
            raise ValueError(
                f"random.{what} needs parameters that broadcast to the shape {shape}, "
                f"got one of shape {parameter.shape}"
            )
