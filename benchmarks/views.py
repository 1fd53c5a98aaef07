"""Eager reads and writes through views, against NumPy.

python benchmarks/views.py

The two sizes show that a write costs what is written, and not the whole array.
"""

import timeit

import numpy as np
from turns import show

import gradmesh as gm

STATEMENTS = [
    "x + x",
    "a[3]",
    "a[3, 2] += 1.0",
    "a[3, 1:9] += 1.0",
    "a.T[2, 3] = 1.0",
    "a[3] = a[2]",
    "a[3] = a[3] + 0.5 * a[2]",
]
CALLS, REPEATS = 100, 50


def main():
    rows = gm.Layout(["d"], gm.Mesh({"d": 2}))
    places = {"NumPy": np.array, "gradmesh": gm.asarray, "split": lambda x: gm.relayout(x, rows)}
    columns = {}
    for n in (16, 2000):
        for name, place in places.items():
            arrays = {"a": place(np.zeros((n, n))), "x": place(np.ones(16))}
            columns[f"{name}, {n}x{n}"] = {
                f"`{code}`": min(timeit.repeat(code, globals=arrays, number=CALLS, repeat=REPEATS))
                for code in STATEMENTS
            }
    show("Microseconds", columns, 1e6 / CALLS)


if __name__ == "__main__":
    main()
