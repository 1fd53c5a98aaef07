"""Replacing a small branch by kernels that always run, so that its loop can fill vectors.

if x[i] > 0: y[i] += x[i]   ->   y[i] = where(x[i] > 0, y[i] + x[i], y[i])
if i < j: y[i] = x[j]       ->   Kernel(j - i - 1 >= 0): y[i] = x[j]
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Buffer,
    Inequalities,
    Node,
    operation,
    reachable,
)
from gradmesh.backends.native.ir.folding import inequalities_of
from gradmesh.backends.native.ir.inequalities import negated
from gradmesh.backends.native.ir.statements import Choice, Kernel, Store, instructions
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.overlap import Access
from gradmesh.ir import BOOL

# Running this many instructions in vain costs about as much as a branch that is often mispredicted.
MOST_WASTED = 16
# Up to this many, vectors more than make up for them.
MOST_WASTED_IN_VECTORS = 96


def condition_in(chooser: Node) -> Node | None:
    """The truth value behind a branch's number, if there is one."""
    is_test = chooser.op == "convert" and chooser.operands[0].dtype == BOOL
    return chooser.operands[0] if is_test else None


def known_in_branch(chooser: Node, number: int) -> Inequalities:
    condition = condition_in(chooser)
    sides = condition and inequalities_of(condition)
    if not sides or (not number and len(sides) > 1):
        return ()
    return sides if number else (negated(sides[0]),)


def add_without_branch(frame: Frame, chooser: Node, choice: Choice) -> bool:
    """Add kernels that do what a choice between two blocks does, if there are such."""
    blocks, condition = choice.branches, Node("convert", BOOL, [choice.index.at(())])
    kernels = [[x for x in block.statements if isinstance(x, Kernel)] for block in blocks]
    if len(blocks) != 2 or sum(map(len, kernels)) < sum(len(x.statements) for x in blocks):
        return False
    kernels = [[kernel for kernel in own if kernel.writes] for own in kernels]
    known = [known_in_branch(chooser, number) for number in (0, 1)]
    if any(known):
        if not all(bounds or not own for bounds, own in zip(known, kernels, strict=True)):
            return False
        new = [
            replace(kernel, domain=(*kernel.domain, *bounds), unstored=set())
            for bounds, own in zip(known, kernels, strict=True)
            for kernel in own
        ]
    elif selected := _selected(frame, condition, kernels):
        if _work(kernels) > MOST_WASTED or _delays_next_trip(frame, chooser, selected):
            choice.as_kernel = selected
            return False
        new = [selected]
    else:
        return False
    for block in blocks:
        frame.block.buffers |= block.buffers
    for kernel in new:
        frame.add(kernel)
    return True


def _delays_next_trip(frame: Frame, chooser: Node, kernel: Kernel) -> bool:
    """Whether an element that a later trip may read would wait for a slow condition.

    Past a branch, the processor guesses and goes on.
    """
    nodes = list(reachable([chooser]))
    is_direct = not any(x.op == "load" and x.detail in frame.block.buffers for x in nodes)
    is_quick = is_direct and sum(instructions(node.op) for node in nodes) <= MOST_WASTED
    return not is_quick and any(store.position.symbols for store in kernel.stores)


def _work(kernels: Sequence[Sequence[Kernel]]) -> int:
    nodes = (node for own in kernels for kernel in own for node in kernel.nodes)
    return sum(instructions(node.op) for node in nodes if node.op != "constant")


def _selected(frame: Frame, condition: Node, kernels: Sequence[Sequence[Kernel]]) -> Kernel | None:
    """One kernel for both branches. No fact guards their loads, so those are always safe."""
    both = [kernel for own in kernels for kernel in own]
    if any(len(own) > 1 for own in kernels) or any(x.axes or x.domain for x in both):
        return None
    if _work(kernels) > MOST_WASTED_IN_VECTORS or any(
        store.dynamic for x in both for store in x.stores
    ):
        return None
    values: dict[tuple[Buffer, Affine], dict[int, Node]] = {}
    for number, own in enumerate(kernels):
        for store in (s for x in own for s in x.stores if s.buffer not in x.unstored):
            values.setdefault((store.buffer, store.position), {})[number] = store.value
    # Writing an old value back must not undo the other branch's store.
    places = [Access(buffer, position, ()) for buffer, position in values]
    if any(x.meets(y, frame.facts) for x, y in itertools.combinations(places, 2)):
        return None
    stores = []
    for (buffer, position), new in values.items():
        old = Node("load", next(iter(new.values())).dtype, (), buffer, position)
        value = operation("where", condition, new.get(1, old), new.get(0, old))
        stores.append(Store(buffer, position, value))
    return Kernel([], stores)
