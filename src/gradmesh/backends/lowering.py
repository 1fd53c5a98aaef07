"""The stages that all backends share: from a whole program to one program for each device."""

from collections.abc import Callable, Sequence
from functools import cached_property

from gradmesh.ir import Constant, Program
from gradmesh.layout import Layout
from gradmesh.transforms.partition import partition
from gradmesh.transforms.propagate import propagate

Executable = Callable[[Sequence[Constant]], Sequence[Constant]]


class Lowered:
    """A program planned for inputs of certain layouts. `what` names it in errors."""

    def __init__(self, program: Program, layouts: Sequence[Layout], what: str) -> None:
        self.program = program
        self.what = what
        self.mesh, self.plan = propagate(program, layouts, what)
        self.input_layouts = [Layout(list(p.axes), self.mesh) for p in self.plan.inputs]
        self.output_layouts = [Layout(list(p.axes), self.mesh) for p in self.plan.outputs]

    @cached_property
    def device_programs(self) -> list[Program]:
        """The program of each local device, with its collectives."""
        return [partition(self.plan, self.mesh, device) for device in self.mesh.local_device_ids]

    def shard_sources(self, inputs: Sequence[Constant]) -> list[Constant]:
        """The inputs, with those that had no layout replicated over the mesh."""
        return [
            x if x.layout == layout else Constant(x.type, layout, x.whole())
            for x, layout in zip(inputs, self.input_layouts, strict=True)
        ]
