"""The stages that all backends share: from a whole program to one program for each device."""

import hashlib
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property

import numpy as np

from gradmesh.backends.shard_memory import Storage
from gradmesh.ir import Constant, Program
from gradmesh.ir.printing import format_program
from gradmesh.ir.stages import after, show
from gradmesh.layout import NO_MESH, Layout
from gradmesh.primitives.communication.collectives import Collective
from gradmesh.runtime.courier import Courier
from gradmesh.runtime.memory import copied
from gradmesh.runtime.mpi_link import raw
from gradmesh.transforms.finite_checks import with_finite_checks
from gradmesh.transforms.sharding.lanes_apart import lanes_may_part, with_lanes_together
from gradmesh.transforms.sharding.partition import partition
from gradmesh.transforms.sharding.propagate import propagate
from gradmesh.transforms.widen_late import widen_late

Executable = Callable[[Sequence[Constant]], Sequence[Constant]]

# Smaller arrays are as quickly written anew, and then a failed call leaves them as they were.
IN_PLACE_BYTES = 1 << 18


def checksum(x: Constant) -> int:
    return zlib.crc32(raw(np.ascontiguousarray(x.whole())).data)


class Lowered:
    """A program planned for inputs of certain layouts. `what` names it in errors.

    `replaced` gives, for each output that is the new value of an input, that input's position.
    """

    def __init__(
        self,
        program: Program,
        layouts: Sequence[Layout],
        what: str,
        replaced: Mapping[int, int] = {},
    ) -> None:
        self.program = program = after("simplify", widen_late(with_finite_checks(program)))
        self.what = what
        self.mesh, self.plan = propagate(program, layouts, what)
        if not lanes_may_part(self.plan, self.mesh):
            _, self.plan = propagate(with_lanes_together(program), layouts, what)
        show("propagate", lambda: "\n".join(self.plan.lines()))
        self.mesh.require_own()
        self.input_layouts = [Layout(list(p.axes), self.mesh) for p in self.plan.inputs]
        self.output_layouts = [Layout(list(p.axes), self.mesh) for p in self.plan.outputs]
        self._unplaced = [p for p, layout in enumerate(layouts) if layout.mesh == NO_MESH]
        # The caller gives these inputs up, and the call overwrites them.
        self.in_place = {o: i for o, i in replaced.items() if self._suits_in_place(o, i)}

    def _suits_in_place(self, output: int, input: int) -> bool:
        type, layout = self.program.inputs[input].type, self.input_layouts[input]
        is_alike = (type, layout) == (
            self.program.outputs[output].type,
            self.output_layouts[output],
        )
        is_large = self.mesh.backend == "native" and type.nbytes >= IN_PLACE_BYTES
        # Replicas share their memory, so one would overwrite what another still reads.
        return is_alike and is_large and layout.splits_over_all

    @cached_property
    def device_programs(self) -> list[Program]:
        """The program of each local device, with its collectives."""
        others = self.mesh.local_device_ids[1:]
        return [self._first_program, *(partition(self.plan, self.mesh, id) for id in others)]

    @cached_property
    def _first_program(self) -> Program:
        return partition(self.plan, self.mesh, self.mesh.local_device_ids[0])

    @cached_property
    def talks(self) -> bool:
        """Whether a call communicates, on a mesh that spans processes. All of them agree on it."""
        equations = () if self.mesh.is_local else self._first_program.walk()
        return any(isinstance(equation.op, Collective) for equation in equations)

    @cached_property
    def fingerprint(self) -> str:
        """The same in every process and run for the same computation."""
        text = f"{self.input_layouts} {self._unplaced} {self.in_place} {self.mesh}\n"
        return hashlib.sha256((text + format_program(self.program)).encode()).hexdigest()

    def messenger(self, inputs: Sequence[Constant]) -> Courier:
        """The messages of one call. Each process has its own copy of inputs with no layout."""
        checksums = hash(tuple([checksum(inputs[position]) for position in self._unplaced]))
        return Courier(self.mesh, self.what, f"{self.fingerprint[:16]}{checksums:+021}")

    def with_copies(self, inputs: Sequence[Constant], free: Container[int] = ()) -> list[Constant]:
        """The inputs, with a copy of each that the call overwrites, unless its position is free."""
        inputs = list(inputs)
        for position in self.in_place.values():
            if position not in free:
                storage = Storage(inputs[position].type, self.input_layouts[position])
                inputs[position] = storage.wrap(list(map(copied, storage.blocks(inputs[position]))))
        return inputs

    def shard_sources(self, inputs: Sequence[Constant]) -> list[Constant]:
        """The inputs, with those that had no layout replicated over the mesh."""
        return [
            x if x.layout == layout else Constant(x.type, layout, x.whole())
            for x, layout in zip(inputs, self.input_layouts, strict=True)
        ]
