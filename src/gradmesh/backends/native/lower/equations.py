"""From one device's program to statements.

y = x * 2; z = Transpose(y); s = Reduce(add, z)   ->   Kernel(i, j): s[j] add= x[i, j] * 2

`y` and `z` stay formulas, which are computed inside the kernel that reads them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import (
    BeginOverwrite,
    Block,
    Statement,
    While,
    kept_by,
    roots,
)
from gradmesh.backends.native.ir.tensors import Formula, Tensor, View
from gradmesh.backends.native.lower import barriers, fusion, rules
from gradmesh.backends.native.lower.demand import restrict_to_demand
from gradmesh.backends.native.lower.frame import Frame, copying, held_type
from gradmesh.backends.native.lower.inlining import (
    DEEPEST,
    MOST_WAITING_COST,
    count_reads,
    last_steps,
    should_store,
)
from gradmesh.backends.native.lower.storage_order import Reordering
from gradmesh.ir import Equation, Program, Value
from gradmesh.transforms.in_place import final_values

# A result, and where it must end up.
type _Delivery = tuple[Tensor, View]


def lower_device(
    program: Program,
    inputs: Sequence[View],
    outputs: Sequence[View],
    phase: Buffer,
    is_alone: bool,
    storage: Reordering = Reordering(),  # noqa: B008
) -> Block:
    """Statements that write each output to its view, in place where that is also an input's."""
    frame, given = Frame(), set(inputs)
    frame.may_reorder = is_alone
    frame.writable.update((view.buffer, view) for view in outputs if view in given)
    shared = frame.overwritten = set(frame.writable)
    pairs = list(zip(program.outputs, outputs, strict=True))
    frame.last_steps = last_steps(program, {x for x, view in pairs if view.buffer in shared})
    frame.destinations.update((value, view) for value, view in pairs if view.buffer not in shared)
    with tensors.storing(storage.orders):
        inputs = [frame.copy(x) if p in storage.copied else x for p, x in enumerate(inputs)]
        block = deliver(frame, lower_program(frame, program, inputs), outputs, shared)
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
    return not buffers.isdisjoint(kept_by(statement.writes))


def deliver(
    frame: Frame, results: Sequence[Tensor], targets: Sequence[View], shared: set[Buffer]
) -> Block:
    """End a program by writing its results, whose targets in `shared` also held its inputs."""
    pending = [(x, view) for x, view in zip(results, targets, strict=True) if not view.same_as(x)]
    if kept_by(frame.lent) & (shared | roots(view for _, view in pending)):
        pending = [(frame.detached(x, frame.borrowed), view) for x, view in pending]
        frame.values.clear()
        barriers.take_back(frame)
    # Whatever reads a target is computed before any is written, unless it is that target's own
    # value and reads it element for element.
    written = roots(view for _, view in pending) & shared
    for group in _linked(pending, written):
        ready = [
            (frame.detached(x, written - roots([view]) if _in_step(x, view) else written), view)
            for x, view in group
        ]
        for x, view in ready:
            frame.store(x, view)
    return finish_block(frame)


def _linked(pending: Sequence[_Delivery], written: set[Buffer]) -> Iterator[list[_Delivery]]:
    """Those that share a written buffer go together, so that their kernels can become one."""
    touched = [(kept_by(x.sources) | roots([view])) & written for x, view in pending]
    users = defaultdict[Buffer, list[int]](list)
    for number, buffers in enumerate(touched):
        for buffer in buffers:
            users[buffer].append(number)
    done = set[int]()
    for first in (n for n in range(len(pending)) if n not in done):
        group, found = {first}, [first]
        while found:
            new = {n for buffer in touched[found.pop()] for n in users.pop(buffer, ())} - group
            group |= new
            found += new
        done |= group
        yield [pending[number] for number in sorted(group)]


def _in_step(x: Tensor, target: View) -> bool:
    return not x.sources.isdisjoint(target.sources) and fusion.replaces_in_step(
        copying(x, target), target.buffer, target.buffer
    )


def finish_block(frame: Frame) -> Block:
    frame.values.clear()
    barriers.take_back(frame)
    fusion.drop_unread_stores(frame.block)
    restrict_to_demand(frame.block, frame.first_facts)
    fusion.drop_unused_symbols(frame.block)
    return frame.block


def lower_program(frame: Frame, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Lower the whole of a frame's program, and return its outputs."""
    frame.final_values, destinations = final_values(program), dict(frame.destinations)
    outputs = lower_equations(frame, program, inputs)
    # An earlier version of an output may still lie where the last one has yet to be copied.
    for value, view in destinations.items():
        if view.buffer in frame.writable and not view.same_as(own := frame.tensor(value)):
            outputs = [x if x is own else frame.detached(x, [view.buffer.root]) for x in outputs]
    return outputs


def lower_equations(frame: Frame, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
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
                has_destination = isinstance(x, Formula) and result in frame.destinations
                if has_destination:
                    x = frame.store(x, frame.place_for(result))
                elif should_store(x, reads[result]) and not _waits(frame, result, x):
                    is_updated = result in frame.final_values and not x.is_ragged
                    x = (
                        frame.store(x, frame.place_to_update(result, x.type))
                        if is_updated
                        else frame.computed(x)
                    )
                frame.values[result] = x
    return list(map(frame.tensor, program.outputs))


def _waits(frame: Frame, result: Value, x: Tensor) -> bool:
    """Whether a new version of an input is best computed by the kernel that overwrites it."""
    is_small = isinstance(x, Formula) and x.cost <= MOST_WAITING_COST and x.depth <= DEEPEST
    reads_state = any(source in frame.overwritten for source in x.sources)
    return is_small and reads_state and result in frame.last_steps


def _lower(frame: Frame, equation: Equation, operands: list[Tensor]) -> Sequence[Tensor]:
    op, results = equation.op, equation.results
    if not (op.has_effects or op.bodies or any(held_type(x.type).size for x in results)):
        return [tensors.filled(result.type, 0) for result in results]
    if (several := rules.lower_equation(op, frame, equation, operands)) is not None:
        return several
    if len(results) == 1 and (lowered := rules.lower(op, frame, results[0], *operands)):
        return [lowered]
    places = list(map(frame.place_for, results))
    frame.call_host(op, operands, places)
    return places
