"""The operation that runs a program on each device's shards."""

import hashlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from gradmesh.errors import LayoutError, TraceError
from gradmesh.ir import ArrayType, Constant, Equation, Program, Value, Values, is_inexact
from gradmesh.ir.builder import bind, trace
from gradmesh.ir.primitive import Member, Site, Split, Tangents
from gradmesh.ir.replay import evaluate, rewrite
from gradmesh.layout import NO_MESH, UNPLACED, Layout
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.communication.group_collectives import Copies, DeviceSpecific, GroupOp
from gradmesh.primitives.communication.shard_arrangement import arrange
from gradmesh.primitives.control.calls import Duals, OwnRules
from gradmesh.transforms.autodiff import forward
from gradmesh.transforms.autodiff.reverse import linearize
from gradmesh.transforms.effects import can_recompute, has_callbacks, without_effects
from gradmesh.transforms.sharding.partition import partition
from gradmesh.transforms.sharding.propagate import propagate
from gradmesh.transforms.simplify import map_bodies, simplify


def _outline(program: Program) -> list[Any]:
    """The collectives of a program, and the loops and branches around them."""
    return [
        (
            type(op),
            op.groups if isinstance(op, GroupOp | Copies) else list(map(_outline, op.bodies)),
        )
        for op in (equation.op for equation in program.equations)
        if op.has_effects and (op.bodies or isinstance(op, DeviceSpecific))
    ]


def _for_device(device: Member, equation: Equation, operands: list[Value]) -> Values:
    if isinstance(op := equation.op, DeviceSpecific):
        return [device.perform(op, operands)]
    return bind(map_bodies(op, partial(rewrite, rule=partial(_for_device, device))), *operands)


def _lengths_along(
    site: Site, dims: tuple[str, ...], lengths: Sequence[int]
) -> Callable[[int], tuple[int, ...]]:
    """For a device, the entries of all that differ from it along some dimensions."""
    groups = Groups.whole(site.device.mesh).along(dims)
    by_group = [tuple(lengths[member] for member in group) for group in groups.members]
    return lambda device: by_group[groups.numbers[device]]


def _copies(layout: Layout) -> Groups:
    """The groups of devices that hold the same shard."""
    unused = [name for name in layout.mesh.dims if name not in layout.split_dims]
    return Groups.whole(layout.mesh).along(unused)


