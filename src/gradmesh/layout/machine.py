"""What the system lets this process use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def control_groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and version of each control group around this process, innermost first.

    A container sees its own group as the root, so some of the folders may not exist.
    """
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, version = (_GROUPS / controller, 1) if controllers else (_GROUPS, 2)
                for group in (Path(path), *Path(path).parents):
                    yield root / group.relative_to("/"), version


@cache
def cpu_quota() -> float:
    """A container may see all of a machine's cores, yet get the time of only this many."""
    quota = math.inf
    for folder, version in control_groups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        # With no limit, version 2 says "max" and version 1 says -1.
        with suppress(OSError, ValueError):
            allowed, period = (int(x) for n in names for x in (folder / n).read_text().split())
            if allowed > 0:
                quota = min(quota, math.ceil(allowed / period))
    return quota
