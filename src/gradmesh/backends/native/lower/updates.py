"""Reading and writing boxes and ranges, in place wherever that is safe.

x[1:] = x[1:] + y          ->   in place, since each element reads only itself
x[1:-1] = x[2:] + x[:-2]   ->   into other memory, to which the two ends are copied
x[:n] = x[:n][::-1]        ->   through scratch memory, over n elements
"""

from collections.abc import Sequence
from dataclasses import replace

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Moved, Node
from gradmesh.backends.native.ir.statements import Kernel, Store
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower.domains import narrowed
from gradmesh.backends.native.lower.frame import Frame, copying
from gradmesh.backends.native.lower.overlap import reads_what_it_writes
from gradmesh.ir import Shape, Var
from gradmesh.primitives.arrays.boxes import DynamicUpdate

# Below this many elements, copying a whole array costs less than the code for each of its borders.
LEAST_RENEWED = 2048


def box_of(x: View, corner: Sequence[Affine], shape: Shape) -> View:
    """A box that is known to lie inside the array."""
    start = x.position(tuple(corner))
    buffer = Moved(x.buffer, start._replace(constant=0), x.dtype) if start.symbols else x.buffer
    return View(x.type.with_shape(shape), buffer, x.strides, start.constant)


def _add_in_place(frame: Frame, kernel: Kernel) -> None:
    if not reads_what_it_writes(kernel, frame.facts):
        return frame.add(kernel)
    first, second = [], []
    for store in kernel.stores:
        position, size = dense_like(store.position)
        scratch = frame.scratch(size * store.value.dtype.itemsize)
        first.append(Store(scratch, position, store.value))
        second.append(store._replace(value=Node("load", store.value.dtype, (), scratch, position)))
    frame.add(replace(kernel, stores=first))
    return frame.add(replace(kernel, stores=second))


def dense_like(position: Affine) -> tuple[Affine, int]:
    """A position with the same order of axes and no gaps, and the elements that it spans."""
    dense, size = Affine(), 1
    for axis, _ in sorted(position.terms, key=lambda term: abs(term[1])):
        dense, size = dense.plus(Affine.of(axis), size), size * axis.length
    return dense, size


def write_box(
    frame: Frame,
    result: Var,
    x: Tensor,
    update: Tensor,
    corner: Sequence[Affine],
    op: DynamicUpdate,
) -> Tensor:
    adds = op.mode == "add"

    def written(target: View) -> Kernel:
        box = box_of(target, corner, update.shape)
        strides = tuple(stride * op.steps.get(axis, 1) for axis, stride in enumerate(box.strides))
        box = View(box.type, box.buffer, strides, box.offset)
        new = tensors.mapped("add", box.type, [box, update]) if adds else update
        return narrowed(copying(new, box), frame.facts)

    is_fixed = all(start.is_constant for start in corner) and not update.is_ragged
    if is_fixed and not op.steps and 2 * update.size >= x.size >= LEAST_RENEWED:
        owned = frame.owned(x)
        if owned is None and not adds and not update.sources and result not in frame.final_values:
            # A gradient clears a box only to add to it, and both can happen in one pass.
            return tensors.overlaid(x, update, [start.constant for start in corner])
        if owned is None or reads_what_it_writes(written(owned), frame.facts):
            return _renewed(frame, result, x, update, [x.constant for x in corner], adds)
    target = frame.claim(x, result=result)
    _add_in_place(frame, written(target))
    return target


def _renewed(
    frame: Frame, result: Var, x: Tensor, update: Tensor, corner: Sequence[int], adds: bool
) -> View:
    """Write the box to other memory, and copy only what lies around it."""
    target = frame.place_to_update(result, x.type)

    def store(piece: Tensor, starts: Sequence[int]) -> None:
        frame.store(piece, box_of(target, list(map(Affine, starts)), piece.shape))

    old = tensors.cropped(x, corner, update.shape)
    store(tensors.mapped("add", old.type, [old, update]) if adds else update, corner)
    for axis, (start, size) in enumerate(zip(corner, update.shape, strict=True)):
        for low, high in ((0, start), (start + size, x.shape[axis])):
            starts = [*corner[:axis], low, *[0] * (len(corner) - axis - 1)]
            shape = (*update.shape[:axis], high - low, *x.shape[axis + 1 :])
            if low < high:
                store(tensors.cropped(x, starts, shape), starts)
    return target


def as_update(frame: Frame, new: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """The value in the memory of an operand, if it differs from that only within a range."""
    for x in operands:
        if x.type == new.type and (target := frame.owned(x)):
            kernel = narrowed(copying(new, target), frame.facts)
            if any(bound.symbols for bound in kernel.domain):
                frame.evict([target.buffer.root])
                _add_in_place(frame, kernel)
                return target
    return new
