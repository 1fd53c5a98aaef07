"""Reverse-mode differentiation: forward mode, split, then transposed.

The split happens as the tangent rules run: whatever depends on a tangent is recorded as a linear
program, and the rest goes to the enclosing context.

A loop or branch appends what its backward pass needs to tapes, at a cursor. Tapes never nest: those
of an inner loop are threaded through the outer one, which saves only the inner cursors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradmesh.ir import (
    INDEX,
    ArrayType,
    Builder,
    Primitive,
    Program,
    Tangent,
    Value,
    bind,
    evaluate,
    trace,
)
from gradmesh.ir.builder import building
from gradmesh.ir.program import Environment, Literal, replay
from gradmesh.primitives import scalar
from gradmesh.primitives.calls import Checkpoint, CompiledCall, Custom, Duals, OwnRules
from gradmesh.primitives.control import Loop, Switch, loop, switch
from gradmesh.primitives.tape import ReadTape, WriteTape, tape_of, zeros
from gradmesh.transforms import calls, checkpointing
from gradmesh.transforms.dependence import threaded_tapes
from gradmesh.transforms.effects import can_recompute, silenced
from gradmesh.transforms.forward import push_tangents, spread
from gradmesh.transforms.pullbacks import Pullback, Reversed, Use, dense, loop_pullback
from gradmesh.transforms.residuals import choose_residuals
from gradmesh.transforms.simplify import prune, without_unused
from gradmesh.transforms.staging import Lease
from gradmesh.transforms.transpose import LinearBuilder, Totals, Transposed, transpose

CURSOR = ArrayType((), INDEX)


class History:
    """The cursors and tapes of a program's loops and branches. At the top, they start empty."""

    # Whether a loop around the program lets its tapes go to disk.
    spills = False

    def open(self, types: Sequence[ArrayType]) -> list[Value]:
        return [zeros(type) for type in types]

    def close(self, values: Sequence[Value]) -> None:
        """Take the final versions of what was last opened."""

    def is_steady(self, value: Value) -> bool:
        """Whether the backward pass can read this value without a tape."""
        return True


class NestedHistory(History):
    """The history of a body: it comes in through extra inputs and leaves through extra outputs."""

    def __init__(self, builder: Builder, steady: Sequence[Value], spills: bool) -> None:
        self.spills = spills
        self.builder = builder
        self.steady = set(steady)
        self.initial: list[Value] = []
        self.final: list[Value] = []

    def open(self, types: Sequence[ArrayType]) -> list[Value]:
        values: list[Value] = [self.builder.input(type) for type in types]
        self.initial += values
        return values

    def close(self, values: Sequence[Value]) -> None:
        self.final += values

    def is_steady(self, value: Value) -> bool:
        return value in self.steady or isinstance(value, Literal)


def linearize(
    program: Program,
    inputs: Sequence[Value],
    active: Sequence[int],
    wanted: Sequence[int],
    history: History | None = None,
) -> tuple[Sequence[Value], Pullback]:
    """Emit a program, and return its outputs and a function that emits its backward pass.

    The pullback maps cotangents of the `wanted` outputs to those of the `active` inputs.
    """
    linear = LinearBuilder()
    lease = Lease(linear)
    variables = [linear.input(inputs[position].type) for position in active]
    with building(linear):
        rule = partial(_linearize_nested, history or History(), linear.parent)
        tangents = spread(len(inputs), active, variables)
        outputs, derivatives = push_tangents(program, inputs, tangents, wanted, rule)

    def pullback(cotangents: Sequence[Tangent], running: Sequence[Tangent]) -> list[Tangent]:
        totals = Totals()
        for var, total in zip(variables, running, strict=True):
            totals.contribute(var, total)
        for derivative, cotangent in zip(derivatives, cotangents, strict=True):
            if derivative and linear.owns(derivative):
                totals.contribute(derivative, cotangent)
        transpose(lease.builder, totals)
        return [totals.take(var) for var in variables]

    return outputs, pullback


def _linearize_nested(
    history: History,
    outside: Builder | None,
    op: Primitive,
    operands: Sequence[Value],
    tangents: Sequence[Tangent],
    active: Sequence[int],
    known: Sequence[Value] | None,
) -> Duals:
    if not isinstance(op, Loop | Switch | OwnRules):
        results = bind(op, *operands) if known is None else known
        return results, op.jvp(operands, results, tangents)
    use = Use(operands, [p for p, tangent in enumerate(tangents) if tangent], active, known)
    with building(outside):
        results, pullback = _reverse(op, use, history)
    derivative = Transposed(pullback, [results[position].type for position in active])
    return results, spread(len(results), active, bind(derivative, *filter(None, tangents)))


def _reverse(op: Primitive, use: Use, history: History) -> Reversed:
    linearize_here = partial(linearize, history=history)
    if isinstance(op, Custom):
        return calls.reverse_custom(op, use, linearize_here)
    if isinstance(op, CompiledCall):
        return calls.reverse_compiled(op, use, linearize)
    if isinstance(op, Checkpoint) and can_recompute(op.branches[0]):
        return calls.reverse_checkpoint(op, use, linearize)
    op = op if use.known is None else silenced(op)
    if isinstance(op, OwnRules):
        return calls.reverse_own(op, use)
    if isinstance(op, Switch):
        return _reverse_switch(op, use, history)
    assert isinstance(op, Loop)
    if slots := checkpointing.slots_for(op):
        nested = isinstance(history, NestedHistory)
        return checkpointing.reverse_loop(op, use, slots, linearize, nested)
    return _reverse_loop(op, use, history)


