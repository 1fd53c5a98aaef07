"""Reverse-mode differentiation: forward mode, split, then transposed.

    Loop(x): x = sin(x)   ->   Loop(x, i): tape[i] = x; x = sin(x); i += 1
                               Loop(ct, i): i -= 1; ct = ct * cos(tape[i])

The split happens as the tangent rules run: whatever depends on a tangent is recorded as a linear
program, and the rest goes to the enclosing context.

A loop or branch appends what its backward pass needs to tapes, at a cursor. Tapes never nest: those
of an inner loop are threaded through the outer one, which saves only the inner cursors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradmesh.ir import (
    INDEX,
    ArrayType,
    Environment,
    Literal,
    Program,
    Value,
    Values,
    Var,
    evaluate,
    literal,
)
from gradmesh.ir.builder import Builder, bind, building, trace
from gradmesh.ir.primitive import Primitive, Tangent, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.control.calls import Checkpoint, CompiledCall, Custom, Duals, OwnRules
from gradmesh.primitives.control.loop_switch import Loop, Switch, loop, switch
from gradmesh.primitives.control.tape import ReadTape, WriteTape, tape_of, zeros
from gradmesh.transforms.autodiff import loop_checkpoints, reverse_calls, undoing
from gradmesh.transforms.autodiff.eager_recording import BuilderLifetime
from gradmesh.transforms.autodiff.forward import push_tangents, spread
from gradmesh.transforms.autodiff.pullbacks import Pullback, Reversed, Use, dense, loop_pullback
from gradmesh.transforms.autodiff.tape_contents import choose_residuals
from gradmesh.transforms.autodiff.transpose import LinearBuilder, Totals, Transposed, transpose
from gradmesh.transforms.dependence import threaded_tapes
from gradmesh.transforms.effects import can_recompute, silenced
from gradmesh.transforms.simplify import prune, without_unused

CURSOR = ArrayType((), INDEX)


class History:
    """The cursors and tapes of a program's loops and branches. At the top, they start empty."""

    # Whether a loop around the program lets its tapes go to disk.
    spills = False

    def open(self, types: Sequence[ArrayType]) -> list[Value]:
        return [zeros(type) for type in types]

    def close(self, values: Values) -> None:
        """Take the final versions of what was last opened."""

    def is_invariant(self, value: Value) -> bool:
        """Whether the backward pass can read this value without a tape."""
        return True

    def undoes(self, op: Loop, position: int, first: Value) -> bool:
        """Whether a loop's backward pass should undo the writes to some of its state."""
        return undoing.pays(op, position, is_inner=False)

    def note_undone(self, firsts: Values, found: Values) -> None:
        """Take the values that a loop's backward pass has found again."""


class NestedHistory(History):
    """The history of a body: it comes in through extra inputs and leaves through extra outputs."""

    def __init__(self, builder: Builder, invariant: Values, undoable: Values, spills: bool) -> None:
        self.undoable = set(undoable)
        self.undone: dict[Value, Value] = {}
        self.spills = spills
        self.builder = builder
        self.invariant = set(invariant)
        self.initial: list[Value] = []
        self.final: list[Value] = []

    def open(self, types: Sequence[ArrayType]) -> list[Value]:
        values: list[Value] = [self.builder.input(type) for type in types]
        self.initial += values
        return values

    def close(self, values: Values) -> None:
        self.final += values

    def is_invariant(self, value: Value) -> bool:
        return value in self.invariant or isinstance(value, Literal)

    def undoes(self, op: Loop, position: int, first: Value) -> bool:
        version: Value | None = first
        while isinstance(version, Var) and version.equation:
            version = undoing.earlier_version(version.equation, version)
        return version in self.undoable or undoing.pays(op, position, is_inner=True)

    def note_undone(self, firsts: Values, found: Values) -> None:
        self.undone.update(zip(firsts, found, strict=True))


