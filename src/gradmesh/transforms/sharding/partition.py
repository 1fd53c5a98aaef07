"""Partitioning: from a plan to the program of one device.

    s = Reduce(add, x: [7] split over 2)   ->   device 0: s = AllReduce(Reduce(add, x: [4]))
                                                device 1: s = AllReduce(Reduce(add, x: [3]))

Each device gets its own program, with its own static shapes, so uneven and empty shards need no
padding. All of them hold the same collectives in the same order.

Memory falls with the mesh: an array is gathered just before it is read, and again for a much later
reader such as the backward pass. A sum that is read in parts is scattered as soon as it exists.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gradmesh.ir import Program, Site, Value, Values, Var, bind, trace
from gradmesh.ir.source_lines import current_source, source_line
from gradmesh.ir.stages import after
from gradmesh.layout import Mesh
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.lifetimes import Stored
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.window import concatenate, crop, crop_axis
from gradmesh.primitives.control.lanes import AmongLanes
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.transforms.sharding.placement import Placement, refines
from gradmesh.transforms.sharding.propagate import Plan, Step
from gradmesh.transforms.sharding.reshard import Device
from gradmesh.transforms.sharding.transfer_order import Move, Pack, with_early_transfers
from gradmesh.transforms.simplify import prune

# A gathered copy is dropped, and gathered again for its next reader, once this many bytes and this
# many times its own size have been gathered since its last. Smaller copies cost mostly latency.
KEPT_BYTES, KEPT_COPIES = 1 << 18, 2
# Where a step's transfers take as long as its products, each product is a third of its transfer.
# So a quarter of the rows keep a link busy until the others exist.
FIRST_BAND_DIVISOR = 4


def partition(plan: Plan, mesh: Mesh, device_id: int) -> Program:
    """The program that takes one device's shards of the inputs to its shards of the outputs."""
    return partition_for(plan, Device(mesh, device_id))


def partition_for(plan: Plan, device: Device) -> Program:
    return after("partition", prune(_partition(plan, device)))


def _partition(plan: Plan, device: Device) -> Program:
    program = plan.program

    def run(*inputs: Value) -> list[Value]:
        shards = _Shards(device)
        shards.define(program.inputs, plan.inputs, inputs)
        wanted = _wanted(plan)
        for event in with_early_transfers(plan) if shards.crosses else plan.steps:
            if isinstance(event, Move) and event.in_bands:
                shards.finish_in_bands(event.value)
            elif isinstance(event, Move):
                shards.prepare(event.value, event.placement)
            elif isinstance(event, Pack):
                shards.finish_together(event.values)
            else:
                with source_line(event.equation.source):
                    shards.define(event.equation.results, event.results, _emit(event, shards))
                    _scatter_sums(event, wanted, shards)
        return list(map(shards.get, program.outputs, plan.outputs))

    return trace(run, list(map(device.shard_type, program.input_types, plan.inputs)))[0]


def _scatter_sums(step: Step, wanted: dict[Value, set[Placement]], shards: _Shards) -> None:
    for x, have in zip(step.equation.results, step.results, strict=True):
        if have.pending and len(wanted[x]) == 1:
            (want,) = wanted[x]
            if want.axes != have.axes and refines(want.axes, have.axes):
                shards.scatter(x, want)


def _wanted(plan: Plan) -> dict[Value, set[Placement]]:
    """The placements in which each value is read."""
    wanted: dict[Value, set[Placement]] = defaultdict(set)
    reads = [(step.equation.operands, step.operands) for step in plan.steps]
    for values, placements in (*reads, (plan.program.outputs, plan.outputs)):
        for value, placement in zip(values, placements, strict=True):
            wanted[value].add(_plain(placement))
    return wanted


