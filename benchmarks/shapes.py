"""Elementwise work, reductions and stencils on the same number of elements, in many shapes.

It lists the shapes that take longest against the median of their kind.
"""

import argparse
import math
import statistics
import timeit

import numpy as np

import gradmesh as gm

ELEMENTS = 1 << 18
# The first axis, or the one marked 0, takes whatever length is left.
PATTERNS = [(0,), *[(0, n) for n in (2, 3, 5, 8, 13, 16, 17, 64, 512)], (2, 0), (5, 0), (16, 0)]
PATTERNS += [(128, 0, 16), (0, 64, 64), (0, 3, 3), (0, 2, 2), (0, 8, 8), (3, 0, 3), (0, 100, 6)]
PATTERNS += [(2, 2, 0), (0, 16, 16), (0, 20, 20, 20), (0, 4, 4, 4), (8, 0, 32, 3), (2, 3, 0, 7)]


def formulas(x, y):
    row = y[(0,) * (y.ndim - 1)]
    for _ in range(6):
        x = np.sqrt(x * x + row) * 0.5 + y
    return x


def stencil(x, y):
    """Differences along the longest axis, so that every shape has as many."""
    z = np.moveaxis(x, np.argmax(x.shape), 0)
    return np.moveaxis(z[2:] - 2 * z[1:-1] + z[:-2], 0, np.argmax(x.shape))


KINDS = {
    "add": lambda x, y: x + y,
    "formulas": formulas,
    "sum of all": lambda x, y: (x * y).sum(),
    "sum of first axis": lambda x, y: (x * y).sum(axis=0),
    "sum of last axis": lambda x, y: (x * y).sum(axis=-1),
    "stencil": stencil,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=KINDS, help=", ".join(KINDS))
    parser.add_argument("--dtype", default="float64")
    options = parser.parse_args()
    data = np.random.default_rng(0).random((2, ELEMENTS)).astype(options.dtype)
    for kind in options.kinds:
        times = {}
        for pattern in PATTERNS:
            shape = tuple(n or ELEMENTS // math.prod(filter(None, pattern)) for n in pattern)
            x, y = data[:, : math.prod(shape)].reshape(2, *shape)
            names = {"f": gm.compile(KINDS[kind]), "x": x, "y": y}
            times[shape] = min(timeit.repeat("f(x, y)", number=3, repeat=15, globals=names)) / 3
        median = statistics.median(times.values())
        slowest = sorted(times, key=times.get, reverse=True)[:5]
        listed = ", ".join(f"{shape} {times[shape] / median:.1f}x" for shape in slowest)
        print(f"{kind}: median {median * 1e6:.0f} us; {listed}")


if __name__ == "__main__":
    main()
