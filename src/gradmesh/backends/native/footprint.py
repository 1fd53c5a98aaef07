"""The memory that one device's code will use, found without generating that code."""

from collections.abc import Mapping

from gradmesh.backends.native import routines  # noqa: F401
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower.equations import lower_device
from gradmesh.backends.native.schedule import divide_among_cores
from gradmesh.backends.native.schedule.arena import Arena
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import ArrayType, Program


def _external(type: ArrayType) -> View:
    return View(type, Buffer(), row_major(type.shape))


def footprint(program: Program, in_place: Mapping[int, int]) -> int:
    """The bytes of its new outputs and its arena. `in_place` maps outputs to inputs."""
    inputs = list(map(_external, program.input_types))
    new = {p: _external(type) for p, type in enumerate(program.output_types) if p not in in_place}
    outputs = [new.get(p) or inputs[in_place[p]] for p in range(len(program.outputs))]
    block = lower_device(program, inputs, outputs, Buffer(), is_alone=False)
    divide_among_cores.plan(block, 1, is_alone=False)
    return sum(x.type.nbytes for x in new.values()) + Arena(block, pads=False).nbytes
