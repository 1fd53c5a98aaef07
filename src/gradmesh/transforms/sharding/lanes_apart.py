"""Whether each device may run a `vmap`'s loops and branches for its own lanes alone.

    Loop(AnyLane(live: [d])): ...   ->   each device loops until its own lanes have ended

Devices then hold different values, such as the count of trips, where the plan has replicas. That
does no harm unless such a value is returned, or decides whether a device reaches a collective.
"""

from collections.abc import Iterator

from gradmesh.ir import Equation, Program, Value, Values, bind, rewrite
from gradmesh.layout import Mesh
from gradmesh.primitives.control.lanes import AmongLanes
from gradmesh.primitives.control.loop_switch import Loop
from gradmesh.transforms.sharding.partition import partition
from gradmesh.transforms.sharding.propagate import Plan, Step
from gradmesh.transforms.simplify import is_open, map_bodies


class _MustMeet(Exception):
    """All devices must get the same answers."""


def _steps(plan: Plan) -> Iterator[Step]:
    for step in plan.steps:
        yield step
        for body in step.bodies:
            yield from _steps(body)


class _Analysis:
    def __init__(self, mesh: Mesh, dims: tuple[str, ...]) -> None:
        self._mesh, self._dims = mesh, set(dims)

    def differing(self, plan: Plan, inputs: list[bool]) -> list[bool]:
        """Which outputs may differ among supposed replicas, given which inputs do."""
        found = {x for x, differs in zip(plan.program.inputs, inputs, strict=True) if differs}
        for step in plan.steps:
            flags = self._results(step, [x in found for x in step.equation.operands])
            for x, placement, flag in zip(step.equation.results, step.results, flags, strict=True):
                terms = placement.pending if placement.reduction != AmongLanes.OWN else ()
                if flag and not self._dims <= {*placement.split_dims, *terms}:
                    found.add(x)
        return [x in found for x in plan.program.outputs]

    def _results(self, step: Step, operands: list[bool]) -> list[bool]:
        op, count = step.equation.op, len(step.results)
        if isinstance(op, Loop):
            while True:
                after = [*self.differing(step.bodies[0], operands), *operands[count:]]
                if (grown := list(map(max, operands, after))) == operands:
                    break
                operands = grown
            results = operands[:count]
        elif step.bodies:
            branches = [self.differing(branch, operands[1:]) for branch in step.bodies]
            results = list(map(any, zip(*branches, strict=True)))
        elif op.has_effects and any(operands):
            raise _MustMeet
        else:
            return [isinstance(op, AmongLanes) or any(operands)] * count
        if operands[0]:
            device = self._mesh.local_device_ids[0]
            if any(partition(body, self._mesh, device).has_effects for body in step.bodies):
                raise _MustMeet
        return [operands[0] or flag for flag in results]


def lanes_may_part(plan: Plan, mesh: Mesh) -> bool:
    asking = (step for step in _steps(plan) if isinstance(step.equation.op, AmongLanes))
    splits = {step.operands[0].axes[0] for step in asking}
    if len(splits) > 1 or not any(splits):
        return not any(splits)
    try:
        return not any(_Analysis(mesh, *splits).differing(plan, [False] * len(plan.inputs)))
    except _MustMeet:
        return False


def with_lanes_together(program: Program) -> Program:
    def expand(equation: Equation, operands: list[Value]) -> Values:
        if isinstance(op := equation.op, AmongLanes):
            return [op.across_devices(*operands)]
        return bind(map_bodies(op, with_lanes_together) if is_open(op) else op, *operands)

    return rewrite(program, expand)
