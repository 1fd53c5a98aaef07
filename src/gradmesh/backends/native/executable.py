"""A program compiled for this process's devices, and calling it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from gradmesh.backends.lowering import Lowered
from gradmesh.backends.native import jit
from gradmesh.backends.native.barriers import FLAG_BYTES, slot_offsets
from gradmesh.backends.native.code import Module
from gradmesh.backends.native.driver import Driver
from gradmesh.backends.native.expressions import Buffer
from gradmesh.backends.native.lowering import lower_device
from gradmesh.backends.native.support import support
from gradmesh.backends.native.tensors import View
from gradmesh.backends.native.workspace import Workspace
from gradmesh.backends.storage import Storage
from gradmesh.ir import ArrayType, Constant, NDArray, Program
from gradmesh.layout import NO_MESH, Box, box_shape
from gradmesh.primitives.communication import Share
from gradmesh.runtime.blas import single_threaded_blas
from gradmesh.transforms.sharing import share_memory


class NativeExecutable:
    """A call passes one tuple of arrays: the blocks of the inputs, then those of the outputs."""

    def __init__(self, lowered: Lowered) -> None:
        self._mesh = lowered.mesh
        self._inputs = list(map(Storage, lowered.program.input_types, lowered.input_layouts))
        self._outputs = list(map(Storage, lowered.program.output_types, lowered.output_layouts))
        self._first_block: dict[Storage, int] = {}
        count = 0
        for storage in (*self._inputs, *self._outputs):
            self._first_block[storage] = count
            count += len(storage.shapes)
        programs = share_memory(lowered.device_programs, self._mesh.local_device_ids)
        module, helpers = Module(), dict[Any, str]()
        self._drivers = [
            self._driver(module, helpers, *numbered) for numbered in enumerate(programs)
        ]
        self._library = jit.load(jit.assemble(str(module)), module.exports, support().symbols)
        self._entries = [self._library[name] for name in module.exports]
        ends = [slot_offsets(e.op)[-1] for e in programs[0].walk() if isinstance(e.op, Share)]
        self._mailbox_bytes = -(-max(ends, default=FLAG_BYTES) // 128) * 128
        calls = [call for driver in self._drivers for call in driver.host_calls]
        self._limits_blas = len(programs) > 1 and any(not call.op.cheap for call in calls)
        self._workspaces: list[Workspace] = []

    def _driver(
        self, module: Module, helpers: dict[Any, str], thread: int, program: Program
    ) -> Driver:
        external: dict[Buffer, tuple[int, int]] = {}

        def view(storage: Storage, type: ArrayType, part: Box | None = None) -> View:
            block, offset, strides = storage.locate(thread, part)
            buffer = Buffer()
            external[buffer] = self._first_block[storage] + block, offset * type.dtype.itemsize
            return View(type, buffer, strides)

        def output(storage: Storage) -> tuple[Box, View] | None:
            part = storage.duty(thread)
            if part is None:
                return None
            return part, view(storage, storage.type.with_shape(box_shape(part)), part)

        inputs = list(map(view, self._inputs, program.input_types))
        block = lower_device(
            program, inputs, list(map(output, self._outputs)), self._mesh == NO_MESH
        )
        return Driver(module, f"device{thread}", block, external, helpers)

    def __call__(self, inputs: Sequence[Constant]) -> list[Constant]:
        arrays: list[NDArray] = []
        for storage, x in zip(self._inputs, inputs, strict=True):
            arrays += storage.blocks(x)
        outputs = []
        for storage in self._outputs:
            blocks = [np.empty(shape, storage.type.dtype) for shape in storage.shapes]
            arrays += blocks
            outputs.append(storage.wrap(blocks))
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace(self._drivers, self._entries, self._mailbox_bytes, self._mesh)
        limit: AbstractContextManager[None] = (
            single_threaded_blas() if self._limits_blas else nullcontext()
        )
        with limit:
            workspace.run(tuple(arrays))
        self._workspaces.append(workspace)
        return outputs
