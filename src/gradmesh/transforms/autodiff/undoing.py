"""Running a loop's writes backwards, so that its backward pass reads the array and not a tape.

    Loop(a): s = a[i, :j] @ a[:j, j]; a[i, j] = s
    ->   Loop(a): tape[t] = a[i, j]; ...            and not both slices
         Loop(a, ct): a[i, j] = tape[t]; ... a[i, :j] ... a[:j, j] ...

The *versions* of an array are its values from the start of a trip to its end. The backward pass
gets the last, and hands on the first. An inner loop undoes its own writes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gradmesh.ir import Builder, Environment, Equation, Program, Value, Values, Var, building
from gradmesh.primitives.arrays.boxes import DynamicUpdate, Overwrite
from gradmesh.primitives.control.loop_switch import Loop
from gradmesh.transforms.autodiff.tape_contents import is_repeatable

# Undoing pays where a trip reads this many times as much of an array as it writes.
READS_PER_WRITE = 8


def earlier_version(equation: Equation, x: Value) -> Value | None:
    """The operand of which a result is a later version, if the step between can be undone."""
    op = equation.op
    if isinstance(op, Loop):
        return (
            equation.operands[list[Value](equation.results).index(x)]
            if not op.checkpoints
            else None
        )
    return (
        equation.operands[0]
        if op.is_identity or isinstance(op, DynamicUpdate | Overwrite)
        else None
    )


def _chain(
    equations: Sequence[Equation], first: Value, last: Value
) -> list[tuple[Equation, Value]] | None:
    """The steps from one version to another, last first, each with the version that it makes."""
    steps = []
    for equation in reversed(equations):
        if any(last is x for x in equation.results):
            if (earlier := earlier_version(equation, last)) is None:
                return None
            steps.append((equation, last))
            last = earlier
    return steps if last is first else None


def _writes(body: Program, position: int) -> list[int] | None:
    """The size of each write to a loop's state, if all can be undone."""
    steps, sizes = _chain(body.equations, body.inputs[position], body.outputs[position]), []
    for equation, x in steps or ():
        if isinstance(equation.op, Loop):
            if (inner := _writes(equation.op.body, list[Value](equation.results).index(x))) is None:
                return None
            sizes += inner
        elif not equation.op.is_identity:
            sizes.append(equation.operands[1].type.size)
    return None if steps is None else sizes


def _reads(body: Program, position: int) -> Iterator[int]:
    versions: set[Value] = {body.inputs[position]}
    for equation in body.equations:
        op, given = equation.op, [p for p, x in enumerate(equation.operands) if x in versions]
        later = [x for x in equation.results if given and earlier_version(equation, x) in versions]
        versions.update(later)
        if isinstance(op, Loop):
            yield from (size for p in given for size in _reads(op.body, p))
        elif given and not later:
            # A product reads all of it, for a smaller result.
            yield (equation.results[0] if is_repeatable(op) else body.inputs[position]).type.size


def pays(op: Loop, position: int, is_inner: bool) -> bool:
    """Whether to undo the writes to some state. An outer loop would keep its last version whole."""
    if not (writes := _writes(op.body, position)):
        return False
    most = max(_reads(op.body, position), default=0)
    is_small = op.body.inputs[position].type.size <= READS_PER_WRITE * most
    return most >= READS_PER_WRITE * max(writes) and (is_small or not is_inner)


