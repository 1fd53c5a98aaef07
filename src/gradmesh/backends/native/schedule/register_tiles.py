"""Handling several rows of a reduction in each trip, so that they share their loads.

    Kernel(i < 100, k): y[i] add= a[i, k] * x[k]
    ->   Kernel(i < 25, k): y[4i] add= a[4i, k] * x[k]; ...; y[4i + 3] add= a[4i + 3, k] * x[k]

Where the rows add to one element, they are added to each other first. This is unroll-and-jam.
"""

from collections.abc import Sequence
from dataclasses import replace

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Axis, Node, Substitution
from gradmesh.backends.native.ir.folding import rebuilt, substituted
from gradmesh.backends.native.ir.statements import Kernel, Level, Store
from gradmesh.backends.native.schedule.loop_order import plan_loops, register_depth
from gradmesh.backends.native.target import current_target

# With less work than this, the longer code costs more to compile than it ever saves.
LEAST_TILED_WORK = 20_000
# Larger bodies have enough to do between their loads.
MOST_TILED_NODES = 24
# Heights in order of preference. Taller tiles read more rows at once than are prefetched.
HEIGHTS = (4, 5, 6, 3, 2)


def in_tiles(kernel: Kernel) -> list[Kernel]:
    """Kernels with planned loops that together do this one's work."""
    kernel.loops = plan_loops(kernel)
    stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
    is_plain = not (
        kernel.fixed_order or kernel.has_unknown_work or any(x.guards for x in kernel.nodes)
    )
    is_worth = (
        kernel.work * kernel.runs >= LEAST_TILED_WORK and len(kernel.nodes) <= MOST_TILED_NODES
    )
    if not (is_plain and is_worth and any(store.reduction for store in stores)):
        return [kernel]
    options = [(_saving(kernel, stores, x), x) for x in kernel.loops[:-1] if x.lanes == 1]
    saving, level = max(options[::-1], key=lambda option: option[0], default=(0, None))
    if not saving or level is None or not (height := _height(kernel, stores, level)):
        return [kernel]
    tiles, rest = divmod(level.length, height)
    parts = [(0, tiles, height), *[(tiles * height, 1, rest)] * bool(rest)]
    return [_tiled(kernel, stores, level, *part) for part in parts]


def _saving(kernel: Kernel, stores: Sequence[Store], level: Level) -> int:
    """The accesses in the innermost loop that neighbours along another loop could share."""
    if level.length < 4 or any(bound.mask & level.mask for bound in kernel.domain):
        return 0
    inner = kernel.loops[-1].mask
    loads = {
        (x.detail, x.position) for x in kernel.loads if x.axes & inner and not x.axes & level.mask
    }
    in_memory = [x for x in stores if register_depth(x, kernel.loops) == len(kernel.loops)]
    return len(loads) + 2 * sum(not x.position.step(level.axis) for x in in_memory)


def _height(kernel: Kernel, stores: Sequence[Store], level: Level) -> int:
    target, lanes = current_target(), max(x.lanes for x in kernel.loops)
    held = [
        x for x in stores if x.reduction and register_depth(x, kernel.loops) < len(kernel.loops)
    ]
    registers = sum(-(-lanes // target.lanes(x.value.dtype)) for x in held)
    # A second kernel for the last rows could not go on with the same sum.
    must_divide = not all(store.position.step(level.axis) for store in stores)
    for height in HEIGHTS:
        fits = height * registers <= target.vector_registers * 3 // 4 and height <= level.length
        if fits and not (must_divide and level.length % height):
            return height
    return 0


def _moved(stores: Sequence[Store], values: Substitution, mask: int) -> list[Store]:
    def change(node: Node, operands: list[Node]) -> Node:
        return substituted(node, operands, values) if node.axes & mask else node

    new = rebuilt([store.value for store in stores], change)
    return [x._replace(position=x.position.substituted(values), value=new[x.value]) for x in stores]


def _tiled(
    kernel: Kernel, stores: Sequence[Store], level: Level, start: int, tiles: int, height: int
) -> Kernel:
    axis, merged = (
        Axis(level.axis.number, tiles),
        [x for x in kernel.axes if 1 << x.number & level.mask],
    )
    rows = []
    for row in range(start, start + height):
        index = Affine(row).plus(Affine.of(axis), height * (tiles > 1))
        rows.append(
            _moved(stores, {x: index if x == level.axis else Affine() for x in merged}, level.mask)
        )
    new: list[Store] = []
    for store, copies in zip(stores, zip(*rows, strict=True), strict=True):
        if store.position.step(level.axis):
            new += copies
        else:
            new.append(
                store._replace(value=tensors.combined(store.reduction, [x.value for x in copies]))
            )
    own = [Level(axis, tiles, 1 << axis.number)] * (tiles > 1)
    loops = [y for x in kernel.loops for y in (own if x is level else [x])]
    axes = [*(x for x in kernel.axes if x not in merged), *[axis] * (tiles > 1)]
    return replace(kernel, axes=axes, stores=new, loops=loops, unstored=set())
