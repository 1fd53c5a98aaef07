"""Proving which values of a per-device program are the same on which devices.

    x varies along d; y = x * 2; z = all_reduce(y)   ->   y varies along d, and z is the same on all

A value's mark is a set of bits: the mesh dimensions along which it may vary, and then the
operations that it comes from. Devices with other shard shapes run other programs, in which a value
is the same only if its marks are.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from gradmesh.errors import LayoutError
from gradmesh.ir import Equation, Literal, Primitive, Program, evaluate
from gradmesh.layout import Layout, Mesh
from gradmesh.layout.groups import Groups
from gradmesh.primitives.communication.group_collectives import Copies, DeviceNumber, GroupOp
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.dependence import union


def varying_dims(numbers: Sequence[Hashable], mesh: Mesh) -> tuple[str, ...]:
    """The dimensions along which a value that is given for each device differs."""
    lines = {name: Groups.whole(mesh).along([name]).members for name in mesh.dims}
    return tuple(
        name
        for name, groups in lines.items()
        if any(numbers[device] != numbers[group[0]] for group in groups for device in group)
    )


class _Marker:
    def __init__(self, mesh: Mesh, classes: Sequence[int]) -> None:
        self.mesh = mesh
        self.dims = [name for name, size in mesh.dims.items() if size > 1]
        self._origins: dict[Hashable, int] | None = {} if any(classes) else None
        self._by_class = self.bits(varying_dims(classes, mesh))
        # The marks of the predicates around each collective, and its line.
        self.guards: list[tuple[int, str]] = []

    def bits(self, dims: Sequence[str]) -> int:
        return sum(1 << position for position, name in enumerate(self.dims) if name in dims)

    def names(self, mark: int) -> list[str]:
        return [name for position, name in enumerate(self.dims) if mark >> position & 1]

    def origin(self, key: Hashable) -> int:
        if self._origins is None:
            return 0
        return 1 << len(self.dims) + self._origins.setdefault(key, len(self._origins))

    def run(self, program: Program, inputs: Sequence[int], guard: int) -> tuple[Program, list[int]]:
        """The program with what the marks decide filled in, and the marks of its outputs."""
        equations = []

        def mark(equation: Equation, operands: list[int]) -> list[int]:
            op, results = self._step(equation, operands, guard)
            equations.append(replace(equation, op=op))
            return results

        outputs = evaluate(program, inputs, mark, self.origin)
        return replace(program, equations=equations), outputs

    def _step(
        self, equation: Equation, operands: list[int], guard: int
    ) -> tuple[Primitive, list[int]]:
        op, mark = equation.op, _joined(operands)
        if isinstance(op, Loop):
            return self._loop(op, operands, guard)
        if isinstance(op, Switch):
            sides = [self.run(branch, operands[1:], guard | operands[0]) for branch in op.branches]
            results = zip(*(marks for _, marks in sides), strict=True)
            op = replace(op, branches=tuple(branch for branch, _ in sides))
            return op, [_joined(own) | operands[0] for own in results]
        if op.is_identity:
            return op, operands[:1]
        if isinstance(op, Copies):
            same = [name for name in self.dims if name not in self.names(_joined(operands[1:]))]
            if op.sums and same:
                self.guards.append((guard, equation.source))
            mark = operands[0] & ~self.bits(same) if op.sums else operands[0] | self.bits(same)
            return Copies(op.sums, Groups.whole(self.mesh).along(same)), [mark]
        if isinstance(op, GroupOp):
            self.guards.append((guard, equation.source))
            return op, [self._after_collective(op, mark)]
        if self.names(mark) != self.dims:
            op = op.for_replicas()
        if op.has_effects:
            mark |= self.bits(self.dims)
        if isinstance(op, DeviceNumber):
            mark |= self.bits(op.dims)
        literals = [(p, x) for p, x in enumerate(equation.operands) if isinstance(x, Literal)]
        mark |= 0 if op.is_unique else self.origin((op, *literals))
        return op, [mark] * len(equation.results)

    def _after_collective(self, op: GroupOp, mark: int) -> int:
        groups = op.groups
        varies = self.bits([*self.names(mark), *(groups.dims if groups.is_regular else self.dims)])
        varies |= self._by_class
        if op.equalizes:
            varies &= ~self.bits(groups.closed_dims)
        return varies | self.origin(len(self.guards))

    def _loop(self, op: Loop, operands: list[int], guard: int) -> tuple[Primitive, list[int]]:
        state, seen = operands[: op.carried], len(self.guards)
        while True:
            body, after = self.run(op.body, [*state, *operands[op.carried :]], guard | state[0])
            grown = [old | new for old, new in zip(state, after, strict=True)]
            if grown == state:
                return replace(op, body=body), [mark | state[0] for mark in state]
            state = grown
            del self.guards[seen:]


def _joined(marks: Sequence[int]) -> int:
    return union(marks, (1 << len(marks)) - 1)


def verified(
    programs: Sequence[Program],
    classes: Sequence[int],
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    names: Sequence[str],
) -> list[Program]:
    """Check the programs, of which device `d` runs number `classes[d]`, and complete them."""
    mesh = (*inputs, *outputs)[0].mesh
    marker, completed, results, guards = _Marker(mesh, classes), [], [], []
    marks = [marker.bits(x.split_dims) | marker.origin(("input", p)) for p, x in enumerate(inputs)]
    for program in programs:
        marker.guards = []
        program, own = marker.run(program, marks, 0)
        completed.append(program)
        results.append(own)
        guards.append(marker.guards)

    def varies(by_class: Sequence[int]) -> list[str]:
        differing = varying_dims([by_class[number] for number in classes], mesh)
        return marker.names(_joined(by_class) | marker.bits(differing))

    for versions in zip(*guards, strict=False):
        if dims := varies([mark for mark, _ in versions]):
            raise LayoutError(
                f"the collective at {versions[0][1]} is in a loop or branch whose predicate may "
                f"differ along {dims}, so some devices would wait for ever; all_reduce the "
                "predicate, or move the collective out"
            )
    for name, layout, by_class in zip(names, outputs, zip(*results, strict=True), strict=True):
        if dims := [dim for dim in varies(by_class) if dim not in layout.split_dims]:
            raise LayoutError(
                f"per_device's {name} is declared replicated along {dims}, but may differ between "
                "those devices; all_reduce or all_gather it, or split it in outputs="
            )
    return completed
