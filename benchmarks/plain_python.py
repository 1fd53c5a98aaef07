"""What plain Python costs under `compile`: the first call, and the checks before each call."""

import os
import time
import timeit

import numpy as np

import gradmesh as gm

WEIGHTS = 300


def relax(u):
    for _ in range(len(u)):
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * (u[i - 1] + u[i + 1])


class Layer:
    def __init__(self, w):
        self.w = w


def seconds_to_compile(length):
    """The first call, less the second."""
    compiled, u, times = gm.compile(relax), np.linspace(0, 1, length) ** 2, []
    for _ in range(2):
        start = time.perf_counter()
        compiled(u)
        times.append(time.perf_counter() - start)
    return times[0] - times[1]


def microseconds(*calls):
    """The best time of each, from interleaved runs."""
    rounds = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(30)]
    return np.min(rounds, axis=0) * 1e6


def main():
    os.environ["GRADMESH_CACHE_DIR"] = ""
    seconds_to_compile(5)
    for length in (10, 100, 1000):
        print(f"compiling {length**2:,} trips: {seconds_to_compile(length) * 1e3:.0f} ms")

    x, layers = gm.ones(4), [Layer(gm.ones(4)) for _ in range(WEIGHTS)]
    trivial = gm.compile(lambda x: x + 1)
    # It looks at each weight, so each is checked, but its program is the trivial one.
    checking = gm.compile(lambda x: x + min(layer.w.ndim for layer in layers))
    reading = gm.compile(lambda x: x + sum(layer.w[0] for layer in layers))
    given = gm.compile(lambda x, weights: x + sum(w[0] for w in weights))
    weights = [layer.w for layer in layers]
    base, checked, read, passed = microseconds(
        lambda: trivial(x), lambda: checking(x), lambda: reading(x), lambda: given(x, weights)
    )
    print(f"a trivial call: {base:.1f} µs")
    print(f"checking {WEIGHTS} captured weights adds {checked - base:.0f} µs")
    print(f"a call that reads them: {read:.0f} µs; with them as arguments: {passed:.0f} µs")


if __name__ == "__main__":
    main()