class _Shards:
    """This device's shard of each value, in every placement in which it has been wanted."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.crosses = not device.mesh.is_local and device.mesh.backend == "native"
        self._fetched: dict[Hashable, dict[Hashable, Value]] = defaultdict(dict)
        self._versions: dict[Value, dict[Placement, Value]] = {}
        # The bytes of all gathered copies so far, and that total when each was last read.
        self._gathered = 0.0
        self._last_read: dict[tuple[Value, Placement], float] = {}

    def define(self, values: Values, placements: Sequence[Placement], shards: Values) -> None:
        for value, placement, shard in zip(values, placements, shards, strict=True):
            self._versions[value] = {_plain(placement): shard}

    def get(self, value: Value, want: Placement) -> Value:
        versions, want = self._versions.setdefault(value, {Placement(()): value}), _plain(want)
        since = self._gathered - self._last_read.get((value, want), math.inf)
        if since > KEPT_BYTES and since > KEPT_COPIES * self._bytes(value, want):
            del versions[want]
        if want not in versions:
            # Start from the first finished version, so that no sum is reduced twice.
            have = min(versions, key=lambda placement: bool(placement.pending))
            with source_line(_begun_at(value) if have.pending else current_source()):
                versions[want] = self.device.reshard(versions[have], value.shape, have, want)
            if not have.pending and self._bytes(value, want) > self._bytes(value, have):
                self._gathered += self._bytes(value, want)
                self._last_read[value, want] = 0
        if (value, want) in self._last_read:
            self._last_read[value, want] = self._gathered
        return versions[want]

    def scatter(self, value: Value, want: Placement) -> None:
        """Finish a sum now. A small one may still wait, to share a barrier with others."""
        part = self.get(value, want)
        # Between processes it is stored anyway, and a reader would have to wait for the transfer.
        if value.type.nbytes >= KEPT_BYTES and self.device.mesh.is_local:
            self._versions[value][want] = Stored()(part)

    def prepare(self, value: Value, want: Placement) -> None:
        """Get a version now, and keep it until it has been read."""
        self.get(value, want)
        if (key := (value, _plain(want))) in self._last_read:
            self._last_read[key] = math.inf

    def _bytes(self, value: Value, placement: Placement) -> float:
        return placement.shard_bytes(value.type, self.device.mesh)

    def fetched_for(self, step: Step) -> dict[Hashable, Value]:
        """Threads read a halo where it lies, and so gain nothing by keeping it."""
        return self._fetched[*step.equation.operands, *step.operands] if self.crosses else {}

    def finish_in_bands(self, product: Value) -> None:
        """Compute and finish a pending product's first rows, and then the others."""
        ((have, terms),) = self._versions[product].items()
        rows, bands = terms.shape[0], []
        with source_line(_begun_at(product)):
            for start, stop in itertools.pairwise([0, rows // FIRST_BAND_DIVISOR, rows]):
                band = _rows(terms, start, stop)
                bands.append(self.device.reshard(band, product.shape, have, have.settled))
            self._versions[product][have.settled] = concatenate(bands, 0)

    def finish_together(self, sums: Values) -> None:
        """Finish pending sums of one kind by one all-reduce."""
        if len(sums) == 1:
            return
        terms = [next(iter(self._versions[value].items())) for value in sums]
        have, start = terms[0][0]._replace(axes=((),)), 0
        with source_line(_begun_at(sums[0])):
            flat = concatenate([reshape(x, (x.type.size,)) for _, x in terms], 0)
            flat = self.device.reshard(flat, flat.shape, have, have.settled)
        for value, (placement, x) in zip(sums, terms, strict=True):
            part = crop(flat, ((start, start := start + x.type.size),))
            self._versions[value][placement.settled] = reshape(part, x.shape)


def _rows(x: Value, start: int, stop: int) -> Value:
    """Some rows of an array. Those of a product are computed on their own."""
    if not (isinstance(x, Var) and x.equation and isinstance(op := x.equation.op, Dot)):
        return crop_axis(x, 0, start, stop)
    label, pairs = op.result[0], zip(x.equation.operands, (op.left, op.right), strict=True)
    return op(
        *(crop_axis(y, own.index(label), start, stop) if label in own else y for y, own in pairs)
    )


def _begun_at(total: Value) -> str:
    """A reduction is reported at the line that began the sum."""
    return total.equation.source if isinstance(total, Var) and total.equation else current_source()


def _plain(placement: Placement) -> Placement:
    if placement.reduction == AmongLanes.OWN:
        return Placement(placement.axes)
    reduction = placement.reduction if placement.pending else "add"
    return Placement(placement.axes, placement.pending, reduction)


def _emit(step: Step, shards: _Shards) -> Values:
    equation, device, op = step.equation, shards.device, step.equation.op
    if isinstance(op, LayoutLike):
        return [shards.get(equation.operands[0], step.operands[0])]
    operands = list(map(shards.get, equation.operands, step.operands))
    bodies = tuple(_partition(body, device) for body in step.bodies)
    if isinstance(op, Loop):
        return bind(replace(op, body=bodies[0]), *operands)
    if isinstance(op, Switch):
        return bind(Switch(bodies), *operands)
    busy = {name for p in (*step.operands, *step.results) for name in (*p.split_dims, *p.pending)}
    results = zip(equation.results, step.results, strict=True)
    site = Site(
        [value.type for value in equation.operands],
        [list(map(device.split, placement.axes)) for placement in step.operands],
        [list(map(device.split, placement.axes)) for placement in step.results],
        [device.shape(result.shape, placement.axes) for result, placement in results],
        replicated=math.prod(device.mesh.sizes(list(busy))) < device.mesh.size,
        device=device,
        fetched=shards.fetched_for(step),
    )
    return op.localize(site, *operands)
