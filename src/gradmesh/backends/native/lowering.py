"""From one device's program to statements."""

from collections.abc import Iterable, Sequence

from gradmesh.backends.native import barriers, fusion, products, rules, solving, tensors  # noqa: F401
from gradmesh.backends.native.expressions import Buffer
from gradmesh.backends.native.frame import Frame, copying, held_type
from gradmesh.backends.native.laziness import count_reads, should_store
from gradmesh.backends.native.statements import Block, Choice, Statement, While, kept_by, roots
from gradmesh.backends.native.tensors import Formula, Tensor, View
from gradmesh.ir import Equation, Program, Value, Var
from gradmesh.primitives.boxes import DynamicUpdate
from gradmesh.primitives.communication import Share
from gradmesh.primitives.control import Loop, Switch
from gradmesh.primitives.indexing import Scatter
from gradmesh.primitives.tape import ReadTape


def lower_device(program: Program, inputs: Sequence[View], outputs: Sequence[View]) -> Block:
    """Statements that write each output to its view, in place where that is also an input's."""
    frame = Frame()
    frame.writable.update((view.buffer, view) for view in outputs if view in inputs)
    shared = set(frame.writable)
    pairs = zip(program.outputs, outputs, strict=True)
    frame.homes.update((value, view) for value, view in pairs if view.buffer not in shared)
    return _deliver(frame, _run(frame, program, inputs), outputs, shared)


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
    frame.values.update(zip(program.inputs, inputs, strict=True))
    reads = count_reads(program)
    for unused in set(program.inputs).difference(reads):
        del frame.values[unused]
    for equation, dying in zip(program.equations, program.last_uses, strict=True):
        frame.source = equation.source
        operands = list(map(frame.tensor, equation.operands))
        for value in dying:
            frame.values.pop(value, None)
        for result, x in zip(equation.results, _lower(frame, equation, operands), strict=True):
            if result not in dying:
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
        return _loop(frame, op, operands) if isinstance(op, Loop) else _switch(frame, op, operands)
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
    large = [
        x for p in updated if isinstance(x := operands[p], View) and x.buffer in frame.writable
    ]
    return [
        frame.copy(y) if any(y.size < x.size and x.sources & y.sources for x in large) else y
        for y in operands
    ]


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
    for position, x in enumerate(operands[: op.carried]):
        others = [*first, *operands[position + 1 : op.carried], *constants]
        # Other strides would slow every trip, and are only worth it for an update in place.
        in_place = _updated_input(op.body, op.body.outputs[position]) == position
        suits = in_place or (isinstance(x, View) and x.is_usual)
        first.append(frame.claim(x, others) if suits else frame.copy(x))
    body = Frame(frame)
    for x in constants:
        if isinstance(x, View):
            body.steady.setdefault(x.buffer, frame)
    state = [View(x.type, Buffer(), x.strides) for x in first]
    spares = [View(x.type, Buffer(), x.strides) for x in first]
    body.writable.update((x.buffer, x) for x in state)
    body.homes.update(zip(op.body.outputs, spares, strict=True))
    following: dict[Buffer, Buffer] = {}
    for own, spare, x in zip(state, spares, _run(body, op.body, [*state, *constants]), strict=True):
        unclaimed = (
            s
            for s in state
            if s.same_as(x) and s.strides == own.strides and s.buffer not in following.values()
        )
        following[own.buffer] = (next(unclaimed, None) or body.store(x, spare)).buffer
    _finish(body)

    initial = {own.buffer: x.buffer for own, x in zip(state, first, strict=True)}
    aliases: dict[Buffer, Buffer] = {}
    kept = set(following.values())
    freed = [own for own in state if own.buffer not in kept]
    for own, spare in zip(state, spares, strict=True):
        if spare.buffer not in kept:
            continue
        alike = sorted(
            (x for x in freed if (x.type, x.strides) == (own.type, own.strides)),
            key=lambda x: x is not own,
        )
        dead = [x for x in alike if fusion.can_overwrite(body.block, x.buffer, spare.buffer)]
        old = (dead or alike)[0]
        freed.remove(old)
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


def _updated_input(program: Program, value: Value) -> int | None:
    """The input that a chain of updates in place would turn into `value`."""
    for equation in reversed(program.equations):
        if isinstance(value, Var) and value in equation.results:
            op, position = equation.op, equation.results.index(value)
            if isinstance(op, Switch):
                found = _tied_operand(op, position)
            else:
                found = position if isinstance(op, Loop | DynamicUpdate | Scatter) else None
            if found is None:
                return None
            value = equation.operands[found]
    return next((position for position, var in enumerate(program.inputs) if var is value), None)


def _tied_operand(op: Switch, result: int) -> int | None:
    found = (_updated_input(branch, branch.outputs[result]) for branch in op.branches)
    return next((position + 1 for position in found if position is not None), None)


def _switch(frame: Frame, op: Switch, given: Sequence[Tensor]) -> Sequence[Tensor]:
    """A result that some branch makes by updating an operand takes that operand's memory."""
    operands = [frame.view(given[0]), *(_captured(frame, x) for x in given[1:])]
    ties = [_tied_operand(op, number) for number in range(len(op.branches[0].outputs))]
    operands = _apart_from(frame, operands, filter(None, ties))
    results: list[View] = []
    tied: dict[int, View] = {}
    for position, type in zip(ties, op.branches[0].output_types, strict=True):
        if position is None or position in tied:
            results.append(frame.allocate(held_type(type)))
        else:
            others = [*operands[:position], *operands[position + 1 :]]
            operands[position] = tied[position] = frame.claim(operands[position], others)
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
