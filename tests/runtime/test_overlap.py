"""Transfers between processes: when they start, what they carry, and what they compute."""

import numpy as np
import pytest
from helpers import assert_same, passes_in_job

import gradmesh as gm
from gradmesh.backends.lowered import Lowered
from gradmesh.ir import ArrayType, trace
from gradmesh.layout import job
from gradmesh.primitives.communication.messages import Remote
from gradmesh.transforms.collectives.to_messages import share_memory
from gradmesh.transforms.simplify import simplify

WIDTH, LAYERS = 192, 3
SHAPES = [*[(WIDTH, WIDTH), (WIDTH,)] * LAYERS, (50, WIDTH)]


def step(*arrays):
    def loss(weights, x):
        for w, b in zip(weights[::2], weights[1::2], strict=True):
            x = gm.tanh(x @ w + b)
        return gm.mean(x * x)

    *weights, x = arrays
    value, gradients = gm.value_and_grad(loss)(weights, x)
    return [value, *(w - g for w, g in zip(weights, gradients, strict=True))]


def layouts(mesh, is_sharded):
    dims = tuple(mesh.dims)
    return [gm.Layout(s, mesh) for s in [*[[dims] * is_sharded, []] * LAYERS, [dims]]]


def smooth(u, weights):
    for _ in range(2):
        padded = gm.pad(u, 2)
        near = padded[:-4, 2:-2] * weights + padded[3:-1, 3:-1]
        u = gm.tanh(near) + near * u
    return [u, gm.sum(u[1:] - u[:-1])]


def relax(u):
    for _ in range(2):
        u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 2:] + u[1:-1, 2:] - u[1:-1, :-2] + u[2:, :-2]) / 5
    u[3:] = u[:-3]
    u[1::2] = u[2 : 2 + len(u) // 2]
    u[2:, ::2] = u[:-2, 1::2]
    return [u]


def outline(function, shapes, layouts_on, monkeypatch):
    """The products, updates and transfers of the second of 64 processes, in order."""
    monkeypatch.setattr(job, "current", job.Job(1, 64))
    mesh, types = gm.Mesh({"d": 64}), [ArrayType(s, np.dtype("f4")) for s in shapes]
    program, _ = trace(lambda *xs: [x._read() for x in function(*map(gm.Array, xs))], types)
    lowered = Lowered(simplify(program), layouts_on(mesh), "step")
    (own,) = share_memory(lowered.device_programs, mesh.local_device_ids)
    marks = {"Dot": "@", "DynamicUpdate": "update"}
    return [
        marks.get(op.name) or (op.phase, *(part.collective.kind for part in op.parts))
        for op in (equation.op for equation in own.equations)
        if isinstance(op, Remote) or op.name in marks
    ]


def step_outline(is_sharded, monkeypatch):
    shapes = [*SHAPES[:-1], (1 << 16, WIDTH)]
    return outline(step, shapes, lambda mesh: layouts(mesh, is_sharded), monkeypatch)


def test_a_stencils_interior_is_computed_while_its_halos_travel(monkeypatch):
    def rows(mesh):
        return [gm.Layout(["d"], mesh), gm.Layout([], mesh)]

    events = outline(smooth, [(64 * 20, 9000), (9000,)], rows, monkeypatch)
    phases = [event if event == "update" else event[0] for event in events]
    assert phases[0] == "start"
    assert phases.index("update") < phases.index("finish")


def test_a_halo_moves_once_and_rows_that_cross_a_cut_are_written_last(monkeypatch):
    events = outline(relax, [(64 * 20, 9000)], lambda mesh: [gm.Layout(["d"], mesh)], monkeypatch)
    phases = [event if event == "update" else event[0] for event in events]
    # A sweep shifts by one and by two, and writes back.
    halos = ["start", "start", "update", "finish", "finish", "update"]
    assert phases[:10] == [*halos, "start", "update", "finish", "update"]


def test_the_first_rows_of_the_first_large_gradient_get_a_head_start(monkeypatch):
    shapes = [(600, 600), (600,), (600, 600), (600,), (1 << 16, 600)]
    events = outline(step, shapes, lambda mesh: layouts(mesh, False)[2:], monkeypatch)
    start = ("start", "all_reduce")
    assert events[3:11] == ["@", start, "@", start, "@", "@", start, start]


def test_large_gradients_travel_during_the_backward_pass_and_small_ones_together(monkeypatch):
    events = step_outline(False, monkeypatch)
    transfers = [event for event in events if event != "@"]
    # Each weight, the loss, and all the biases.
    assert sum(len(event) - 1 for event in transfers if event[0] != "finish") == LAYERS + 2
    last_product = len(events) - events[::-1].index("@") - 1
    assert set(events[:last_product]) == {"@", ("start", "all_reduce")}
    assert events[:last_product].count(("start", "all_reduce")) == LAYERS


def test_weights_are_gathered_one_product_ahead(monkeypatch):
    events = step_outline(True, monkeypatch)
    start, finish = ("start", "all_gather"), ("finish", "all_gather")
    assert events[:8] == [start, start, finish, "@", start, finish, "@", finish]


def check_steps(dims):
    mesh, rng = gm.Mesh(dims), np.random.default_rng(0)
    arrays = [rng.normal(size=shape) * 0.1 for shape in SHAPES]
    expected = step(*map(gm.asarray, arrays))
    for is_sharded in (False, True):
        placed = map(gm.relayout, arrays, layouts(mesh, is_sharded))
        assert_same(gm.compile(step)(*placed), expected)

    u, weights = rng.normal(size=(16 * mesh.size + 1, 4200)), rng.normal(size=4200)
    placed = gm.relayout(u, gm.Layout([tuple(dims)], mesh))
    assert_same(gm.compile(smooth)(placed, weights), smooth(gm.asarray(u), weights), 1e-9)
    assert_same(gm.compile(relax)(placed), relax(u.copy()))

    x, y = rng.normal(size=(2, mesh.size + 1, 371))
    split = gm.relayout(x, placed.layout), gm.relayout(y, placed.layout)
    assert_same(gm.compile(lambda x, y: gm.tanh(x.T @ y))(*split), np.tanh(x.T @ y))

    def collectives(comm, x):
        part = comm.along("b", "a").reduce_scatter(comm.along("a").all_gather(x, axis=1))
        part = comm.along("b", "a").all_gather(part)[:, : x.shape[1]]
        shared = comm.along("b").broadcast(comm.all_reduce(x, "max") + x, root=1)
        return comm.all_to_all(comm.all_to_all(part + shared, 0, 1), 1, 0)

    rows = gm.Layout([("a", "b")], mesh)
    for length in (mesh.size, 9000):
        x = rng.normal(size=(mesh.size, length, 2))
        by_run = gm.run(lambda comm: collectives(comm, x[comm.rank]), mesh)
        traced = gm.per_device(collectives, [rows], rows)
        assert_same(gm.unpack(gm.compile(traced)(x.reshape(-1, 2))), by_run)


@pytest.mark.parametrize(("processes", "dims"), [(3, {"a": 2, "b": 3})])
def test_in_a_job(processes, dims):
    passes_in_job(check_steps, dims, processes=processes)
