"""Joining a job of several processes, and leaving it without a hang."""

import atexit
import math
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from gradmesh.errors import Error
from gradmesh.layout import job
from gradmesh.runtime import blas
from gradmesh.runtime.mpi_link import Link

# Where MPICH, Open MPI and srun put the number of processes that they started.
_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Programs that a process starts inherit those variables, but are not part of the job.
_MEMBER = "GRADMESH_JOB_MEMBER"
# After a failure, the others get this long to report it themselves.
GRACE_SECONDS = 1.0

link: Link | None = None


def launcher_environment() -> dict[str, str]:
    """The environment in which to start a new job."""
    return {name: value for name, value in os.environ.items() if name != _MEMBER}


def join() -> None:
    """Connect to the other processes, if a launcher started several."""
    global link
    count = next((int(os.environ[name]) for name in _COUNTS if name in os.environ), 1)
    if count == 1 or _MEMBER in os.environ:
        return
    os.environ[_MEMBER] = "1"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(
            f'a job of {count} processes needs MPI; install it with pip install "gradmesh[mpi]" '
            f"({error})"
        ) from None
    if MPI.COMM_WORLD.Get_size() != count:
        raise Error(
            f"the launcher started {count} processes, but MPI sees {MPI.COMM_WORLD.Get_size()}; "
            f"use the launcher of {MPI.get_vendor()[0]}, or tell srun its interface with --mpi="
        )
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise Error("gradmesh needs an MPI library with MPI_THREAD_MULTIPLE")
    link = Link(MPI)
    job.current = job.Job(link.rank, link.size, _neighbours(MPI))
    _unlink_shared_memory()
    blas.limit(job.core_count())
    _report_uncaught(link)
    atexit.register(leave)
    os.register_at_fork(after_in_child=_forget)


def _neighbours(mpi: Any) -> int:
    host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    own, firsts = min(job.allowed_cores()), memoryview(bytearray(8 * host.Get_size())).cast("q")
    host.Allgather(memoryview(own.to_bytes(8, sys.byteorder)).cast("q"), firsts)
    host.Free()
    return firsts.tolist().count(own)


def _unlink_shared_memory() -> None:
    """MPICH removes its file only at a normal end. By now, all on this host have mapped it."""
    with suppress(OSError):
        for name in re.findall(
            r"/dev/shm/mpich_shm_\w+$", Path("/proc/self/maps").read_text(), re.M
        ):
            os.unlink(name)


def _forget() -> None:
    global link
    link, job.current = None, job.Job()


def fail(error: BaseException, where: str = "") -> None:
    """Tell every process that the job's meshes can no longer be trusted. The first cause stands."""
    if link is not None and "failure" not in link.board:
        link.publish("failure", describe(error, where or f"process {link.rank}"))


def describe(error: BaseException, where: str) -> dict[str, Any]:
    missing = getattr(error, "missing", None) if isinstance(error, Error) else None
    text = str(error)[:4000]
    return {"kind": type(error).__name__, "text": text, "where": where, "missing": missing}


def _abort(link: Link, status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    # The launcher drops output that it has not yet passed on.
    time.sleep(0.1)
    link.abort(status)
    os._exit(status)


def _all_left(link: Link, seconds: float) -> bool:
    """Say that this process has finished, and wait for the others. A failure ends a long wait."""

    def is_pending() -> bool:
        return not all(f"exited {process}" in link.board for process in range(link.size))

    link.publish(f"exited {link.rank}", True)
    deadline = math.inf
    while not link.wait(is_pending, 0.05, eagerly=False):
        if "failure" in link.board:
            deadline = min(deadline, time.monotonic() + seconds)
        if time.monotonic() > deadline:
            return False
    return True


def _report_uncaught(own: Link) -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if link is None:
            report(kind, error, trace)
            return
        print(f"gradmesh: process {own.rank} of {own.size} failed:", file=sys.stderr)
        report(kind, error, trace)
        sys.stdout.flush()
        fail(error)
        _all_left(own, GRACE_SECONDS / 2)
        _abort(own, 130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = hook


def leave() -> None:
    if link is None or sys.modules["mpi4py.MPI"].Is_finalized():
        return
    sys.stdout.flush()
    if not (_all_left(link, GRACE_SECONDS) and link.close(10 * GRACE_SECONDS)):
        cause = link.board.get("failure", (0, {"kind": "a transfer", "text": "never ended"}))[1]
        print(f"gradmesh: ending the job after {cause['kind']}: {cause['text']}", file=sys.stderr)
        _abort(link, 1)
