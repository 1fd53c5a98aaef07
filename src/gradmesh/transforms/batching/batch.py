"""Running a program for many inputs at once. A batched value has the batch as its first axis.

    y: [3] = Dot(w: [3, 4], x: [4])   ->   y: [B, 3] = Dot(w: [3, 4], x: [B, 4])

Where lanes disagree about a loop or branch, those that sit out copy the inputs of one that takes
part. So no lane ever runs code on values that did not choose it, and none can fail, loop for ever
or make a NaN for a gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradmesh.ir import BOOL, INDEX, ArrayType, Equation, Program, Value, Values, literal
from gradmesh.ir.builder import bind, trace
from gradmesh.ir.primitive import Lane
from gradmesh.ir.replay import evaluate, unchanged
from gradmesh.ir.types import TapeFamily
from gradmesh.layout import Layout
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import row, with_row
from gradmesh.primitives.arrays.movement import full, reshape, spread_over
from gradmesh.primitives.control.calls import ONLY_BRANCH, Custom
from gradmesh.primitives.control.lanes import AmongLanes, AnyLane, ChosenRow
from gradmesh.primitives.control.loop_switch import Body, Loop, Switch, loop, switch, when
from gradmesh.primitives.control.tape import NewTape, ReadTape, WriteTape, tape_of
from gradmesh.transforms.autodiff.custom_rules import TracedPull
from gradmesh.transforms.batching.by_factors import batch_by_factors
from gradmesh.transforms.dependence import mask_of, result_sources
from gradmesh.transforms.effects import has_callbacks
from gradmesh.transforms.sharding.per_device import PerDevice


class _Again(Exception):
    """A family of tapes turns out to need the batch axis."""


class _InTurn(Exception):
    """Lanes would be at different places on one tape, so they must run one after another."""


def batch(program: Program, inputs: Sequence[Lane], size: int) -> list[Value]:
    """Emit a program for `size` lanes. All of the results are batched."""
    if not size:
        return [full(type.with_shape((0, *type.shape)), 0) for type in program.output_types]
    batcher, values = _Batcher(size), [x.value for x in inputs]

    def run(*values: Value) -> list[Value]:
        lanes = [Lane(value, x.batched) for value, x in zip(values, inputs, strict=True)]
        return [batcher.spread(x) for x in batcher.run(program, lanes)]

    while True:
        try:
            batched, captured = trace(run, [value.type for value in values])
            return evaluate(batched, [*values, *captured])
        except _Again:
            continue
        except _InTurn:
            return _in_turn(partial(evaluate, program), program.output_types, inputs, size)


def _in_turn(
    function: Callable[[Values], Values],
    types: Sequence[ArrayType],
    inputs: Sequence[Lane],
    size: int,
) -> list[Value]:
    def step(_: Value, lane: Value, *stacks: Value) -> list[Value]:
        results = function([row(x.value, lane) if x.batched else x.value for x in inputs])
        stacks = tuple(with_row(old, lane, new) for old, new in zip(stacks, results, strict=True))
        return [scalar.less(lane, size - 1), scalar.add(lane, 1), *stacks]

    stacks = [full(type.with_shape((size, *type.shape)), 0) for type in types]
    return list(loop(step, [literal(True, BOOL), literal(0, INDEX), *stacks], size)[2:])


def _where(chosen: Value, x: Value, other: Value) -> Value:
    return scalar.where(reshape(chosen, (*chosen.shape, *[1] * (x.ndim - 1))), x, other)


def _only(chosen: Value, inputs: Sequence[Lane]) -> list[Lane]:
    """The inputs, in which lanes that are not chosen repeat one that is."""
    return [
        Lane(_where(chosen, x.value, ChosenRow()(chosen, x.value)), True) if x.batched else x
        for x in inputs
    ]


class _Batcher:
    def __init__(self, size: int) -> None:
        self.size = size
        # The family that stands for each family of tapes that has a batch axis.
        self._families: dict[object, TapeFamily | None] = {}

    def spread(self, x: Lane) -> Value:
        if (family := x.value.type.tape) and not x.batched:
            if family in self._families:
                raise _InTurn
            self._families[family] = tape_of(x.value.type, family.spills).tape
            raise _Again
        return spread_over(x, self.size)

    def run(self, program: Program, inputs: Sequence[Lane]) -> list[Lane]:
        return evaluate(program, inputs, self._step, lambda literal: Lane(literal, False))

    def _forced(
        self, program: Program, inputs: Sequence[Lane], flags: Sequence[bool]
    ) -> list[Value]:
        results = self.run(program, inputs)
        if any(x.batched > flag for x, flag in zip(results, flags, strict=True)):
            raise _InTurn
        return [self.spread(x) if f else x.value for x, f in zip(results, flags, strict=True)]

    def _step(self, equation: Equation, operands: list[Lane]) -> Sequence[Lane]:
        op, values = equation.op, [x.value for x in operands]
        if isinstance(op, NewTape) and (family := self._families.get(op.type.tape)):
            return [
                Lane(NewTape(ArrayType((self.size, *op.type.shape), op.type.dtype, family))(), True)
            ]
        if not any(x.batched for x in operands):
            return [Lane(result, False) for result in bind(op, *values)]
        results: Sequence[Lane | Value] | None
        if isinstance(op, ReadTape | WriteTape):
            if operands[-1].batched:
                raise _InTurn
            results = bind(op, *map(self.spread, operands[:-1]), values[-1])
        elif isinstance(op, AmongLanes):
            ordinary, _ = trace(
                lambda *x: [op.across_devices(*x)], [x.type for x in equation.operands]
            )
            results = self.run(ordinary, operands)
        elif isinstance(op, Custom):
            results = self._custom(op, operands[1:])
        elif isinstance(op, PerDevice):
            results = self._per_device(op, operands)
        elif isinstance(op, Loop | Switch):
            results = self._nested(equation, op, operands)
        else:
            results = op.vmap(self.size, *operands) or batch_by_factors(op, self.size, operands)
        if results is None:
            types = [result.type for result in equation.results]
            results = _in_turn(partial(unchanged, equation), types, operands, self.size)
        return [x if isinstance(x, Lane) else Lane(x, True) for x in results]

    def _nested(
        self, equation: Equation, op: Loop | Switch, operands: list[Lane]
    ) -> Sequence[Lane | Value] | None:
        given, count = mask_of(x.batched for x in operands), len(equation.results)
        flags = [bool(mask & given) for mask in result_sources(equation, derivative=False)[:count]]
        if flags[0] if isinstance(op, Loop) else operands[0].batched:
            if any(value.type.tape for value in (*equation.operands, *equation.results)):
                raise _InTurn
            if any(map(has_callbacks, op.bodies)):
                return None
            return (
                self._ragged_loop(op, operands)
                if isinstance(op, Loop)
                else self._ragged_switch(op, operands)
            )
        if isinstance(op, Switch):
            branches = [partial(self._forced, b, operands[1:], flags) for b in op.branches]
            return list(map(Lane, switch(operands[0].value, branches, type(op)), flags))

        def step(*state: Value) -> list[Value]:
            return self._forced(op.body, [*map(Lane, state, flags), *operands[count:]], flags)

        state = [self.spread(x) if f else x.value for x, f in zip(operands, flags, strict=False)]
        return list(map(Lane, loop(step, state, op.trips, op.checkpoints, op.spills), flags))

    def _ragged_loop(self, op: Loop, operands: Sequence[Lane]) -> Values:
        def tested(state: Values) -> list[Value]:
            return [AnyLane()(state[0]), *state]

        def step(_: Value, *state: Value) -> list[Value]:
            inputs = _only(state[0], [*(Lane(x, True) for x in state), *operands[op.carried :]])
            after = self._forced(op.body, inputs, [True] * op.carried)
            return tested(
                [_where(state[0], new, old) for new, old in zip(after, state, strict=True)]
            )

        first = tested(list(map(self.spread, operands[: op.carried])))
        return loop(step, first, None, op.checkpoints, op.spills)[1:]

    def _ragged_switch(self, op: Switch, operands: Sequence[Lane]) -> Values:
        def taken(branch: Program, chosen: Value, others: Values) -> list[Value]:
            own = self._forced(branch, _only(chosen, operands[1:]), [True] * len(others))
            return list(map(partial(_where, chosen), own, others))

        types = op.branches[0].output_types
        results: Values = [full(t.with_shape((self.size, *t.shape)), 0) for t in types]
        for number, branch in enumerate(op.branches):
            chosen = scalar.equal(operands[0].value, number)
            results = when(AnyLane()(chosen), partial(taken, branch, chosen, results), results)
        return results

    def _custom(self, op: Custom, operands: Sequence[Lane]) -> Values:
        size, types = self.size, op.branches[0].input_types
        flags = [x.batched or position < op.arguments for position, x in enumerate(operands)]

        def batched(program: Program, values: Values, captured: Values) -> list[Value]:
            own = [*flags, *[True] * (len(values) - len(flags))]
            return batch(
                program, [*map(Lane, values, own), *(Lane(x, False) for x in captured)], size
            )

        def push(*values: Value) -> list[Value]:
            rule, captured = trace(op.push, [*types, *types[: op.arguments]])
            return batched(rule, values, captured)

        def pull(*values: Value) -> tuple[Values, Body]:
            assert op.pull is not None
            forward, backward, captured, count = TracedPull.of(op.pull, types)
            outputs = batched(forward, values, captured)
            return outputs[:count], lambda *given: batch(
                backward, [Lane(x, True) for x in (*given, *outputs[count:])], size
            )

        values = [
            self.spread(x) if flag else x.value for x, flag in zip(operands, flags, strict=True)
        ]
        program, _ = trace(lambda *x: batched(op.branches[0], x, []), [x.type for x in values])
        custom = replace(op, branches=(program,), push=push, pull=op.pull and pull)
        return bind(custom, ONLY_BRANCH, *values)

    def _per_device(self, op: PerDevice, operands: Sequence[Lane]) -> Values:
        flags = [x.batched for x in operands]

        def lifted(layout: Layout, flag: bool = True) -> Layout:
            return Layout([None] * flag + layout.specs, layout.mesh)

        return op.derived(
            lambda program, *values: batch(program, list(map(Lane, values, flags)), self.size),
            lambda program: [
                type.with_shape((*[self.size] * flag, *type.shape))
                for type, flag in zip(program.input_types, flags, strict=True)
            ],
            [x.value for x in operands],
            list(map(lifted, op.inputs, flags)),
            list(map(lifted, op.outputs)),
        )
