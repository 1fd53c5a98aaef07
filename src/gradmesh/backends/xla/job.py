"""XLA across the processes of a job. MPI introduces them, and checks that they stay in step."""

# mypy: allow-untyped-calls

import atexit
import socket
from collections.abc import Sequence

import jax
import numpy as np

from gradmesh.backends.lowered import Lowered
from gradmesh.errors import Error
from gradmesh.ir import Constant
from gradmesh.layout.job import host_rank, process_count, process_index
from gradmesh.runtime import processes
from gradmesh.runtime.messenger import gather

_LOOPBACK = "127.0.0.1"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return int(probe.getsockname()[1])


def join() -> list[int]:
    """Start `jax.distributed`, unless the user has, and return each process's rank on its host.

    Every process of the job must get here.
    """
    if process_count() == 1:
        return [0]
    found = gather("the start of XLA", [socket.gethostname(), _free_port(), host_rank()])
    if not jax.distributed.is_initialized():
        _start_coordinator([(host, port) for host, port, _ in found])
    return [rank for _, _, rank in found]


def _start_coordinator(found: Sequence[tuple[str, int]]) -> None:
    host, port = found[0]
    # JAX's coordinator has no authentication, so a job on one machine keeps it off the network.
    is_one_machine = all(other == host for other, _ in found)
    address = f"{_LOOPBACK if is_one_machine else host}:{port}"
    # That service would catch SIGTERM, and the launcher could no longer end the job.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            process_count(),
            process_index(),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if is_one_machine else None,
        )
    except RuntimeError as error:
        raise Error(
            f'a mesh with backend="xla" needs jax.distributed in a job, which did not start '
            f"({error}); compute on the mesh before any other use of JAX"
        ) from None
    # Exit handlers run last first, and JAX's would wait for peers that still expect this process.
    atexit.unregister(processes.leave)
    atexit.register(processes.leave)


def meet(lowered: Lowered, inputs: Sequence[Constant]) -> None:
    """Wait until all processes are about to make this call. XLA itself would wait for ever."""
    devices, empty = lowered.mesh.local_device_ids, np.empty(0, bool)
    firsts = range(0, lowered.mesh.size, len(devices))
    peers = [(first, empty) for first in firsts if first != devices[0]]
    with lowered.messenger(inputs) as courier:
        courier.exchange(peers, peers)
