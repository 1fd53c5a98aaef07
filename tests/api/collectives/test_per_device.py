"""`per_device` compiles, differentiates, and proves what it declares replicated."""

import numpy as np
import pytest
from gradmesh.testing import check_gradients
from helpers import assert_same, modes, passes_in_job

import gradmesh as gm

MESH = gm.Mesh({"d": 3 * gm.process_count()})
ROWS, COPIES = gm.Layout(["d"], MESH), gm.Layout([], MESH)
RING = [(rank, (rank + 1) % MESH.size) for rank in range(MESH.size)]
BODIES = {
    "all_reduce": lambda c, x, w: x * c.all_reduce(gm.sum(x * w, axis=0)),
    "max": lambda c, x, w: x * c.all_reduce(gm.sum(x * w), "max"),
    "prod": lambda c, x, w: x * c.all_reduce(gm.sum(x * w, axis=0), "prod"),
    "gather and scatter": lambda c, x, w: c.reduce_scatter(
        gm.sin(c.all_gather(x) * c.rank) * w, "mean"
    ),
    "all_to_all": lambda c, x, w: c.all_to_all(
        gm.cumulative_sum(c.all_to_all(x * w, 1, 0) ** 2, axis=0), 0, 1
    ),
    "broadcast": lambda c, x, w: x * c.broadcast(gm.sum(x) * w, 1),
    "ring": lambda c, x, w: (
        x * gm.scan(lambda v, _: (c.permute(v * w + 1, RING), None), gm.sum(x, 0), length=2)[0]
    ),
    "loop": lambda c, x, w: gm.while_loop(
        lambda y: c.all_reduce(gm.sum(y * y)) < 99, lambda y: y * (1.5 + w * w), x
    ),
}


def check_body(name):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(MESH.size + 2, 4)), rng.normal(size=4)
    mapped = gm.per_device(BODIES[name], [ROWS, COPIES], ROWS)
    shards = np.array_split(x, MESH.size)
    expected = gm.pack(gm.run(lambda c: BODIES[name](c, gm.asarray(shards[c.rank]), w), MESH), ROWS)
    assert_same(mapped(x, w), expected)
    assert_same(gm.compile(gm.vmap(mapped, (None, 0)))(x, np.stack([w, w]))[1], expected)
    check_gradients(mapped, x, w)
    gradient = gm.grad(lambda x, w: gm.sum(gm.sin(mapped(x, w))), (0, 1))
    assert_same(gm.compile(gradient)(x, w), gradient(x, w))


@pytest.mark.parametrize("name", BODIES)
def test_values_and_derivatives(name):
    check_body(name)


@pytest.mark.parametrize("name", ["gather and scatter", "loop"])
def test_values_and_derivatives_across_processes(name):
    passes_in_job(check_body, name)


def test_a_replicated_weight_gets_one_gradient_from_outside_or_inside():
    mesh = gm.Mesh({"d": 2})
    layouts, d = [gm.Layout([], mesh), gm.Layout(["d"], mesh)], np.array([0.0, 1.0])

    def local(w, d):
        return gm.sum((w * w + 1) * d)

    def loss(comm, w, d):
        return comm.all_reduce(local(w, d))

    def after_a_loop(comm, w, d):
        return gm.scan(lambda w, _: (w, gm.value_and_grad(loss, 1)(comm, w, d)), w, length=1)[1]

    for function in modes(gm.value_and_grad(gm.per_device(loss, layouts, layouts[0]))):
        assert_same(function(1.0, d), (2.0, 2.0))
    assert_same(gm.per_device(gm.value_and_grad(loss, 1), layouts, layouts[0])(1.0, d), (2.0, 2.0))
    assert_same(gm.per_device(after_a_loop, layouts, layouts[0])(1.0, d), (np.full(1, 2.0),) * 2)
    summed = gm.per_device(lambda c, w, d: c.all_reduce(gm.grad(local)(w, d)), layouts, layouts[0])
    assert float(summed(1.0, d)) == 2


def test_it_is_traced_once_for_each_set_of_shapes():
    seen = []
    mapped = gm.per_device(lambda comm, x: seen.append(x.shape) or x + comm.rank, [ROWS], ROWS)
    for _ in range(2):
        assert mapped(np.zeros(7, np.float32)).tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert seen == [(3,), (2,)]


def test_all_ranks_take_part_though_only_one_uses_the_result():
    def only_first(comm, x):
        total = comm.all_reduce(x)
        return gm.cond(comm.rank == 0, lambda: total, lambda: x)

    assert gm.per_device(only_first, [ROWS], ROWS)(np.arange(3)).tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda c, x: gm.sum(x), "declared replicated"),
        (lambda c, x: c.all_reduce(gm.sum(x)) + c.rank, "declared replicated"),
        (lambda c, x: c.all_reduce(gm.sum(x)) / x.shape[0], "declared replicated"),
        (lambda c, x: c.split([[0, 1], [2]]).all_reduce(gm.sum(x)), "declared replicated"),
        (lambda c, x: gm.cond(c.rank > 0, lambda: c.all_reduce(1.0), lambda: 1.0), "predicate"),
        (
            lambda c, x: gm.while_loop(lambda s: s < x[0], lambda s: c.all_reduce(s), 1.0),
            "predicate",
        ),
        (
            lambda c, x: gm.scan(lambda s, _: (c.all_reduce(s), None), 1.0, length=len(x))[0],
            "predicate",
        ),
    ],
)
def test_what_may_differ_is_refused(body, words):
    with pytest.raises(gm.LayoutError, match=words):
        gm.per_device(body, [ROWS], COPIES)(np.arange(4.0))


def test_uneven_shards_cannot_be_all_reduced():
    with pytest.raises(gm.CollectiveMismatch, match=r"\[2\].*\[1\]"):
        gm.per_device(lambda comm, x: comm.all_reduce(x), [ROWS], COPIES)(np.arange(4.0))
