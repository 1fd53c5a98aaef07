"""What `explain` reports: plans move no more than the textbook's, and hold little memory."""

import itertools
import math

import numpy as np
import pytest
from helpers import assert_same, layouts
from workloads import transformer

import gradmesh as gm

LINE, GRID = gm.Mesh({"d": 4}), gm.Mesh({"batch": 2, "model": 3})
LAYERS = list(itertools.pairwise([48, 96, 48, 96, 48]))
PARAMETER_BYTES = sum(4 * (rows + 1) * columns for rows, columns in LAYERS)
LOSS_BYTES = 4
any_batch = pytest.mark.parametrize("batch", [8, 96, 4096])


def placed(shape, *specs, mesh=LINE, dtype=np.float32):
    return gm.relayout(np.zeros(shape, dtype), gm.Layout(specs, mesh))


def moved(function, *arguments):
    """Bytes by kind of collective."""
    totals = {}
    for collective in gm.compile(function).explain(*arguments).collectives:
        totals[collective.kind] = totals.get(collective.kind, 0) + collective.nbytes
    return totals


def traffic(totals):
    """An all-reduce is a reduce-scatter and an all-gather."""
    return sum(totals.values()) + totals.get("all_reduce", 0)


def train(layers, x, y):
    def loss(layers, x):
        for weight, bias in layers:
            x = gm.tanh(x @ weight + bias)
        return gm.mean((x - y) ** 2)

    value, gradients = gm.value_and_grad(loss)(layers, x)
    return value, gm.tree.map(lambda w, g: w - 0.1 * g, layers, gradients)


def columns_then_rows(dim, mesh):
    specs = itertools.cycle([(None, dim), (dim, None)])
    return [
        (placed(shape, *own, mesh=mesh), placed(shape[1], own[1], mesh=mesh))
        for shape, own in zip(LAYERS, specs, strict=False)
    ]


@any_batch
def test_data_parallel_reduces_each_gradient_once(batch):
    layers, x = [(placed(shape), placed(shape[1])) for shape in LAYERS], placed((batch, 48), "d")
    assert moved(train, layers, x, x) == {"all_reduce": PARAMETER_BYTES + LOSS_BYTES}


@any_batch
def test_tensor_parallel_reduces_one_activation_for_each_pair_of_layers_each_way(batch):
    """The first pair's input needs no gradient."""
    x = placed((batch, 48))
    assert moved(train, columns_then_rows("d", LINE), x, x) == {"all_reduce": 3 * 4 * x.size}


