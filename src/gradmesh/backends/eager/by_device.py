"""The reference backend: each device's program, run by NumPy on its thread."""

import contextvars
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from gradmesh.backends.lowered import Lowered
from gradmesh.ir import Constant
from gradmesh.ir.interpret import interpret
from gradmesh.primitives.communication.messages import (
    Remote,
    Share,
    current_carrier,
    current_meeting,
)
from gradmesh.runtime.blas import single_threaded_blas
from gradmesh.runtime.threads import Table, run_together
from gradmesh.transforms.collectives.devices_per_thread import multiplex
from gradmesh.transforms.collectives.to_messages import share_memory

# Below this, waking the device threads costs more than they save.
THREADED_BYTES = 1 << 21

_quietly = np.errstate(all="ignore")(interpret)


class ReferenceExecutable:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        programs = share_memory(lowered.device_programs, lowered.mesh.local_device_ids)
        ops = [equation.op for equation in programs[0].walk()]
        types = (*programs[0].input_types, *programs[0].output_types)
        is_small = max((type.nbytes for type in types), default=0) < THREADED_BYTES
        may_stall = any(op.bodies for op in ops) and any(
            isinstance(op, Share | Remote) for op in ops
        )
        self._programs = multiplex(programs, 1) if is_small and not may_stall else programs

    def __call__(self, inputs: Sequence[Constant]) -> list[Constant]:
        lowered, count = self._lowered, len(self._programs)
        devices = lowered.mesh.local_device_ids
        rows = list(zip(*[x.shards() for x in lowered.shard_sources(inputs)], strict=True))
        with lowered.messenger(inputs) if lowered.talks else nullcontext() as messenger:
            table = Table(devices, lowered.mesh.timeout) if count > 1 else None

            def run(thread: int) -> list[Any]:
                if table:
                    current_meeting.set(partial(table.meet, thread))
                if messenger:
                    current_carrier.set(messenger.carry)
                own = rows[thread : thread + 1] if table else rows
                return _quietly(self._programs[thread], [x for row in own for x in row])

            def abort(error: BaseException, thread: int) -> None:
                if table:
                    table.abort()
                if messenger:
                    messenger.fail(error)

            with single_threaded_blas() if table else nullcontext():
                found = contextvars.copy_context().run(run_together, run, count, abort)
        results, width = [x for own in found for x in own], len(lowered.output_layouts)
        outputs = zip(lowered.program.output_types, lowered.output_layouts, strict=True)
        return [
            Constant(type, layout, shards=results[position::width])
            for position, (type, layout) in enumerate(outputs)
        ]
