"""Each primitive on arrays whose lengths are found at run time, in terms of their padded data.

A primitive with no rule here goes by its factors: an axis that it treats element by element may
have any length, and any other raises `TraceError`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import (
    Axis,
    Bounded,
    aligned,
    as_shape,
    axes_of,
    bounded,
    broadcast_shapes,
    data_of,
    guarded,
    guarded_data,
    masked,
    packed,
    repeating_first,
    with_axis,
    with_length,
)
from gradmesh.api.lengths.checks import checked
from gradmesh.api.lengths.integers import has_symbols, substituted
from gradmesh.api.lengths.reshapes import reshaped
from gradmesh.api.lengths.runs import Run, read_runs, write_runs
from gradmesh.api.lengths.symbolic import Integer, capacity, value
from gradmesh.ir import DType, Primitive, Shape, Value, Values, bind, current_builder, is_inexact
from gradmesh.ir.source_lines import watching
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.elementwise import OUT_OF_BOUNDS, CheckIndex, Elementwise, Pointwise
from gradmesh.primitives.arrays.gather_scatter import Gather, Scatter
from gradmesh.primitives.arrays.layout_constraints import Constraint
from gradmesh.primitives.arrays.movement import Broadcast, Flip, Iota, Reshape, broadcast_to, full
from gradmesh.primitives.arrays.reduction import Reduce, identity, reduce
from gradmesh.primitives.arrays.sorting import Search, Sort
from gradmesh.primitives.arrays.window import Concatenate, Stride, Window
from gradmesh.primitives.base import defined_by
from gradmesh.primitives.linalg.decompositions import LeastSquares
from gradmesh.primitives.linalg.dot import Dot


def apply(op: Primitive, operands: Values) -> Values:
    if Bounded in map(type, operands) or (not op.bodies and has_symbols(op)):
        # The dispatcher's own frame would pass for the user's line.
        result = translate.dispatch(type(op))(op, *operands)
        return [result] if isinstance(result, Value) else result
    builder = current_builder()
    assert builder is not None
    return builder.apply(op, operands)


@functools.singledispatch
def translate(op: Primitive, *operands: Value) -> Value | Values:
    """The results of an operation, of which an operand or a field has a run-time length."""
    if not op.bodies:
        op = substituted(op, functools.partial(symbolic.fixed, use=op.name))
    factors = op.factors(*(data_of(x).type for x in operands))
    free = {label for labels in factors.results for label in labels} - factors.shifted - {None}
    given = list(operands)
    for number, labels in enumerate(factors.operands):
        for position, label in enumerate(labels):
            if label not in free and has_symbols(given[number].shape[position]):
                x = packed(given[number], [position])
                size = Axis(symbolic.fixed(x.shape[position], op.name))
                given[number] = with_axis(x, data_of(x), position, size)
    given = given if op.cheap else list(map(packed, given))
    given, axes = aligned(given, [[x if x in free else None for x in y] for y in factors.operands])
    results = bind(op, *map(data_of if op.cheap else repeating_first, given))
    return [
        guarded(bounded(x, [axes.get(a, Axis(n)) for a, n in zip(labels, x.shape, strict=True)]))  # type: ignore[arg-type]
        for x, labels in zip(results, factors.results, strict=True)
    ]


def _stretched(x: Value, shape: Shape) -> tuple[Value, list[int | None]]:
    """`x` with each length 1 or as in `shape`, and the axis of `shape` that each follows."""
    lead = len(shape) - x.ndim
    if lead < 0:
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    for position, length in enumerate(x.shape):
        if length != 1:
            x = with_length(x, position, shape[lead + position], broadcasts=True)
    return x, [None if n == 1 else lead + a for a, n in enumerate(x.shape)]


def _repeated(x: Value, labels: Sequence[int | None], axes: Sequence[Axis]) -> Value:
    """The data of an operand that is repeated along the axes that it lacks."""
    room = tuple(axis.room for axis in axes)
    lacking = [a for a, axis in enumerate(axes) if not axis.is_fixed and a not in labels]
    return guarded_data(data_of(x), (axes[a].counts(room, a) for a in lacking))


@translate.register
def _pointwise(op: Pointwise, *operands: Value) -> Value:
    shape = broadcast_shapes(*(x.shape for x in operands))
    stretched, labels = zip(*(_stretched(x, shape) for x in operands), strict=True)
    given, common = aligned(stretched, labels)
    axes = [common.get(position, Axis(1)) for position in range(len(shape))]
    data = [_repeated(x, own, axes) for x, own in zip(given, labels, strict=True)]
    if watching.get() and isinstance(op, Elementwise):
        # `check_finite` would find NaN in the padding.
        harmless = 0.25 * op.domain[0] + 0.75 * op.domain[1]
        whole = [bounded(broadcast_to(x, tuple(axis.room for axis in axes)), axes) for x in data]
        data = [masked(x, harmless) if is_inexact(x.dtype) else data_of(x) for x in whole]
    if op.checks_values or (op is scalar.power and data[-1].dtype.kind == "i"):
        data[-1] = masked(given[-1], 0)
    return bounded(op(*data), axes)


@translate.register
def _check_index(op: CheckIndex, index: Value) -> Value:
    if not has_symbols(op) and op.size <= op.length:
        return _pointwise(op, index)
    length, given = value(op.length), data_of(index)
    wrapped = scalar.where(scalar.less(given, 0), scalar.add(given, length), given)
    is_outside = scalar.bitwise_or(
        scalar.less(wrapped, 0), scalar.less(value(op.length - op.size), wrapped)
    )
    is_outside = masked(bounded(is_outside, axes_of(index)), False)
    holds = scalar.bitwise_invert(reduce("maximum", is_outside, range(index.ndim)))

    def numbers() -> Values:
        offenders = scalar.where(is_outside, given, identity("maximum", given.dtype))
        return [reduce("maximum", offenders, range(index.ndim)), length]

    return bounded(checked(wrapped, holds, IndexError, OUT_OF_BOUNDS, numbers), axes_of(index))


@translate.register
def _constraint(op: Constraint, x: Value, *others: Value) -> Value:
    return bounded(op(data_of(x), *map(data_of, others)), axes_of(x))


@translate.register
def _iota(op: Iota) -> Value:
    positions = Iota(capacity(op.length))()
    return bounded(
        scalar.add(positions, value(op.start)) if op.start else positions, [Axis(op.length)]
    )


@translate.register
def _broadcast(op: Broadcast, x: Value) -> Value:
    x, labels = _stretched(x, op.shape)
    own = dict(zip(labels, axes_of(x), strict=True))
    axes = [own.get(position, Axis(length)) for position, length in enumerate(op.shape)]
    room = tuple(axis.room for axis in axes)
    return bounded(broadcast_to(_repeated(x, labels, axes), room), axes)


@translate.register
def _reshape(op: Reshape, x: Value) -> Value:
    return reshaped(x, op.shape)


def _along(x: Value, axis: int, run: Run) -> list[Run]:
    return [run if a == axis else Run(0, length) for a, length in enumerate(x.shape)]


@translate.register
def _flip(op: Flip, x: Value) -> Value:
    return read_runs(x, _along(x, op.axis, Run.sliced(None, None, -1, x.shape[op.axis])))


@translate.register
def _stride(op: Stride, x: Value) -> Value:
    return read_runs(x, _along(x, op.axis, Run.sliced(None, None, op.step, x.shape[op.axis])))


@translate.register
def _window(op: Window, x: Value) -> Value:
    sizes = [symbolic.maximum(span.size, 0) for span in op.spans]
    part = read_runs(x, list(map(Run.of, (span.start for span in op.spans), sizes)))
    shape = as_shape(symbolic.maximum(span.length, 0) for span in op.spans)
    if shape == part.shape:
        return part
    targets = list(map(Run.of, (span.offset for span in op.spans), sizes))
    return write_runs(full(x.type.with_shape(shape), 0), targets, part)


@translate.register
def _concatenate(op: Concatenate, *operands: Value) -> Value:
    if len({x.ndim for x in operands}) > 1:
        raise ValueError(f"concat needs arrays of one rank, got {[x.shape for x in operands]}")
    labels = [None if axis == op.axis else axis for axis in range(operands[0].ndim)]
    (first, *others), _ = aligned(operands, [labels] * len(operands))
    ends: list[Integer] = list(itertools.accumulate(x.shape[op.axis] for x in (first, *others)))
    if not has_symbols(tuple(ends[:-1])):
        # Only the last piece has padding along the axis.
        return with_axis(first, op(*map(data_of, (first, *others))), op.axis, Axis(ends[-1]))
    total = with_axis(first, masked(first, 0, [op.axis]), op.axis, Axis(ends[-1]))
    for start, piece in zip(ends, others, strict=False):
        total = write_runs(
            total, _along(total, op.axis, Run.of(start, piece.shape[op.axis])), piece
        )
    return total


@translate.register
def _reduce(op: Reduce, x: Value) -> Value:
    kept = [axis for position, axis in enumerate(axes_of(x)) if position not in op.axes]
    return bounded(op(masked(x, identity(op.op, x.dtype))), kept)


@translate.register
def _dot(op: Dot, x: Value, y: Value) -> Value:
    operands, axes = aligned([x, y], [op.left, op.right])
    # The gradient of each operand sums over the other's free axes, so those are masked too.
    return bounded(op(*(masked(z, 0) for z in operands)), [axes[label] for label in op.result])


@translate.register
def _least_squares(op: LeastSquares, a: Value, b: Value, tolerance: Value) -> Values:
    """Rows of zeros change no solution."""
    if has_symbols((a.shape[:-2], a.shape[-1], b.shape[-1])):
        return translate.dispatch(Primitive)(op, a, b, tolerance)  # type: ignore[return-value]
    labels = [*range(a.ndim - 1), None]
    (a, b), axes = aligned([a, b], [labels, labels])
    solution, values = bind(op, masked(a, 0), masked(b, 0), tolerance)
    count = Axis(symbolic.minimum(axes[a.ndim - 2].length, a.shape[-1]))
    return [solution, guarded(with_axis(values, values, values.ndim - 1, count))]


@translate.register
def _cumulative(op: Cumulative, x: Value) -> Value:
    running = op(masked(x, identity(op.op, x.dtype), [op.axis]))
    return guarded(bounded(running, axes_of(x)), [op.axis])


def _last_in_order(dtype: DType) -> Any:
    return {"f": np.nan, "c": complex(np.nan, np.nan)}.get(dtype.kind) or identity("minimum", dtype)


@translate.register
def _sort(op: Sort, x: Value) -> Value:
    x = packed(x, [op.axis])
    ordered = op(masked(x, _last_in_order(x.dtype), [op.axis]))
    return guarded(bounded(ordered, axes_of(x)), [op.axis])


@translate.register
def _search(op: Search, ordered: Value, x: Value) -> Value:
    places = op(masked(packed(ordered), _last_in_order(ordered.dtype)), data_of(x))
    return bounded(scalar.minimum(places, value(ordered.shape[0])), axes_of(x))


def _indexed(op: Gather | Scatter, x: Value, *others: Value) -> tuple[list[Value], list[Axis]]:
    """The operands, of which the indices point nowhere in their padding; and what they select."""
    count = len(others) - isinstance(op, Scatter)
    index, selection = op._labels(x.ndim, others[-1].ndim, count)
    own = [label if label in selection else None for label in range(x.ndim)]
    labels = [own, *[selection] * (len(others) - count), *[index] * count]
    given, axes = aligned([x, *others], labels)
    given[-count:] = [masked(own, -1) for own in given[-count:]]
    return given, [axes[label] for label in selection]


@translate.register
def _gather(op: Gather, *operands: Value) -> Value:
    given, axes = _indexed(op, *operands)
    return bounded(op(*map(data_of, given)), axes)


@translate.register
def _scatter(op: Scatter, x: Value, update: Value, *indices: Value) -> Value:
    repeated = defined_by(data_of(update), Broadcast)
    if repeated and repeated[1].type.size == 1 and update.shape == indices[0].shape:
        # One value suits the indices wherever they lie, so those need not be packed.
        axes = axes_of(indices[0])
        update = bounded(broadcast_to(repeated[1], tuple(axis.room for axis in axes)), axes)
    given, _ = _indexed(op, x, update, *indices)
    return bounded(op(*map(data_of, given)), axes_of(given[0]))
