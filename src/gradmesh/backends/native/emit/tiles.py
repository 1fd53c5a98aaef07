"""The innermost routines of every product: a tile in registers, and packing its operands."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple
from weakref import WeakKeyDictionary

from gradmesh.backends.native.llvm.writer import (
    INT32,
    POINTER,
    Function,
    Module,
    Register,
    Variable,
)
from gradmesh.backends.native.math.floats import fma
from gradmesh.backends.native.math.operations import convert
from gradmesh.backends.native.schedule.matmul_blocks import LINE_BYTES, sum_dtype
from gradmesh.backends.native.target import PAIR, current_target
from gradmesh.ir import BOOL, FLOAT32, INDEX, DType
from gradmesh.ir.types import BFLOAT16
from gradmesh.primitives.precision import working

# Shuffles are fast only within parts of a register that are this wide.
LANE_BYTES = 16
# A cursor's fractions are fine enough to spread a panel's lines over any number of tiles.
CURSOR_UNIT = 1 << 16
# Multiplying by this over a divisor, and shifting, divides the numbers of a panel's lines.
RECIPROCAL = 1 << 30

_written: WeakKeyDictionary[Module, dict[Any, str]] = WeakKeyDictionary()


def shared[**P](
    write: Callable[Concatenate[Module, P], str],
) -> Callable[Concatenate[Module, P], str]:
    """Write a function once for each module and set of arguments."""

    @functools.wraps(write)
    def name(module: Module, /, *args: P.args, **kwargs: P.kwargs) -> str:
        known, key = _written.setdefault(module, {}), (write, *args, *kwargs.items())
        if key not in known:
            known[key] = write(module, *args, **kwargs)
        return known[key]

    return name


def pieces(code: Function, total: int, size: int) -> Iterator[tuple[Any, int]]:
    """Emit a loop over the whole pieces, then the last one. Yields each start and size."""
    whole = total - total % size
    if whole:
        with code.count(0, whole, size) as start:
            yield start, size
    if whole < total:
        yield code.constant(whole), total - whole


class Ahead(NamedTuple):
    """Memory that a tile asks for while it computes, so that the next packing finds it cached.

    It is runs of `lines` lines, `step` bytes apart. A cursor counts lines in units of
    `1 / CURSOR_UNIT`, and moves by `rate` for each pair of terms.
    """

    lines: int
    step: int
    rate: int


def prefetch(address: Register, level: int = 1) -> None:
    """Ask for a line in the first or second cache. Any address is safe."""
    numbers = [address.code.constant(n, INT32) for n in (0, 4 - level, 1)]
    address.code.run("llvm.prefetch", address, *numbers)


def _add_pairs(x: Register, y: Register, total: Register) -> Register:
    code, halves = total.code, f"<{2 * total.lanes} x bfloat>"
    both = [code.emit(f"bitcast {own} to {halves}", PAIR, own.lanes).text for own in (x, y)]
    operands = ", ".join([str(total), *(f"{halves} {text}" for text in both)])
    name = current_target().pair_product
    return code.emit(f"call {total.type} @{name}({operands})", total.dtype, total.lanes)


@shared
def multiply_tile(
    module: Module,
    dtype: DType,
    rows: int,
    columns: int,
    restarts: bool,
    steps: tuple[int, int, int] | None = None,
    ahead: Ahead | None = None,
) -> str:
    """`c = a @ b`, or `c += a @ b`, for one tile that stays in registers.

    One that `restarts` adds `c` after its own terms, and not before them. With `steps`, those of
    `a` and `b` are constants and not arguments. With `ahead`, it takes a start and a cursor last.
    """
    code = Function(module, *[POINTER] * 3, INDEX)
    c, a, b, c_row = code.parameters
    a_row, a_step, b_step = steps or [code.parameter(INDEX) for _ in range(3)]
    depth, adds = code.parameter(INDEX), code.parameter(BOOL)
    width = current_target().lanes(dtype)
    masks = {start: code.first_lanes(columns - start, width) for start in range(0, columns, width)}
    wide, multiply_add = sum_dtype(dtype), _add_pairs if dtype == PAIR else fma
    sums = {(row, start): Variable(code, wide, width) for row in range(rows) for start in masks}

    def add_earlier() -> None:
        with code.when(adds):
            for (row, start), total in sums.items():
                before = c.at(c_row * row, dtype).at(start, dtype).load(wide, width, masks[start])
                total.set(before + total.get() if restarts else before)

    def add_term(k: Register) -> None:
        left, right = a.at(k * a_step, dtype), b.at(k * b_step, dtype)
        vectors = {s: right.at(s, dtype).load(dtype, width, mask) for s, mask in masks.items()}
        for row, offset in enumerate(offsets):
            factor = left.at(offset, dtype).load(dtype).splat(width)
            for start, vector in vectors.items():
                sums[row, start].set(multiply_add(factor, vector, sums[row, start].get()))

    for total in sums.values():
        total.set(0)
    if not restarts:
        add_earlier()
    offsets = [a_row * row for row in range(rows)]
    if ahead is None:
        with code.count(0, depth) as k:
            add_term(k)
    else:
        coming, cursor = code.parameter(POINTER), code.parameter(INDEX)
        for row in range(rows, 2 * rows):
            for start in range(
                LINE_BYTES - 1, columns * dtype.itemsize + LINE_BYTES - 1, LINE_BYTES
            ):
                prefetch(c.at(c_row * row, dtype).at(start))
        with code.when(depth > 1), code.count(0, depth >> 1) as pair:
            line = (cursor + pair * ahead.rate) >> CURSOR_UNIT.bit_length() - 1
            run = line * -(-RECIPROCAL // ahead.lines) >> RECIPROCAL.bit_length() - 1
            prefetch(
                coming.at(line * LINE_BYTES + run * (ahead.step - ahead.lines * LINE_BYTES)), 2
            )
            add_term(pair * 2)
            add_term(pair * 2 + 1)
        with code.when((depth & 1).equals(1)):
            add_term(depth - 1)
    if restarts:
        add_earlier()
    for (row, start), total in sums.items():
        c.at(c_row * row, dtype).at(start, dtype).store(total.get(), columns - start)
    return code.finish()


def load_wide(source: Register, stored: DType, count: int, lanes: int) -> Register:
    """A vector of the working dtype, with zeros after its first `count` elements."""
    return convert(
        source.load(stored, lanes, source.code.first_lanes(count, lanes)), working(stored)
    )


def copy_row(target: Register, source: Register, stored: DType, length: int) -> None:
    """Copy consecutive elements, and widen those of 16 bits."""
    dtype = working(stored)
    width = current_target().lanes(dtype)
    # A few vectors are not worth a loop.
    for first, size in pieces(target.code, length, 4 * width):
        into, out_of = target.at(first, dtype), source.at(first, stored)
        for start in range(0, size, width):
            vector = load_wide(out_of.at(start, stored), stored, size - start, width)
            into.at(start, dtype).store(vector, size - start)


def _joined(parts: Sequence[Register]) -> Register:
    while len(parts) > 1:
        picks = range(2 * parts[0].lanes)
        parts = [
            low.shuffle(picks, high) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def columns_of(parts: Sequence[Register]) -> list[Register]:
    """From a short vector of each row, as wide as `LANE_BYTES`, to a vector of each column."""
    short, width = parts[0].lanes, len(parts)
    vectors = [_joined(parts[row::short]) for row in range(short)]
    # Interleaving the two halves, log2(short) times, transposes each square.
    half = short // 2
    for _ in range(short.bit_length() - 1):
        vectors = [
            vectors[row].shuffle(
                [n - n % short + base + n % short // 2 + n % 2 * width for n in range(width)],
                vectors[row + half],
            )
            for row in range(half)
            for base in (0, half)
        ]
    return vectors


def load_columns(rows: Sequence[Register], stored: DType, count: int) -> list[Register]:
    """The first `count` elements of each row, at most `column_run`, as widened columns."""
    dtype = working(stored)
    short = LANE_BYTES // dtype.itemsize
    if stored == BFLOAT16 and count == 2 * short:
        # Pairs move as words, and each half of a word is the top of a float.
        words = columns_of([row.load(FLOAT32, short) for row in rows])
        pairs = [word.cast("bitcast", INT32) for word in words]
        return [x.cast("bitcast", dtype) for pair in pairs for x in (pair << 16, pair & -0x10000)]
    columns = []
    for start in range(0, count, short):
        parts = [load_wide(row.at(start, stored), stored, count - start, short) for row in rows]
        columns += columns_of(parts)
    return columns[:count]


def column_run(stored: DType) -> int:
    return LANE_BYTES // stored.itemsize


@shared
def transposer(module: Module, stored: DType, length: int) -> str:
    """Copy a vector's worth of rows of this length, so that each column becomes a widened vector.

    It takes the target, the source, their steps between rows, and the number of rows that exist.
    Those beyond repeat the last.
    """
    code = Function(module, POINTER, POINTER, *[INDEX] * 3)
    target, source, stride, step, count = code.parameters
    dtype = working(stored)
    rows = [
        source.at((count > row).select(row, count - 1) * step, stored)
        for row in range(current_target().lanes(dtype))
    ]
    for start, size in pieces(code, length, column_run(stored)):
        columns = load_columns([row.at(start, stored) for row in rows], stored, size)
        for number, column in enumerate(columns):
            target.at((start + number) * stride, dtype).store(column)
    return code.finish()
