"""Layout propagation: choosing a placement for every operand and result.

    y = Dot(x: [d, _], w: [_, _]); s = Reduce(add, y)   ->   y: [d, _]; s: [] pending add over d

Layouts flow forward, each operation taking the split that moves the fewest bytes, so eager and
compiled code agree. One backward sweep then splits work whose readers all take only their part.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Equation, Factors, Program, Value
from gradmesh.ir.primitive import Labels
from gradmesh.layout import NO_MESH, Axes, Layout, Mesh
from gradmesh.primitives.arrays.elementwise import Convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.lifetimes import Widen
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.in_place import updated_inputs
from gradmesh.transforms.sharding import small_trips
from gradmesh.transforms.sharding.placement import Placement, refines

# The mesh dimensions that split each factor.
Assignment = dict[int | None, tuple[str, ...]]


@dataclass
class Step:
    """An equation, the placements in which it takes its operands, and those of its results.

    A loop that runs on gathered arrays has `resplit`, in which its readers find its results.
    """

    equation: Equation
    operands: list[Placement]
    results: list[Placement]
    bodies: Sequence[Plan] = ()
    factors: Factors | None = None
    resplit: list[Placement] | None = None


@dataclass
class Plan:
    """A program's steps, and the placements of its inputs and outputs."""

    program: Program
    inputs: list[Placement]
    steps: list[Step] = field(default_factory=list)
    outputs: list[Placement] = field(default_factory=list)

    def lines(self, indent: str = "") -> Iterator[str]:
        yield f"{indent}inputs {', '.join(map(str, self.inputs))}"
        for step in self.steps:
            operands, results = (", ".join(map(str, own)) for own in (step.operands, step.results))
            yield f"{indent}  {results} = {step.equation.op.name}({operands})"
            for body in step.bodies:
                yield from body.lines(indent + "    ")
        yield f"{indent}  return {', '.join(map(str, self.outputs))}"


def common_mesh(layouts: Sequence[Layout], what: str) -> Mesh:
    """The one mesh among some layouts, which arrays without a layout join."""
    meshes = list(dict.fromkeys(layout.mesh for layout in layouts if layout.mesh != NO_MESH))
    if len(meshes) > 1:
        raise LayoutError(
            f"{what} needs all arrays on one mesh, got {meshes[0]} and {meshes[1]}; "
            "move one with gm.relayout"
        )
    return meshes[0] if meshes else NO_MESH


def propagate(program: Program, layouts: Sequence[Layout], what: str) -> tuple[Mesh, Plan]:
    """Plan a program whose inputs have these layouts. `what` names it in errors."""
    asked = [x for e in program.walk() for side in e.op.fixed_layouts() or () for x in side]
    planner = _Planner(common_mesh([*layouts, *asked], what))
    inputs = [Placement.of(x, var.ndim) for x, var in zip(layouts, program.inputs, strict=True)]
    while True:
        tapes = dict(planner.tapes)
        plan = planner.plan(program, inputs)
        if tapes == planner.tapes:
            break
    plan.outputs = [placement.settled for placement in plan.outputs]
    _split_producers(plan)
    return planner.mesh, plan


