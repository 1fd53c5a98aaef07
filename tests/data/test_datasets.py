"""Sources, transformations and positions."""

import json
import math
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from helpers import passes_in_job, vectors, whole
from hypothesis import given, settings, strategies as st

import gradmesh as gm
from gradmesh.data import Dataset, Spec, distribute, distribute_from_function


def rows(devices):
    return gm.Layout(["d"], gm.Mesh({"d": devices}))


def ids(batches, count=None):
    return [whole(x).tolist() for _, x in zip(range(count or 10**9), batches, strict=False)]


@pytest.mark.parametrize("case", vectors("input"))
def test_tensorflow_batches(case):
    dataset = Dataset.range(case["examples"]).batch(case["global_batch"], case["drop_remainder"])
    expected = [[x for replica in step for x in replica] for step in case["steps"]]
    assert ids(distribute(dataset, rows(case["replicas"]))) == expected


def test_the_mean_of_a_short_batch_is_exact():
    batches = distribute(Dataset.range(9).batch(4), rows(2))
    assert [float(gm.compile(gm.mean)(x)) for x in batches] == [1.5, 5.5, 8]
    assert ids(distribute(Dataset.range(3).batch(8), rows(7))) == [[0, 1, 2]]


def test_each_epoch_has_its_own_order():
    batches = distribute(Dataset.range(50).shuffle().batch(50), rows(2))
    orders = [tuple(ids(batches)[0]) for _ in range(3)]
    assert len(set(orders)) == 3
    assert all(sorted(order) == list(range(50)) for order in orders)


def ragged(x, rng):
    return np.full(rng.integers(1, 7), x)


PIPELINES = [
    lambda n, b: Dataset.range(n).shuffle(1).batch(b),
    lambda n, b: Dataset.range(n).shuffle(1).repeat(2).map(lambda x: x + 1, threads=2).batch(b),
    lambda n, b: Dataset.from_source(list(range(n))).batch(b).shuffle(2).repeat().take(9),
    lambda n, b: Dataset.range(n).filter(lambda x: x % 3).shuffle(3).batch(b, True),
    lambda n, b: Dataset.from_generator(lambda: range(n)).shuffle(4, buffer_size=5).batch(b),
    lambda n, b: Dataset.range(n).map(ragged, seed=5).shuffle(5).batch(b, pad=-1),
    lambda n, b: Dataset.range(n).shuffle(6).map(ragged, seed=6).bucket([2, 4], b).repeat(2),
    lambda n, b: Dataset.range(n).map(lambda x, rng: rng.random(), seed=7).batch(b),
    lambda n, b: Dataset.range(n).shuffle(8).batch(b, collate=lambda rows: np.cumsum(rows)),
]


def check_resuming(pipeline, examples, batch, devices, stops):
    """Two epochs on the host, against two with restarts on other meshes."""
    reference = PIPELINES[pipeline](examples, batch)
    expected, found, state = [x.tolist() for _ in range(2) for x in reference], [], None
    for stop, count in zip([*stops, None], devices, strict=False):
        batches = distribute(PIPELINES[pipeline](examples, batch), rows(count * gm.process_count()))
        iterator = iter(batches)
        if state:
            iterator.restore(json.loads(state))
        found += ids(iterator, stop)
        state = json.dumps(iterator.state())
    assert found + ids(batches) == expected


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, len(PIPELINES) - 1),
    st.integers(0, 30),
    st.integers(1, 8),
    st.lists(st.integers(1, 5), min_size=3, max_size=3),
    st.lists(st.integers(1, 8), max_size=2),
)
def test_the_same_batches_on_any_mesh_and_after_any_restart(
    pipeline, examples, batch, devices, stops
):
    check_resuming(pipeline, examples, batch, devices, stops)


def check_in_job(state):
    rng = np.random.default_rng(0)
    for number in range(40):
        sizes = rng.integers(0, 30), rng.integers(1, 9)
        check_resuming(
            number % len(PIPELINES), *map(int, sizes), rng.integers(1, 4, 3), rng.integers(1, 6, 2)
        )
    seen = []
    dataset = Dataset.range(21).map(lambda x: seen.append(x) or x).batch(7)
    assert np.concatenate(ids(distribute(dataset, rows(gm.process_count())))).tolist() == list(
        range(21)
    )
    assert len(seen) <= 3 * math.ceil(7 / gm.process_count())
    text = Dataset.from_arrays({"id": np.arange(3), "name": ["a", "b", "c"]}).batch(3)
    assert next(iter(distribute(text, rows(gm.process_count()))))["name"].tolist() == [
        "a",
        "b",
        "c",
    ]
    iterator = iter(distribute(PIPELINES[0](21, 4), rows(gm.process_count())))
    next(iterator)
    assert iterator.state() == state
    check_pipelines()


