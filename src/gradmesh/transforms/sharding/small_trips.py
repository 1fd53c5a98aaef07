"""Loops whose trips are too small to share: each device runs all of one, on gathered arrays.

    Loop(a: [d]): a[i] = a[i - 1] + 1   ->   a: [_] = gather(a); Loop(a: [_]): a[i] = a[i - 1] + 1

Reading a run-time position of a split axis takes a message, which costs more than a small trip.
"""

import math
from typing import TYPE_CHECKING

from gradmesh.ir import Value
from gradmesh.layout import Mesh
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate
from gradmesh.primitives.control.loop_switch import Loop
from gradmesh.transforms.sharding.placement import Placement, refines

if TYPE_CHECKING:
    from gradmesh.transforms.sharding.propagate import Plan, Step

# Costs are in elements of arithmetic. A barrier takes about a microsecond, and a message between
# processes many times that.
_BARRIER, _MESSAGE = 1 << 12, 1 << 16
# A product does this many multiply-adds in the time of one elementwise operation.
_PRODUCT_SPEED = 8
_UNKNOWN_TRIPS = 256
# Arrays beyond this may have been split because no device can hold them.
_MOST_GATHERED_BYTES = 1 << 30


def _picks_on_split_axis(step: Step) -> bool:
    op = step.equation.op
    if isinstance(op, DynamicSlice | DynamicUpdate):
        return any(step.operands[0].axes[axis] for axis in op.axes)
    inner = (own for body in step.bodies for own in body.steps)
    return step.resplit is not None or any(map(_picks_on_split_axis, inner))


def _work(step: Step) -> float:
    op, operands, results = step.equation.op, step.equation.operands, step.equation.results
    if op.updates_in_place and len(operands) > 1:
        return operands[1].type.size
    if op.cheap or op.reads_table or step.factors is None:
        return 0 if op.is_identity else sum(x.type.size for x in results)
    lengths = {
        label: length
        for labels, x in zip(step.factors.operands, operands, strict=True)
        for label, length in zip(labels, x.shape, strict=False)
    }
    largest = max((x.type.size for x in (*operands, *results)), default=0)
    return max(largest, math.prod(lengths.values()) / _PRODUCT_SPEED)


def _trips(op: Loop) -> int:
    return _UNKNOWN_TRIPS if op.trips is None else op.trips


def _gain(plan: Plan, mesh: Mesh, message: int) -> float:
    """What a plan saves by dividing its work, less what it spends on messages."""
    held: dict[Value, Placement] = dict(zip(plan.program.inputs, plan.inputs, strict=True))
    total = 0.0
    for step in plan.steps:
        op = step.equation.op
        for x, wanted in zip(step.equation.operands, step.operands, strict=True):
            if not refines(wanted.axes, held.get(x, wanted).axes):
                total -= message + x.type.size
        held.update(zip(step.equation.results, step.resplit or step.results, strict=True))
        if step.bodies:
            inner = sum(_gain(body, mesh, message) for body in step.bodies) / len(step.bodies)
            total += inner * (_trips(op) if isinstance(op, Loop) else 1)
        elif dims := {name for own in (*step.operands, *step.results) for name in own.split_dims}:
            shifts = step.factors is not None and bool(step.factors.shifted)
            total -= message * (shifts or any(own.pending for own in step.results))
            total += _work(step) * (1 - 1 / math.prod(mesh.sizes(list(dims))))
    return total


def is_better_whole(step: Step, mesh: Mesh) -> bool:
    """Whether gathering a loop's arrays once costs less than this plan for it."""
    op, message = step.equation.op, _BARRIER if mesh.is_local else _MESSAGE
    if not isinstance(op, Loop) or not _picks_on_split_axis(step):
        return False
    pairs = zip(step.equation.operands, step.operands, strict=True)
    types = [x.type for x, own in pairs if own.split_dims]
    if sum(type.nbytes for type in types) > _MOST_GATHERED_BYTES:
        return False
    gathering = message + sum(type.size for type in types)
    return _gain(step.bodies[0], mesh, message) * _trips(op) < -gathering
