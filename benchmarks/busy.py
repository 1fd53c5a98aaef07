"""Each workload on two cores against the same on one, with other processes on those cores.

    python benchmarks/busy.py [--busy 3]

A figure is a mean, since the waits that it looks for would vanish in a median.
"""

import argparse
import os
import subprocess
import sys
import time

from contenders import gradmesh_call
from turns import report, show, take_turns
from workloads import WORKLOADS

# The cores of each contender, and its devices.
CONTENDERS = {
    "No layouts, one core": (1, 0),
    "No layouts": (2, 0),
    "Two devices, one core": (1, 2),
    "Two devices": (2, 2),
}
SPIN = "import os, sys\nos.sched_setaffinity(0, [int(sys.argv[1])])\nwhile True: pass"


def mean_time(call, seconds):
    call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return elapsed / count


def measure(options, cores):
    count, devices = CONTENDERS[options.contender]
    os.sched_setaffinity(0, cores[:count])
    calls = {n: gradmesh_call(WORKLOADS[n][0], WORKLOADS[n][1][0], devices) for n in options.only}
    for call in calls.values():
        call()
    busy = [subprocess.Popen([sys.executable, "-c", SPIN, str(c)]) for c in cores * options.busy]
    try:
        time.sleep(0.3 * bool(busy))
        report(options.contender, {n: mean_time(c, options.seconds) for n, c in calls.items()})
    finally:
        for process in busy:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", type=int, default=3, help="processes on each core")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return measure(options, sorted(os.sched_getaffinity(0))[:2])
    commands = [[sys.executable, *sys.argv, "--as", name] for name in CONTENDERS]
    return show("Milliseconds", take_turns(commands, options.rounds), 1e3)


if __name__ == "__main__":
    main()