@pytest.mark.parametrize("processes", [2, 3])
def test_in_a_job(processes):
    iterator = iter(distribute(PIPELINES[0](21, 4), rows(1)))
    next(iterator)
    passes_in_job(check_in_job, iterator.state(), processes=processes)


def check_pipelines():
    processes = gm.process_count()

    def pipeline(context):
        assert (context.num_input_pipelines, context.num_replicas_in_sync) == (
            processes,
            2 * processes,
        )
        start, size = 100 * context.input_pipeline_id, context.per_replica_batch_size(4 * processes)
        return (
            Dataset.range(start, start + [9, 0, 3][context.input_pipeline_id])
            .map(lambda x: {"x": x})
            .batch(size)
        )

    batches = distribute_from_function(pipeline, rows(2 * processes))
    expected = [[0, 1, 2, 3, *[200, 201, 202] * (processes > 2)], [4, 5, 6, 7], [8]]
    assert (batches.cardinality, ids(x["x"] for x in batches)) == (3, expected)
    first, second = iter(batches), iter(batches)
    next(first)
    second.restore(first.state())
    assert ids(x["x"] for x in second) == expected[1:]


def test_pipelines_on_threads():
    check_pipelines()
    values = iter(range(3))
    batches = distribute_from_function(lambda context: lambda: np.full(2, next(values)), rows(2))
    assert ids(batches) == [[0, 0, 1, 1], [2, 2]]


def test_a_compiled_loop_pulls_batches():
    iterator = iter(Dataset.range(12).batch(4))

    def step(total, _):
        return total + gm.sum(gm.callback(lambda: next(iterator), result=np.zeros(4, int))), None

    assert int(gm.compile(lambda: gm.scan(step, 0, length=3)[0])()) == 66


def test_specs_and_cardinality():
    dataset = Dataset.from_arrays({"x": np.zeros((5, 3), np.float32), "name": list("abcde")})
    layout = rows(2)
    batches = distribute(dataset.batch(2), layout)
    assert batches.element_spec == {
        "x": Spec((None, 3), gm.float32, layout),
        "name": Spec((None,), np.dtype(object)),
    }
    sizes = [
        x.cardinality for x in (batches, dataset.repeat(), dataset.filter(bool), dataset.take(2))
    ]
    assert sizes == [3, math.inf, None, 2]


def test_prefetch_is_bounded_and_runs_ahead():
    made, ahead = [], threading.Event()

    def source():
        for number in range(100):
            made.append(number)
            if number == 2:
                ahead.set()
            yield number

    iterator = iter(distribute(Dataset.from_generator(source).batch(1), rows(1)))
    next(iterator)
    assert ahead.wait(30)
    time.sleep(0.1)
    assert (len(made), iterator.state()["position"]) == (3, 1)


def test_errors_name_their_cause():
    with pytest.raises(ValueError, match="batch"):
        distribute(Dataset.range(3), rows(2))
    with pytest.raises(ValueError, match="tokens"):
        next(iter(Dataset.range(3).map(lambda n: {"tokens": np.zeros(n)}).batch(3)))
    with pytest.raises(ZeroDivisionError):
        ids(distribute(Dataset.range(4).map(lambda n: 1 // (2 - int(n))).batch(1), rows(1)))
    with pytest.raises(ValueError, match="this pipeline"):
        iter(Dataset.range(3)).restore(iter(Dataset.range(4)).state())


def test_a_consumer_that_raises_exits_although_the_source_blocks():
    script = """
import time, gradmesh as gm
def source():
    yield 1
    time.sleep(600)
dataset = gm.data.Dataset.from_generator(source).batch(1)
for x in gm.data.distribute(dataset, gm.Layout([], gm.Mesh({"d": 2}))):
    raise KeyError("consumer")
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    assert "KeyError: 'consumer'" in done.stderr


def test_a_saved_state_of_version_1_gives_the_same_elements():
    iterator = iter(Dataset.range(100_000).shuffle(7).batch(3))
    state = {
        "version": 1,
        "pipeline": "source(100000).shuffle(7).batch(3)",
        "epoch": 2,
        "salt": 0,
        "position": 5,
    }
    iterator.restore(state)
    assert next(iterator).tolist() == [55202, 87436, 68223]
