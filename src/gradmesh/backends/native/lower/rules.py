"""How each straight-line primitive becomes tensors and statements.

A rule returns None for what it cannot do, which then runs through NumPy.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Buffer, Index, Node, operation
from gradmesh.backends.native.ir.folding import interval
from gradmesh.backends.native.ir.statements import (
    Kernel,
    OpenTape,
    Store,
    TapeEntry,
    instructions,
    roots,
)
from gradmesh.backends.native.ir.tensors import Formula, Tensor, View
from gradmesh.backends.native.lower import integers, updates
from gradmesh.backends.native.lower.domains import Anything, is_constant, restricted
from gradmesh.backends.native.lower.frame import MOST_UNROLLED, Frame, loops_over
from gradmesh.backends.native.lower.inlining import STORE_COST
from gradmesh.backends.native.math import operations
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import BOOL, ArrayType, Equation, Primitive, Shape, Var
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.elementwise import (
    SCALAR_OPS,
    Bitcast,
    CheckIndex,
    Convert,
    Elementwise,
)
from gradmesh.primitives.arrays.gather_scatter import Gather, Scatter
from gradmesh.primitives.arrays.movement import Broadcast, Flip, Iota, Reshape, Transpose
from gradmesh.primitives.arrays.ranges import OnlyWhere, Shift
from gradmesh.primitives.arrays.reduction import Reduce, identity
from gradmesh.primitives.arrays.window import Concatenate, Stride, Window
from gradmesh.primitives.control.tape import NewTape, ReadTape, WriteTape

# Joining more pieces than this in a formula would test too many guards for each element.
MOST_PIECES = 4
# From this many values on, a histogram is made in parts. A fixed number of them fixes its bits.
LEAST_BINNED, BIN_COPIES = 1 << 16, 16


@functools.singledispatch
def lower(op: Primitive, frame: Frame, result: Var, *operands: Any) -> Tensor | None:
    """The tensor for the one result of `op`."""
    return None


@functools.singledispatch
def lower_equation(
    op: Primitive, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    """The tensors for an operation that has several results, or needs its operands' types."""
    return None


@lower.register
def _elementwise(op: Elementwise, frame: Frame, result: Var, *operands: Tensor) -> Tensor | None:
    if op.name == "pow" and not operands[1].shape and is_constant(operands[1].at(()), 2):
        op, operands = scalar.multiply, (operands[0], operands[0])
    if not operations.is_supported(op.name, operands[-1].dtype):
        return None
    if op.name == "pow" and result.dtype.kind == "i":
        return _integer_power(op, frame, result, *operands)
    if positions := integers.integer_operation(frame, op.name, result.type, operands):
        return positions
    cost = instructions(op.name) * (6 if operands[-1].dtype.kind == "c" else 1)
    by_scalar = (
        op.name == "pow" and result.dtype.kind == "f" and operands[1].size == 1 < result.type.size
    )
    if op.selects and operands[0].is_ragged and not operands[0].cost:
        cost = 0
    new = tensors.mapped("pow by scalar" if by_scalar else op.name, result.type, operands, cost)
    may_keep = new.is_ragged and op.name in ("where", "add", "subtract")
    return updates.as_update(frame, new, operands) if may_keep else new


def _test(name: str, x: Tensor, number: int) -> Tensor:
    bound = tensors.filled(ArrayType((), x.dtype), number)
    operands = [bound, x] if name == "greater" else [x, bound]
    return tensors.mapped("less", ArrayType(x.shape, BOOL), operands)


def checked(
    frame: Frame, op: Primitive, operands: Sequence[Tensor], result: Tensor, bad: Tensor
) -> Tensor:
    """The result, unless any element is `bad`. Then NumPy runs the operation, and raises."""
    failed = frame.allocate(ArrayType((), BOOL))
    reduce_into(frame, "maximum", bad, range(len(bad.shape)), failed)
    # Declaring that the call writes the result keeps every use of that after the check.
    own = result if isinstance(result, View) else frame.copy(result)
    frame.call_host(op, operands, [own], condition=failed)
    return own