class Undoing:
    """How one trip's backward pass finds the earlier versions of some arrays.

    Args:
        forward: The builder of the trip, which gets a read before each write.
        ends: The first and last version of each array, by its position in the state.
        undone: For the first version in each inner loop, the output of `backward` that equals it.

    Attributes:
        positions: Those of the arrays whose steps can all be undone.
        versions: All of theirs.
        needed: What else the steps read.
    """

    def __init__(
        self,
        forward: Builder,
        ends: Mapping[int, tuple[Value, Value]],
        backward: Program,
        undone: Mapping[Value, Value],
    ) -> None:
        self._forward, self._backward, self._undone = forward, backward, undone
        self._steps: list[Equation] = []
        self._overwritten: list[Value] = []
        self._made: dict[Value, int] = {
            x: n for n, equation in enumerate(backward.equations) for x in equation.results
        }
        # The equation of the backward pass after which each version is known.
        self._times: dict[Value, int] = {}
        self.positions: list[int] = []
        self.needed: list[Value] = []
        for position, (first, last) in ends.items():
            steps = _chain(forward.equations, first, last)
            loops = [earlier_version(*x) for x in steps or () if isinstance(x[0].op, Loop)]
            if steps and all(x and undone.get(x) in self._made for x in loops):
                self.positions.append(position)
                self._times[last] = -1
                for step in steps:
                    self._add(*step)
        self.versions: Collection[Value] = self._times.keys()

    def _add(self, step: Equation, later: Value) -> None:
        op, earlier = step.op, earlier_version(step, later)
        assert isinstance(earlier, Var)
        if isinstance(op, Loop):
            self._times[earlier] = max(self._times[later], self._made[self._undone[earlier]])
            return
        self._times[earlier] = self._times[later]
        if op.is_identity:
            self._steps.append(Equation(op, [later] * len(step.operands), [earlier], step.source))
            return
        equations = self._forward.equations
        count, place = len(equations), next(n for n, x in enumerate(equations) if x is step)
        with building(self._forward):
            # The transpose of a write reads the same elements.
            old = op.transpose(earlier, step.operands, 1)
        assert isinstance(old, Value)
        equations[place:] = [*equations[count:], *equations[place:count]]
        op = replace(op, mode="set") if isinstance(op, DynamicUpdate) else op
        self._steps.append(Equation(op, [later, old, *step.operands[2:]], [earlier], step.source))
        self._overwritten.append(old)
        self.needed += step.operands[2:]

    def saved(self, captured: Values) -> list[Value]:
        """What needs a tape in any case: what is overwritten, or read before it can be known."""
        if not self.positions:
            return []
        times = dict(self._times)
        for equation in self._forward.equations:
            if is_repeatable(equation.op) and (
                found := [times[x] for x in equation.operands if x in times]
            ):
                times |= {x: max(found) for x in equation.results if x not in times}
        backward = self._backward
        sources = dict(
            zip(backward.inputs[len(backward.inputs) - len(captured) :], captured, strict=True)
        )
        early = [
            sources[x]
            for number, equation in enumerate(backward.equations)
            for x in equation.operands
            if x in sources and times.get(sources[x], -1) >= number
        ]
        starts = [x for x in self.needed if x in times]
        return list(dict.fromkeys([*self._overwritten, *early, *starts]))

    def emit_backward(
        self,
        known: Environment[Value],
        recomputed: Sequence[Equation],
        captured: Values,
        values: Values,
    ) -> list[Value]:
        """Emit the backward pass, and what it reads of the trip as soon as that can be known."""
        backward, waiting = self._backward, [list(recomputed), list(self._steps)]
        own = Environment(backward.inputs[: len(values)], values)
        sources = list(zip(backward.inputs[len(values) :], captured, strict=True))

        def is_known(x: Value) -> bool:
            return x in known or not isinstance(x, Var)

        def catch_up() -> None:
            while True:
                # A version is read before it is undone, which can then happen in place.
                reads, waiting[0] = waiting[0], []
                for equation in reads:
                    if all(map(is_known, equation.operands)):
                        known.replay([equation])
                    else:
                        waiting[0].append(equation)
                step = next((x for x in waiting[1] if all(map(is_known, x.operands))), None)
                if step is None:
                    break
                waiting[1] = [x for x in waiting[1] if x is not step]
                known.replay([step])
            own.update((var, known.read([x])[0]) for var, x in sources if is_known(x))

        catch_up()
        versions = {y: x for x, y in self._undone.items() if x in self._times}
        for equation in backward.equations:
            own.replay([equation])
            if found := [y for y in equation.results if y in versions]:
                known.write([versions[y] for y in found], own.read(found))
                catch_up()
        return own.read(backward.outputs)
