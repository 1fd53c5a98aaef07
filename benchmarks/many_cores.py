"""How the time to compile grows with the cores of a machine, which are mocked.

    python benchmarks/many_cores.py [--hosts 2]

There is one device for each core. The time is that of this process's processor, from the trace to
loaded machine code, with the cache on disk off. Other hosts are mocked too.
"""

import argparse
import os
import time

import numpy as np
from contenders import _nested
from turns import show
from workloads import conjugate_gradients, mlp, transformer

import gradmesh as gm
from gradmesh.backends import transfer
from gradmesh.backends.native import executable
from gradmesh.layout import job


def all_to_all(xp, size):
    """Rows and columns take turns at being whole, as in a two-dimensional FFT."""

    def turn(x):
        if not x.layout.is_replicated:
            x = gm.relayout(gm.cumulative_sum(x, axis=1), gm.Layout([None, "d"], x.layout.mesh))
        return gm.tanh(x - gm.mean(x, axis=0))

    return turn, [np.ones((size, size), np.float32)], [0]


# Each has a size that 128 divides, and one that it does not. The transformer has 4 heads.
PROGRAMS = {
    "MLP": (mlp, 256, 301),
    "Transformer": (transformer, 128, 204),
    "Stencil": (conjugate_gradients, 1024, 1001),
    "All-to-all": (all_to_all, 512, 601),
}


class Compiled(Exception):
    """The code is ready, and need not run."""


def stop(*_):
    raise Compiled


def seconds(workload, size, cores, has_layouts):
    os.sched_getaffinity = lambda _: set(range(cores))
    mesh = gm.Mesh({"d": cores * gm.process_count()})

    def place(x, axis):
        layout = gm.Layout([] if axis is None else [None] * axis + ["d"], mesh)
        return gm.relayout(x, layout) if has_layouts else gm.asarray(x)

    function, arguments, axes = workload(gm, size)
    placed, start = _nested(place, arguments, axes), time.process_time()
    try:
        gm.compile(function)(*placed)
    except Compiled:
        return time.process_time() - start
    raise AssertionError("nothing was compiled")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 16, 128])
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--hosts", type=int, default=1, help="with one process each")
    options = parser.parse_args()
    os.environ["GRADMESH_CACHE_DIR"] = ""
    job.current = job.Job(options.hosts // 2, options.hosts)
    transfer._require_same_everywhere = lambda *_: None
    executable.NativeExecutable.__call__ = stop
    table = {f"{cores} cores": {} for cores in options.cores}
    for name in options.only:
        workload, even, uneven = PROGRAMS[name]
        for row, size in {"": even, ", uneven": uneven, ", no layouts": even}.items():
            for _ in range(options.rounds):
                for cores, column in zip(options.cores, table.values(), strict=True):
                    figure = seconds(workload, size, cores, "layouts" not in row)
                    column[name + row] = min(figure, column.get(name + row, figure))
    show("Milliseconds", table, 1e3)


if __name__ == "__main__":
    main()
