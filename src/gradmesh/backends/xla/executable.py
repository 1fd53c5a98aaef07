"""A program compiled by XLA, and calling it."""

# mypy: allow-untyped-calls

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.lowered import Lowered
from gradmesh.backends.xla import job
from gradmesh.backends.xla.collectives import Wires
from gradmesh.backends.xla.device_storage import DeviceConstant, DeviceStorage
from gradmesh.backends.xla.devices import Backlog, grid_of, refuse_fork
from gradmesh.backends.xla.emitter import Emitter
from gradmesh.backends.xla.lockstep import Team
from gradmesh.backends.xla.python_calls import Host, serving
from gradmesh.backends.xla.shard_map import Spread
from gradmesh.backends.xla.tapes import Capacities
from gradmesh.errors import Error
from gradmesh.ir import Constant
from gradmesh.layout import Layout, box_slices
from gradmesh.runtime.deadlines import compiling
from gradmesh.transforms.collectives.to_messages import share_memory
from gradmesh.transforms.sharding.partition import partition

_FOREVER_SECONDS = 10**9
_OPTIONS: dict[str, Any] = {
    # Keep a rounding to a narrower dtype where the program has one.
    "xla_allow_excess_precision": False,
    # Order a read before a write to the same array, instead of copying the array.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    "xla_gpu_copy_insertion_use_region_analysis": True,
    "xla_cpu_ftz": False,
    # By default XLA ends the process when a device is 40 s late, as behind a slow callback.
    "xla_cpu_collective_call_terminate_timeout_seconds": _FOREVER_SECONDS,
    "xla_cpu_collective_call_warn_stuck_seconds": _FOREVER_SECONDS,
    "xla_gpu_deterministic_ops": True,
}
# Programs must reach all their devices in the same order, or their collectives deadlock.
_turn = threading.Lock()
_backlog = Backlog()


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """The JAX options that the rules need, for this thread only."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
    ):
        yield


class _Code(NamedTuple):
    function: jax.stages.Compiled
    emitter: Emitter


class XlaExecutable:
    def __init__(self, lowered: Lowered) -> None:
        mesh, program = lowered.mesh, lowered.program
        self._lowered = lowered
        self._grid = grid = grid_of(mesh)
        self._inputs = [
            DeviceStorage(grid, *x)
            for x in zip(program.input_types, lowered.input_layouts, strict=True)
        ]
        self._outputs = [
            DeviceStorage(grid, *x)
            for x in zip(program.output_types, lowered.output_layouts, strict=True)
        ]
        self._has_wide_inputs = any(type.dtype.itemsize >= 8 for type in program.input_types)
        self._replicated = Layout([], mesh)
        # Every process compiles the work of all devices, so that they agree on the padding.
        self._programs = [partition(lowered.plan, mesh, device) for device in range(mesh.size)]
        self._capacities = Capacities(program)
        if not grid.is_spread:
            self._programs = share_memory(self._programs, range(mesh.size))
        self._host = Host(self._capacities.may_grow, mesh.timeout if lowered.talks else math.inf)
        self._code = self._compile()

    def _compile(self) -> _Code:
        refuse_fork()
        emitter, grid = Emitter(self._capacities, self._host), self._grid

        def function(*arrays: Array) -> tuple[list[Array], Array | None]:
            team, outputs = (self._spread if grid.is_spread else self._together)(emitter, arrays)
            if not emitter.checks:
                return outputs, None
            team.agree()
            return outputs, jnp.stack(emitter.status)

        traced: Any = function
        if grid.is_spread:
            traced = jax.shard_map(
                function,
                mesh=grid.mesh,
                in_specs=tuple(grid.spec(x.layout) for x in self._inputs),
                out_specs=(
                    [grid.spec(x.layout) for x in self._outputs],
                    grid.spec(self._replicated),
                ),
                check_vma=False,
            )
        shardings = [x.sharding for x in self._outputs], grid.sharding(self._replicated)
        with _own_settings():
            types = [
                jax.ShapeDtypeStruct(x.shape, x.type.dtype, sharding=x.sharding)
                for x in self._inputs
            ]
            staged = jax.jit(traced, out_shardings=shardings).lower(*types)
            return _Code(staged.compile(dict(_OPTIONS)), emitter)

    def _spread(self, emitter: Emitter, shards: Sequence[Array]) -> tuple[Team, list[Array]]:
        emitter.begin(lax.axis_index(self._grid.axes))
        wires = Wires(self._grid.axes, emitter.device)
        mesh = self._lowered.mesh
        # A program that needs no other process may be run by one alone.
        size = mesh.size if self._lowered.talks else len(mesh.local_device_ids)
        team = Spread(emitter, wires, np.arange(mesh.size).reshape(-1, size).tolist())
        results = zip(*team.run(self._programs, [shards] * len(self._programs)), strict=True)
        pairs = zip(results, self._outputs, strict=True)
        return team, [wires.own(options, storage.shard_shape) for options, storage in pairs]

    def _together(self, emitter: Emitter, wholes: Sequence[Array]) -> tuple[Team, list[Array]]:
        emitter.begin(jnp.zeros((), np.int32))
        team = Team(emitter)
        shards = [
            [x[box_slices(s.boxes[device])] for x, s in zip(wholes, self._inputs, strict=True)]
            for device in range(len(self._programs))
        ]
        results = zip(*team.run(self._programs, shards), strict=True)
        return team, list(map(_assemble, self._outputs, results))

    def __call__(self, inputs: Sequence[Constant]) -> list[Constant]:
        refuse_fork()
        if serving.get():
            raise Error(
                f"{self._lowered.what} cannot run on an XLA mesh from within gm.callback, while "
                "its devices wait; compute with the NumPy arrays that the callback gets"
            )
        arrays = list(map(DeviceStorage.on_devices, self._inputs, inputs))
        with _turn:
            if self._lowered.talks:
                job.meet(self._lowered, inputs)
            can_fail = self._code.emitter.checks
            outputs = self._checked(arrays) if can_fail else self._launch(arrays)[0]
            if self._grid.is_cpu and outputs:
                _backlog.add(outputs)
        return list(map(DeviceConstant, self._outputs, outputs))

    def _launch(self, arrays: Sequence[Array]) -> Any:
        """Start the program. Returns its outputs and its status, which may not be ready yet."""
        if not self._has_wide_inputs:
            return self._code.function(*arrays)
        with jax.enable_x64(True):
            return self._code.function(*arrays)

    def _finish(self, arrays: Sequence[Array]) -> tuple[list[Array], list[int]]:
        outputs, status = self._launch(arrays)
        return outputs, np.asarray(status).tolist()

    def _checked(self, arrays: Sequence[Array]) -> list[Array]:
        finish = partial(self._finish, arrays)
        with self._host.call_in_progress():
            while True:
                emitter = self._code.emitter
                outputs, (code, detail) = (
                    self._host.attend(finish) if emitter.host_calls else finish()
                )
                if code == 0:
                    return outputs
                if code > 0:
                    raise emitter.explanations[code](detail)
                del outputs
                self._capacities.grow(code, detail)
                with compiling():
                    self._code = self._compile()


def _assemble(storage: DeviceStorage, shards: Sequence[Array]) -> Array:
    whole = jnp.zeros(storage.shape, storage.type.dtype)
    for box, shard in dict(zip(storage.boxes, shards, strict=True)).items():
        whole = lax.dynamic_update_slice(whole, shard, [start for start, _ in box])
    return whole
