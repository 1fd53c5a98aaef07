"""What a launcher's variables say about a job, before any process has started MPI."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gradmesh.layout.machine import allowed_cores

# With "off" a process stays out of the job. With "on" it joins at the latest when it exits.
SWITCH = "GRADMESH_JOB"
# Programs that a process starts inherit the launcher's variables, but are not part of the job.
MEMBER = "GRADMESH_JOB_MEMBER"


class Launcher(NamedTuple):
    """The variables with the number of processes, a process's rank, and the number on its host."""

    size: str
    rank: str
    host_size: str = ""

    def number(self, variable: str) -> int:
        return int(os.environ.get(variable, 1))

    @property
    def spans_hosts(self) -> bool:
        return self.number(self.host_size) < self.number(self.size)


_LAUNCHERS = (
    Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def _has_connection() -> bool:
    """MPICH's launcher hands each process a socket, which `subprocess` does not pass on."""
    return "PMI_FD" not in os.environ or Path("/dev/fd", os.environ["PMI_FD"]).is_socket()


def detect() -> Launcher | str:
    """The launcher that made this process one of several, or else the reason why it is alone."""
    switch, own = os.environ.get(SWITCH, ""), str(os.getpid())
    if switch not in ("", "on", "off"):
        raise ValueError(f"{SWITCH} needs on or off, got {switch!r}")
    found = next((launcher for launcher in _LAUNCHERS if launcher.size in os.environ), None)
    if found is None or found.number(found.size) == 1:
        return "no launcher started several processes"
    if switch == "off":
        return f"{SWITCH}=off"
    if os.environ.get(MEMBER, own) != own or not _has_connection():
        return "a process of a job started this one"
    return found


def _rank_of(process: int, launcher: Launcher) -> str | None:
    with suppress(OSError):
        for entry in Path(f"/proc/{process}/environ").read_bytes().split(b"\0"):
            if entry.startswith(f"{launcher.rank}=".encode()):
                return entry.partition(b"=")[2].decode()
    return None


def _parent_of(process: int) -> int:
    # The program's name comes first, in brackets, and may hold anything.
    return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _daemon(launcher: Launcher) -> int:
    """The launcher's process on this host. Shells and other wrappers may stand between."""
    process = os.getppid()
    while _rank_of(process, launcher) is not None:
        process = _parent_of(process)
    return process


def living_ranks(launcher: Launcher) -> set[int] | None:
    """The ranks that still run on this host, where Linux says."""
    ranks = set()
    with suppress(OSError):
        daemon = _daemon(launcher)
        for process in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if _parent_of(process) == daemon and (rank := _rank_of(process, launcher)):
                    ranks.add(int(rank))
    return ranks if launcher.number(launcher.rank) in ranks else None


@cache
def neighbours() -> int:
    """The processes that share this one's cores: all of its host, unless it has been bound."""
    if isinstance(launcher := detect(), str):
        return 1
    with suppress(OSError, AttributeError):
        if os.sched_getaffinity(_daemon(launcher)) != allowed_cores():
            return 1
    return launcher.number(launcher.host_size)