@any_batch
def test_data_and_tensor_parallel_together(batch):
    layers, x = columns_then_rows("model", GRID), placed((batch, 48), "batch", mesh=GRID)
    gradients = sum(4 * gm.unpack(w)[0].size for w in gm.tree.leaves(layers))
    assert moved(train, layers, x, x) == {"all_reduce": 3 * 4 * x.size // 2 + gradients + 4}


@any_batch
@pytest.mark.parametrize("specs", [("d",), (None, "d")])
def test_fully_sharded_gathers_and_scatters_each_parameter_at_most_once(batch, specs):
    layers = [(placed(shape, *specs), placed(shape[1], "d")) for shape in LAYERS]
    x = placed((batch, 48), "d")
    assert traffic(moved(train, layers, x, x)) <= 2 * (PARAMETER_BYTES + LOSS_BYTES)
    updated = gm.tree.leaves(train(layers, x, x)[1])
    assert [w.layout for w in updated] == [w.layout for w in gm.tree.leaves(layers)]


def test_a_tensor_parallel_transformer_block_reduces_at_most_four_activations():
    step, (weights, x, target), (axes, *_) = transformer(gm, 24)
    weights = [placed(w.shape, *[None] * a, "d") for w, a in zip(weights, axes, strict=True)]
    totals = moved(step, weights, x, target)
    assert list(totals) == ["all_reduce"]
    assert totals["all_reduce"] <= 4 * x.nbytes


def test_the_gradient_of_a_loop_is_reduced_after_it():
    def loss(w, h):
        return gm.sum(gm.scan(lambda h, _: (gm.tanh(h @ w), None), h, length=9)[0])

    report = gm.compile(gm.grad(loss)).explain(placed((6, 6)), placed((8, 6), "d"))
    assert [(c.kind, c.nbytes, c.depth) for c in report.collectives] == [("all_reduce", 144, 0)]


def padded(u):
    p = gm.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


def rolled(u):
    return gm.roll(u, 1, 0) + gm.roll(u, -1, 0) + gm.roll(u, 1, 1) + gm.roll(u, -1, 1)


def assigned(u):
    u = u.copy()
    u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return u


@pytest.mark.parametrize(("stencil", "lines"), [(padded, 2), (rolled, 6), (assigned, 6)])
@pytest.mark.parametrize("rows", [1000, 1002])
def test_a_stencil_moves_only_halos(stencil, lines, rows):
    def energy(u):
        return gm.sum(stencil(u) ** 2)

    for u in (placed((rows, 600), "d"), placed((rows, 600), "batch", "model", mesh=GRID)):
        edge = 4 * (600 if u.layout.mesh == LINE else 200 + rows // 2)
        for function, passes in ((stencil, 1), (gm.grad(energy), 2.5)):
            totals = moved(function, u)
            assert list(totals) == ["exchange"]
            assert totals["exchange"] <= passes * lines * edge


@pytest.mark.parametrize("table_specs", [("d",), (None, "d")])
@pytest.mark.parametrize("id_specs", [(), ("d",)])
@pytest.mark.parametrize("count", [16, 2000])
def test_an_embedding_moves_only_the_rows_that_it_reads(table_specs, id_specs, count):
    table, ids = placed((5000, 32), *table_specs), placed((count // 4, 4), *id_specs, dtype=int)
    step = gm.compile(gm.value_and_grad(lambda table, ids: gm.sum(table[ids] ** 2)))
    assert max(c.nbytes for c in step.explain(table, ids).collectives) <= count * 32 * 4
    assert traffic(moved(step, table, ids)) <= count * (2 * 32 * 4 + 8) + 2 * LOSS_BYTES


def test_even_a_small_table_is_not_gathered():
    table, ids = placed((16, 32), "d"), placed(400, "d", dtype=int)
    gathers = [
        c
        for c in gm.compile(lambda t, i: t[i]).explain(table, ids).collectives
        if c.kind == "all_gather"
    ]
    assert [c.nbytes for c in gathers] == [ids.nbytes]


def test_a_lookup_keeps_the_batch_split():
    table, ids = placed((5000, 32), "d"), placed(16, "d", dtype=int)
    assert table[ids].layout == ids.layout


def test_an_fft_moves_nothing_along_a_whole_axis_and_a_shard_each_way_along_a_split_one():
    x = placed((64, 32), "d", dtype=np.complex64)
    assert moved(gm.fft.fft, x) == {}
    assert moved(lambda x: gm.fft.fft(x, axis=0), x) == {"exchange": 2 * 8 * x.size * 3 // 16}


def test_a_reshard_needs_at_most_twice_the_larger_shard_beside_its_input():
    every = list(layouts(2, GRID))
    for first, second in itertools.product(every, repeat=2):
        x = gm.relayout(np.zeros((36, 30)), first)
        source, target = (
            8 * x.size // math.prod(GRID.sizes(y.split_dims)) for y in (first, second)
        )
        report = gm.compile(gm.positive, outputs=second).explain(x)
        assert report.peak_bytes - source <= 2 * max(source, target)
        assert sum(c.nbytes for c in report.collectives) <= 2 * max(source, target)


def test_a_buffer_that_nested_loops_update_in_place_counts_once():
    def write(buffer, i):
        buffer[i] = 1
        return buffer, None

    def fill(indices):
        def outer(buffer, row):
            return gm.scan(write, buffer, row)[0], None

        return gm.scan(outer, gm.zeros(1000), indices)[0]

    assert 8000 < gm.compile(fill).explain(np.zeros((2, 2), int)).peak_bytes < 9000


def test_the_report_names_the_users_line():
    def total(x):
        return gm.sum(x, axis=0)

    report = gm.compile(total).explain(placed((9, 5), "d"))
    line = f"test_plans.py:{total.__code__.co_firstlineno + 1}"
    assert f"all_reduce over d: 20 bytes, from {line}" in str(report)


def test_a_few_devices_stand_for_a_large_mesh():
    u = placed((4099, 7), "d", mesh=gm.Mesh({"d": 1024}))
    assert moved(padded, u) == {"exchange": 2 * 4 * 7}


def test_large_eager_work_is_divided_without_changing_its_results():
    rng = np.random.default_rng(0)
    host = rng.normal(size=(901, 20, 20))
    x, waves = gm.relayout(host, gm.Layout(["d"], LINE)), np.fft.fft(host)
    assert_same([x + x.mT, gm.sum(x, axis=0)], [host + host.mT, host.sum(0)])
    assert_same([gm.real(gm.fft.fft(x)), gm.imag(gm.fft.fft(x))], [waves.real, waves.imag])
    assert_same(tuple(gm.linalg.slogdet(x)), tuple(np.linalg.slogdet(host)))
    assert_same(gm.matmul(*gm.linalg.qr(x)), host)