def _integer_power(op: Elementwise, frame: Frame, result: Var, x: Tensor, y: Tensor) -> Tensor:
    if not y.shape and (exponent := y.at(())).op == "constant" and exponent.detail >= 0:
        return tensors.mapped("pow", result.type, [x, y], cost=7)
    x, y = frame.view(x), frame.view(y)
    return checked(
        frame, op, [x, y], tensors.mapped("pow", result.type, [x, y]), _test("less", y, 0)
    )


@lower.register
def _convert(op: Convert, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    # Rounding to 16 bits takes several instructions.
    return tensors.mapped("convert", result.type, [x], cost=5 if result.dtype in HALVES else 1)


@lower.register
def _bitcast(op: Bitcast, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.mapped(f"as {op.dtype}", result.type, [x], cost=0)


@lower.register
def _check_index(op: CheckIndex, frame: Frame, result: Var, x: Tensor) -> Tensor:
    if not x.shape:
        return integers.checked_position(frame, op, x)
    low, high = interval(x.at(tensors.any_index(x.shape)))
    if low >= 0 and high - 1 <= op.length - op.size:
        return x
    x = frame.computed(x) if x.cost > STORE_COST else x
    wrapped = tensors.mapped("add", x.type, [x, tensors.filled(ArrayType((), x.dtype), op.length)])
    wrapped = tensors.mapped("where", x.type, [_test("less", x, 0), wrapped, x])
    outside = [_test("less", wrapped, 0), _test("greater", wrapped, op.length - op.size)]
    is_bad = tensors.mapped("bitwise_or", outside[0].type, outside)
    if is_constant(is_bad.at(tensors.any_index(x.shape)), False):
        return wrapped
    failed = frame.allocate(ArrayType((), BOOL))
    reduce_into(frame, "maximum", is_bad, range(len(x.shape)), failed)
    integers.require(frame, operation("bitwise_invert", failed.at(())), op, [x], x.type)
    return wrapped


@lower.register
def _iota(op: Iota, frame: Frame, result: Var) -> Tensor:
    return tensors.counting(op.length, op.start)


@lower.register
def _broadcast(op: Broadcast, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.broadcast(x, op.shape)


@lower.register
def _transpose(op: Transpose, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.transposed(x, op.order)


@lower.register
def _flip(op: Flip, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.stepped(x, op.axis, x.shape[op.axis] - 1, -1, x.shape)


@lower.register
def _stride(op: Stride, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.stepped(x, op.axis, 0, op.step, result.shape)


@lower.register
def _reshape(op: Reshape, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    moved = tensors.reshaped(x, op.shape)
    return moved or tensors.reshaped(frame.copy(x, row_major(x.shape)), op.shape)


@lower.register
def _window(op: Window, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return tensors.windowed(x, op.spans)


def part(x: View, axis: int, start: int, size: int) -> View:
    type = ArrayType((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    return View(type, x.buffer, x.strides, x.offset + start * x.strides[axis])


@lower.register
def _concatenate(op: Concatenate, frame: Frame, result: Var, *pieces: Tensor) -> Tensor:
    if len(pieces) <= (
        MOST_UNROLLED if op.axis in tensors.short_axes(result.shape) else MOST_PIECES
    ):
        return tensors.joined(pieces, op.axis, result.shape)
    whole = frame.place_for(result)
    for piece, (start, stop) in zip(pieces, op.intervals([x.type for x in pieces]), strict=True):
        frame.store(piece, part(whole, op.axis, start, stop - start))
    return whole


def reduce_into(
    frame: Frame,
    op: str,
    x: Tensor,
    reduced: Sequence[int],
    target: View,
    fixed_order: bool = False,
) -> View:
    if not x.size:
        return frame.store(tensors.filled(target.type, identity(op, x.dtype)), target)
    axes, indices = loops_over(x.shape)
    terms: dict[Affine, list[Node]] = {}
    for index in indices:
        kept = tuple(position for axis, position in enumerate(index) if axis not in reduced)
        terms.setdefault(target.position(kept), []).append(x.at(index))
    stores = [
        Store(
            target.buffer,
            position,
            tensors.combined(op, own),
            op * (len(position.terms) < len(axes)),
        )
        for position, own in terms.items()
    ]
    frame.add(Kernel(axes, stores, fixed_order and x.dtype.kind in "fc"))
    return target


@lower.register
def reduction(op: Reduce, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    if not operations.is_supported(op.op, x.dtype):
        return None
    lengths: Shape = tuple(x.shape[axis] for axis in op.axes)
    count = math.prod(lengths)
    is_short = set(op.axes) <= set(tensors.short_axes(x.shape)) and count <= MOST_UNROLLED
    if not count or (count > 4 and not is_short):
        return reduce_into(frame, op.op, x, op.axes, frame.place_for(result), op.replicated)

    def element(index: Index) -> Node:
        terms = []
        for positions in itertools.product(*map(range, lengths)):
            whole = list(index)
            for axis, position in zip(op.axes, positions, strict=True):
                whole.insert(axis, Affine(position))
            terms.append(x.at(tuple(whole)))
        return tensors.combined(op.op, terms)

    return Formula(result.shape, x.dtype, element, [x], count * (x.cost + 1))


@lower.register
def _cumulative(op: Cumulative, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    if x.shape[op.axis] == 1 or not operations.is_supported(op.op, x.dtype):
        return x if x.shape[op.axis] == 1 else None
    if x.cost > STORE_COST and math.prod(x.shape[op.axis + 1 :]) == 1:
        # The running total takes one element at a time, so vectors compute the terms first.
        x = frame.computed(x)
    whole = frame.destinations.pop(result, None) or frame.allocate(result.type, row_major(x.shape))
    start, step = (x.shape[op.axis] - 1, -1) if op.reverse else (0, 1)
    x, target = (tensors.stepped(own, op.axis, start, step, x.shape) for own in (x, whole))
    assert isinstance(target, View)
    axes, (index,) = loops_over(x.shape, unroll=False)
    ((serial, _),) = index[op.axis].terms
    store = Store(target.buffer, target.position(index), x.at(index), op.op)
    frame.add(Kernel(axes, [store], fixed_order=True, serial=serial))
    return whole


@lower.register
def _gather(op: Gather, frame: Frame, result: Var, x: Tensor, *indices: Tensor) -> Tensor:
    return tensors.gathered(op, frame.view(x), indices, result.shape)


@lower.register
def _shift(op: Shift, frame: Frame, result: Var, x: Tensor, offset: Tensor) -> Tensor:
    return tensors.shifted(x, op.axis, integers.offset_of(frame, offset), result.shape)


@lower.register
def _only_where(op: OnlyWhere, frame: Frame, result: Var, x: Tensor, holds: Tensor) -> Tensor:
    elsewhere = tensors.filled(ArrayType((), x.dtype), Anything())
    return tensors.mapped("where", result.type, [holds, x, elsewhere], cost=0)


@lower.register
def _scatter(
    op: Scatter, frame: Frame, result: Var, x: Tensor, values: Tensor, *indices: Tensor
) -> Tensor | None:
    if op.mode == "add" and not operations.is_supported("add", x.dtype):
        return None
    is_crowded = values.size >= max(LEAST_BINNED, 8 * BIN_COPIES * x.size)
    if (
        frame.may_reorder
        and op == Scatter(0, 0, "add")
        and is_crowded
        and values.shape[0] > BIN_COPIES
    ):
        return _add_to_bins(op, frame, x, values, indices)
    values, *positions = (frame.detached(other, _memory(x)) for other in (values, *indices))
    target = frame.claim(x, result=result)
    axes, (index,) = loops_over(values.shape, unroll=False)
    static, dynamic = tensors.indexed(op, target, positions, index)
    reduction = "add" * (op.mode == "add")
    store = Store(target.buffer, target.position(static), values.at(index), reduction, dynamic)
    frame.add(Kernel(axes, [store], fixed_order=True))
    return target


def _add_to_bins(
    op: Scatter, frame: Frame, x: Tensor, values: Tensor, indices: Sequence[Tensor]
) -> Tensor:
    """Add runs of many values to copies of a small array, which the cores can divide."""
    type, length = x.type.with_shape((BIN_COPIES, *x.shape)), -(-values.shape[0] // BIN_COPIES)
    copies = frame.copy(tensors.filled(type, 0), row_major(type.shape))
    axes, ((run, first, *rest),) = loops_over((BIN_COPIES, length, *values.shape[1:]), unroll=False)
    index = (first.plus(run, length), *rest)
    one = View(x.type, copies.buffer, copies.strides[1:])
    static, dynamic = tensors.indexed(op, one, indices, index)
    exists = Affine(values.shape[0] - 1).minus(index[0])
    store = Store(copies.buffer, copies.position((run, *static)), values.at(index), "add", dynamic)
    bounds = (exists,) * (exists.bounds()[0] < 0)
    frame.add(restricted(Kernel(axes, [store], fixed_order=True), bounds, frame.facts))
    total = reduce_into(frame, "add", copies, [0], frame.allocate(x.type))
    return tensors.mapped("add", x.type, [x, total])


def _memory(x: Tensor) -> frozenset[Buffer]:
    """What an update in place might overwrite."""
    return x.sources if isinstance(x, View) else frozenset()


def _corner(frame: Frame, ndim: int, axes: Sequence[int], starts: Sequence[Tensor]) -> list[Affine]:
    moving = dict(zip(axes, starts, strict=True))
    return [
        integers.position_of(frame, moving[a]) if a in moving else Affine() for a in range(ndim)
    ]


@lower.register
def _dynamic_slice(
    op: DynamicSlice, frame: Frame, result: Var, x: Tensor, *starts: Tensor
) -> Tensor:
    corner = _corner(frame, len(x.shape), op.axes, starts)
    if isinstance(x, View):
        return updates.box_of(x, corner, result.shape)
    return x.moved(result.shape, lambda index: tuple(map(Affine.plus, index, corner)))


def _write(frame: Frame, update: Tensor, target: View, mode: str) -> None:
    frame.store(
        tensors.mapped("add", target.type, [target, update]) if mode == "add" else update, target
    )


@lower.register
def _dynamic_update(
    op: DynamicUpdate, frame: Frame, result: Var, x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor | None:
    if op.mode == "add" and not operations.is_supported("add", x.dtype):
        return None
    corner = _corner(frame, len(x.shape), op.axes, starts)
    return updates.write_box(frame, result, x, update, corner, op)


@lower.register
def _new_tape(op: NewTape, frame: Frame, result: Var) -> Tensor:
    handle = frame.place_for(result)
    family = op.type.tape
    assert family
    frame.add(OpenTape(op, handle, family.spills, writes=roots([handle, frame.tapes[family]])))
    return handle


def _entry(frame: Frame, tape: ArrayType, handle: Tensor, position: Tensor, fresh: bool) -> View:
    handle, position = frame.view(handle), frame.view(position)
    pointer = Buffer(root=frame.tapes[tape.tape])
    reads, writes = roots([handle, position]), roots([pointer])
    entry = TapeEntry(pointer, handle, position, tape.nbytes, fresh, reads=reads, writes=writes)
    frame.add(entry, early=True)
    return View(ArrayType(tape.shape, tape.dtype), pointer)


@lower.register
def _write_tape(
    op: WriteTape, frame: Frame, result: Var, handle: Tensor, entry: Tensor, position: Tensor
) -> Tensor:
    target = _entry(frame, result.type, handle, position, op.mode == "fresh")
    if op.mode == "add" and not operations.is_supported("add", entry.dtype):
        frame.call_host(SCALAR_OPS["add"], [target, entry], [target])
    else:
        _write(frame, entry, target, op.mode)
    return handle


@lower_equation.register
def _read_tape(
    op: ReadTape, frame: Frame, equation: Equation, given: Sequence[Tensor]
) -> list[View]:
    return [_entry(frame, equation.operands[0].type, given[0], given[1], fresh=False)]
