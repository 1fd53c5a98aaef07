"""Fitting a matrix product to the registers and caches (Goto and van de Geijn, 2008)."""

from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.target import PAIR, current_target
from gradmesh.ir import FLOAT32, DType
from gradmesh.primitives.linalg.dot import WIDE_PRODUCT
from gradmesh.primitives.long_sums import SUM_BLOCK, is_long
from gradmesh.primitives.precision import working

# Deeper tiles gain nothing, since loading and storing one is then a hundredth of its work.
MOST_DEPTH = 384
# Rows this far apart crowd into a few cache sets, so reading them many times repays a copy.
FAR_BYTES = 1024
LINE_BYTES = 64
# Memory gives its full speed only to runs about this long.
RUN_BYTES = 512
# With up to this many tiles for each panel, a product mostly waits for memory.
FEW_TILES = 8


def sum_dtype(operand: DType) -> DType:
    return FLOAT32 if operand == PAIR else working(operand)


def _even(total: int, most: int) -> int:
    """The piece size that cuts `total` most evenly into the fewest pieces."""
    return -(-total // -(-total // most))


class Blocking:
    """The sizes of a product's tiles and blocks, and which operands are copied into tile order.

    Attributes:
        rows, columns: The size of a tile.
        height, depth: The size of a block of the left operand.
        group: The columns of the right operand that are packed at once.
        streams: Whether the right operand is too large to be in the cache.
        pitch: The elements that a packed row of the left operand takes.
    """

    def __init__(self, left: View, right: View) -> None:
        dtype = working(left.dtype)
        (m, k), n, size = left.shape[-2:], right.shape[-1], dtype.itemsize
        target = current_target()
        registers, width = target.vector_registers, target.lanes(dtype)
        # A panel of the right operand stays in the first cache, and a block of the left in the
        # second. An only panel may spill into the second, so that the left streams row by row.
        panel_bytes, left_bytes = target.first_cache_bytes * 5 // 6, target.second_cache_bytes // 2
        only_panel_bytes = target.second_cache_bytes * 3 // 10
        vectors = _even(-(-n // width), 4 if registers > 16 else 2)
        self.columns = vectors * width
        self.rows = _even(m, min(8 if vectors > 1 else 12, (registers - 2) // vectors - 1))
        deepest = min(MOST_DEPTH, panel_bytes // (self.columns * size))
        deepest = only_panel_bytes // (self.columns * size) if n <= self.columns else deepest
        self.is_long = is_long(k, sum_dtype(dtype))
        if m <= 2 * self.rows and right.strides[-2] == 1:
            # Memory is the limit, and is fastest if each column is read whole.
            deepest = only_panel_bytes // (self.columns * size)
        self.depth = max(1, deepest // SUM_BLOCK) * SUM_BLOCK if self.is_long else _even(k, deepest)
        tiles = _even(-(-m // self.rows), max(1, left_bytes // (size * self.depth * self.rows)))
        self.height = tiles * self.rows

        is_wide = n > WIDE_PRODUCT and self.columns.bit_count() == 1
        self.streams = is_wide and k * n * right.dtype.itemsize > left_bytes
        far = abs(right.strides[-2]) * size >= FAR_BYTES and m > 3 * self.rows
        self.packs_right = right.strides[-1] != 1 or far or self.streams or right.dtype != dtype
        self.group = self.columns
        if self.streams and right.strides[-1] == 1:
            # Few rows leave room for more panels, and give memory less time.
            run = RUN_BYTES if tiles <= FEW_TILES else 2 * LINE_BYTES
            self.group = max(self.columns, run // right.dtype.itemsize)
        self.right_bytes = self.packs_right * (self.depth | 1) * self.group * size

        row_step, term_step = left.strides[-2:]
        if row_step == 1:
            repays = abs(term_step) * size >= FAR_BYTES and n > 2 * self.columns
        else:
            repays = term_step == 1 and self.streams and k > self.depth
        self.packs_left = repays or left.dtype != dtype
        line = LINE_BYTES // size
        self.pitch = (-(-(self.depth + width) // line) | 1) * line
        self.scratch_bytes = self.right_bytes + self.packs_left * self.height * self.pitch * size
