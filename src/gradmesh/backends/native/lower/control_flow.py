"""Lowering loops and branches: where their state lives, and what they update in place.

Loop(x): x = x * 2        ->   While: x[i] = x[i] * 2, in place
Loop(x): x = roll(x, 1)   ->   While: spare[i] = x[i - 1]; then the two pointers swap
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Buffer, constant, operation, reachable
from gradmesh.backends.native.ir.statements import Block, Check, Choice, While, needed_by, roots
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import fusion, integers, rules
from gradmesh.backends.native.lower.counters import Counters
from gradmesh.backends.native.lower.equations import deliver, lower_equations, lower_program
from gradmesh.backends.native.lower.frame import Frame, held_type
from gradmesh.backends.native.lower.hoisted_checks import hoist_checks
from gradmesh.backends.native.lower.independence import independent_totals
from gradmesh.backends.native.lower.inlining import has_pieces
from gradmesh.backends.native.lower.predication import add_without_branch, known_in_branch
from gradmesh.backends.native.lower.trips_as_axis import add_as_kernels
from gradmesh.ir import Equation, Primitive, Program
from gradmesh.primitives.control.calls import Insist, Reject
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
    return frame.computed(x) if x.cost else x


def _loop_constants(
    frame: Frame, starts: Tensor, operands: Sequence[Tensor]
) -> tuple[list[Tensor], list[Affine]]:
    """A loop's constants as its body should see them, and what is known of them there.

    An index whose check was hoisted is 0 unless the loop starts, which in the body it has.
    """
    operands = [frame.copy(x) if has_pieces(x) else x for x in operands]
    constants = [integers.on_symbols(frame, x) or _captured(frame, x) for x in operands]
    known = list(integers.condition_of(frame, starts.at(())) or ())
    for number, x in enumerate(constants):
        if values := integers.settled(frame, tuple(known), x):
            constants[number] = integers.as_tensor(x.at(()).position.substituted(values))
            known += [fact.substituted(values) for fact in frame.facts]
    return constants, known


def _apart_from(frame: Frame, operands: Sequence[Tensor], updated: Iterable[int]) -> list[Tensor]:
    """Copy the small operands that read a larger one, which can then be updated in place."""
    sizes = {
        x.buffer.root: x.size
        for position in updated
        if isinstance(x := operands[position], View) and x.buffer in frame.writable
    }
    return [
        frame.computed(y) if any(y.size < sizes.get(root, 0) for root in y.sources) else y
        for y in operands
    ]


def _anew(x: View) -> View:
    """The same memory with another value, which the symbols for the old one do not stand for."""
    return View(x.type, x.buffer, x.strides, x.offset)


def _is_known(x: Tensor) -> bool:
    """Whether it is a scalar that is no value in memory, and should not be made one."""
    return not x.shape and not x.sources


def _count_sources(operands: Iterable[Tensor]) -> Counter[Buffer]:
    return Counter(root for x in operands for root in x.sources)


@rules.lower_equation.register
def _loop(
    op: Loop, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Counters are symbols, and other scalars are overwritten at the end of a trip. Arrays live
    behind pointers: a trip updates them in place, or swaps spares in."""
    operands = _given_back(frame, op, operands)
    constants, known = _loop_constants(frame, operands[0], operands[op.carried :])
    operands = [*operands[: op.carried], *constants]
    counters = Counters(frame, op, operands)
    inputs = {position: integers.as_tensor(x) for position, x in counters.values.items()}
    results = {position: integers.as_tensor(counters.final(position)) for position in inputs}
    if counters.condition:
        inputs[0], results[0] = (tensors.filled(operands[0].type, x) for x in (True, False))
    held = [position for position in range(op.carried) if position not in inputs]
    unread, scalars = _count_sources([*(operands[p] for p in held), *operands[op.carried :]]), {}
    for position in (p for p in held if not operands[p].shape):
        # Every other operand may still have to read it.
        others = unread - _count_sources([operands[position]])
        scalars[position] = _anew(frame.claim(operands[position], others))
    arrays = [position for position in held if position not in scalars]
    operands = [*(operands[position] for position in arrays), *operands[op.carried :]]
    operands = _apart_from(frame, operands, range(len(arrays)))
    constants, unread = operands[len(arrays) :], _count_sources(operands)
    first: list[View] = []
    for position, x in zip(arrays, operands, strict=False):
        unread.subtract(x.sources)
        # Other strides would slow every trip, and are only worth it for an update in place.
        if updated_inputs(op.body)[position] == position:
            first.append(frame.claim(x, unread, equation.results[position]))
        else:
            is_usual = isinstance(x, View) and x.is_usual and frame.owned(x)
            first.append(frame.claim(x, unread) if is_usual else frame.copy(x))

    body = Frame(frame)
    body.learn([*known, *counters.bounds])
    for x in constants:
        if isinstance(x, View):
            body.invariant.setdefault(x.buffer, frame)
    state = [View(x.type, Buffer(), x.strides) for x in first]
    spares = [View(x.type, Buffer(), x.strides) for x in first]
    body.writable.update((x.buffer, x) for x in (*state, *scalars.values()))
    body.destinations.update(zip([op.body.outputs[p] for p in arrays], spares, strict=True))
    inputs |= scalars | dict(zip(arrays, state, strict=True))
    outputs = lower_program(body, op.body, [*(inputs[p] for p in range(op.carried)), *constants])
    following: dict[Buffer, Buffer] = {}
    unclaimed = {own.buffer: own for own in state}
    for own, spare, x in zip(state, spares, [outputs[p] for p in arrays], strict=True):
        old = unclaimed.get(x.buffer) if isinstance(x, View) else None
        if old and old.same_as(x) and old.strides == own.strides:
            following[own.buffer] = unclaimed.pop(old.buffer).buffer
        else:
            following[own.buffer] = body.store(x, spare).buffer
    deliver(body, [outputs[p] for p in scalars], list(scalars.values()), roots(scalars.values()))
    initial = {own.buffer: x.buffer for own, x in zip(state, first, strict=True)}
    aliases = _place_spares(frame, body.block, state, spares, initial, following)
    rotation = {pointer: source for pointer, source in following.items() if pointer is not source}
    for pointer in rotation:
        pointer.keeps = [initial[pointer], rotation[pointer]]
    condition = counters.condition or scalars[0].at(())
    touched = roots([*initial, *initial.values(), *scalars.values()])
    loop = While(
        condition,
        counters.trip,
        counters.total,
        body.block,
        initial,
        rotation,
        aliases,
        most_trips=counters.trip.high,
    )
    loop.reads = touched | needed_by(list(reachable([condition])))
    loop.writes = {*touched, counters.total}
    state_bytes = sum(x.type.nbytes for x in first)
    checked = () if op.has_effects else hoist_checks(frame, loop, counters)
    if not add_as_kernels(frame, loop, counters, checked, state_bytes):
        if counters.condition:
            held_in = [*first, *scalars.values()]
            loop.find_totals = partial(independent_totals, loop, held_in, frame.may_reorder)
        frame.add_nested(loop)
    for position, own, x in zip(arrays, state, first, strict=True):
        results[position] = own if own.buffer in rotation else x
    results |= {position: _anew(x) for position, x in scalars.items()}
    return [results[position] for position in range(op.carried)]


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