def linearize(
    program: Program,
    inputs: Values,
    active: Sequence[int],
    wanted: Sequence[int],
    history: History | None = None,
) -> tuple[Values, Pullback]:
    """Emit a program, and return its outputs and a function that emits its backward pass.

    The pullback maps cotangents of the `wanted` outputs to those of the `active` inputs.
    """
    linear = LinearBuilder()
    lifetime = BuilderLifetime(linear)
    variables = [linear.input(inputs[position].type) for position in active]
    with building(linear):
        rule = partial(_linearize_nested, history or History(), linear.parent)
        tangents = spread(len(inputs), active, variables)
        outputs, derivatives = push_tangents(program, inputs, tangents, wanted, rule)

    def pullback(cotangents: Tangents, running: Tangents) -> list[Tangent]:
        totals = Totals()
        for var, total in zip(variables, running, strict=True):
            totals.contribute(var, total)
        for derivative, cotangent in zip(derivatives, cotangents, strict=True):
            if derivative and linear.owns(derivative):
                totals.contribute(derivative, cotangent)
        transpose(lifetime.builder, totals)
        return [totals.take(var) for var in variables]

    return outputs, pullback


def _linearize_nested(
    history: History,
    outside: Builder | None,
    op: Primitive,
    operands: Values,
    tangents: Tangents,
    active: Sequence[int],
    known: Values | None,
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
        return reverse_calls.reverse_custom(op, use, linearize_here)
    if isinstance(op, CompiledCall):
        return reverse_calls.reverse_compiled(op, use, linearize)
    if isinstance(op, Checkpoint) and can_recompute(op.branches[0]):
        return reverse_calls.reverse_checkpoint(op, use, linearize)
    op = op if use.known is None else silenced(op)
    if isinstance(op, OwnRules):
        return reverse_calls.reverse_own(op, use)
    if isinstance(op, Switch):
        return _reverse_switch(op, use, history)
    assert isinstance(op, Loop)
    if slots := loop_checkpoints.slots_for(op):
        nested = isinstance(history, NestedHistory)
        return loop_checkpoints.reverse_loop(op, use, slots, linearize, nested)
    return _reverse_loop(op, use, history)


@dataclass
class Recorded:
    """A body that writes tapes, and its backward pass that reads them.

    Attributes:
        forward: `(*inputs, *history)` to `(*outputs, *history)`.
        history: The types of the cursors and tapes. The body's own cursor is at `cursor`.
        undone: The positions of the state whose writes a backward step undoes.
        backward: Emits one backward step from the inputs (of which it reads only invariant ones),
            the final history, the cursor at which that step wrote, the cotangents of the wanted
            outputs, the running totals of the inputs that have them, and the undone state.
    """

    forward: Program
    history: list[ArrayType]
    cursor: int
    undone: Sequence[int]
    backward: Callable[..., list[Value]]


def _record(
    body: Program,
    active: Sequence[int],
    wanted: Sequence[int],
    invariant: Sequence[int],
    accumulated: Sequence[int],
    spills: bool,
    undoable: Sequence[int] = (),
) -> Recorded:
    forward = Builder()
    inputs = [forward.input(type) for type in body.input_types]
    history = NestedHistory(
        forward, [inputs[p] for p in invariant], [inputs[p] for p in undoable], spills
    )
    with building(forward):
        outputs, pullback = linearize(body, inputs, active, wanted, history)

    def pull(*values: Value) -> list[Value]:
        running = dict(zip(accumulated, values[len(wanted) :], strict=True))
        totals = pullback(values[: len(wanted)], [running.get(position) for position in active])
        return [*dense(totals, [inputs[p] for p in active]), *history.undone.values()]

    types = [*(outputs[p].type for p in wanted), *(inputs[p].type for p in accumulated)]
    backward, captured = without_unused(*trace(pull, types))
    tapes = [value for value in history.final if value.type.tape]
    ends = {position: (inputs[position], outputs[position]) for position in undoable}
    undone = dict(zip(history.undone, backward.outputs[len(active) :], strict=True))
    undo = undoing.Undoing(forward, ends, backward, undone)
    kept = undo.saved(captured)
    available = {*history.invariant, *tapes, *undo.versions, *kept}
    saved, recomputed = choose_residuals(forward.equations, [*captured, *undo.needed], available)
    saved += kept

    cursor = len(history.initial)
    with building(forward):
        end, *own_tapes = history.open([CURSOR, *(tape_of(x.type, spills) for x in saved)])
        writes = [WriteTape("fresh")(t, x, end) for t, x in zip(own_tapes, saved, strict=True)]
        history.close([scalar.add(end, 1), *writes])

    def emit_backward(
        operands: Values, final: Values, position: Value, *values: Value
    ) -> list[Value]:
        known = Environment([inputs[p] for p in invariant], [operands[p] for p in invariant])
        known.update((h, v) for h, v in zip(history.final, final, strict=True) if v.type.tape)
        known.write(saved, [ReadTape()(tape, position) for tape in final[cursor + 1 :]])
        known.write([outputs[p] for p in undo.positions], values[len(types) :])
        totals = undo.emit_backward(known, recomputed, captured, values[: len(types)])
        return [*totals[: len(active)], *known.read([inputs[p] for p in undo.positions])]

    program, _ = forward.finish([*outputs, *history.final])
    return Recorded(
        prune(program), [v.type for v in history.final], cursor, undo.positions, emit_backward
    )


def _reverse_loop(op: Loop, use: Use, history: History) -> Reversed:
    operands, given, active, _ = use
    count, spills = op.carried, op.spills or history.spills
    constants = [position for position in given if position >= count]
    # A counter follows from the number of the trip, so it needs no tape either.
    invariant = [*op.steps, *range(count, len(operands))]
    undoable = [p for p in active if operands[p].shape and history.undoes(op, p, operands[p])]
    step = _record(op.body, [*active, *constants], active, invariant, constants, spills, undoable)

    def advance(*state: Value) -> list[Value]:
        return evaluate(step.forward, [*state[:count], *operands[count:], *state[count:]])

    initial = history.open(step.history)
    results = loop(advance, [*operands[:count], *initial], op.trips, spills=spills)
    final = results[count:]
    history.close(final)
    start, end = initial[step.cursor], final[step.cursor]

    def retreat(_: Value, trip: Value, *values: Value) -> list[Value]:
        trip, known = scalar.subtract(trip, 1), list(operands)
        for position, stride in op.steps.items():
            known[position] = scalar.add(operands[position], scalar.multiply(trip, stride))
        cursor = scalar.add(start, trip)
        return [scalar.less(0, trip), trip, *step.backward(known, final, cursor, *values)]

    trips = _trips(op, operands) or scalar.subtract(end, start)

    def backward(values: Values) -> Values:
        state = [scalar.less(0, trips), trips, *values, *(results[p] for p in step.undone)]
        found = loop(retreat, state, op.trips, spills=spills)[2:]
        history.note_undone([operands[p] for p in step.undone], found[len(values) :])
        return found[: len(values)]

    return results[:count], loop_pullback(use, count, backward)


def _trips(op: Loop, operands: Values) -> Value | None:
    """The count of a loop over a range, in a way that can be computed again. It may be negative."""
    if op.trips is not None:
        return literal(op.trips, INDEX)
    body = op.body
    constants: dict[Value, Value] = dict(
        list(zip(op.body.inputs, operands, strict=True))[op.carried :]
    )
    test = next((x for x in body.equations if body.outputs[0] in x.results), None)
    if test is None or test.op is not scalar.less:
        return None
    for position, step in ((p, step) for p, step in op.steps.items() if abs(step) == 1):
        counter, limit = test.operands[::step]
        stop = limit if isinstance(limit, Literal) else constants.get(limit)
        if counter is body.outputs[position] and stop:
            low, high = (operands[position], stop)[::step]
            # The builder shares equal operations, so this finds whether the first test is the same.
            if scalar.less(low, high) is operands[0]:
                return scalar.subtract(high, low)
    return None


def _reverse_switch(op: Switch, use: Use, history: History) -> Reversed:
    operands, given, active, _ = use
    index, inputs = operands[0], operands[1:]
    varied = [position - 1 for position in given]
    invariant = [position for position, value in enumerate(inputs) if history.is_invariant(value)]
    # A tape that passes through has no other reader, and so no running total.
    threaded = {position for branch in op.branches for position in threaded_tapes(branch)}
    totals = [position for position in varied if position not in threaded]
    sides = [_record(b, varied, active, invariant, totals, history.spills) for b in op.branches]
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

    def retreat(taken: int, cotangents: Tangents, running: Tangents) -> list[Value]:
        so_far = [total for p, total in zip(varied, running, strict=True) if p not in threaded]
        like = [*(results[p] for p in active), *(inputs[p] for p in totals)]
        values = dense([*cotangents, *so_far], like)
        side = sides[taken]
        return side.backward(inputs, final[taken], initial[taken][side.cursor], *values)

    def pullback(cotangents: Tangents, running: Tangents) -> Tangents:
        return switch(index, [partial(retreat, t, cotangents, running) for t in range(len(sides))])

    return list(results[:count]), pullback
