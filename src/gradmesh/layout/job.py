"""This process's place in its job, and its share of the machine."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    """`neighbours` counts the processes that run on this one's cores, itself included."""

    rank: int = 0
    size: int = 1
    neighbours: int = 1


current = Job()


def process_index() -> int:
    """This process's number in the job."""
    return current.rank


def process_count() -> int:
    """The number of processes in the job."""
    return current.size


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@cache
def _quota() -> float:
    """A container may see all of a machine's cores, yet get the time of only a few."""
    with suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(allowed) / int(period))
    return math.inf


def core_count() -> int:
    """The number of cores that this process may keep busy."""
    return max(1, int(min(len(allowed_cores()), _quota())) // current.neighbours)