class _Planner:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        # A tape cannot be moved, so its whole family takes the splits of what is written to it.
        self.tapes: dict[object, Placement] = {}

    def plan(self, program: Program, inputs: Sequence[Placement]) -> Plan:
        plan = Plan(program, list(inputs))
        placements: dict[Value, Placement] = dict(zip(program.inputs, inputs, strict=True))
        uses = Counter(x for equation in program.equations for x in equation.operands)
        uses.update(program.outputs)

        def read(value: Value) -> Placement:
            placement = self.tapes.get(value.type.tape) or placements.get(value, Placement(()))
            # A sum with several readers is finished once for all of them.
            stays_pending = uses[value] == 1 and placement.reduction == "add"
            return placement if stays_pending or not placement.pending else placement.settled

        models = _models(program)
        for equation in program.equations:
            operands = [read(value) for value in equation.operands]
            if isinstance(equation.op, Loop):
                # A stack of gradients that is filled a layer a trip is split from the start.
                for p, result in enumerate(equation.results):
                    if (
                        models.get(result) in placements
                        and updated_inputs(equation.op.body)[p] == p
                    ):
                        operands[p] = operands[p].settled.joined(placements[models[result]])
            step = self._step(equation, operands)
            for position, result in enumerate(equation.results):
                if family := result.type.tape:
                    found = step.results[position].settled
                    step.results[position] = self.tapes.get(family, found).joined(found)
                    self.tapes[family] = step.results[position]
            placements.update(zip(equation.results, _as_read(step, operands), strict=True))
            plan.steps.append(step)
        plan.outputs = [read(value) for value in program.outputs]
        return plan

    def _step(self, equation: Equation, operands: list[Placement]) -> Step:
        op = equation.op
        if isinstance(op, Loop):
            return self._loop_split_or_whole(equation, op, operands)
        if isinstance(op, Switch):
            return self._switch(equation, op, operands)
        if fixed := op.fixed_layouts():
            taken = map(Placement.of, fixed[0], [value.ndim for value in equation.operands])
            given = map(Placement.of, fixed[1], [value.ndim for value in equation.results])
            return Step(equation, list(taken), list(given))
        if isinstance(op, LayoutLike):
            own, model = operands
            target = own if op.optional and not model.placed else model.settled
            return Step(equation, [target, model], [target])
        types = [value.type for value in equation.operands]
        factors = op.factors(*types)
        assignments = _assignments(factors, types, operands)
        if (
            op.reads_table
            and any(operands[0].axes)
            and factors.operands[0][-1] in factors.results[0]
        ):
            # A table of rows may have been split because no device can hold it, so it stays put.
            assignments = assignments[:1]
        elif op.updates_in_place:
            # Gathering a few updates may cost less than summing a whole table from each device.
            kept = factors.results[0]
            assignments += [{f: own[f] for f in own if f in kept} for own in assignments]
        elif operands and None in factors.operands[0]:
            assignments += self._on_other_axes(assignments, factors, types[0], operands[0])
        candidates = [_apply(equation, factors, own, operands) for own in assignments]
        if len(candidates) == 1:
            return candidates[0]
        return min(candidates, key=lambda step: self._bytes_moved(step, operands))

    def _on_other_axes(
        self, assignments: Sequence[Assignment], factors: Factors, type: ArrayType, x: Placement
    ) -> list[Assignment]:
        """Where a split axis must be whole, another can take its devices, as in a 2-D FFT."""
        axes = list(zip(factors.operands[0], type.shape, x.axes, strict=True))
        spare = [name for label, n, dims in axes if label is None and n > 1 for name in dims]
        turned = []
        for own in assignments:
            free = tuple(name for name in spare if all(name not in dims for dims in own.values()))
            for label, length, _ in axes if free else ():
                dims = own.get(label, ()) + free
                is_kept = label is not None and all(label in kept for kept in factors.results)
                if is_kept and length >= math.prod(self.mesh.sizes(dims)):
                    turned.append(own | {label: dims})
        return turned

    def _bytes_moved(self, step: Step, operands: Sequence[Placement]) -> float:
        total = 0.0
        for value, have, want in zip(step.equation.operands, operands, step.operands, strict=True):
            if not refines(want.axes, have.axes):
                total += want.shard_bytes(value.type, self.mesh)
        results = zip(step.equation.results, step.results, _as_read(step, operands), strict=True)
        for result, made, read in results:
            # A reduction sends each element and, unless it scatters them, gets it back.
            trips = bool(made.pending) + bool(read.pending)
            total += trips * made.shard_bytes(result.type, self.mesh)
        return total

    def _loop_split_or_whole(self, equation: Equation, op: Loop, operands: list[Placement]) -> Step:
        tapes = dict(self.tapes)
        split = self._loop(equation, op, operands)
        if not small_trips.is_better_whole(split, self.mesh):
            return split
        self.tapes = tapes
        pairs = zip(equation.operands, operands, strict=True)
        step = self._loop(equation, op, [p if x.type.tape else p.whole for x, p in pairs])
        results = zip(equation.results, step.results, split.results, strict=True)
        step.resplit = [own if x.type.tape else other.settled for x, own, other in results]
        return step

    def _loop(self, equation: Equation, op: Loop, operands: list[Placement]) -> Step:
        state = [placement.settled for placement in operands[: op.carried]]
        constants = [placement.settled for placement in operands[op.carried :]]
        while True:
            body = self.plan(op.body, state + constants)
            grown = [
                before.joined(after) for before, after in zip(state, body.outputs, strict=True)
            ]
            if grown == state:
                break
            state = grown
        # State that only collects pending sums stays pending, and is reduced after the loop.
        sums = {p: after.pending for p, after in enumerate(body.outputs) if p and after.pending}
        while sums:
            trial = [before.with_pending(sums.get(p, ())) for p, before in enumerate(state)]
            attempt = self.plan(op.body, trial + constants)
            kept = {p: dims for p, dims in sums.items() if _only_accumulates(attempt, p)}
            if kept == sums:
                state, body = trial, attempt
                break
            sums = kept
        body.outputs = state
        return Step(equation, state + constants, list(state), [body])

    def _switch(self, equation: Equation, op: Switch, operands: list[Placement]) -> Step:
        branches = [self.plan(branch, operands[1:]) for branch in op.branches]
        results = []
        for options in zip(*(branch.outputs for branch in branches), strict=True):
            joined = options[0].settled
            for option in options:
                joined = joined.joined(option)
            results.append(joined.with_pending(tuple(d for o in options for d in o.pending)))
        for branch in branches:
            branch.outputs = results
        return Step(equation, [operands[0].settled, *operands[1:]], list(results), branches)


