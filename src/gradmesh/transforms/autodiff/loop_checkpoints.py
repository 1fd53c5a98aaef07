"""Reversing a loop from a few saved states, by running its steps again.

    8 steps, 2 checkpoints   ->   keep the states at steps 0 and 5; to reverse 6, run 5 again

All of it is ordinary loops, branches and buffers, so every backend runs it and it can itself be
differentiated. The checkpoints form a stack, whose top is the nearest before the step to reverse.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gradmesh.ir import INDEX, ArrayType, Program, Value, Values, bind, evaluate, trace
from gradmesh.primitives.arrays.boxes import row, with_row
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.arrays.scalar import add, equal, less, minimum, subtract
from gradmesh.primitives.control.loop_switch import Loop, loop, repeat_while, when
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.autodiff.checkpoint_schedules import Online, binomial_advance, number
from gradmesh.transforms.autodiff.pullbacks import Linearize, Reversed, Use, dense, loop_pullback
from gradmesh.transforms.dependence import output_sources, positions, union
from gradmesh.transforms.effects import can_recompute, without_effects
from gradmesh.transforms.simplify import prune, without_unused

# From the cotangents after some steps to those before them.
Step = Callable[[Values], Values]


def slots_for(op: Loop) -> int | None:
    """The number of checkpoints with which to reverse a loop, or None to tape it."""
    if not op.checkpoints or not can_recompute(op.body):
        return None
    return min(op.checkpoints, op.trips or op.checkpoints)


class _Stack(NamedTuple):
    """The checkpoint at depth `d` is the state before `steps[d]`, in row `slots[d]` of buffers."""

    depth: Value
    steps: Value
    slots: Value
    buffers: Values

    @property
    def changing(self) -> list[Value]:
        return [self.depth, self.steps, *self.buffers]

    def holding(self, values: Values) -> _Stack:
        return _Stack(values[0], values[1], self.slots, values[2 : 2 + len(self.buffers)])

    def pushed(self, step: Value, state: Values) -> _Stack:
        depth = add(self.depth, 1)
        buffers = _stored(self.buffers, row(self.slots, depth), state)
        return _Stack(depth, with_row(self.steps, depth, step), self.slots, buffers)


def _stored(buffers: Values, slot: Value, state: Values) -> list[Value]:
    return [with_row(buffer, slot, x) for buffer, x in zip(buffers, state, strict=True)]


class _Reversal:
    """One loop's reversal. Only the part of the state that the backward pass needs is `kept`."""

    def __init__(self, op: Loop, use: Use, slots: int, linearize: Linearize) -> None:
        self.op, self.use, self.slots, self.linearize = op, use, slots, linearize
        self.initial, self.constants = use.operands[: op.carried], use.operands[op.carried :]
        self.varied = [*use.active, *(p for p in use.given if p >= op.carried)]
        body = without_effects(op.body)
        self.backward, self.read, self.captured = self._backward_step(body)
        sources = output_sources(body, derivative=False)[: op.carried]
        needed = sum(1 << position for position in self.read)
        while (grown := needed | union(sources, needed)) != needed:
            needed = grown
        self.kept = [position for position in positions(needed) if position < op.carried]
        self.body = prune(body, [body.outputs[position] for position in self.kept])

    def _backward_step(self, body: Program) -> tuple[Program, list[int], list[Value]]:
        """One step's reversal, which of the body's inputs it reads, and what it captured."""
        count, types = len(self.varied), body.input_types

        def pull(*values: Value) -> Values:
            return self._linearized(body, values[count:])[1](values[:count])

        program, captured = trace(pull, [*(types[p] for p in self.varied), *types])
        optional = program.inputs[count:]
        program, used = without_unused(program, optional)
        read = [position for position, var in enumerate(optional) if var in used]
        inputs = [position for position in read if position < len(types)]
        return program, inputs, [captured[p - len(types)] for p in read[len(inputs) :]]

    def _linearized(self, body: Program, inputs: Values) -> tuple[Values, Step]:
        count = len(self.use.active)
        outputs, pullback = self.linearize(body, inputs, self.varied, self.use.active)

        def backward(values: Values) -> Values:
            totals = pullback(values[:count], [*[None] * count, *values[count:]])
            return dense(totals, [inputs[position] for position in self.varied])

        return outputs, backward

    def _inputs(self, kept: Values) -> list[Value]:
        """The body's inputs. The initial state stands in for what nothing reads."""
        known = dict(zip(self.kept, kept, strict=True))
        return [known.get(position, x) for position, x in enumerate(self.use.operands)]

    def _kept(self, state: Values) -> list[Value]:
        return [state[position] for position in self.kept]

    def _buffers(self) -> list[Value]:
        return [zeros(x.type.with_shape((self.slots, *x.shape))) for x in self._kept(self.initial)]

    def _descend(
        self, stack: _Stack, state: Values, target: Value, whole: bool
    ) -> tuple[_Stack, Values]:
        """Go from the top checkpoint's state to the state before step `target`, and checkpoint on
        the way. The first run takes the `whole` state along; later ones only what is kept."""
        count = len(state)

        def step(remaining: Value, *state: Value) -> list[Value]:
            if whole:
                after = evaluate(self.op.body, [*state, *self.constants])
            else:
                after = evaluate(self.body, self._inputs(state))
            return [subtract(remaining, 1), *after]

        def stride(at: Value, *values: Value) -> list[Value]:
            now = stack.holding(values[count:])
            length = binomial_advance(add(subtract(target, at), 1), subtract(self.slots, now.depth))
            _, *state = repeat_while(lambda n, *_: less(0, n), step, [length, *values[:count]])
            at, kept = add(at, length), self._kept(state) if whole else state
            pushed = when(less(at, target), lambda: now.pushed(at, kept).changing, now.changing)
            return [at, *state, *pushed]

        # The state goes first: it is then copied out of its buffer, and the buffer is not copied.
        start = [row(stack.steps, stack.depth), *state, *stack.changing]
        _, *values = repeat_while(lambda at, *_: less(at, target), stride, start)
        return stack.holding(values[count:]), values[:count]

    def _unwind(self, stack: _Stack, end: Value, cotangents: Values) -> Values:
        """Reverse the steps before `end`."""
        count = len(stack.changing)

        def retreat(end: Value, *values: Value) -> list[Value]:
            now, step = stack.holding(values), subtract(end, 1)
            top = [row(buffer, row(now.slots, now.depth)) for buffer in now.buffers]
            now, state = self._descend(now, top, step, whole=False)
            inputs = self._inputs(state)
            read = [inputs[position] for position in self.read]
            before = evaluate(self.backward, [*values[count:], *read, *self.captured])
            return [step, *_popped(now, step).changing, *before]

        start = [end, *stack.changing, *cotangents]
        return repeat_while(lambda end, *_: less(0, end), retreat, start)[1 + count :]

    def with_known_length(self, trips: int) -> tuple[Values, Step]:
        """Binomial checkpointing. The last step is not repeated, but reversed as it first ran."""
        buffers = _stored(self._buffers(), number(0), self._kept(self.initial))
        stack = _Stack(
            number(0), zeros(ArrayType((self.slots,), INDEX)), Iota(self.slots)(), buffers
        )
        last = number(trips - 1)
        stack, state = self._descend(stack, self.initial, last, whole=True)
        results, backward = self._linearized(self.op.body, [*state, *self.constants])
        return results, lambda values: self._unwind(stack, last, backward(values))

    def with_unknown_length(self) -> tuple[Values, Step]:
        carried, start = self.op.carried, Online.start(self.slots)

        def advance(*values: Value) -> list[Value]:
            state, (step, *saved) = values[:carried], values[carried:]
            schedule, buffers = Online(*saved[: len(start)]), saved[len(start) :]

            def save() -> list[Value]:
                slot, after = schedule.take(step)
                return [*after, *_stored(buffers, slot, self._kept(state))]

            saving = when(schedule.wants(step), save, saved)
            return [*evaluate(self.op.body, [*state, *self.constants]), add(step, 1), *saving]

        final = loop(advance, [*self.initial, number(0), *start, *self._buffers()])
        end, *saved = final[carried:]

        def backward(values: Values) -> Values:
            slots, steps = Online(*saved[: len(start)]).in_order()
            depth = subtract(minimum(end, self.slots), 1)
            return self._unwind(_Stack(depth, steps, slots, saved[len(start) :]), end, values)

        return final[:carried], backward

    def run(self) -> tuple[Values, Step]:
        """Emit the loop. Returns its results, and a function that emits its backward pass."""
        trips = self.op.trips
        return self.with_unknown_length() if trips is None else self.with_known_length(trips)


def _popped(stack: _Stack, step: Value) -> _Stack:
    """The stack without a checkpoint for a step that has been reversed."""
    spent = equal(row(stack.steps, stack.depth), step)
    return stack._replace(depth=subtract(stack.depth, convert(spent, INDEX)))


def reverse_loop(op: Loop, use: Use, slots: int, linearize: Linearize, nested: bool) -> Reversed:
    """Emit a loop whose backward pass works from `slots` checkpoints.

    A `nested` loop takes them only in the backward pass, or each outer step would tape them all.
    """
    if not nested:
        results, backward = _Reversal(op, use, slots, linearize).run()
        return results, loop_pullback(use, op.carried, backward)

    def again(values: Values) -> Values:
        quiet = replace(op, body=without_effects(op.body))
        return _Reversal(quiet, use, slots, linearize).run()[1](values)

    return bind(op, *use.operands), loop_pullback(use, op.carried, again)
