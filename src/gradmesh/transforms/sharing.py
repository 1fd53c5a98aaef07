"""Collectives between threads, as barriers and reads of each other's arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gradmesh.ir import ArrayType, Builder, Equation, Program, Value, bind
from gradmesh.ir.builder import building
from gradmesh.ir.program import Environment, replay
from gradmesh.layout import box_shape, cuts
from gradmesh.primitives.communication import (
    AllGather,
    AllReduce,
    Exchange,
    ReduceScatter,
    Share,
    resized,
)
from gradmesh.primitives.control import Loop, Switch
from gradmesh.primitives.elementwise import SCALAR_OPS
from gradmesh.primitives.movement import reshape
from gradmesh.primitives.window import concatenate, crop_axis
from gradmesh.transforms.rounds import into_rounds

# From this many bytes, a group of more than two divides an all-reduce among its members.
DIVIDED_REDUCTION = 32768


def share_memory(programs: Sequence[Program], devices: Sequence[int]) -> list[Program]:
    """Replace the collectives in the programs of one process's devices by `Share`."""
    if not any(program.has_effects for program in programs):
        return list(programs)
    threads = [_Thread(program, device) for program, device in zip(programs, devices, strict=True)]
    for number, stage in enumerate(zip(*into_rounds(programs), strict=True)):
        if number % 2:
            _communicate(threads, stage)
        else:
            _compute(threads, stage)
    return [t.builder.finish(t.values.read(t.program.outputs))[0] for t in threads]


class _Thread:
    def __init__(self, program: Program, device: int) -> None:
        self.program = program
        self.device = device
        self.builder = Builder()
        self.values = Environment({var: self.builder.input(var.type) for var in program.inputs})


def _compute(threads: Sequence[_Thread], stage: Sequence[Sequence[Equation]]) -> None:
    # Loops and branches that communicate are in every program, and are lowered together.
    lowered = {}
    nested = [[e for e in equations if e.op.bodies and e.op.has_effects] for equations in stage]
    for equations in zip(*nested, strict=True):
        devices = [thread.device for thread in threads]
        bodies = [
            share_memory(b, devices) for b in zip(*(e.op.bodies for e in equations), strict=True)
        ]
        for equation, own in zip(equations, zip(*bodies, strict=True), strict=True):
            op = equation.op
            lowered[equation] = replace(op, body=own[0]) if isinstance(op, Loop) else Switch(own)
    for thread, own_equations in zip(threads, stage, strict=True):
        with building(thread.builder):
            for equation in replay(own_equations):
                operands = thread.values.read(equation.operands)
                results = bind(lowered.get(equation, equation.op), *operands)
                thread.values.write(equation.results, results)


@dataclass
class _Transfer:
    """One device's part in a collective.

    Attributes:
        posts: What it posts, by slot.
        reads: The (device, slot, type) of each array that it reads.
        finish: Gives the results from those arrays, or another transfer for the next barrier.
        slot_count: The number of slots, which is the same for all devices.
    """

    posts: dict[int, Value]
    reads: list[tuple[int, int, ArrayType]]
    finish: Callable[[Sequence[Value]], Sequence[Value] | _Transfer]
    slot_count: int = 1


def _communicate(threads: Sequence[_Thread], stage: Sequence[Sequence[Equation]]) -> None:
    divided = [
        max(e.operands[0].type.nbytes for e in equations) >= DIVIDED_REDUCTION
        if isinstance(equations[0].op, AllReduce)
        else False
        for equations in zip(*stage, strict=True)
    ]
    active: list[dict[Equation, _Transfer]] = []
    for thread, equations in zip(threads, stage, strict=True):
        with building(thread.builder):
            pairs = zip(replay(equations), divided, strict=True)
            active.append({e: _begin(e, thread, divide) for e, divide in pairs})
    while active[0]:
        sizes = tuple(map(max, zip(*map(_slot_bytes, active), strict=True)))
        devices = [thread.device for thread in threads]
        active = [
            _meet(thread, own, devices, sizes) for thread, own in zip(threads, active, strict=True)
        ]


