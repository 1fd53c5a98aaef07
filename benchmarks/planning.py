"""How long one process of a cluster takes to plan a transformer's training step.

    python benchmarks/planning.py

Each process has eight devices. Only shapes are planned: no array is made and no thread started.
"""

import argparse
import math
import threading
import time

import numpy as np
from turns import show
from workloads import descend, softmax

import gradmesh as gm
from gradmesh.api.sharding.explain import Report
from gradmesh.backends.lowered import Lowered
from gradmesh.ir import ArrayType, trace
from gradmesh.layout import job
from gradmesh.transforms.collectives.to_messages import share_memory
from gradmesh.transforms.simplify import simplify

BATCH, LENGTH, HEADS, DEPTH, LAYERS = 1024, 512, 32, 64, 2
WIDTH = HEADS * DEPTH
MESHES = [(2, 4), (8, 8), (128, 8)]


def loss(weights, x):
    def normalize(x):
        centred = x - gm.mean(x, axis=-1, keepdims=True)
        return centred / gm.sqrt(gm.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)

    def by_head(x):
        return gm.permute_dims(gm.reshape(x, (BATCH, LENGTH, HEADS, DEPTH)), (0, 2, 1, 3))

    for first in range(0, len(weights), 6):
        *projections, merge, widen, narrow = weights[first : first + 6]
        q, k, v = (by_head(normalize(x) @ w) for w in projections)
        attended = softmax(gm, q @ k.mT / math.sqrt(DEPTH)) @ v
        x = x + gm.reshape(gm.permute_dims(attended, (0, 2, 1, 3)), x.shape) @ merge
        x = x + gm.tanh(normalize(x) @ widen) @ narrow
    return gm.mean(x * x)


def step(*values):
    *weights, x = map(gm.Array, values)
    return [array._value for array in gm.tree.leaves(descend(gm, loss)(weights, x))]


def plan(program, specs, sizes):
    """Seconds for each stage, as the last process of its job."""
    processes = math.prod(sizes) // 8
    job.current = job.Job(processes - 1, processes)
    mesh = gm.Mesh(dict(zip(["batch", "model"], sizes, strict=True)))
    times = [time.perf_counter()]
    lowered = Lowered(program, [gm.Layout(own, mesh) for own in specs], "step")
    programs = lowered.device_programs
    times.append(time.perf_counter())
    share_memory(programs, mesh.local_device_ids)
    times.append(time.perf_counter())
    assert {c.kind for c in Report(lowered).collectives} == {"all_reduce"}
    times.append(time.perf_counter())
    return np.diff(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    shapes = [(WIDTH, WIDTH)] * 4 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    shapes = [*shapes * LAYERS, (BATCH, LENGTH, WIDTH)]
    columns, rows = [None, "model"], ["model"]
    specs = [*[columns, columns, columns, rows, columns, rows] * LAYERS, ["batch"]]
    program = simplify(trace(step, [ArrayType(s, np.dtype("f4")) for s in shapes])[0])
    best = np.min([[plan(program, specs, sizes) for sizes in MESHES] for _ in range(rounds)], 0)
    assert threading.active_count() == 1
    stages = ["Propagate and partition", "Turn collectives into messages", "`explain`"]
    table = {
        f"{math.prod(sizes):,} devices": dict(zip(stages, times, strict=True))
        for sizes, times in zip(MESHES, best, strict=True)
    }
    show("Milliseconds", table, 1e3)


if __name__ == "__main__":
    main()
