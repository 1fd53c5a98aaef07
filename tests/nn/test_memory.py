"""What a sharded training step holds and moves, and floats of 16 bits that stay so."""

import numpy as np
import pytest
from helpers import assert_same, passes_in_job

import gradmesh as gm
from gradmesh import nn

LAYERS, WIDTH = 12, 256
OPTIMIZER = gm.optimizers.adamw(max_norm=1.0)


def layer(x, w):
    return x + gm.tanh(nn.linear(x, w))


def unrolled(weights, x, layer=layer):
    for w in weights:
        x = layer(x, w)
    return gm.mean(x.astype(gm.float32) ** 2)


def checkpointed(weights, x):
    return unrolled(weights, x, gm.checkpoint(layer))


def scanned(stack, x):
    return unrolled([], gm.scan(lambda x, w: (layer(x, w), None), x, stack)[0])


def prepared(loss, mesh, specs, dtype=np.float32, layers=LAYERS):
    """A step that sums over two micro-batches, and its arguments."""
    rng = np.random.default_rng(0)
    stack = rng.normal(0, 0.05, (layers, WIDTH, WIDTH)).astype(dtype)
    weights, specs = (stack, [None, *specs]) if loss is scanned else (list(stack), specs)
    weights = nn.shard(weights, mesh, {"*": specs})
    x = rng.normal(size=(2, WIDTH, WIDTH)).astype(dtype)

    @gm.compile
    def step(weights, state, x):
        def add(total, x):
            return gm.tree.map(gm.add, total, gm.grad(loss)(weights, x)), None

        total = gm.scan(add, gm.tree.map(gm.zeros_like, weights), x)[0]
        OPTIMIZER.update(weights, total, state)

    return step, weights, OPTIMIZER.init(weights), gm.relayout(x, gm.Layout([None, "d"], mesh))


@pytest.mark.parametrize("dtype", [gm.float32, gm.bfloat16])
@pytest.mark.parametrize("loss", [unrolled, checkpointed, scanned])
def test_a_fully_sharded_step_holds_less_than_the_weights(loss, dtype):
    step, *arguments = prepared(loss, gm.Mesh({"d": 17}), ["d"], dtype)
    report, matrix = step.explain(*arguments), WIDTH * WIDTH
    assert report.peak_bytes < LAYERS * matrix * 4
    large = {(c.kind, c.nbytes) for c in report.collectives if c.nbytes >= matrix}
    size = np.dtype(dtype).itemsize
    assert large == {("all_gather", matrix * size), ("reduce_scatter", matrix * 4)}


def test_sharded_state_alone_scatters_the_gradients():
    mesh = gm.Mesh({"d": 4})
    _, weights, state, x = prepared(unrolled, mesh, [], layers=2)
    step = gm.compile(lambda w, state: OPTIMIZER.update(w, gm.grad(unrolled)(w, x[0]), state))
    wanted, own = gm.tree.map(gm.Array.copy, weights), nn.shard(state, mesh, {"*": ["d"]})
    kinds = [c.kind for c in step.explain(weights, own).collectives if c.nbytes > 100]
    assert kinds == ["reduce_scatter"] * 2 + ["all_gather"] * 2
    step(weights, own), step(wanted, state)
    assert_same((weights, own), (wanted, state), 1e-4)
    assert weights[0].layout.is_replicated and own["mean"][0].layout == gm.Layout(["d"], mesh)


def sharded_steps_match_whole_ones(devices):
    for loss in (checkpointed, scanned):
        results = []
        for specs in ([], ["d"]):
            step, weights, state, x = prepared(loss, gm.Mesh({"d": devices}), specs, layers=3)
            step(weights, state, x)
            results.append(gm.tree.map(lambda mean: mean * 1e3, state["mean"]))
        assert_same(*results, 1e-4)


def test_sharded_steps_match_whole_ones_in_a_job():
    passes_in_job(sharded_steps_match_whole_ones, 2)


@pytest.mark.parametrize("rows", [1, 8])
def test_a_loop_reads_narrow_weights_where_they_are(rows):
    def run(weights, x):
        return gm.scan(lambda x, _: (layer(x, weights) @ weights, None), x, gm.arange(3))[0]

    weights, x = (gm.ones((n, 1024), gm.bfloat16) for n in (1024, rows))
    assert gm.compile(run).explain(weights, x).peak_bytes < 1.3 * weights.nbytes


def test_explain_counts_every_step_of_a_tape():
    def run(x):
        return gm.sum(gm.scan(lambda x, _: (gm.sin(x), None), x, gm.arange(100))[0])

    x = np.zeros(1000)
    assert 100 * x.nbytes < gm.compile(gm.grad(run)).explain(x).peak_bytes < 110 * x.nbytes
