"""Choosing how arrays lie in memory, by the cost of the operations that touch them.

    Loop(j): s = x[:, j] @ r      ->   x is stored by columns, and so copied once before the loop
    Loop(t): path[t] = state      ->   path is stored by rows, although those are short

Arrays with one last length take one order, so that kernels between them never transpose.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradmesh.backends.native.ir.tensors import Order, short_axes
from gradmesh.ir import Equation, Program, Shape, Value
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate
from gradmesh.primitives.arrays.gather_scatter import Gather, Scatter
from gradmesh.primitives.arrays.movement import Broadcast, Reshape
from gradmesh.primitives.arrays.ranges import Shift
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.arrays.window import Concatenate, Window
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.in_place import updated_operands

# An element that is loaded on its own costs this many times as much as one of a vector.
SCATTERED = 4
# Runs shorter than the first fill no vector, and those shorter than the second leave lanes idle.
SHORT_RUN, LONG_RUN = 4, 16
# The estimate is rough, so another order must take at most this share of the time.
CLEAR_GAIN = 0.75
# A loop whose count is not known is taken to have this many trips.
TYPICAL_TRIPS = 32
# An input is copied to another order only up to this size, since that doubles its memory.
MOST_COPIED_BYTES = 1 << 27

type Costs = dict[Order, float]


def _innermost(shape: Shape, order: Order) -> int:
    before = len(shape) - len(short_axes(shape, order))
    return next((a for a in reversed(range(before)) if shape[a] > 1), len(shape) - 1)


def _of_part(shape: Shape, part: Shape, count: int) -> Costs:
    """Touching `count` elements, in boxes of some shape."""

    def slowness(run: int) -> float:
        return SCATTERED if run < SHORT_RUN else 1.5 if run < min(LONG_RUN, max(part)) else 1

    if math.prod(part) <= SHORT_RUN or (1 < part[-1] < shape[-1] and max(part[:-1]) > 1):
        # The loops around it may become a kernel, or it meets arrays of another last length.
        return _by_default(count)
    return {order: count * slowness(part[_innermost(shape, order)]) for order in Order}


def _by_default(count: int) -> Costs:
    return {order: count * (SCATTERED if order is Order.COLUMNS else 1) for order in Order}


def _at_edge(shape: Shape) -> Costs:
    """Copying from or to an array that is stored by rows."""
    return {order: SCATTERED * math.prod(shape) * bool(short_axes(shape, order)) for order in Order}


def _keeps_columns(equation: Equation) -> bool:
    """Whether it is a reshape that is a view in every order."""
    old, new = equation.operands[0].shape, equation.results[0].shape
    is_same = old[-1:] == new[-1:] or [n for n in old if n > 1] == [n for n in new if n > 1]
    return isinstance(equation.op, Reshape) and is_same


def _uses(equation: Equation) -> Iterator[tuple[Value, Costs]]:
    op, operands, results = equation.op, equation.operands, equation.results
    if not operands or not results or op.is_identity or op.bodies:
        return
    x, result = operands[0], results[0]
    if isinstance(op, DynamicSlice | DynamicUpdate | Shift | Window) and x.ndim > 1:
        part = operands[1].shape if isinstance(op, DynamicUpdate) else result.shape
        part = tuple(map(min, part, x.shape))
        yield x, _of_part(x.shape, part, math.prod(part))
    elif isinstance(op, Gather | Scatter) and x.ndim > 1:
        selected, *indices = (result, *operands[1:]) if isinstance(op, Gather) else operands[1:]
        picked = range(op.axis, op.axis + len(indices))
        part = tuple(1 if axis in picked else n for axis, n in enumerate(x.shape))
        yield x, _of_part(x.shape, part, selected.type.size)
    elif isinstance(op, Reduce) or op.is_elementwise:
        whole = x if isinstance(op, Reduce) else result
        # Otherwise the axes merge into one loop, in any order.
        is_uneven = any(1 < y.type.size < whole.type.size for y in (*operands, result))
        for y in (*operands, result) if is_uneven and whole.ndim > 1 else ():
            if y.shape == whole.shape:
                yield y, _of_part(y.shape, y.shape, y.type.size)
    elif not isinstance(op, Concatenate | Broadcast) and not _keeps_columns(equation):
        for y in (*operands, *results):
            yield y, _by_default(y.type.size)


class Reordering(NamedTuple):
    """Attributes:
    orders: For a last axis's length, the order of arrays that have it, if not the usual one.
    copied: The positions of the inputs that are first copied into such an order.
    """

    orders: Mapping[int, Order] = frozendict()
    copied: Sequence[int] = ()


def proposed_storage(program: Program) -> Reordering:
    """What the operations suggest. Loops may yet become kernels for which it is no better."""
    tally, orders = _Tally(), {}
    tally.add(program, 1, {x: position for position, x in enumerate(program.inputs)})
    for x in (x for x in (*program.inputs, *program.outputs) if x.ndim > 1):
        tally.by_length[x.shape[-1]].update(_at_edge(x.shape))
    for length in tally.in_loops:
        costs = tally.by_length[length]
        if costs[best := min(Order, key=costs.__getitem__)] < CLEAR_GAIN * costs[Order.USUAL]:
            orders[length] = best

    def repays_copy(position: int) -> bool:
        x, costs = program.inputs[position], tally.by_input[position]
        order = orders.get(x.shape[-1], Order.USUAL)
        gains = costs[order] + _at_edge(x.shape)[order] < CLEAR_GAIN * costs[Order.ROWS]
        return gains and x.type.nbytes <= MOST_COPIED_BYTES

    return Reordering(orders, tuple(filter(repays_copy, tally.by_input)))


class _Tally:
    def __init__(self) -> None:
        self.by_length: dict[int, Counter[Order]] = defaultdict(Counter)
        self.by_input: dict[int, Counter[Order]] = defaultdict(Counter)
        self.in_loops: set[int] = set()

    def add(self, program: Program, runs: int, given: Mapping[Value, int]) -> None:
        """`given` holds the values that lie in the memory of an input."""
        origins = dict(given)
        for equation in program.equations:
            op, operands = equation.op, equation.operands
            for x, costs in _uses(equation):
                if x.ndim > 1 and x.shape[-1] > 1:
                    weighted = {order: runs * cost for order, cost in costs.items()}
                    self.by_length[x.shape[-1]].update(weighted)
                    if runs > 1:
                        self.in_loops.add(x.shape[-1])
                    if runs > 1 and x in origins:
                        self.by_input[origins[x]].update(weighted)
            for body in op.bodies if isinstance(op, Loop | Switch) else ():
                pairs = zip(body.inputs, operands[isinstance(op, Switch) :], strict=True)
                trips = (op.trips or TYPICAL_TRIPS) if isinstance(op, Loop) else 1
                self.add(body, runs * trips, {x: origins[y] for x, y in pairs if y in origins})
            updated = [0] if op.is_identity else updated_operands(equation)
            for result, position in zip(equation.results, updated, strict=False):
                if position is not None and operands[position] in origins:
                    origins[result] = origins[operands[position]]
