"""Checking a counted loop's indices once, before it.

    While(t < n): Check(t < 100); y[t] = ...   ->   Check(n <= 100); While(t < n): y[t] = ...

An affine bound that holds in the first trip and the last holds in all. Where it does not, the
checks run trip by trip after all, so that the error names the first bad index.
"""

from dataclasses import replace

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import (
    Affine,
    Inequalities,
    Node,
    constant,
    operation,
    reachable,
)
from gradmesh.backends.native.ir.folding import inequalities_of, integer
from gradmesh.backends.native.ir.inequalities import greatest
from gradmesh.backends.native.ir.statements import Block, Check, While, needed_by
from gradmesh.backends.native.lower.counters import Counters
from gradmesh.backends.native.lower.frame import Frame


def hoist_checks(frame: Frame, loop: While, counters: Counters) -> Inequalities:
    """Move the checks that depend on the trip alone. Returns what they show of every trip."""
    changing = {buffer for x in loop.body.statements for buffer in x.writes} | set(loop.initial)
    checks = [
        x
        for x in loop.body.statements
        if isinstance(x, Check) and inequalities_of(x.holds) and changing.isdisjoint(x.reads)
    ]
    bounds = tuple(dict.fromkeys(side for x in checks for side in inequalities_of(x.holds) or ()))
    if not checks or not counters.reach:
        return ()
    most = max(1, greatest(Affine.of(loop.trip), (*frame.facts, *counters.bounds, *bounds)) + 1)
    # One trip more than can pass the checks stands for any larger number.
    count = counters.count_up_to(most + 1)

    def at_least_zero(x: Affine) -> Node:
        return operation("less_equal", constant(0), integer(x))

    ends = [
        x.substituted({loop.trip: trip}) for trip in (Affine(), count.shifted(-1)) for x in bounds
    ]
    all_hold = tensors.combined("bitwise_and", list(map(at_least_zero, ends)))
    holds = operation("bitwise_or", at_least_zero(count.times(-1)), all_hold)
    in_turn = replace(
        loop, body=Block([*checks]), initial={}, rotation={}, aliases={}, writes=set()
    )
    in_turn.reads = needed_by(list(reachable([loop.condition]))).union(*(x.reads for x in checks))
    frame.add_nested(Check(holds, Block([in_turn])))
    loop.body.statements = [x for x in loop.body.statements if x not in checks]
    loop.most_trips = most
    return bounds
