"""Choosing a kernel's loops: their order, which are merged, and which one fills the vectors.

y[i, j] = x[i, j] * 2 on [100, 30]   ->   one loop of 3,000 elements, 16 at a time
"""

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

from gradmesh.backends.native.ir.expressions import Affine, Axis, Guard
from gradmesh.backends.native.ir.statements import Kernel, Level, Store, indexed_axes, instructions
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL
from gradmesh.layout import Interval
from gradmesh.primitives.precision import real_dtype

# A kernel's body is repeated for each run of each loop, within about this many nodes in all.
CODE_BUDGET = 1500
# A transposing kernel works through its innermost loop in strips this wide.
STRIP = 64
# Rows are far apart if each lies in a cache line of its own.
FAR_ELEMENTS = 16
# Vectors must save two fifths of the instructions, in a kernel large enough for its code to count.
VECTOR_GAIN, TINY_KERNEL = 0.6, 10
# Up to this many nodes, two vectors of each value fit in the registers.
SMALL_KERNEL = 24
# A recurrence runs on this many rows at once, which hides its latency.
ORDERED_STRIP = 16
# Prefetching follows this many rows at once. More are read down their columns if they are in the
# second cache already; or if they are used this often, and fit in about a core's share of the last.
FEW_ROWS, LEAST_REUSE, MOST_ROWS, CACHED_BYTES = 8, 4, 4096, 1 << 23
# Rows that lie a multiple of this apart crowd into a few sets of a cache.
CROWDED_BYTES = 512


def plan_loops(kernel: Kernel) -> list[Level]:
    """The loops from outermost to innermost. One of them may have several lanes."""
    accesses = _accesses(kernel)
    levels = [Level(axis, axis.length, 1 << axis.number) for axis in kernel.axes]
    lanes = _lanes(kernel)
    if kernel.fixed_order:
        free = [level for level in levels if not level.mask & indexed_axes(kernel)]
        if kernel.serial:
            free = [level for level in free if level.axis.number > kernel.serial.number]
        vector = max(free[::-1], key=lambda level: min(level.length, 4), default=None)
        lanes = lanes if kernel.serial else current_target().vector_bytes // 4
    else:
        levels.sort(key=lambda level: -sum(abs(x.step(level.axis)) for x in accesses))
        return _free_loops(kernel, levels, accesses, lanes)
    if vector is None:
        return levels
    levels.remove(vector)
    return [*levels, _with_lanes(vector, lanes)]


def _accesses(kernel: Kernel) -> list[Affine]:
    stores = [s.position for s in kernel.stores if s.buffer not in kernel.unstored]
    loads = dict.fromkeys((x.detail, x.position, tuple(x.operands)) for x in kernel.loads)
    return [*(load[1] for load in loads), *stores]


def instructions_each(kernel: Kernel, loops: Sequence[Level]) -> float:
    """About how many instructions an element takes in these loops."""
    vector = next((level for level in loops if level.lanes > 1), loops[-1])
    return _cost(kernel, vector, _accesses(kernel), min(vector.lanes, _lanes(kernel)))


def _with_lanes(level: Level, lanes: int) -> Level:
    return level._replace(lanes=min(lanes, 1 << (level.length - 1).bit_length()))


def _free_loops(
    kernel: Kernel, levels: list[Level], accesses: Sequence[Affine], lanes: int
) -> list[Level]:
    """The loops of a kernel whose sums may take any order, given by falling stride."""
    ordered = [level for level in levels if level.axis == kernel.ordered]
    stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
    summed = [x for x in levels if not any(s.position.step(x.axis) for s in stores)]
    is_tile = not ordered and _stays_in_cache(kernel, summed)
    if is_tile:
        levels.sort(key=summed.__contains__)
    levels = _merged([level for level in levels if level not in ordered], kernel)
    if not levels:
        return ordered
    vector = min(levels[::-1], key=lambda level: _cost(kernel, level, accesses, lanes))
    levels.remove(vector)
    size = sum(instructions(node.op) for node in kernel.nodes) + len(kernel.stores)
    # A gather over a short run gains nothing from vectors, and its last one costs much.
    gathers = kernel.has_unknown_work and any(
        x.operands and x.axes & vector.mask for x in kernel.loads
    )
    if gathers or (
        size > TINY_KERNEL and _cost(kernel, vector, accesses, lanes) > VECTOR_GAIN * size
    ):
        # It mostly moves scattered elements, which vectors would only make more code for.
        return [*levels, *ordered, vector]
    inner = [x for x in levels if is_tile and any(x.mask & own.mask for own in summed)]
    named = sum(x.mask for x in inner)
    is_linked = any(x.mask & named and x.mask & vector.mask for x in kernel.domain)
    is_kept = all(store.position.step(vector.axis) for store in stores)
    is_small = len(kernel.nodes) <= SMALL_KERNEL
    if inner and is_kept and not is_linked:
        # The sums stay in registers. More of them hide each other's latency.
        outer = [level for level in levels if level not in inner]
        has_rows = any(not any(x.mask & level.mask for x in kernel.domain) for level in outer)
        width = 1 if not is_small else 2 if has_rows and not kernel.has_unknown_work else 4
        return [*outer, _with_lanes(vector, lanes * width), *inner]
    if ordered and levels and vector.length < ORDERED_STRIP:
        # So few elements could not hide a recurrence's latency.
        return [*levels[:-1], *ordered, levels[-1], _with_lanes(vector, lanes)]
    # Independent halves hide the latency of a running sum, and the loop's own cost.
    doubles = is_small and vector.length >= 32 * lanes
    return [*levels, *ordered, _with_lanes(vector, lanes * (1 + doubles))]


