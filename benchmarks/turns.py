"""Contenders that take turns, each in a process of its own, and the table of their best figures."""

import json
import statistics
import subprocess
import sys
import time

MARK = "figures: "


def median_time(call, seconds=0.1, count=None):
    """Seconds a call. Processes that work together must all give the same `count`."""
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < (count or 3) or (not count and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(column, figures):
    """A contender hands in its figures by row."""
    sys.stdout.write(f"{MARK}{json.dumps([column, figures])}\n")
    sys.stdout.flush()


def take_turns(commands, rounds):
    """Run the commands in turn, several times. Returns the lowest figures by column and row."""
    best = {}
    for command in commands * rounds:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        for line in done.stdout.splitlines():
            if line.startswith(MARK):
                column, figures = json.loads(line.removeprefix(MARK))
                own = best.setdefault(column, {})
                own |= {row: min(x, own.get(row, x)) for row, x in figures.items()}
    return best


def show(title, columns, scale=1.0):
    def cell(x):
        return "" if x is None else f"{x * scale:,.0f}" if x * scale >= 100 else f"{x * scale:.3g}"

    rows = dict.fromkeys(row for figures in columns.values() for row in figures)
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    lines += [[row, *(cell(figures.get(row)) for figures in columns.values())] for row in rows]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines))


def torchrun(python):
    """The start of a command that runs a script as two PyTorch processes on this machine."""
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return [python, "-m", "torch.distributed.run", *options]