def _inlined(frame: Frame, branch: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    outputs = lower_equations(frame, branch, operands)
    for value in branch.outputs:
        frame.values.discard(value)
    return outputs


@rules.lower_equation.register
def _switch(
    op: Switch, frame: Frame, equation: Equation, given: Sequence[Tensor]
) -> Sequence[Tensor]:
    """A result that some branch makes by updating an operand takes that operand's memory."""
    chooser = given[0].at(())
    if chooser.op == "constant":
        return _inlined(frame, op.branches[int(chooser.detail)], given[1:])
    rejects = [any(isinstance(x.op, Reject | Insist) for x in own.equations) for own in op.branches]
    if sorted(rejects) == [False, True] and not op.has_effects:
        passing, failure = rejects.index(False), Frame(frame)
        lower_program(failure, op.branches[1 - passing], given[1:])
        frame.add_nested(Check(operation("equal", chooser, constant(passing)), failure.block))
        frame.learn(known_in_branch(chooser, passing))
        return _inlined(frame, op.branches[passing], given[1:])
    given, ties = _given_back(frame, op, given), updated_operands(equation)
    operands = [frame.view(given[0]), *(_captured(frame, x) for x in given[1:])]
    operands = _apart_from(frame, operands, filter(None, ties))
    results: list[View] = []
    tied: dict[int, View] = {}
    unread = _count_sources(operands)
    for position, result in zip(ties, equation.results, strict=True):
        if (
            position is None
            or position in tied
            or result.type.tape
            or _is_known(operands[position])
        ):
            is_array = result.shape and not result.type.tape
            results.append(
                frame.place_for(result) if is_array else frame.allocate(held_type(result.type))
            )
        else:
            unread.subtract(operands[position].sources)
            operands[position] = tied[position] = frame.claim(operands[position], unread, result)
            results.append(_anew(tied[position]))
    shared, blocks = roots(tied.values()), []
    for number, branch in enumerate(op.branches):
        side = Frame(frame)
        side.learn(known_in_branch(chooser, number))
        side.writable.update((view.buffer, view) for view in tied.values())
        pairs = list(zip(branch.outputs, results, strict=True))
        side.destinations.update(
            (value, view) for value, view in pairs if view.buffer not in shared
        )
        outputs = lower_program(side, branch, operands[1:])
        blocks.append(deliver(side, outputs, results, shared))
    index = frame.view(operands[0])
    choice = Choice(index, blocks, reads=roots([index]) | shared, writes=roots(results))
    if op.has_effects or not add_without_branch(frame, chooser, choice):
        frame.add_nested(choice)
    return results
