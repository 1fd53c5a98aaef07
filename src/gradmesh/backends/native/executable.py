"""A program compiled for this process's devices, and calling it."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import numpy as np

from gradmesh.backends.lowered import Lowered
from gradmesh.backends.native.llvm import jit, libraries
from gradmesh.backends.native.runtime.ctrl_c import current_phase
from gradmesh.backends.native.runtime.guarded_calls import guarded
from gradmesh.backends.native.runtime.library import library
from gradmesh.backends.native.runtime.scratch import idle_scratch
from gradmesh.backends.native.runtime.workspace import Workspace
from gradmesh.backends.native.shared_programs import programs_for
from gradmesh.ir import Constant, NDArray
from gradmesh.ir.stages import is_checking
from gradmesh.runtime import memory
from gradmesh.runtime.blas import single_threaded_blas

# This many instructions take a fraction of a second.
_BRIEF_WORK = 1 << 28
# Beside this many instructions for each element, copying an array there and back costs little.
_WORK_TO_HIDE_A_COPY = 128


class NativeExecutable:
    """With `timed`, the code records when each of its statements ran."""

    def __init__(self, lowered: Lowered, timed: bool = False) -> None:
        self.source = source = programs_for(lowered)
        self.image = image = source.generate(timed=True) if timed else source.image()
        names = [f"thread{own.program}" for own in image.threads]
        self._library = jit.load(image.code, set(names), library().symbols)
        self._entries = [self._library[name] for name in names]
        ops = [source.equations[t.program][p].op for t in image.threads for p, *_ in t.calls]
        self._limits_blas = len(names) > 1 and any(not (op.cheap or op.has_effects) for op in ops)
        self._limits_blas |= libraries.needs_one_thread(image.code, len(names))
        written = sum(source.outputs[position].type.size for position in lowered.in_place)
        limit = max(_BRIEF_WORK, _WORK_TO_HIDE_A_COPY * written)
        self.is_sure_to_end_soon = not any(
            own.calls or own.tapes or own.most_work > limit for own in image.threads
        )
        # Each output is overwritten in an input, or else made by one of these.
        self._outputs = [
            (
                storage,
                lowered.in_place.get(position),
                np.empty if storage.type.nbytes < memory.POOLED_BYTES else memory.empty,
            )
            for position, storage in enumerate(source.outputs)
        ]
        # One call at a time uses a workspace.
        self.workspaces: list[Workspace] = []
        self._overwrites, self._is_checked = bool(lowered.in_place), is_checking()
        self._has_scopes = self._limits_blas or self._is_checked
        sizes = *image.common_bytes, *(own.arena_bytes for own in image.threads)
        if any(own.tapes for own in image.threads) or max(sizes) >= memory.POOLED_BYTES:
            # The mesh's scratch memory may have grown for this program alone.
            weakref.finalize(self, idle_scratch[lowered.mesh].clear).atexit = False

    def __call__(self, inputs: Sequence[Constant]) -> list[Constant]:
        arrays: list[NDArray] = []
        for position, storage in enumerate(self.source.inputs):
            arrays += storage.blocks(inputs[position])
        outputs = []
        for storage, replaced, empty in self._outputs:
            if replaced is None and storage.is_whole:
                # The usual case skips the lists of blocks.
                type = storage.type
                arrays.append(empty(type.shape, type.dtype))
                outputs.append(Constant(type, storage.layout, arrays[-1]))
                continue
            if replaced is None:
                blocks = [empty(shape, storage.type.dtype) for shape in storage.shapes]
                arrays += blocks
            else:
                blocks = storage.blocks(inputs[replaced])
            outputs.append(storage.wrap(blocks))
        if self._overwrites:
            arrays.append(current_phase())
        try:
            workspace = self.workspaces.pop()
        except IndexError:
            workspace = Workspace(self.source, self.image, self._entries)
        run = partial(self._run_in_scopes, workspace) if self._has_scopes else workspace.run
        if self.image.talks:
            with self.source.lowered.messenger(inputs) as workspace.host.messenger:
                run(tuple(arrays))
        else:
            run(tuple(arrays))
        self.workspaces.append(workspace)
        return outputs

    def _run_in_scopes(self, workspace: Workspace, arrays: tuple[NDArray, ...]) -> None:
        with ExitStack() as scopes:
            if self._limits_blas:
                scopes.enter_context(single_threaded_blas())
            if self._is_checked:
                arrays = scopes.enter_context(self._guarded(arrays))
            workspace.run(arrays)

    def _guarded(self, arrays: Sequence[NDArray]) -> AbstractContextManager[tuple[NDArray, ...]]:
        owners = [p for p, storage in enumerate(self.source.inputs) for _ in storage.shapes]
        overwritten = self.source.lowered.in_place.values()
        new = range(len(owners), len(arrays) - self._overwrites)
        return guarded(arrays, [n for n, p in enumerate(owners) if p in overwritten], new)
