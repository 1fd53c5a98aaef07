"""Many random collectives, and many meshes. `GRADMESH_SOAK` sets the number of collectives."""

import os
import random
import threading
import time

import numpy as np
import pytest
from helpers import passes_in_job
from job_sizes import job_sizes

import gradmesh as gm

COUNT = int(os.environ.get("GRADMESH_SOAK", 3000))


def one_collective(comm, plan, step):
    length = int(2 ** plan.uniform(0, 19 if plan.random() < 0.01 else 8)) - 1
    size, rank, root = comm.size, comm.rank, plan.randrange(comm.size)
    base = np.arange(length) + step
    x, total = base * (rank + 1), base * (size * (size + 1) // 2)
    options = {
        "algorithm": plan.choice(["auto", "latency", "bandwidth"]),
        "wait": plan.random() < 0.9,
    }
    options["key"] = plan.choice([None, None, "a", "b"])
    cut = slice(*comm.bounds(length))
    call, expected = plan.choice(
        [
            (lambda: comm.all_reduce(x, **options), lambda: total),
            (lambda: comm.all_reduce(x, "max", **options), lambda: base * size),
            (lambda: comm.reduce_scatter(x, **options), lambda: total[cut]),
            (lambda: comm.all_gather(base[cut], **options), lambda: base),
            (
                lambda: comm.all_to_all(x, **options),
                lambda: np.outer(range(1, size + 1), base[cut]).ravel(),
            ),
            (lambda: comm.broadcast(x, root, **options), lambda: base * (root + 1)),
            (lambda: comm.permute(x, [(0, root)], **options), lambda: base * (rank == root)),
        ]
    )
    result = call()
    assert np.array_equal(np.asarray(result if options["wait"] else result.result()), expected())


def soak(dims, count):
    def device(comm):
        plan, own = random.Random(0), random.Random(comm.rank)
        groups = [comm, comm.along("a"), comm.along("b"), comm.along("b", "a")]
        for step in range(count):
            if own.random() < 0.003:
                time.sleep(own.uniform(0, 0.003))
            one_collective(plan.choice(groups), plan, step)
        return step + 1

    assert set(gm.run(device, gm.Mesh(dims, timeout=60))) == {count}


def test_eight_threads():
    soak({"a": 2, "b": 4}, COUNT)


def test_two_processes_of_two_threads():
    passes_in_job(soak, {"a": 2, "b": 2}, COUNT)


@pytest.mark.parametrize("processes", job_sizes(5))
def test_rings_and_trees(processes):
    passes_in_job(
        soak, {"a": processes, "b": 1 + (processes == 2)}, COUNT // 10, processes=processes
    )


def check_idleness():
    total = gm.compile(gm.sum)
    for number in range(1000):
        mesh = gm.Mesh({"d": 2 + number % 3})
        assert float(total(gm.ones(4, device=gm.Layout(["d"], mesh)))) == 4
        gm.run(lambda comm: comm.barrier(), mesh)
    assert threading.active_count() < 12
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.05
    mesh.close()
    time.sleep(0.2)
    assert threading.active_count() == 1


def test_meshes_leak_no_threads_and_idle_ones_use_no_cpu():
    passes_in_job(check_idleness, processes=1)