def _slot_bytes(transfers: dict[Equation, _Transfer]) -> list[int]:
    return [
        transfer.posts[slot].type.nbytes if slot in transfer.posts else 0
        for transfer in transfers.values()
        for slot in range(transfer.slot_count)
    ]


def _meet(
    thread: _Thread,
    transfers: dict[Equation, _Transfer],
    devices: Sequence[int],
    sizes: tuple[int, ...],
) -> dict[Equation, _Transfer]:
    """Emit one barrier for all the transfers, and return those that need another."""
    posts, reads, base = {}, [], 0
    for transfer in transfers.values():
        posts.update({base + slot: value for slot, value in transfer.posts.items()})
        reads += [(devices.index(d), base + slot, type) for d, slot, type in transfer.reads]
        base += transfer.slot_count
    unfinished, arrived = {}, None
    with building(thread.builder):
        for equation in replay(list(transfers)):
            if arrived is None:
                share = Share(tuple(posts), tuple(reads), sizes)
                arrived = iter(bind(share, *posts.values()))
            transfer = transfers[equation]
            outcome = transfer.finish([next(arrived) for _ in transfer.reads])
            if isinstance(outcome, _Transfer):
                unfinished[equation] = outcome
            else:
                thread.values.write(equation.results, outcome)
    return unfinished


def _begin(equation: Equation, thread: _Thread, divide: bool) -> _Transfer:
    op, operands, device = equation.op, thread.values.read(equation.operands), thread.device
    if isinstance(op, Exchange):
        slots = [op.group.index(target) for target in op.targets]
        reads = [
            (s, op.group.index(device), t) for s, t in zip(op.sources, op.received, strict=True)
        ]
        return _Transfer(dict(zip(slots, operands, strict=True)), reads, list, len(op.group))
    (x,) = operands
    if isinstance(op, AllGather):
        return _all_gather(x, device, op, lambda whole: [whole])
    if isinstance(op, ReduceScatter):
        return _reduce_scatter(x, device, op, lambda part: [part])
    assert isinstance(op, AllReduce)
    if not divide or len(op.group) <= 2:
        types = [x.type] * len(op.group)
        return _from_all(x, device, op.group, types, lambda terms: [_combine(op.op, terms)])
    lengths = box_shape(cuts(x.type.size, (len(op.group),)))
    scatter = ReduceScatter(op.dims, op.group, op.op, 0, lengths, op.group.index(device))
    gather = AllGather(op.dims, op.group, 0, lengths)
    return _reduce_scatter(
        reshape(x, (x.type.size,)),
        device,
        scatter,
        lambda part: _all_gather(part, device, gather, lambda whole: [reshape(whole, x.shape)]),
    )


Then = Callable[[Value], Sequence[Value] | _Transfer]


def _combine(op: str, terms: Sequence[Value]) -> Value:
    return functools.reduce(SCALAR_OPS[op], terms)


def _from_all(
    x: Value,
    device: int,
    group: Sequence[int],
    types: Sequence[ArrayType],
    finish: Callable[[Sequence[Value]], Sequence[Value] | _Transfer],
) -> _Transfer:
    """Post `x`, and finish with every member's array in rank order."""
    rank = group.index(device)
    reads = [(peer, 0, type) for peer, type in zip(group, types, strict=True) if peer != device]
    return _Transfer({0: x}, reads, lambda others: finish([*others[:rank], x, *others[rank:]]))


def _all_gather(x: Value, device: int, op: AllGather, then: Then) -> _Transfer:
    types = [resized(x.type, op.axis, length) for length in op.lengths]
    return _from_all(x, device, op.group, types, lambda parts: then(concatenate(parts, op.axis)))


def _reduce_scatter(x: Value, device: int, op: ReduceScatter, then: Then) -> _Transfer:
    start = sum(op.lengths[: op.rank])

    def finish(terms: Sequence[Value]) -> Sequence[Value] | _Transfer:
        parts = [crop_axis(term, op.axis, start, start + op.lengths[op.rank]) for term in terms]
        return then(_combine(op.op, parts))

    return _from_all(x, device, op.group, [x.type] * len(op.group), finish)
