"""Joining a job of several processes, and leaving it without a hang."""

import atexit
import math
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from gradmesh.errors import Error
from gradmesh.layout import job, launcher
from gradmesh.layout.mesh import DEFAULT_TIMEOUT
from gradmesh.runtime import blas
from gradmesh.runtime.mpi_link import Link
lazy from gradmesh.runtime import joining

# After a failure, the others get this long to report it themselves.
GRACE_SECONDS = 1.0

link: Link | None = None


def prepare() -> None:
    """At import: get ready to join later, and to end a job that would wait for this process."""
    job.connect = _connect
    if not isinstance(launcher.detect(), str):
        os.environ[launcher.MEMBER] = str(os.getpid())
        _report_uncaught()
        atexit.register(_leave_unjoined)
        os.register_at_fork(after_in_child=_forget)


def _connect(timeout: float) -> job.Job:
    global link
    if isinstance(found := launcher.detect(), str):
        return job.Job()
    with joining.watched(found, max(timeout, DEFAULT_TIMEOUT)):
        mpi = joining.start_mpi(found.number(found.size))
        link = Link(mpi)
        job.current = joining.survey(mpi, link.world)
    _unlink_shared_memory()
    blas.limit(job.core_count())
    atexit.register(leave)
    return job.current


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
    if link is None or "told" in link.board:
        return
    # Each process passes the cause on, or a third could hear of its exit before it knows why.
    link.board["told"] = time.monotonic(), True
    _, cause = link.board.get("failure") or (0, describe(error, where or f"process {link.rank}"))
    link.publish("failure", cause)


def describe(error: BaseException, where: str) -> dict[str, Any]:
    missing = getattr(error, "missing", None) if isinstance(error, Error) else None
    text = str(error)[:4000]
    return {"kind": type(error).__name__, "text": text, "where": where, "missing": missing}


def _abort(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    # The launcher drops output that it has not yet passed on.
    time.sleep(0.1)
    if mpi := joining.running_mpi():
        # On any other communicator MPICH first tells its members, and waits for a stalled one.
        mpi.COMM_WORLD.Abort(status)
    else:
        # MPICH's launcher ends the job for a signal, but not for the status of a process that
        # never started MPI.
        os.kill(os.getpid(), signal.SIGKILL)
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


def _report_uncaught() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        found, status = launcher.detect(), 130 if issubclass(kind, KeyboardInterrupt) else 1
        if isinstance(found, str):
            report(kind, error, trace)
            return
        rank, size = link.rank if link else found.number(found.rank), found.number(found.size)
        print(f"gradmesh: process {rank} of {size} failed:", file=sys.stderr)
        report(kind, error, trace)
        sys.stdout.flush()
        if link:
            fail(error)
            _all_left(link, GRACE_SECONDS / 2)
            _abort(status)
        if joining.running_mpi() or (found.host_size in os.environ and found.spans_hosts):
            # Processes that wait to join would not see this one exit.
            _abort(status)

    sys.excepthook = hook


def _leave_unjoined() -> None:
    if job.current is not None or isinstance(launcher.detect(), str):
        return
    if mpi := joining.running_mpi():
        joining.announce_absence(mpi)
    elif os.environ.get(launcher.SWITCH) == "on" and "mpi4py.MPI" not in sys.modules:
        job.joined()
        leave()


def leave() -> None:
    if link is None or link.is_closed or not joining.running_mpi():
        return
    sys.stdout.flush()
    if not (_all_left(link, GRACE_SECONDS) and link.close(10 * GRACE_SECONDS)):
        cause = link.board.get("failure", (0, {"kind": "a transfer", "text": "never ended"}))[1]
        print(f"gradmesh: ending the job after {cause['kind']}: {cause['text']}", file=sys.stderr)
        _abort(1)