@dataclass
class Recorded:
    """A body that writes tapes, and its backward pass that reads them.

    Attributes:
        forward: `(*inputs, *history)` to `(*outputs, *history)`.
        history: The types of the cursors and tapes. The body's own cursor is at `cursor`.
        backward: Emits one backward step from the inputs (of which it reads only steady ones),
            the final history, the cursor at which that step wrote, the cotangents of the wanted
            outputs, and the running totals of the inputs that have them.
    """

    forward: Program
    history: list[ArrayType]
    cursor: int
    backward: Callable[..., list[Value]]


def _record(
    body: Program,
    active: Sequence[int],
    wanted: Sequence[int],
    steady: Sequence[int],
    accumulated: Sequence[int],
    spills: bool,
) -> Recorded:
    forward = Builder()
    inputs = [forward.input(type) for type in body.input_types]
    history = NestedHistory(forward, [inputs[position] for position in steady], spills)
    with building(forward):
        outputs, pullback = linearize(body, inputs, active, wanted, history)

    def pull(*values: Value) -> list[Value]:
        running = dict(zip(accumulated, values[len(wanted) :], strict=True))
        totals = pullback(values[: len(wanted)], [running.get(position) for position in active])
        return [t or zeros(inputs[p].type) for p, t in zip(active, totals, strict=True)]

    types = [*(outputs[p].type for p in wanted), *(inputs[p].type for p in accumulated)]
    backward, captured = without_unused(*trace(pull, types))
    tapes = [value for value in history.final if value.type.tape]
    saved, recomputed = choose_residuals(forward.equations, captured, [*history.steady, *tapes])

    cursor = len(history.initial)
    with building(forward):
        end, *own_tapes = history.open([CURSOR, *(tape_of(x.type, spills) for x in saved)])
        writes = [WriteTape("fresh")(t, x, end) for t, x in zip(own_tapes, saved, strict=True)]
        history.close([scalar.add(end, 1), *writes])

    def emit_backward(
        operands: Sequence[Value], final: Sequence[Value], position: Value, *values: Value
    ) -> list[Value]:
        known = Environment({inputs[p]: operands[p] for p in steady})
        known.update((h, v) for h, v in zip(history.final, final, strict=True) if v.type.tape)
        known.write(saved, [ReadTape()(tape, position) for tape in final[cursor + 1 :]])
        for equation in replay(recomputed):
            known.write(equation.results, bind(equation.op, *known.read(equation.operands)))
        return evaluate(backward, [*values, *known.read(captured)])

    program, _ = forward.finish([*outputs, *history.final])
    return Recorded(prune(program), [v.type for v in history.final], cursor, emit_backward)


def _reverse_loop(op: Loop, use: Use, history: History) -> Reversed:
    operands, given, active, _ = use
    count, spills = op.carried, op.spills or history.spills
    constants = [position for position in given if position >= count]
    steady = range(count, len(operands))
    step = _record(op.body, [*active, *constants], active, steady, constants, spills)

    def advance(*state: Value) -> list[Value]:
        return evaluate(step.forward, [*state[:count], *operands[count:], *state[count:]])

    initial = history.open(step.history)
    results = loop(advance, [*operands[:count], *initial], op.trips, spills=spills)
    final = results[count:]
    history.close(final)
    start, end = initial[step.cursor], final[step.cursor]

    def retreat(_: Value, cursor: Value, *values: Value) -> list[Value]:
        cursor = scalar.subtract(cursor, 1)
        return [
            scalar.less(start, cursor),
            cursor,
            *step.backward(operands, final, cursor, *values),
        ]

    def backward(values: Sequence[Value]) -> Sequence[Value]:
        return loop(retreat, [scalar.less(start, end), end, *values], op.trips, spills=spills)[2:]

    return results[:count], loop_pullback(use, count, backward)


def _reverse_switch(op: Switch, use: Use, history: History) -> Reversed:
    operands, given, active, _ = use
    index, inputs = operands[0], operands[1:]
    varied = [position - 1 for position in given]
    steady = [position for position, value in enumerate(inputs) if history.is_steady(value)]
    # A tape that passes through has no other reader, and so no running total.
    threaded = {position for branch in op.branches for position in threaded_tapes(branch)}
    totals = [position for position in varied if position not in threaded]
    sides = [_record(b, varied, active, steady, totals, history.spills) for b in op.branches]
    initial = [history.open(side.history) for side in sides]
    count = len(op.branches[0].outputs)

    def advance(taken: int) -> list[Value]:
        results = evaluate(sides[taken].forward, [*inputs, *initial[taken]])
        histories = [*initial[:taken], results[count:], *initial[taken + 1 :]]
        return [*results[:count], *(value for values in histories for value in values)]

    results = switch(index, [partial(advance, taken) for taken in range(len(sides))])
    history.close(results[count:])
    remaining = iter(results[count:])
    final = [[next(remaining) for _ in side.history] for side in sides]

    def retreat(
        taken: int, cotangents: Sequence[Tangent], running: Sequence[Tangent]
    ) -> list[Value]:
        so_far = [total for p, total in zip(varied, running, strict=True) if p not in threaded]
        like = [*(results[p] for p in active), *(inputs[p] for p in totals)]
        values = dense([*cotangents, *so_far], like)
        side = sides[taken]
        return side.backward(inputs, final[taken], initial[taken][side.cursor], *values)

    def pullback(cotangents: Sequence[Tangent], running: Sequence[Tangent]) -> Sequence[Tangent]:
        return switch(index, [partial(retreat, t, cotangents, running) for t in range(len(sides))])

    return list(results[:count]), pullback
