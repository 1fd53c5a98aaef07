"""The reference backend: each device's program, run by NumPy on its thread."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gradmesh.backends.lowering import Lowered
from gradmesh.ir import Constant
from gradmesh.primitives.communication import current_meeting
from gradmesh.primitives.control import interpret
from gradmesh.runtime.blas import single_threaded_blas
from gradmesh.runtime.threads import Table, run_together
from gradmesh.transforms.sharing import share_memory


class ReferenceExecutable:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._programs = share_memory(lowered.device_programs, lowered.mesh.local_device_ids)

    def __call__(self, inputs: Sequence[Constant]) -> list[Constant]:
        lowered, table = self._lowered, Table(len(self._programs))
        shards = [x.shards() for x in lowered.shard_sources(inputs)]

        @np.errstate(all="ignore")
        def run(thread: int) -> list[Any]:
            token = current_meeting.set(partial(table.meet, thread))
            try:
                return interpret(self._programs[thread], [own[thread] for own in shards])
            finally:
                current_meeting.reset(token)

        with single_threaded_blas():
            results = run_together(run, len(self._programs), table.abort)
        outputs = zip(lowered.program.output_types, lowered.output_layouts, strict=True)
        return [
            Constant(type, layout, shards=[own[position] for own in results])
            for position, (type, layout) in enumerate(outputs)
        ]