@dataclass(frozen=True)
class PerDevice(OwnRules):
    """Device `d` runs `programs[classes[d]]`. Shards of other lengths than their layout's cuts are
    rebalanced on the way in and out."""

    programs: tuple[Program, ...] = field(repr=False)
    classes: tuple[int, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    needs_devices = True

    def __post_init__(self) -> None:
        if any(_outline(program) != _outline(self.programs[0]) for program in self.programs[1:]):
            raise LayoutError(
                "per_device needs the same collectives, in the same loops and branches, for every "
                "shard shape; do not let Python branch on a shard's shape around a collective"
            )

    @property
    def name(self) -> str:
        return "per_device"

    @property
    def bodies(self) -> Sequence[Program]:
        return self.programs

    @property
    def has_effects(self) -> bool:
        return any(map(has_callbacks, self.programs))

    @cached_property
    def _result_types(self) -> list[ArrayType]:
        shards = zip(*(self.programs[n].output_types for n in self.classes), strict=True)
        pairs = zip(shards, self.outputs, strict=True)
        return [arrange("per_device's result", types, layout)[0] for types, layout in pairs]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self._result_types

    def fixed_layouts(self) -> tuple[Sequence[Layout], Sequence[Layout]]:
        return self.inputs, self.outputs

    @cached_property
    def _plain(self) -> list[Program]:
        """The programs without calls, constraints or anything else that is not work."""
        plans = [
            propagate(simplify(p), [UNPLACED] * len(p.inputs), self.name) for p in self.programs
        ]
        return [partition(plan, NO_MESH, 0) for _, plan in plans]

    def localize(self, site: Site, *shards: Value) -> Values:
        def moved(position: int, shard: Value, splits: Sequence[Split], inward: bool) -> Value:
            layout = (self.inputs if inward else self.outputs)[position]
            sides = [(p.inputs if inward else p.outputs)[position] for p in self.programs]
            for axis, (dims, split) in enumerate(zip(layout.axes(shard.ndim), splits, strict=True)):
                lengths = site.device.own(
                    _lengths_along(site, dims, [sides[n].shape[axis] for n in self.classes])
                )
                own = tuple(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
                if own != (even := split.cuts(sum(lengths))):
                    shard = split.fetch(shard, axis, *((even, own) if inward else (own, even)))
            return shard

        inputs = map(partial(moved, inward=True), itertools.count(), shards, site.operand_splits)
        program = self._plain[site.device.own(self.classes.__getitem__)]
        results = evaluate(program, list(inputs), partial(_for_device, site.device))
        return list(
            map(partial(moved, inward=False), itertools.count(), results, site.result_splits)
        )

    def derived(
        self,
        function: Callable[..., Values],
        types: Callable[[Program], Sequence[ArrayType]],
        operands: Values,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
    ) -> Values:
        """Emit an operation whose programs are `function(program, *inputs of those types)`."""
        traced = [trace(partial(function, program), types(program)) for program in self.programs]
        return bind_per_device(traced, self.classes, operands, inputs, outputs)

    def push(self, operands: Values, tangents: Tangents) -> Duals:
        given, count = [p for p, tangent in enumerate(tangents) if tangent], len(operands)
        active = [p for p, type in enumerate(self._result_types) if is_inexact(type.dtype)]

        def both(program: Program, *values: Value) -> list[Value]:
            own = forward.spread(count, given, values[count:])
            results, found = forward.jvp(program, values[:count], own, active)
            return [*results, *filled(found, [results[p] for p in active])]

        results = self.derived(
            both,
            lambda program: [*program.input_types, *(program.inputs[p].type for p in given)],
            [*operands, *filter(None, tangents)],
            [*self.inputs, *(self.inputs[p] for p in given)],
            [*self.outputs, *(self.outputs[p] for p in active)],
        )
        width = len(self.outputs)
        return results[:width], forward.spread(width, active, results[width:])

    def pull(
        self, operands: Values, given: Sequence[int]
    ) -> tuple[Values, Callable[[Tangents], Tangents]]:
        """What a device keeps has no shape as a whole, so the backward pass computes it again."""
        count = len(operands)
        if not all(map(can_recompute, self.programs)):
            raise TraceError("per_device cannot be reversed with a callback that returns arrays")

        def pullback(cotangents: Tangents) -> Tangents:
            wanted = [position for position, cotangent in enumerate(cotangents) if cotangent]

            def backward(program: Program, *values: Value) -> list[Value]:
                _, pull = linearize(without_effects(program), values[:count], given, wanted)
                pairs = zip(wanted, values[count:], strict=True)
                seeds = [Copies(False, _copies(self.outputs[p]))(x) for p, x in pairs]
                found = filled(pull(seeds, [None] * len(given)), [values[p] for p in given])
                pairs = zip(given, found, strict=True)
                return [Copies(True, _copies(self.inputs[p]))(x) for p, x in pairs]

            return self.derived(
                backward,
                lambda program: [*program.input_types, *(program.outputs[p].type for p in wanted)],
                [*operands, *filter(None, cotangents)],
                [*self.inputs, *(self.outputs[p] for p in wanted)],
                [self.inputs[p] for p in given],
            )

        return bind(self, *operands), pullback


def bind_per_device(
    traced: Sequence[tuple[Program, list[Value]]],
    classes: Sequence[int],
    operands: Values,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    complete: Callable[[list[Program], list[Layout]], list[Program]] = lambda programs, _: programs,
) -> Values:
    """Emit a `PerDevice` from a trace for each class. All get what any of them captured."""
    captured = {_identity(value): value for _, own in traced for value in own}

    def widened(program: Program, own: Values, *values: Value) -> list[Value]:
        shared = dict(zip(captured, values[len(operands) :], strict=True))
        return evaluate(program, [*values[: len(operands)], *(shared[_identity(x)] for x in own)])

    extra = [value.type for value in captured.values()]
    programs = [
        trace(partial(widened, *pair), [*pair[0].input_types[: len(operands)], *extra])[0]
        for pair in traced
    ]
    layouts = [*inputs, *[Layout([], (*inputs, *outputs)[0].mesh)] * len(captured)]
    op = PerDevice(
        tuple(complete(programs, layouts)), tuple(classes), tuple(layouts), tuple(outputs)
    )
    return bind(op, *operands, *captured.values())


def _identity(value: Value) -> Hashable:
    """Each trace makes its own copy of a host array."""
    if type(value) is Constant and value.layout == UNPLACED:
        return value.type, hashlib.sha256(value.whole().tobytes()).digest()
    return value
