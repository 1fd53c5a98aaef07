"""bfloat16 operands for a processor that multiplies them in pairs, and adds both to a float32.

    bfloat16[m, k] @ bfloat16[k, n]   ->   words[m, k / 2] @ words[k / 2, n]

A word holds two neighbouring terms, and is packed as any element of 32 bits is.
"""

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.target import PAIR, current_target
from gradmesh.ir import FLOAT32, ArrayType
from gradmesh.ir.types import BFLOAT16
from gradmesh.primitives.arrays.window import Span

# With fewer rows or columns, a product mostly waits for memory, and cannot repay a copy.
LEAST_SIDE = 64


def in_pairs(frame: Frame, a: View, b: View) -> tuple[View, View]:
    """The operands as words, where that pays. Strides have no say, so replicas agree."""
    is_large = min(a.shape[-2], b.shape[-1]) >= LEAST_SIDE
    if a.dtype == b.dtype == BFLOAT16 and is_large and current_target().pair_product:
        return _words(frame, a, len(a.shape) - 1), _words(frame, b, len(b.shape) - 2)
    return a, b


def _words(frame: Frame, x: View, axis: int) -> View:
    shape = (*x.shape[:axis], -(-x.shape[axis] // 2), *x.shape[axis + 1 :])
    others = [stride for own, stride in enumerate(x.strides) if own != axis]
    if x.strides[axis] == 1 and not any(n % 2 for n in (x.shape[axis], x.offset, *others)):
        strides = tuple(1 if own == axis else stride // 2 for own, stride in enumerate(x.strides))
        return View(ArrayType(shape, PAIR), x.buffer, strides, x.offset // 2)
    spans = [Span(0, n, 0, n + n % 2 * (own == axis)) for own, n in enumerate(x.shape)]
    even, type = tensors.windowed(x, spans), ArrayType(shape, PAIR)
    halves = (tensors.stepped(even, axis, first, 2, shape) for first in (0, 1))
    floats = (tensors.mapped("convert", ArrayType(shape, FLOAT32), [own]) for own in halves)
    first, second = (tensors.mapped(f"as {PAIR}", type, [own]) for own in floats)
    low = tensors.mapped("bitwise_right_shift", type, [first, tensors.filled(type, 16)])
    *batch, rows, columns = range(len(shape))
    order = [*batch, columns, rows] if x.strides[-2] == 1 else [*batch, rows, columns]
    words = tensors.mapped("bitwise_or", type, [low, second])
    return frame.copy(words, tensors.ordered_strides(shape, order))
