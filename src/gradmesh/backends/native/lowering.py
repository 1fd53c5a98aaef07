"""From one device's program to statements."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gradmesh.backends.native import barriers, fusion, products, rules, solving, tensors  # noqa: F401
from gradmesh.backends.native.expressions import Buffer
from gradmesh.backends.native.frame import Frame, copying, held_type
from gradmesh.backends.native.laziness import count_reads, should_store
from gradmesh.backends.native.statements import (
    BeginOverwrite,
    Block,
    Choice,
    Offset,
    Statement,
    While,
    kept_by,
    roots,
)
from gradmesh.backends.native.tensors import Formula, Tensor, View
from gradmesh.ir import Equation, Program
from gradmesh.primitives.communication import Share
from gradmesh.primitives.control import Loop, Switch
from gradmesh.primitives.tape import ReadTape
from gradmesh.transforms.in_place import updated_inputs, updated_operands


def lower_device(
    program: Program, inputs: Sequence[View], outputs: Sequence[View], phase: Buffer
) -> Block:
    """Statements that write each output to its view, in place where that is also an input's."""
    frame, given = Frame(), set(inputs)
    frame.writable.update((view.buffer, view) for view in outputs if view in given)
    shared = set(frame.writable)
    pairs = zip(program.outputs, outputs, strict=True)
    frame.homes.update((value, view) for value, view in pairs if view.buffer not in shared)
    block = _deliver(frame, _run(frame, program, inputs), outputs, shared)
    for position, statement in enumerate(block.statements if shared else ()):
        if _overwrites(statement, shared):
            block.statements.insert(position, BeginOverwrite(phase))
            break
    return block


def _overwrites(statement: Statement, buffers: set[Buffer]) -> bool:
    if isinstance(statement, While) and not buffers.isdisjoint(kept_by(statement.initial.values())):
        return True
    if statement.blocks:
        return any(_overwrites(x, buffers) for block in statement.blocks for x in block.statements)
    return not isinstance(statement, Offset) and not buffers.isdisjoint(kept_by(statement.writes))


def _deliver(
    frame: Frame, results: Sequence[Tensor], targets: Sequence[View], shared: set[Buffer]
) -> Block:
    """End a program by writing its results, whose targets in `shared` also held its inputs."""
    pending = [(x, view) for x, view in zip(results, targets, strict=True) if not view.same_as(x)]
    if kept_by(frame.lent) & shared:
        pending = [(frame.detached(x, frame.borrowed), view) for x, view in pending]
        frame.values.clear()
        barriers.take_back(frame)
    # Whatever reads a target is computed before any is written, unless it is that target's own
    # value and reads it element for element.
    written = roots(view for _, view in pending) & shared
    pending = [
        (frame.detached(x, written - roots([view]) if _in_step(x, view) else written), view)
        for x, view in pending
    ]
    for x, view in pending:
        frame.store(x, view)
    return _finish(frame)


def _in_step(x: Tensor, target: View) -> bool:
    return not x.sources.isdisjoint(target.sources) and fusion.replaces_in_step(
        copying(x, target), target.buffer, target.buffer
    )


def _finish(frame: Frame) -> Block:
    frame.values.clear()
    barriers.take_back(frame)
    fusion.drop_unread_stores(frame.block)
    return frame.block


def _run(frame: Frame, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    reads = count_reads(program)
    for var, x in zip(program.inputs, inputs, strict=True):
        if var in reads:
            frame.values[var] = x
    for equation, dying in zip(program.equations, program.last_uses, strict=True):
        frame.source = equation.source
        operands = list(map(frame.tensor, equation.operands))
        for value in dying:
            frame.values.discard(value)
        unused = set(dying)
        for result, x in zip(equation.results, _lower(frame, equation, operands), strict=True):
            if result not in unused:
                at_home = isinstance(x, Formula) and result in frame.homes
                if at_home or should_store(x, reads[result]):
                    x = frame.store(x, frame.place_for(result))
                frame.values[result] = x
    return list(map(frame.tensor, program.outputs))


def _lower(frame: Frame, equation: Equation, operands: list[Tensor]) -> Sequence[Tensor]:
    op, results = equation.op, equation.results
    if isinstance(op, Share):
        return barriers.share(op, frame, operands)
    if isinstance(op, Loop | Switch):
        if op.has_effects:
            operands = [frame.detached(x, frame.borrowed) for x in operands]
            frame.evict(frame.borrowed)
        if isinstance(op, Loop):
            return _loop(frame, op, operands)
        return _switch(frame, op, operands, updated_operands(equation))
    if not op.has_effects and not any(held_type(result.type).size for result in results):
        return [tensors.filled(result.type, 0) for result in results]
    if isinstance(op, ReadTape):
        return [rules.read_tape(frame, equation.operands[0].type, *operands)]
    if len(results) == 1 and (lowered := rules.lower(op, frame, results[0], *operands)):
        return [lowered]
    places = list(map(frame.place_for, results))
    frame.call_host(op, operands, places)
    return places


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


def _loop(frame: Frame, op: Loop, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """State lives behind pointers. A trip updates it in place, or swaps spares in."""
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
            body.steady.setdefault(x.buffer, frame)
    state = [View(x.type, Buffer(), x.strides) for x in first]
    spares = [View(x.type, Buffer(), x.strides) for x in first]
    body.writable.update((x.buffer, x) for x in state)
    body.homes.update(zip(op.body.outputs, spares, strict=True))
    following: dict[Buffer, Buffer] = {}
    unclaimed = {own.buffer: own for own in state}
    for own, spare, x in zip(state, spares, _run(body, op.body, [*state, *constants]), strict=True):
        old = unclaimed.get(x.buffer) if isinstance(x, View) else None
        if old and old.same_as(x) and old.strides == own.strides:
            following[own.buffer] = unclaimed.pop(old.buffer).buffer
        else:
            following[own.buffer] = body.store(x, spare).buffer
    _finish(body)

    initial = {own.buffer: x.buffer for own, x in zip(state, first, strict=True)}
    aliases: dict[Buffer, Buffer] = {}
    kept = set(following.values())
    lifetimes = fusion.Lifetimes(body.block)
    freed: dict[object, dict[View, None]] = defaultdict(dict)
    for own in unclaimed.values():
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
    rotation = {pointer: source for pointer, source in following.items() if pointer is not source}
    for pointer in rotation:
        pointer.keeps = [initial[pointer], rotation[pointer]]
    touched = roots([*initial, *initial.values()])
    loop = While(
        state[0], body.block, initial, rotation, aliases, reads=touched, writes=set(touched)
    )
    _add_nested(frame, loop)
    return [own if own.buffer in rotation else x for own, x in zip(state, first, strict=True)]


def _switch(
    frame: Frame, op: Switch, given: Sequence[Tensor], ties: Sequence[int | None]
) -> Sequence[Tensor]:
    """A result that some branch makes by updating an operand takes that operand's memory."""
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
        side.homes.update((value, view) for value, view in pairs if view.buffer not in shared)
        outputs = _run(side, branch, operands[1:])
        blocks.append(_deliver(side, outputs, results, shared))
    index = frame.view(operands[0])
    _add_nested(frame, Choice(index, blocks, reads=roots([index]) | shared, writes=roots(results)))
    return results
