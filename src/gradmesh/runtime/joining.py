"""Starting MPI, which waits for all processes of the job, without waiting in vain."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from numpy.lib.introspect import opt_func_info

from gradmesh.errors import Error
from gradmesh.layout.job import Job
from gradmesh.layout.launcher import SWITCH, Launcher, living_ranks
from gradmesh.layout.machine import allowed_cores

# A wait for the others looks for their exits this often.
LOOK_SECONDS = 0.5
# From narrow to wide: `GRADMESH_TARGET`'s names, and NumPy's for the same instructions.
_TARGETS = {"sse2": "", "avx2": "X86_V3", "avx512": "X86_V4"}
# The name under which a process that will never join says so.
_ABSENT = "gradmesh-absent"
_WAY_OUT = f"if the processes are independent, set {SWITCH}=off"


def running_mpi() -> Any:
    """mpi4py's `MPI`, if anybody has started it and it has not ended."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def start_mpi(count: int) -> Any:
    """mpi4py's `MPI`, started and checked."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(
            f'a job of {count} processes needs MPI; install it with pip install "gradmesh[mpi]" '
            f"({error}), or {_WAY_OUT}"
        ) from None
    if not MPI.Is_initialized():
        # mpi4py would hold the GIL, and the thread that watches this wait could not run.
        provided = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, provided)
        for communicator in (MPI.COMM_SELF, MPI.COMM_WORLD):
            communicator.Set_errhandler(MPI.ERRORS_RETURN)
    if MPI.COMM_WORLD.Get_size() != count:
        raise Error(
            f"the launcher started {count} processes, but MPI sees {MPI.COMM_WORLD.Get_size()}; "
            f"use the launcher of {MPI.get_vendor()[0]}, tell srun its interface with --mpi=, "
            f"or {_WAY_OUT}"
        )
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise Error("gradmesh needs an MPI library with MPI_THREAD_MULTIPLE")
    return MPI


def announce_absence(mpi: Any) -> None:
    """This process will wait in `MPI_Finalize`, where the others cannot see that it has ended."""
    with suppress(mpi.Exception):
        mpi.Publish_name(_ABSENT, str(mpi.COMM_WORLD.Get_rank()))


def _absentee(launcher: Launcher, mpi: Any) -> str | None:
    if mpi:
        with suppress(mpi.Exception):
            return f"process {mpi.Lookup_name(_ABSENT)}"
    living = living_ranks(launcher)
    if living is None or len(living) >= launcher.number(launcher.host_size):
        return None
    if launcher.spans_hosts:
        return f"a process on {os.uname().nodename}"
    return f"process {min(set(range(launcher.number(launcher.size))) - living)}"


@contextmanager
def watched(launcher: Launcher, seconds: float) -> Iterator[None]:
    """End the job if a process has exited, or is too late. Nothing can interrupt MPI's wait."""
    has_ended, deadline, mpi = threading.Event(), time.monotonic() + seconds, running_mpi()

    def watch() -> None:
        # One look is not enough: the launcher may still be starting processes.
        before = None
        while not has_ended.wait(LOOK_SECONDS):
            absentee = _absentee(launcher, mpi)
            if absentee and absentee == before:
                cause = f"PeerFailure: {absentee} has exited without joining the job"
            elif time.monotonic() > deadline:
                cause = f"CollectiveTimeout: not all processes joined the job within {seconds} s"
            else:
                before = absentee
                continue
            sys.stdout.flush()
            rule = "all of them join at their first use of a mesh or of gm.process_index"
            print(f"gradmesh: {cause}; {rule}; {_WAY_OUT}", file=sys.stderr, flush=True)
            os._exit(1)

    watcher = threading.Thread(target=watch, name="gradmesh", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _vector_level() -> int:
    if (chosen := os.environ.get("GRADMESH_TARGET", "")) in _TARGETS:
        return list(_TARGETS).index(chosen)
    used = {x["current"] for own in opt_func_info("^(exp|add)$").values() for x in own.values()}
    return max(n for n, name in enumerate(_TARGETS.values()) if any(name in x for x in used))


def _gathered(communicator: Any, number: int) -> list[int]:
    numbers = memoryview(bytearray(8 * communicator.Get_size())).cast("q")
    communicator.Allgather(memoryview(number.to_bytes(8, sys.byteorder)).cast("q"), numbers)
    return numbers.tolist()


def survey(mpi: Any, world: Any) -> Job:
    """Find out who shares this host and these cores, and which vectors all processes have."""
    host = world.Split_type(mpi.COMM_TYPE_SHARED)
    first_core, host_rank = min(allowed_cores()), host.Get_rank()
    neighbours = _gathered(host, first_core).count(first_core)
    host.Free()
    levels = set(_gathered(world, _vector_level()))
    target = list(_TARGETS)[min(levels)] if len(levels) > 1 else ""
    return Job(world.Get_rank(), world.Get_size(), neighbours, host_rank, target)