def _stays_in_cache(kernel: Kernel, summed: Sequence[Level]) -> bool:
    """Whether all the terms of a few results can be read before those of the next."""
    mask, elements = sum(x.mask for x in summed), math.prod(x.length for x in kernel.axes)
    loads = list({(x.detail, x.position): x for x in kernel.loads if x.axes & mask}.values())
    rows = [math.prod(x.length for x in summed if load.axes & x.mask) for load in loads]
    if sum(rows) <= FEW_ROWS:
        return bool(summed)
    spans = [load.position._replace(symbols=()).bounds() for load in loads]
    sizes = [high - low for low, high in spans]
    nbytes = sum(size * load.dtype.itemsize for size, load in zip(sizes, loads, strict=True))
    if elements >= LEAST_REUSE * max(sizes):
        return max(rows) <= MOST_ROWS and nbytes <= CACHED_BYTES
    steps = [
        abs(load.position.step(x.axis)) * load.dtype.itemsize for load in loads for x in summed
    ]
    is_crowded = any(step and not step % CROWDED_BYTES for step in steps)
    return nbytes <= current_target().second_cache_bytes and not is_crowded


def register_depth(store: Store, levels: Sequence[Level]) -> int:
    """From this depth on, loops do not move a reduction's position, so it stays in a register."""
    return max((n + 1 for n, x in enumerate(levels) if store.position.step(x.axis)), default=0)


def strip_width(kernel: Kernel) -> int:
    """How much of the innermost loop to run at a time for all the others, or 0 for all of it.

    Strips pay where vectors cross so many rows of an array that those leave the cache between uses.
    """
    levels = kernel.loops
    least = 2 * (ORDERED_STRIP if kernel.ordered else STRIP)
    if len(levels) < 2 or levels[-1].length <= least or any(s.reduction for s in kernel.stores):
        return 0
    accesses = [*(load.position for load in kernel.loads), *(s.position for s in kernel.stores)]
    if kernel.ordered:
        # A strip's rows, or its state, stay in the first cache through all the ordered trips.
        if any(abs(x.step(levels[-1].axis)) > 1 for x in accesses):
            return max(ORDERED_STRIP, levels[-1].lanes)
        return 2 * STRIP * (not any(x.step(kernel.ordered) for x in accesses))
    transposes = not indexed_axes(kernel) and any(
        abs(x.step(levels[-1].axis)) > FAR_ELEMENTS
        and any(abs(x.step(o.axis)) == 1 for o in levels[:-1])
        for x in accesses
    )
    return STRIP * transposes


def _lanes(kernel: Kernel) -> int:
    sizes = [real_dtype(x.dtype).itemsize for x in kernel.nodes if x.axes and x.dtype.kind in "fc"]
    sizes = sizes or [x.dtype.itemsize for x in kernel.loads if x.axes and x.dtype != BOOL]
    sizes = sizes or [x.dtype.itemsize for x in kernel.nodes if x.axes and x.dtype != BOOL]
    sizes = sizes or [store.value.dtype.itemsize for store in kernel.stores]
    return max(2, min(32, current_target().vector_bytes // min(sizes)))


def _merged(levels: Sequence[Level], kernel: Kernel) -> list[Level]:
    positions = {store.position for store in kernel.stores if store.buffer not in kernel.unstored}
    positions.update(node.position for node in kernel.nodes)
    positions.update(guard.position for node in kernel.nodes for guard in node.guards)
    bounded = functools.reduce(operator.or_, [bound.mask for bound in kernel.domain], 0)
    merged: list[Level] = []
    for level in levels:
        if (
            merged
            and not bounded & (merged[-1].mask | level.mask)
            and all(x.step(merged[-1].axis) == x.step(level.axis) * level.length for x in positions)
        ):
            outer = merged.pop()
            level = Level(level.axis, outer.length * level.length, outer.mask | level.mask)
        merged.append(level)
    return merged


def _cost(kernel: Kernel, level: Level, accesses: Sequence[Affine], lanes: int) -> float:
    """About how many instructions an element takes if vectors run along this loop."""
    work: float = sum(instructions(node.op) for node in kernel.nodes if node.axes & level.mask)
    work += sum(1.5 * lanes for x in accesses if abs(x.step(level.axis)) > 1)
    work += sum(
        2 * lanes for load in kernel.loads if load.operands and load.operands[0].axes & level.mask
    )
    folds = sum(
        12 for store in kernel.stores if store.reduction and not store.position.step(level.axis)
    )
    once = sum(instructions(x.op) for x in kernel.nodes if x.axes and not x.axes & level.mask)
    return (math.ceil(level.length / lanes) * (work + 1) + folds + once) / level.length


def runs(
    level: Level, guards: Sequence[Guard], ranges: Mapping[Axis, Interval], most: int
) -> list[Interval]:
    """Cut a loop, between vectors, into runs within which its guards rarely change.

    A stencil's interior then tests nothing. A last, partial vector is always a run of its own.
    """
    lanes, length = level.lanes, level.length
    edges = {0, length - length % lanes, length}
    cuts = set(edges)
    for guard in guards:
        step = guard.position.step(level.axis)
        if step and guard.decided(ranges) is None:
            low, high = guard.position.bounds({**ranges, level.axis: (0, 1)})
            if high - low == 1:
                for bound in (guard.start, guard.stop):
                    turn = -((low - bound) // step) if step > 0 else (low - bound) // -step + 1
                    cuts.update((turn - turn % lanes, turn + -turn % lanes))
    cuts = {cut for cut in cuts if 0 <= cut <= length}
    return list(itertools.pairwise(sorted(cuts if len(cuts) - 1 <= most else edges)))
