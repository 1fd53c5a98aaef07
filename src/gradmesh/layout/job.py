"""This process's place in its job, and its share of the machine."""

import os


def process_index() -> int:
    """This process's number in the job."""
    return 0


def process_count() -> int:
    """The number of processes in the job."""
    return 1


def core_count() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
