"""Run-time lengths in loops, branches and transformations."""

import numpy as np
import pytest
from backends.xla import meshes as xla
from helpers import assert_same, passes_in_job, split

import gradmesh as gm

X = np.random.default_rng(1).normal(size=(9, 4))
PLACES = [gm.asarray, lambda x: split(x, 3)]


def forward_substitution(a):
    x = np.zeros(9)
    for i in range(9):
        x[i] = a[i, 0] - 0.3 * a[:i, 1] @ x[:i]
        a[i + 1 :, 2] += 0.1 * x[i] * np.flip(a[: 8 - i, 3])
    return x, a


def last_batch_is_short(a):
    total = np.zeros(4)
    for start in range(0, 9, 2):
        batch = a[start : start + 2]
        total += np.tanh(batch).sum(axis=0) / len(batch)
    return total


def shapes_from_a_counter(a):
    total = 0.0
    for i in range(1, 9):
        total += (np.arange(i) * a[:i, 0] + np.ones(i)).max() + np.linspace(0, 1, i).sum()
    return total


def shrinking(a):
    z, names, counts = a.ravel() * 0.5, np.arange(36), np.zeros(36)
    for trip in range(40):
        if not len(z):
            break
        np.multiply(z, 1.3 + 0 * names, z)
        is_out = abs(z) > 1
        counts[names[is_out]] = trip + z[is_out]
        z, names = z[~is_out], names[~is_out]
    return counts, z


def growing_by_a_count(a):
    path = a[0, :1]
    for i in range(50):
        path = np.concatenate([path, np.sin(path[-1:] + a[i % 9, 1])])
    return path


def growing_by_the_data(a):
    rows = np.zeros((0, 4))
    while rows.sum() < 20 + a[0, 0]:
        rows = np.vstack([rows, a[a[:, len(rows) % 4] > 0] ** 2])
    return rows


def chosen_by_a_branch(a):
    x = a[:, 0] * 1
    y = x[x > 0] if a[0, 1] > 0 else x[:3] * 2
    if a[1, 1] > 0:
        y = np.concatenate([y, y])
    y[0] = 1
    return y, y.mean()


def written_from_inside(a):
    kept = a[a[:, 0] > 0]
    for i in range(5):
        kept[:, i % 4] += kept.mean()
        if kept.sum() > 3:
            kept *= 0.5
    for row in kept:
        row /= 1 + abs(row).sum()
    return kept


def with_functions(a):
    x = a[a[:, 0] > 0]
    grown = gm.while_loop(
        lambda y: y.sum() < 30, lambda y: gm.concat([y, abs(y[-2:]) + 1]), x[:, 1] ** 2
    )
    chosen = gm.cond(grown[-1] > 3, lambda: grown[1:], lambda: a[0])
    total, rows = gm.scan(lambda s, row: (s + row.sum(), row * s), 1.0, x, reverse=True)
    return chosen, total, rows


def transformed(a):
    x = a[a[:, 0] > 0]

    @gm.custom_vjp
    def doubled(y):
        return 2 * y

    doubled.defvjp(lambda y: (2 * y, y), lambda y, c: (2 * c + 0 * y,))
    slope, kept = gm.grad(lambda y: (gm.log(y[:, 0]).mean(), y[y > 0]), has_aux=True)(x)
    return (
        (slope, kept),
        gm.vmap(lambda row: gm.log(row[0]) * row @ a[0])(x),
        gm.vmap(lambda column: column / column.sum(), in_axes=1)(x),
        gm.checkpoint(lambda y: gm.sin(y) @ y.T)(x),
        gm.jacobian(lambda y: gm.cumsum(gm.log(y)))(x[:, 0]),
        gm.jvp(gm.sin, [x], [x]),
        doubled(x),
    )


FUNCTIONS = [
    forward_substitution, last_batch_is_short, shapes_from_a_counter, shrinking,
    growing_by_a_count, growing_by_the_data, chosen_by_a_branch, written_from_inside,
    with_functions, transformed,
]  # fmt: skip


def on_gradmesh(function):
    """For eager code, in which NumPy's own arrays could not take derivatives."""
    return type(function)(function.__code__, globals() | {"np": gm})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values(function):
    place = PLACES[FUNCTIONS.index(function) % 2]
    compiled = gm.compile(function)
    for x in (X, -X):
        assert_same(compiled(place(x)), on_gradmesh(function)(gm.asarray(x)), 1e-9)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients(function):
    def loss(a, function):
        return sum(gm.sin(x).sum() for x in gm.tree.leaves(function(a.copy())))

    place = PLACES[1 - FUNCTIONS.index(function) % 2]
    expected = gm.grad(loss)(gm.asarray(X), on_gradmesh(function))
    assert_same(gm.compile(gm.grad(loss))(place(X), function), expected, 1e-8)


@pytest.mark.parametrize("function", [shrinking, growing_by_the_data])
def test_under_vmap_and_on_xla(function):
    def total(a):
        return sum(x.sum() for x in gm.tree.leaves(function(a)))

    expected = np.array([total(x.copy()) for x in (X, -X)])
    assert_same(gm.compile(gm.vmap(total))(np.stack([X, -X])), expected, 1e-9)
    assert_same(gm.compile(total)(xla.split(X, 2)), expected[0], 1e-9)


def outgrow(place=gm.asarray):
    seen = []

    @gm.compile
    def collect(state, limit):
        found = gm.zeros((0, 512))
        while found[:, 0].sum() < limit[0]:
            fresh = gm.callback(lambda: seen.append(0) or len(seen), result=0.0)
            state += fresh
            found = gm.concat([found, gm.ones((1, 512)) * fresh])
        return found[:, 0]

    state = place(np.zeros(100_000))
    assert collect(state, np.array([5050.0])).tolist() == list(range(1, 101))
    assert len(seen) == 100 and gm.all(state == 5050)
    with gm.asynchronous():
        assert collect(state, np.array([1000.0])).tolist() == list(range(101, 111))


def test_a_call_that_runs_out_of_room_has_its_effects_once():
    outgrow()


def across_processes():
    outgrow(lambda x: split(x, 2))


def test_running_out_of_room_across_processes():
    passes_in_job(across_processes)


def test_lengths_that_start_alike_may_part():
    def function(a):
        x = y = a[a > -1]
        while len(x) > 3:
            x, y = x[1:] * 2, y[2:] + 1
        return x, y

    assert_same(gm.compile(function)(X), function(X))


def test_a_length_that_no_data_decides_can_be_fixed():
    def function(a):
        x = a[0]
        for _ in range(40):
            x = np.append(x, x[-1] * 0.9)
        return gm.fft.rfft(x)

    assert_same(gm.compile(function)(X), function(X))
