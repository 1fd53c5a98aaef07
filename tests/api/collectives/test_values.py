"""Collectives give the right values, under `run` and `per_device`, on threads and processes."""

import itertools
import math
import time

import numpy as np
import pytest
from helpers import assert_same, passes_in_job, vectors

import gradmesh as gm

REDUCERS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "mean": np.mean}


def by_run(mesh, inputs, call):
    return gm.run(lambda comm: call(comm, inputs[comm.rank]), mesh)


def by_per_device(mesh, inputs, call):
    """Shapes may differ between devices, so each gets and gives flat data."""
    layout = gm.Layout([tuple(mesh.dims)], mesh)
    if len({x.shape for x in inputs}) > 1:
        return by_run(mesh, inputs, call)

    def shard(comm, x):
        return gm.reshape(call(comm, x[0]), (-1,))

    flat = gm.per_device(shard, inputs=[layout], outputs=layout)(
        gm.relayout(np.stack(inputs), layout)
    )
    shapes = [x.shape for x in gm.run(lambda comm: call(comm, inputs[comm.rank]), mesh)]
    sizes = gm.run(
        lambda comm: np.asarray(comm.all_gather([call(comm, inputs[comm.rank]).size])), mesh
    )[0]
    parts = np.split(np.asarray(gm.relayout(flat, gm.Layout([], mesh))), np.cumsum(sizes)[:-1])
    return [parts[d].reshape(s) for d, s in zip(mesh.local_device_ids, shapes, strict=True)]


def check(mesh, inputs, call, expected, tolerance=None):
    for way in (by_run, by_per_device):
        assert_same(
            way(mesh, inputs, call), [expected[d] for d in mesh.local_device_ids], tolerance
        )


def check_vectors():
    checked = 0
    for case in vectors("collectives"):
        if len(case["inputs"]) % gm.process_count():
            continue
        inputs, outputs = (
            [np.array(x, case["dtype"]) for x in case[k]] for k in ("inputs", "outputs")
        )

        def call(comm, x, case=case):
            comm = comm.split(case["groups"]) if "groups" in case else comm
            return getattr(comm, case["call"])(x, **case["kwargs"])

        check(gm.Mesh({"d": len(inputs)}), inputs, call, outputs)
        checked += 1
    assert checked > 5


def check_every_collective(devices, length):
    mesh, rng = gm.Mesh({"d": devices}), np.random.default_rng(length)
    inputs = list(rng.uniform(0.5, 1.5, (devices, length, 3)))
    for (op, reduce), algorithm in zip(
        REDUCERS.items(), itertools.cycle(["latency", "bandwidth", "auto"])
    ):
        total = reduce(inputs, axis=0)
        check(
            mesh, inputs, lambda c, x: c.all_reduce(x, op, algorithm=algorithm), [total] * devices
        )
        check(mesh, inputs, lambda c, x: c.reduce_scatter(x, op), np.array_split(total, devices))
    check(mesh, inputs, lambda c, x: c.all_gather(x, -1), [np.concatenate(inputs, 1)] * devices)
    check(mesh, inputs, lambda c, x: c.broadcast(x, devices - 1), [inputs[-1]] * devices)
    shifted = [np.zeros_like(inputs[0]), *inputs[:-1]]
    check(
        mesh, inputs, lambda c, x: c.permute(x, [(r, r + 1) for r in range(devices - 1)]), shifted
    )
    for split, concat in ((0, 0), (0, 1), (1, 0)):
        pieces = zip(*(np.array_split(x, devices, split) for x in inputs), strict=True)
        joined = [np.concatenate(own, concat) for own in pieces]
        check(mesh, inputs, lambda c, x: c.all_to_all(x, split, concat), joined)


