"""Which of JAX's devices run a mesh."""

# mypy: allow-untyped-calls

import contextlib
import functools
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from gradmesh.backends.xla import job
from gradmesh.errors import Error, LayoutError
from gradmesh.layout import Layout, Mesh

CPU_DEVICES = 8
# At most twice this many programs are in flight on the CPU.
BACKLOG = 8


@functools.cache
def _start() -> tuple[int, list[int]]:
    """Set JAX up. Returns the id of the process that did, and each process's rank on its host."""
    is_chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        # JAX refuses once it has run something. Meshes then make do with the devices that it has.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    return os.getpid(), job.join()


def refuse_fork() -> None:
    if _start()[0] != os.getpid():
        raise Error(
            'a mesh with backend="xla" cannot be used after fork, which XLA\'s threads do not '
            'survive; start processes with the "spawn" method'
        )


class Grid:
    """A mesh's XLA devices: one for each of its own, or if there are too few, one for all."""

    def __init__(self, mesh: Mesh) -> None:
        refuse_fork()
        self.devices = _choose(mesh)
        self.is_spread = len(self.devices) > 1
        self.is_cpu = self.devices[0].platform == "cpu"
        self.axes = tuple(mesh.dims)
        if self.is_spread:
            shaped = np.array(self.devices).reshape(tuple(mesh.dims.values()))
            self.mesh = jax.sharding.Mesh(shaped, self.axes)

    def spec(self, layout: Layout) -> PartitionSpec:
        return PartitionSpec(*layout.specs)

    def sharding(self, layout: Layout) -> Sharding:
        if self.is_spread:
            return NamedSharding(self.mesh, self.spec(layout))
        single: Sharding = make_single_device_sharding(self.devices[0])
        return single


grid_of = functools.lru_cache(maxsize=256)(Grid)


class Backlog:
    """Keeps the queue of XLA's CPU devices short.

    Once it is full, a launch blocks one of the threads that a running collective needs. With as
    many devices as threads, that is a deadlock.
    """

    def __init__(self) -> None:
        self._count = 0
        self._marker: jax.Array | None = None

    def add(self, outputs: Sequence[jax.Array]) -> None:
        self._count += 1
        if self._count % BACKLOG == 0:
            earlier, self._marker = self._marker, min(outputs, key=lambda x: x.size)
            if earlier is not None:
                earlier.block_until_ready()


def _choose(mesh: Mesh) -> list[jax.Device]:
    share = len(mesh.local_device_ids)
    chosen = []
    for device_id in range(mesh.size):
        process = jax.process_index() if mesh.is_local else device_id // share
        available = jax.local_devices(process)
        # Processes of one host see the same accelerators, and must not take the same ones.
        own = _start()[1][process] * share + device_id % share
        number = mesh.devices[device_id] if mesh.devices else own % len(available)
        if not 0 <= number < len(available):
            raise LayoutError(
                f"{mesh} needs devices= from 0 to {len(available) - 1}, the "
                f"{jax.default_backend()} devices that JAX has in a process, got {number}"
            )
        chosen.append(available[number])
    if len(set(chosen)) == len(chosen):
        return chosen
    if mesh.is_local and (not mesh.devices or len(set(chosen)) == 1):
        return chosen[:1]
    raise LayoutError(
        f"{mesh} needs {share} different {jax.default_backend()} devices in each process, and JAX "
        f"has {jax.local_device_count()}; use a smaller mesh, or devices= without repeats"
    )