def _models(program: Program) -> dict[Value, Value]:
    """For each value that will be given another's layout, as a gradient is, that other value."""
    models: dict[Value, Value] = {}
    for equation in reversed(program.equations):
        op, operands = equation.op, equation.operands
        if isinstance(op, LayoutLike):
            models[operands[0]] = operands[1]
        elif isinstance(op, Convert) and equation.results[0] in models:
            models[operands[0]] = models[equation.results[0]]
    return models


def _as_read(step: Step, operands: Sequence[Placement]) -> list[Placement]:
    """The results as their readers find them.

    With both split over one dimension, `table[ids]` is a sum over the table's shards. It is
    scattered back into the split of `ids`, so that the work after it stays divided.
    """
    if not (step.equation.op.reads_table and step.factors and step.results[0].pending):
        return step.resplit or step.results
    own = dict(zip(step.factors.operands[1], operands[1].axes, strict=True))
    scattered = step.results[0].settled.joined(Placement(_axes(step.factors.results[0], own)))
    return (
        [scattered] if set(step.results[0].pending) <= set(scattered.split_dims) else step.results
    )


def _only_accumulates(plan: Plan, position: int) -> bool:
    """Whether a pending input reaches the output at its position without ever being reduced."""
    return position in _pending_outputs(plan, position) and (
        plan.outputs[position].pending == plan.inputs[position].pending
    )


def _pending_outputs(plan: Plan, position: int) -> list[int]:
    """The outputs that a pending input flows into, or none if a step reduces it on the way."""
    value: Value = plan.program.inputs[position]
    for step in plan.steps:
        if value not in step.equation.operands:
            continue
        operand = step.equation.operands.index(value)
        if not step.operands[operand].pending:
            return []
        reached = {operand if isinstance(step.equation.op, Loop) else 0}
        if isinstance(step.equation.op, Switch):
            by_branch = [_pending_outputs(branch, operand - 1) for branch in step.bodies]
            reached = set(by_branch[0]).intersection(*by_branch)
        if not reached:
            return []
        value = step.equation.results[min(reached)]
    return [index for index, output in enumerate(plan.program.outputs) if output is value]


def _assignments(
    factors: Factors, types: Sequence[ArrayType], operands: Sequence[Placement]
) -> list[Assignment]:
    """One way to split the factors for each split operand, in which that operand stays put."""
    split = [position for position, placement in enumerate(operands) if any(placement.axes)]
    tapes = [position for position in split if types[position].tape]
    assignments: list[Assignment] = []
    for first in tapes or split:
        assignment: Assignment = {}
        used: set[str] = set()
        for position in (first, *split):
            for label, dims in zip(
                factors.operands[position], operands[position].axes, strict=True
            ):
                if dims and label is not None and label not in assignment and used.isdisjoint(dims):
                    assignment[label] = dims
                    used.update(dims)
        if assignment not in assignments:
            assignments.append(assignment)
    return assignments or [{}]