def check_reported_cases():
    two, four = gm.Mesh({"d": 2}), gm.Mesh({"d": 4})
    strided = [np.arange(6)[::2]] * 2
    check(two, strided, lambda c, x: c.broadcast(x), strided)
    check(two, strided, lambda c, x: c.all_reduce(x), [np.array([0, 4, 8])] * 2)
    for holder in range(4):
        values = list(np.roll([np.nan, 3, 4, 1], holder))
        check(four, values, lambda c, x: c.all_reduce(x, "min"), [np.nan] * 4)
    large = [np.float16(40000)] * 2
    check(two, large, lambda c, x: c.all_reduce(x, "mean"), large)
    check(two, [np.int32(1), np.int32(2)], lambda c, x: c.all_reduce(x, "mean"), [1.5] * 2)
    halves = [np.array([1.5, 2], gm.bfloat16)] * 2
    check(two, halves, lambda c, x: c.all_reduce(x), [halves[0] * 2] * 2)
    rows, expected = list(np.arange(8).reshape(4, 2)), np.array([[0, 4], [2, 6], [1, 5], [3, 7]])
    check(four, rows, lambda c, x: c.split([[0, 2], [1, 3]]).all_to_all(x), expected)
    reordered = np.array([[4, 5, 0, 1], [2, 3, 6, 7]] * 2)
    check(four, rows, lambda c, x: c.split([[2, 0], [1, 3]]).all_gather(x), reordered)
    ragged = [np.arange(n, dtype=np.int32) for n in (2, 0, 3, 1)]
    check(four, ragged, lambda c, x: c.all_gather(x), [np.concatenate(ragged)] * 4)


def check_sub_groups():
    mesh, ids = gm.Mesh({"a": 3, "b": 2}), [np.array([n]) for n in range(6)]
    check(mesh, ids, lambda c, x: c.along("a").all_gather(x), np.array([[0, 2, 4], [1, 3, 5]] * 3))
    check(
        mesh, ids, lambda c, x: c.along("b").all_reduce(x), np.array([[1], [1], [5], [5], [9], [9]])
    )
    check(
        mesh, ids, lambda c, x: c.along("b", "a").all_gather(x), np.array([[0, 2, 4, 1, 3, 5]] * 6)
    )
    check(
        mesh,
        ids,
        lambda c, x: x * 0 + c.along("a").rank + c.bounds(8)[1],
        np.array([[2], [4], [6], [7], [9], [10]]),
    )
    check(
        mesh,
        ids,
        lambda c, x: c.split([[5], [0, 1, 2, 3, 4]]).all_reduce(x, "mean"),
        np.array([[2.0]] * 5 + [[5.0]]),
    )


def check_keys_and_futures():
    def out_of_order(comm):
        names = ["a", ("b", 1), 7][:: (-1) ** comm.rank]
        futures = {
            n: comm.all_reduce(np.full(50_000, len(str(n))), key=n, wait=False) for n in names
        }
        unnamed = comm.broadcast(np.arange(3) if comm.rank == 1 else None, root=1, wait=False)
        if comm.rank == 1:
            time.sleep(0.1)
        comm.barrier(timeout=math.inf)
        return [int(futures[n].result()[-1]) for n in ("a", ("b", 1), 7)], unnamed.result().tolist()

    results = gm.run(out_of_order, gm.Mesh({"d": 4}))
    assert results == [([4, 32, 4], [0, 1, 2])] * len(results)


def check_all(devices):
    check_vectors()
    check_reported_cases()
    check_sub_groups()
    check_keys_and_futures()
    for length in (0, devices + 1, 40_000):
        check_every_collective(devices, length)


@pytest.mark.parametrize(
    "check", [check_vectors, check_reported_cases, check_sub_groups, check_keys_and_futures]
)
def test_on_threads(check):
    check()


@pytest.mark.parametrize(
    ("devices", "length"), [(1, 2), (2, 0), (3, 1), (3, 2), (3, 4), (3, 100_001), (8, 9)]
)
def test_every_collective_on_threads(devices, length):
    check_every_collective(devices, length)


@pytest.mark.parametrize("devices", [2, 4])
def test_on_two_processes(devices):
    passes_in_job(check_all, devices)


def test_on_three_processes():
    passes_in_job(check_every_collective, 6, 30_001, processes=3)


def test_a_numpy_input_may_be_changed_once_the_call_returns():
    def reuse(comm):
        x, totals = np.zeros(1000), []
        for step in range(200):
            x[:] = step
            totals.append(float(comm.all_reduce(x)[-1]))
        return totals

    assert gm.run(reuse, gm.Mesh({"d": 3})) == [[3.0 * step for step in range(200)]] * 3
