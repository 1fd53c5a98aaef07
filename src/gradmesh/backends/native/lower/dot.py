"""Lowering a `Dot` to batches of matrix products, in the orientation that needs least work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Index
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import ragged_products as ragged, rules
from gradmesh.backends.native.lower.contractions import add_product, add_symmetric
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.operands import widened
from gradmesh.backends.native.lower.pairs import in_pairs
from gradmesh.backends.native.target import current_target
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import FLOAT32, FLOAT64, ArrayType, Var
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.linalg.dot import WIDE_PRODUCT, Dot, Labels
from gradmesh.primitives.long_sums import SUM_BLOCK, is_long

# The blocks of a long sum form a chain of their own, which this many terms keep short.
PIECE = 128 * SUM_BLOCK
# Equal pieces in multiples of this divide evenly among a few cores, whose number must not matter.
EVEN_PIECES = 4
# A loop keeps a transposed copy of an operand up to this size. A larger one comes from memory on
# each trip, and packing it meanwhile costs little.
HOISTED_BYTES = 1 << 20
# Up to this many terms in one complex product, a kernel beats a call to BLAS through Python.
SMALL_COMPLEX = 4096


class _Operand:
    def __init__(self, tensor: Tensor, labels: Labels) -> None:
        self.tensor = tensor
        self.labels = labels

    def axes(self, labels: Sequence[int]) -> list[int]:
        return [self.labels.index(label) for label in labels]

    def matrices(self, batch: Labels, rows: Labels, columns: Labels) -> View | None:
        """A view with the batch axes, then one for all rows and one for all columns."""
        x = self.tensor
        if not isinstance(x, View):
            return None
        axes = [x.merged(self.axes(group)) for group in (*zip(batch), rows, columns)]
        if None in axes:
            return None
        shape, strides = zip(*filter(None, axes), strict=True)
        return View(ArrayType(shape, x.dtype), x.buffer, strides, x.offset)

    def copied(self, frame: Frame, batch: Labels, rows: Labels, columns: Labels) -> View:
        x, order = self.tensor, self.axes([*batch, *rows, *columns])
        copy = _Operand(frame.copy(x, tensors.ordered_strides(x.shape, order)), self.labels)
        matrices = copy.matrices(batch, rows, columns)
        assert matrices is not None
        return matrices


@rules.lower.register
def _dot(op: Dot, frame: Frame, result: Var, x: Tensor, y: Tensor) -> Tensor | None:
    rows, lengths = op.roles.rows, op.lengths(x.shape, y.shape)
    _, m, k, n = (ArrayType(tuple(lengths[a] for a in g), x.dtype).size for g in op.roles)
    if x.dtype.kind == "c" and min(m, k, n) > 2 and m * k * n > SMALL_COMPLEX:
        return None
    if result.dtype not in (FLOAT32, FLOAT64) or min(m, n) <= 1 or k <= 2:
        # An operand whose elements are each read once is computed where it is read.
        x, y = (
            frame.computed(z) if z.cost and reads > 1 else z
            for z, reads in ((widened(x), n), (widened(y), m))
        )
        return _as_reduction(op, frame, result, x, y)
    used = ragged.used_lengths(frame, x, op.left) | ragged.used_lengths(frame, y, op.right)
    x, y = frame.view(x), frame.view(y)
    if outer := ragged.outer_labels(rows, used, lengths):
        op, y = replace(op, right=outer + op.right), ragged.repeated(y, [lengths[a] for a in outer])
    return ragged.zero_beyond(_as_products(op, frame, result, x, y, used), op.result, used)


def _as_products(
    op: Dot, frame: Frame, result: Var, x: Tensor, y: Tensor, used: Mapping[int, Affine]
) -> Tensor:
    batch, rows, inner, columns = op.roles
    lengths = op.lengths(x.shape, y.shape)
    _, m, k, n = (math.prod(lengths[label] for label in group) for group in op.roles)
    left, right = _Operand(x, op.left), _Operand(y, op.right)
    destination = frame.destinations.get(result)
    output = _Operand(destination or View(result.type, frame.effects), op.result)

    def cost(
        left: _Operand, right: _Operand, rows: Labels, columns: Labels, m: int, n: int
    ) -> float:
        """Instructions for one matrix of the batch, if vectors run along `columns`."""
        lanes = current_target().lanes(result.dtype)
        b, c = right.matrices(batch, inner, columns), output.matrices(batch, rows, columns)
        packs = (b is None or b.strides[-1] != 1) and _loop_outside(frame, right.tensor) is None
        # A reader of a transposed result pays for each element.
        transposes = c is None or c.strides[-1] != 1
        # Only the right operand is fetched ahead, and only that of a wide product.
        is_wide, cached = n > WIDE_PRODUCT, current_target().second_cache_bytes
        waits = sum(
            z.size for z in (left.tensor, right.tensor)[: 2 - is_wide] if z.type.nbytes > cached
        )
        waits //= math.prod(lengths[label] for label in batch) or 1
        moves = (packs * k * n * 5 + waits * 10) / lanes
        return m * k * -(-n // lanes) + moves + transposes * m * n * 3

    if cost(right, left, columns, rows, n, m) < cost(left, right, rows, columns, m, n):
        left, right, rows, columns = right, left, columns, rows
    a = left.matrices(batch, rows, inner)
    if a is None or (a.dtype != result.dtype and 1 not in a.strides[-2:]):
        a = left.copied(frame, batch, rows, inner)
    b = right.matrices(batch, inner, columns)
    if b is None or b.strides[-1] != 1:
        outside = _loop_outside(frame, right.tensor)
        if b is None or outside or b.strides[-2] != 1:
            b = right.copied(outside or frame, batch, inner, columns)
    c = output.matrices(batch, rows, columns)
    if c is not None and c.strides[-1] == 1:
        output.tensor = frame.place_for(result)
    else:
        order = output.axes([*batch, *rows, *columns])
        output.tensor = frame.allocate(result.type, tensors.ordered_strides(result.shape, order))
    c = output.matrices(batch, rows, columns)
    assert c is not None
    limits = tuple(ragged.limit_of(group, used, lengths) for group in (rows, inner, columns))
    a, b = (a, b) if limits[1] else in_pairs(frame, a, b)
    if is_long(k, c.dtype) and a.shape[-1] > PIECE:
        _in_pieces(frame, a, b, c)
    elif any(limits) or not add_symmetric(frame, a, b, c):
        add_product(frame, a, b, c, limits)
    return output.tensor


def _in_pieces(frame: Frame, a: View, b: View, c: View) -> None:
    """Cut the inner axis into a batch of products, and sum their results."""
    terms = a.shape[-1]
    least = EVEN_PIECES * -(-terms // (EVEN_PIECES * PIECE))
    piece = max(1, terms // (least * SUM_BLOCK)) * SUM_BLOCK
    whole, rest = divmod(terms, piece)
    type = c.type.with_shape((whole + bool(rest), *c.shape))
    partial = frame.allocate(type, row_major(type.shape))

    def pieces(x: View, axis: int, first: int, count: int, length: int) -> View:
        shape, stride = [count, *x.shape], piece * x.strides[axis]
        shape[axis] = length
        strides = (stride, *x.strides)
        return View(x.type.with_shape(tuple(shape)), x.buffer, strides, x.offset + first * stride)

    for run in [(0, whole, piece), (whole, 1, rest)][: 1 + bool(rest)]:
        results = rules.part(partial, 0, *run[:2])
        add_product(frame, pieces(a, -1, *run), pieces(b, -2, *run), results)
    rules.reduce_into(frame, "add", partial, [0], c, fixed_order=True)


def _loop_outside(frame: Frame, x: Tensor) -> Frame | None:
    """The frame in which a copy of `x` could be made once, for all the trips of a loop."""
    is_small = x.dtype not in HALVES and x.type.nbytes <= HOISTED_BYTES
    return frame.invariant.get(x.buffer) if isinstance(x, View) and is_small else None


def _as_reduction(op: Dot, frame: Frame, result: Var, x: Tensor, y: Tensor) -> Tensor | None:
    lengths = op.lengths(x.shape, y.shape)
    # The larger operand's order is the one that the loops should follow.
    first = op.left if x.size >= y.size else op.right
    summed = [label for label in op.roles.inner if first and first[0] == label]
    labels = [*summed, *op.result, *(label for label in op.roles.inner if label not in summed)]
    shape = tuple(lengths[label] for label in labels)

    def spread(operand: Tensor, own: Labels) -> Tensor:
        def locate(index: Index) -> Index:
            return tuple(index[labels.index(label)] for label in own)

        return operand.moved(shape, locate)

    factors = [spread(x, op.left), spread(y, op.right)]
    terms = tensors.mapped("multiply", ArrayType(shape, x.dtype), factors)
    axes = tuple(sorted(map(labels.index, op.roles.inner)))
    return rules.reduction(Reduce("add", axes, op.replicated), frame, result, terms)
