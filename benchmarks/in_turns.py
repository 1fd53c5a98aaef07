"""Timing programs on several libraries that take turns, each in a process of its own.

A script calls `serve` when it is started with `--serve`, and otherwise `race` for each program.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time

import numpy as np

MOST_RUNS = 100
# A call this long evens out its own noise, and needs one round only.
LONG_SECONDS = 0.5
# Some libraries' threads spin for this long after a call, and would slow the next in turn.
SPIN_SECONDS = 0.04
# No program here writes to a larger array, so processes share its memory.
MOST_COPIED_BYTES = 10**9


def copy(x):
    return x.copy() if isinstance(x, np.ndarray) and x.nbytes < MOST_COPIED_BYTES else x


def summaries(arrays):
    """A few thousand elements of each array, so that large results need not be kept."""
    return [x.flat[:: x.size // 5000 | 1].astype(complex) for x in map(np.asarray, arrays)]


def agrees(found, expected, tolerance):
    def is_close(x, y):
        x, y = (np.nan_to_num(np.asarray(z), posinf=0, neginf=0) for z in (x, y))
        scale = np.abs(y).max(initial=0) or 1
        error = np.linalg.norm((x - y) / scale) if x.shape == y.shape else np.inf
        return error <= tolerance * np.linalg.norm(y / scale)

    return all(any(is_close(x, y) for x in found) for y in expected)


def for_jax(function):
    """A call that waits for its result, and how it takes each argument."""
    jax = sys.modules["jax"]
    return (
        lambda *given: jax.block_until_ready(function(*given)),
        lambda x: jax.numpy.array(x) if isinstance(x, np.ndarray) else x,
    )


class Runs:
    """Calls of one function. `outputs` picks what others must match, as `Program.outputs` does."""

    def __init__(self, arguments, call, place=copy, outputs=None):
        self._call, self._place, self._arguments = call, place, arguments
        self._given = list(map(place, arguments))
        start = time.perf_counter()
        result = call(*self._given)
        self.first = time.perf_counter() - start
        self._changed = [
            position
            for position, pair in enumerate(zip(arguments, self._given, strict=True))
            if np.ndim(pair[0]) and not np.array_equal(*summaries(pair))
        ]
        results = result if isinstance(result, tuple | list) else [result] * (result is not None)
        self.results = summaries(outputs(result, self._given) if outputs else results)
        self.left = summaries(x for x in self._given if np.ndim(x))

    def best(self, seconds):
        times, deadline = [], time.perf_counter() + seconds
        while not times or (time.perf_counter() < deadline and len(times) < MOST_RUNS):
            for position in self._changed:
                self._given[position] = self._place(self._arguments[position])
            start = time.perf_counter()
            self._call(*self._given)
            times.append(time.perf_counter() - start)
        return min(times)


def serve(prepare):
    """Answer requests: a list is passed to `prepare` for new `Runs`, and a number times those."""
    runs = None
    for request in map(json.loads, sys.stdin):
        try:
            if isinstance(request, list):
                runs = None
                with contextlib.redirect_stdout(sys.stderr):
                    runs = prepare(*request) if request else None
                groups = (runs.results, runs.left) if runs else ()
                answer = [[x.view(float).tolist() for x in own] for own in groups]
                answer += [runs and runs.first]
            else:
                answer = runs.best(request)
        except Exception as error:
            answer = repr(error)[:300]
        print(json.dumps(answer), flush=True)


class Server:
    def __init__(self, python, script, *options):
        command = [python, script, "--serve", *map(str, options)]
        self._process = subprocess.Popen(command, stdin=-1, stdout=-1, text=True)

    def ask(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def race(entries, tolerance, rounds=3, seconds=0.06):
    """The best time, and that of the first call, of each entry that agrees with the first.

    `entries` maps names to a server and a request. With no rounds, the first call is the only one.
    """
    records, expected = {}, None
    for name, (server, request) in entries.items():
        time.sleep(SPIN_SECONDS)
        if isinstance(answer := server.ask(request), str):
            print(f"  {name} fails: {answer}", file=sys.stderr)
            continue
        results, left = ([np.array(x).view(complex) for x in own] for own in answer[:2])
        expected = expected or results or left
        if agrees(results + left, expected, tolerance):
            records[name] = {"seconds": answer[2], "first": answer[2]}
        else:
            print(f"  {name} disagrees", file=sys.stderr)
    for number in range(rounds):
        best = min((x["seconds"] for key, x in records.items() if key != "gradmesh"), default=0)
        for name, own in records.items():
            is_behind = name != "gradmesh" and own["seconds"] > 2 * best
            if not number or not (is_behind or own["seconds"] > LONG_SECONDS):
                time.sleep(SPIN_SECONDS)
                own["seconds"] = min(own["seconds"], entries[name][0].ask(seconds))
    for server, _ in entries.values():
        server.ask([])
    return records


def report(records):
    """A Markdown table of milliseconds, and of gradmesh's speed against the best of the others."""
    libraries = sorted({x for record in records.values() for x in record} - {"gradmesh"})
    print(f"| Program | {' | '.join(libraries)} | gradmesh | Speed-up |")
    print(f"| --- |{' ---: |' * (len(libraries) + 2)}")
    ratios = []
    for name, record in sorted(records.items()):
        times = {library: own["seconds"] * 1e3 for library, own in record.items()}
        cells = [f"{times[x]:.4g}" if x in times else "" for x in (*libraries, "gradmesh")]
        ours = times.pop("gradmesh", None)
        ratios += [min(times.values()) / ours] if ours and times else []
        print(f"| {name} | {' | '.join(cells)} | {f'{ratios[-1]:.2f}' if ours and times else ''} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of {len(ratios)}: {mean:.2f}. Lowest: {min(ratios):.2f}.")
