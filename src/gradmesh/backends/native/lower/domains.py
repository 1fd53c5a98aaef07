"""Turning guards that change at run-time positions into the bounds of loops.

    Kernel(i): s add= (i < n ? x[i] : 0)       ->   Kernel(i < n): s add= x[i]
    Kernel(i): x[i] = (i < n ? y[i] : x[i])    ->   Kernel(i < n): x[i] = y[i]

A kernel's domain leaves out the elements at which it changes nothing.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Guard,
    Inequalities,
    Node,
    constant,
    reachable,
)
from gradmesh.backends.native.ir.folding import folded, guarded, rebuilt
from gradmesh.backends.native.ir.inequalities import implies, negated, open_guards
from gradmesh.backends.native.ir.statements import Kernel, Store
from gradmesh.primitives.arrays.reduction import identity

# Each is tried on the whole kernel, so this keeps lowering linear.
MOST_BOUNDS = 12


class Anything(int):
    """A constant that need not be stored, since any value will do in its place."""


def _are_same(x: Node, y: Node) -> bool:
    if x.op == y.op == "load" and not (x.operands or y.operands):
        return (x.detail, x.position, x.guards) == (y.detail, y.position, y.guards)
    if not x.op == y.op == "constant" or isinstance(x.detail, Anything) != isinstance(
        y.detail, Anything
    ):
        return False
    return len({np.asarray(own.detail).astype(own.dtype).tobytes() for own in (x, y)}) == 1


def assuming(roots: Iterable[Node], facts: Inequalities) -> dict[Node, Node]:
    """Each node, simplified for the elements at which the facts hold."""

    def change(node: Node, operands: list[Node]) -> Node:
        if node.guards:
            guards = open_guards(node.guards, facts)
            if node.op == "guarded":
                is_fixed = guards is None or _are_same(*operands)
                return operands[1] if is_fixed else guarded(guards or (), *operands)
            if guards is None:
                return constant(0, node.dtype)
            return Node("load", node.dtype, operands, node.detail, node.position, guards)
        same = node.with_operands(operands)
        return same if same is node or node.op == "load" else folded(node.op, node.dtype, operands)

    return rebuilt(roots, change)


def _stores_assuming(stores: Sequence[Store], facts: Inequalities) -> list[Store]:
    new = assuming([x for store in stores for x in (store.value, *store.dynamic)], facts)
    return [s._replace(value=new[s.value], dynamic=tuple(map(new.get, s.dynamic))) for s in stores]  # type: ignore[arg-type]


def restricted(kernel: Kernel, bounds: Inequalities, facts: Inequalities) -> Kernel:
    """The kernel with more bounds, and without the guards that those decide."""
    domain = (*kernel.domain, *bounds)
    return replace(kernel, stores=_stores_assuming(kernel.stores, (*facts, *domain)), domain=domain)


def _bounds_where(
    nodes: Iterable[Node], facts: Inequalities, is_idle: Callable[[Affine, Inequalities], bool]
) -> Inequalities:
    """The ragged sides of guards beyond which nothing happens."""
    guards = (guard for node in nodes for guard in node.guards if guard.is_ragged)
    found: Inequalities = ()
    for side in list(dict.fromkeys(x for guard in guards for x in guard.inequalities))[
        -MOST_BOUNDS:
    ]:
        known = (*facts, *found)
        if not implies(known, side) and is_idle(side, (*known, negated(side))):
            found = (*found, side)
    # An earlier bound may follow from later ones.
    for side in found:
        others = tuple(x for x in found if x != side)
        found = others if implies((*facts, *others), side) else found
    return found


def is_constant(node: Node, number: object) -> bool:
    return node.op == "constant" and bool(node.detail == number)


def reads_own_element(store: Store, node: Node) -> bool:
    is_plain = node.op == "load" and not node.operands and not node.guards
    return is_plain and node.detail is store.buffer and node.position == store.position


def _changes_nothing(store: Store, side: Affine) -> bool:
    value = store.value
    if store.dynamic:
        return is_constant(store.dynamic[1], False) or (
            store.reduction == "add" and is_constant(value, 0)
        )
    if store.reduction:
        # An element that has no terms left must still get the identity.
        is_reduced = bool(side.mask & ~store.position.mask)
        return is_reduced and is_constant(value, identity(store.reduction, value.dtype))
    if isinstance(value.detail, Anything):
        return True
    if value.op in ("add", "subtract") and is_constant(value.operands[1], 0):
        value = value.operands[0]
    elif value.op == "add" and is_constant(value.operands[0], 0):
        value = value.operands[1]
    return reads_own_element(store, value)


def narrowed(kernel: Kernel, facts: Inequalities) -> Kernel:
    if not any(g.is_ragged or g.position.symbols for node in kernel.nodes for g in node.guards):
        return kernel

    def is_idle(side: Affine, beyond: Inequalities) -> bool:
        return all(_changes_nothing(x, side) for x in _stores_assuming(kernel.stores, beyond))

    known = (*facts, *kernel.domain)
    return restricted(
        kernel, () if kernel.serial else _bounds_where(kernel.nodes, known, is_idle), facts
    )


def support(node: Node, facts: Inequalities) -> tuple[tuple[Guard, ...], Node]:
    """Guards outside which a value is one constant, and that constant."""
    fills: list[Node] = []

    def is_idle(_: Affine, beyond: Inequalities) -> bool:
        value = assuming([node], beyond)[node]
        if value.op == "constant" and not fills:
            fills.append(value)
        return bool(fills) and _are_same(value, fills[0])

    bounds = _bounds_where(reachable([node]), facts, is_idle)
    return tuple(map(Guard.of, bounds)), fills[0] if fills else node