def _axes(labels: Labels, assignment: Assignment) -> Axes:
    return tuple([assignment.get(label, ()) for label in labels])


def _apply(
    equation: Equation, factors: Factors, assignment: Assignment, operands: Sequence[Placement]
) -> Step:
    placed = any(placement.placed for placement in operands)
    wanted = [Placement(_axes(labels, assignment)) for labels in factors.operands]
    kept = {label for labels in factors.results for label in labels}
    pending = {name for label, dims in assignment.items() if label not in kept for name in dims}
    if pending or any(placement.pending for placement in operands):
        additive = equation.op.additive(*(value.type for value in equation.operands))
        used = {name for dims in assignment.values() for name in dims}
        for position in additive:
            # Passing a sum on pays only while the array does not grow.
            if equation.operands[position].type.size >= equation.results[0].type.size:
                pending.update(name for name in operands[position].pending if name not in used)
        for position in additive:
            wanted[position] = wanted[position].with_pending(tuple(pending))
    results = []
    for labels in factors.results:
        own = pending.union(*(dims for label, dims in assignment.items() if label not in labels))
        axes = _axes(labels, assignment)
        results.append(Placement(axes, tuple(sorted(own)), factors.reduction, placed))
    return Step(equation, wanted, results, factors=factors)


def _split_producers(plan: Plan) -> None:
    """Where all readers of a replicated result slice it alike, compute only that slice."""
    readers: dict[Value, list[Placement]] = defaultdict(list)
    for value, placement in zip(plan.program.outputs, plan.outputs, strict=True):
        readers[value].append(placement)
    for step in reversed(plan.steps):
        op, operands, results = step.equation.op, step.equation.operands, step.equation.results
        wishes = [_common_axes(readers[x]) if not x.type.tape else None for x in results]
        if isinstance(op, Switch):
            _split_branches(step, wishes, readers)
        elif len(wishes) == 1 and (wish := wishes[0]) is not None:
            is_finer = refines(wish, step.results[0].axes)
            if isinstance(op, Widen) or (isinstance(op, LayoutLike) and op.optional and is_finer):
                step.operands[0] = step.results[0] = Placement(wish, placed=step.results[0].placed)
            elif step.factors and not any(value.type.tape for value in operands):
                _split_step(step, step.factors, wish)
        for body in step.bodies:
            _split_producers(body)
        for value, placement in zip(operands, step.operands, strict=True):
            readers[value].append(placement)


def _common_axes(placements: Sequence[Placement]) -> Axes | None:
    wishes = {placement.axes for placement in placements}
    return wishes.pop() if len(wishes) == 1 else None


def _split_branches(
    step: Step, wishes: Sequence[Axes | None], readers: dict[Value, list[Placement]]
) -> None:
    """Branches give only the parts that are read, and so scatter their sums at once."""
    for position, (have, wish) in enumerate(zip(step.results, wishes, strict=True)):
        is_pending = any(x.pending for x in readers[step.equation.results[position]])
        if wish is not None and wish != have.axes and refines(wish, have.axes) and not is_pending:
            step.results[position] = Placement(wish, placed=have.placed)
    for branch in step.bodies:
        branch.outputs = list(step.results)


def _split_step(step: Step, factors: Factors, wish: Axes) -> None:
    if wish == step.results[0].axes:
        return
    used = {name for p in (*step.operands, *step.results) for name in (*p.split_dims, *p.pending)}
    extra: Assignment = {
        label: dims
        for label, dims, have in zip(factors.results[0], wish, step.results[0].axes, strict=True)
        if label is not None and label not in factors.shifted and not have and used.isdisjoint(dims)
    }
    for placements, labels in ((step.operands, factors.operands), (step.results, factors.results)):
        placements[:] = [
            placement.joined(Placement(_axes(own, extra)))
            for placement, own in zip(placements, labels, strict=True)
        ]
