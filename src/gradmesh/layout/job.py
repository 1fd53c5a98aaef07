"""This process's place in its job, and its share of the machine."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from gradmesh.layout import launcher
from gradmesh.layout.machine import allowed_cores, cpu_quota


class Job(NamedTuple):
    """A process's place in a job.

    Attributes:
        neighbours: The processes that run on this one's cores, itself included.
        host_rank: Its number among the processes of its host.
        target: Where the processes' vectors differ, the widest kind that all of them have.
    """

    rank: int = 0
    size: int = 1
    neighbours: int = 1
    host_rank: int = 0
    target: str = ""


# None until the process has joined its job, or has found that it is alone.
current: Job | None = None
# The runtime replaces this. It takes the seconds to wait for the other processes.
connect: Callable[[float], Job] = lambda timeout: Job()  # noqa: E731
_joining = threading.Lock()


def joined(timeout: float = 0) -> Job:
    """The job. The first call waits until all its processes have made theirs."""
    global current
    if current is None:
        with _joining:
            current = current or connect(timeout)
    return current


def process_index() -> int:
    """This process's number in the job."""
    return joined().rank


def process_count() -> int:
    """The number of processes in the job."""
    return joined().size


def host_rank() -> int:
    """This process's number among those of the job that run on its host."""
    return joined().host_rank


def common_target() -> str:
    """The vectors to generate code for, if the processor's own would give other bits."""
    return current.target if current else ""


def neighbours() -> int:
    """Work with no mesh must not join the job, so until then the launcher's word counts."""
    return current.neighbours if current else launcher.neighbours()


def core_count() -> int:
    """The number of cores that this process may keep busy."""
    return max(1, int(min(len(allowed_cores()), cpu_quota())) // neighbours())
