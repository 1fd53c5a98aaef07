"""Lowering loops and branches: where their state lives, and what they update in place.

Loop(x): x = x * 2        ->   While: x[i] = x[i] * 2, in place
Loop(x): x = roll(x, 1)   ->   While: spare[i] = x[i - 1]; then the two pointers swap
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import Block, Choice, Statement, While, roots
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import fusion, rules
from gradmesh.backends.native.lower.equations import deliver, finish_block, lower_program
from gradmesh.backends.native.lower.frame import Frame, held_type
from gradmesh.ir import Equation, Primitive
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.in_place import updated_inputs, updated_operands


def _given_back(frame: Frame, op: Primitive, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """A nested program with barriers outlives what peers have lent, so that is copied first."""
    if op.has_effects:
        operands = [frame.detached(x, frame.borrowed) for x in operands]
        frame.evict(frame.borrowed)
    return operands


def _captured(frame: Frame, x: Tensor) -> Tensor:
    """An operand as a nested program should see it: computed once, outside."""
    return frame.view(x) if x.cost else x


def _apart_from(frame: Frame, operands: Sequence[Tensor], updated: Iterable[int]) -> list[Tensor]:
    """Copy the small operands that read a larger one, which can then be updated in place."""
    sizes = {
        x.buffer.root: x.size
        for position in updated
        if isinstance(x := operands[position], View) and x.buffer in frame.writable
    }
    return [
        frame.copy(y) if any(y.size < sizes.get(root, 0) for root in y.sources) else y
        for y in operands
    ]


def _count_sources(operands: Iterable[Tensor]) -> Counter[Buffer]:
    return Counter(root for x in operands for root in x.sources)


def _add_nested(frame: Frame, statement: Statement) -> None:
    for block in statement.blocks:
        for inner in block.statements:
            statement.reads |= inner.reads - block.buffers
            statement.writes |= inner.writes - block.buffers
    frame.add(statement)


@rules.lower_equation.register
def _loop(
    op: Loop, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor]:
    """WorkerState lives behind pointers. A trip updates it in place, or swaps spares in."""
    operands = _given_back(frame, op, operands)
    operands = [*operands[: op.carried], *(_captured(frame, x) for x in operands[op.carried :])]
    operands = _apart_from(frame, operands, range(op.carried))
    constants = operands[op.carried :]
    first: list[View] = []
    unread = _count_sources(operands)
    for position, x in enumerate(operands[: op.carried]):
        unread.subtract(x.sources)
        # Other strides would slow every trip, and are only worth it for an update in place.
        in_place = updated_inputs(op.body)[position] == position
        suits = in_place or (isinstance(x, View) and x.is_usual)
        first.append(frame.claim(x, unread) if suits else frame.copy(x))

    body = Frame(frame)
    for x in constants:
        if isinstance(x, View):
            body.invariant.setdefault(x.buffer, frame)
    state = [View(x.type, Buffer(), x.strides) for x in first]
    spares = [View(x.type, Buffer(), x.strides) for x in first]
    body.writable.update((x.buffer, x) for x in state)
    body.destinations.update(zip(op.body.outputs, spares, strict=True))
    following: dict[Buffer, Buffer] = {}
    unclaimed = {own.buffer: own for own in state}
    for own, spare, x in zip(
        state, spares, lower_program(body, op.body, [*state, *constants]), strict=True
    ):
        old = unclaimed.get(x.buffer) if isinstance(x, View) else None
        if old and old.same_as(x) and old.strides == own.strides:
            following[own.buffer] = unclaimed.pop(old.buffer).buffer
        else:
            following[own.buffer] = body.store(x, spare).buffer
    finish_block(body)
    initial = {own.buffer: x.buffer for own, x in zip(state, first, strict=True)}
    aliases = _place_spares(frame, body.block, state, spares, initial, following)
    rotation = {pointer: source for pointer, source in following.items() if pointer is not source}
    for pointer in rotation:
        pointer.keeps = [initial[pointer], rotation[pointer]]
    touched = roots([*initial, *initial.values()])
    loop = While(state[0], body.block, initial, rotation, aliases, reads=touched, writes={*touched})
    _add_nested(frame, loop)
    return [own if own.buffer in rotation else x for own, x in zip(state, first, strict=True)]


def _place_spares(
    frame: Frame,
    body: Block,
    state: Sequence[View],
    spares: Sequence[View],
    initial: dict[Buffer, Buffer],
    following: dict[Buffer, Buffer],
) -> dict[Buffer, Buffer]:
    """Give each spare in use the memory of state that is dead by then, or else memory to swap with.

    This completes `initial` and `following`, and returns the spares of the first kind.
    """
    aliases: dict[Buffer, Buffer] = {}
    kept = set(following.values())
    lifetimes = fusion.Lifetimes(body)
    freed: dict[object, dict[View, None]] = defaultdict(dict)
    for own in (x for x in state if x.buffer not in kept):
        freed[own.type, own.strides][own] = None
    for own, spare in zip(state, spares, strict=True):
        if spare.buffer not in kept:
            continue
        alike = freed[own.type, own.strides]
        candidates = [*[own] * (own in alike), *itertools.islice(alike, fusion.WINDOW)]
        dead = next(
            (x for x in candidates if lifetimes.can_overwrite(x.buffer, spare.buffer)), None
        )
        old = dead or candidates[0]
        del alike[old]
        if dead:
            following[own.buffer] = aliases[spare.buffer] = old.buffer
        else:
            initial[spare.buffer] = frame.scratch(own.span)
            following[spare.buffer] = old.buffer
    return aliases


@rules.lower_equation.register
def _switch(
    op: Switch, frame: Frame, equation: Equation, given: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A result that some branch makes by updating an operand takes that operand's memory."""
    given, ties = _given_back(frame, op, given), updated_operands(equation)
    operands = [frame.view(given[0]), *(_captured(frame, x) for x in given[1:])]
    operands = _apart_from(frame, operands, filter(None, ties))
    results: list[View] = []
    tied: dict[int, View] = {}
    unread = _count_sources(operands)
    for position, type in zip(ties, op.branches[0].output_types, strict=True):
        if position is None or position in tied:
            results.append(frame.allocate(held_type(type)))
        else:
            unread.subtract(operands[position].sources)
            operands[position] = tied[position] = frame.claim(operands[position], unread)
            results.append(tied[position])
    shared, blocks = roots(tied.values()), []
    for branch in op.branches:
        side = Frame(frame)
        side.writable.update((view.buffer, view) for view in tied.values())
        pairs = list(zip(branch.outputs, results, strict=True))
        side.destinations.update(
            (value, view) for value, view in pairs if view.buffer not in shared
        )
        outputs = lower_program(side, branch, operands[1:])
        blocks.append(deliver(side, outputs, results, shared))
    index = frame.view(operands[0])
    _add_nested(frame, Choice(index, blocks, reads=roots([index]) | shared, writes=roots(results)))
    return results
