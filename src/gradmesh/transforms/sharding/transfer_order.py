"""When data moves between processes: early, so that it travels while other work runs.

    g = Dot(..) pending; h = Dot(..); w - g       ->   g = Dot(..); move g; h = Dot(..); w - g
    y = Dot(x, a: split); z = Dot(y, b: split)    ->   move a; move b; y = Dot(x, a); z = Dot(y, b)

A large sum is finished as soon as it exists, and small ones together when the first is needed.
Operands are gathered one costly step ahead, and no further, since they take memory. All this
follows from the plan alone, so every process finds the same order.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradmesh.ir import Literal, Value
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.transforms.sharding.placement import Placement, refines
from gradmesh.transforms.sharding.propagate import Plan, Step

# On a link of 1 Gbit/s, less than this takes about as long as the steps of a collective do.
LARGE_BYTES = 1 << 16
# The links are idle until the first sum exists. From this size, a part of it gets a head start.
HEAD_START_BYTES = 1 << 20


class Move(NamedTuple):
    """With `in_bands`, a product's first rows leave before the others are computed."""

    value: Value
    placement: Placement
    in_bands: bool = False


class Pack(NamedTuple):
    """Pending sums of one kind, to be finished by one all-reduce."""

    values: list[Value]


def _is_costly(step: Step) -> bool:
    return not step.equation.op.cheap or step.equation.op.has_effects


class _Order:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._placements: dict[Value, Placement] = {}
        self._done: set[int] = set()
        self._has_sent = False
        self._small_sums: dict[object, dict[Value, None]] = {}
        self._first_reads: dict[Value, tuple[Step | None, Placement]] = {}
        self._makers: dict[Value, Step] = {
            x: step for step in plan.steps for x in step.equation.results
        }
        for step in plan.steps:
            for value, placement in zip(step.equation.operands, step.operands, strict=True):
                self._first_reads.setdefault(value, (step, placement))
        for value, placement in zip(plan.program.outputs, plan.outputs, strict=True):
            self._first_reads.setdefault(value, (None, placement))

    def events(self) -> Iterator[Step | Move | Pack]:
        plan = self._plan
        yield from self._define(plan.program.inputs, plan.inputs)
        costly = filter(_is_costly, plan.steps)
        next(costly, None)
        for step in plan.steps:
            if _is_costly(step) and (following := next(costly, None)):
                yield from self._gather_for(step)
                yield from self._gather_for(following)
            yield from self._run(step)
        yield from self._packs(plan.program.outputs)

    def _can_run_early(self, step: Step) -> bool:
        operands = step.equation.operands
        is_ready = all(x in self._placements or isinstance(x, Literal) for x in operands)
        return is_ready and not _is_costly(step)

    def _run(self, step: Step) -> Iterator[Step | Move | Pack]:
        if id(step) not in self._done:
            self._done.add(id(step))
            yield from self._packs(step.equation.operands)
            yield step
            yield from self._define(step.equation.results, step.results)

    def _define(
        self, values: Iterable[Value], placements: Iterable[Placement]
    ) -> Iterator[Step | Move | Pack]:
        own = dict(zip(values, placements, strict=True))
        self._placements |= own
        for value, have in own.items():
            if not have.pending or value not in self._first_reads:
                continue
            reader, want = self._first_reads[value]
            if value.type.nbytes < LARGE_BYTES:
                if not want.pending and want.axes == have.axes:
                    self._small_sums.setdefault(self._kind(value), {})[value] = None
            elif not want.pending:
                yield Move(value, want, self._needs_head_start(value, have, want))
                self._has_sent = True
            elif reader and self._can_run_early(reader):
                yield from self._run(reader)

    def _needs_head_start(self, value: Value, have: Placement, want: Placement) -> bool:
        maker = self._makers.get(value)
        is_product = maker is not None and isinstance(maker.equation.op, Dot)
        is_large = value.type.nbytes >= HEAD_START_BYTES
        return is_product and is_large and have.axes == want.axes and not self._has_sent

    def _kind(self, value: Value) -> object:
        have = self._placements.get(value)
        return have and (have.pending, have.reduction, value.dtype)

    def _packs(self, needed: Iterable[Value]) -> Iterator[Pack]:
        for value in needed:
            if value in self._small_sums.get(self._kind(value), ()):
                yield Pack(list(self._small_sums.pop(self._kind(value))))

    def _gather_for(self, step: Step) -> Iterator[Step | Move | Pack]:
        for value, want in zip(step.equation.operands, step.operands, strict=True):
            if value.type.nbytes < LARGE_BYTES or value.type.tape or want.pending:
                continue
            maker = self._makers.get(value)
            have = self._placements.get(value)
            if maker and list(maker.equation.results) == [value] and self._can_run_early(maker):
                have = maker.results[0]
            if have and not have.pending and not refines(want.axes, have.axes):
                yield from self._run(maker) if maker else ()
                yield Move(value, want)


def with_early_transfers(plan: Plan) -> Iterator[Step | Move | Pack]:
    return _Order(plan).events()
