"""The checked mode's verifier of planned statements."""

import itertools
import math

from gradmesh.backends.native.ir.expressions import Affine, Buffer
from gradmesh.backends.native.ir.statements import (
    Block,
    Job,
    Kernel,
    Parallel,
    Product,
    Tasks,
    colliding_axes,
)
from gradmesh.ir import DType
from gradmesh.ir.verify import require


def verify_block(block: Block) -> None:
    for statement in block.walk():
        for part in statement.parts if isinstance(statement, Parallel) else [statement]:
            if isinstance(part, Kernel):
                _verify_kernel(part)
        if isinstance(statement, Parallel):
            require(len(statement.parts) <= statement.team, "there are more parts than threads")
            if isinstance(statement.parts[0], Job):
                verify_block(statement.parts[0].block)
            elif isinstance(statement.parts[0], Tasks):
                _verify_tasks([part for part in statement.parts if isinstance(part, Tasks)])
            else:
                (_verify_ranges if statement.split else _verify_products)(statement)


def _verify_tasks(parts: list[Tasks]) -> None:
    starts, stops = zip(*(part.range for part in parts), strict=True)
    require((*starts, parts[0].recipe.tasks) == (0, *stops), "the parts miss or repeat a task")


def _verify_kernel(kernel: Kernel) -> None:
    masks = [level.mask for level in kernel.loops]
    vector = next((n for n, level in enumerate(kernel.loops) if level.lanes > 1), len(masks))
    for bound in kernel.domain:
        named = [n for n, mask in enumerate(masks) if mask & bound.mask]
        require(vector not in named[:-1], "the lanes of a vector have different bounds")
    require(sum(masks) == sum(1 << x.number for x in kernel.axes), "the loops miss an axis")
    sizes = (math.prod(x.length for x in own) for own in (kernel.loops, kernel.axes))
    require(len(set(sizes)) == 1, "the loops miss some elements")
    for store in kernel.stores:
        if store.buffer not in kernel.unstored and not store.dynamic:
            _verify_access(kernel, store.buffer, store.position, store.value.dtype)
            moves = all(store.position.step(x) or x == kernel.ordered for x in kernel.axes)
            require(moves or bool(store.reduction), "a plain store writes an element twice")
    for load in kernel.loads:
        require(load.detail not in kernel.unstored, "a kernel reads what is never stored")
        if not load.guards and not load.operands:
            _verify_access(kernel, load.detail, load.position, load.dtype)


def _verify_access(kernel: Kernel, buffer: Buffer, position: Affine, dtype: DType) -> None:
    if position.symbols or kernel.domain:
        # These rest on facts that only lowering had. The guards around buffers check them.
        return
    low, high = position.bounds()
    is_inside = buffer.nbytes is None or (low >= 0 and high * dtype.itemsize <= buffer.nbytes)
    require(is_inside, f"elements {low} to {high} lie outside {buffer.nbytes} bytes")


def _verify_ranges(statement: Parallel) -> None:
    """The threads' ranges tile the loop that the code runs, and meet between its vectors."""
    (kernel,) = statement.parts
    assert isinstance(kernel, Kernel) and statement.split
    axis, ranges = statement.split
    (level,) = (level for level in kernel.loops if level.axis == axis)
    require(not level.mask & colliding_axes(kernel), "a loop whose order matters is divided")
    require(len(ranges) <= statement.team, "there are more ranges than threads")
    require(ranges[0][0] == 0 and ranges[-1][1] >= level.length, "the ranges miss an end")
    for (_, stop), (start, _) in itertools.pairwise(ranges):
        require(stop == start and not start % level.lanes, f"ranges overlap or part at {start}")
    for store in kernel.stores:
        is_apart = store.position.step(axis) or statement.strides.get(store.buffer)
        require(bool(is_apart) or store.buffer in kernel.unstored, "threads share a result")


def _verify_products(statement: Parallel) -> None:
    """Each part's result begins where the one before it ends, along the same axis."""
    results = [part.result for part in statement.parts if isinstance(part, Product)]
    assert statement.whole
    whole = statement.whole
    require(sum(x.size for x in results) == whole.size, "the parts miss some elements")
    (axis,) = (a for a, length in enumerate(whole.shape) if results[0].shape[a] != length)
    starts = itertools.accumulate((x.shape[axis] for x in results), initial=0)
    for x, start in zip(results, starts, strict=False):
        require(x.offset == whole.offset + start * whole.strides[axis], "the parts overlap")
