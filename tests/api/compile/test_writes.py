"""Writes inside compiled code. Large arrays are overwritten in place, and small ones anew."""

import os

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

sizes = pytest.mark.parametrize("size", [100, 40_001])
meshes = pytest.mark.parametrize("devices", [0, 3])


def placed(x, devices, axis=0):
    return split(x, devices, axis) if devices else gm.asarray(x)


def address(x):
    return np.asarray(x).ctypes.data


@sizes
@meshes
def test_a_write_may_read_what_it_overwrites(size, devices):
    def change(x, roll):
        before = x[0] * 1
        x[0] = roll(x[0], 5)
        x[1, 1:] = x[1, :-1]
        x += x[::-1, ::-1]
        return before

    expected = np.arange(2.0 * size).reshape(2, size)
    x = placed(expected, devices, 1)
    layout = x.layout
    for run in modes(lambda x: change(x, gm.roll)) * 2:
        assert_same(run(x), change(expected, np.roll))
        assert_same(x, expected)
        assert x.layout == layout


@sizes
@meshes
def test_a_write_reaches_no_other_array(size, devices):
    host = np.arange(float(size))
    state = placed(host, devices)
    host[:] = -1

    @gm.compile
    def advance():
        state[...] += 1
        return state.copy()

    holders = [gm.Array.copy, np.asarray, gm.unpack, lambda x: x[1:].copy(), lambda x: x.flatten()]
    for count, hold in enumerate([*holders, lambda _: advance()]):
        held = hold(state)
        expected = gm.tree.map(np.array, held)
        advance()
        assert_same(held, expected)
        assert float(state[0]) == count + 1 + (count == len(holders))


@meshes
def test_a_large_array_is_not_copied(devices):
    argument, captured = (placed(np.zeros(50_000), devices) for _ in range(2))

    @gm.compile
    def note(x, i):
        x[i] = captured[i] = captured[i - 1] + 1

    note(argument, 0)
    before = address(argument), address(captured)
    for i in range(1, 4):
        note(argument, i)
        assert (address(argument), address(captured)) == before
    assert_same([argument[:5], captured[:5]], [np.array([1.0, 2, 3, 4, 0])] * 2)


@sizes
@meshes
def test_arrays_may_trade_their_values(size, devices):
    @gm.compile
    def trade(x, y):
        x[...], y[...] = y.copy(), x.copy()

    values = np.arange(float(size))
    x, y = placed(values, devices), placed(-values, devices)
    for _ in range(3):
        trade(x, y)
    assert_same([x, y], [-values, values])


@sizes
def test_numpy_arguments_and_nested_functions(size):
    @gm.compile
    def double(x):
        x *= 2

    host = np.ones(2 * size)
    for run in modes(lambda x: double(x)):
        run(host[::2])
    assert_same(host, np.tile([4.0, 1], size))
    host.flags.writeable = False
    with pytest.raises(gm.TraceError, match="read-only"):
        double(host)


def test_captured_arrays_are_read_at_every_call():
    array, host = gm.zeros(2), np.zeros(2)
    total = gm.compile(lambda: array + host)
    total()
    array[0] = host[1] = 1.0
    assert_same(total(), np.array([1.0, 1]))


@sizes
def test_a_bad_index_leaves_the_array_usable(size):
    @gm.compile
    def put(x, i):
        x[i] = 1.0

    x = split(np.zeros(size), 3)
    put(x, 0)
    with pytest.raises(IndexError):
        put(x, size)
    put(x, -1)
    assert np.flatnonzero(x).tolist() == [0, size - 1]


def test_writes_that_cannot_be_honoured_raise():
    state = gm.zeros(3)

    def write(x, other=None):
        state[0] = x[1] = 1.0
        return gm.sum(x)

    def looped(x):
        return gm.while_loop(lambda y: y < 1, lambda y: write(x.copy()), 0.0)

    x = gm.zeros(3)
    with pytest.raises(gm.TraceError, match=r"copy\(\)"):
        gm.compile(gm.grad(write))(x)
    assert_same([x, state], [np.zeros(3)] * 2)
    assert gm.compile(write)(x, x) == 1 and gm.compile(write)(state) == 2
    assert_same([x, state], [np.array([0.0, 1, 0]), np.array([1.0, 1, 0])])
    state[...] = 0
    assert gm.compile(looped)(x) == 1 and state.tolist() == [1, 0, 0]


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("UPDATES", "0:6").split(":"))))
def test_random_updates_of_several_arrays(seed):
    """New values read old and new ones, in step or not, and land in any order."""
    rng = np.random.default_rng(seed)
    views = [lambda x: x] * 4 + [np.flip, np.transpose, lambda x: x[0], np.mean]
    steps = rng.integers(0, [99, 99, len(views)], (rng.integers(2, 9), 3)).tolist()
    writes = [(int(n), int(rng.integers(99))) for n in rng.permutation(5)[: rng.integers(1, 6)]]

    def update(state):
        values = [x.copy() for x in state]
        for a, b, view in steps:
            values.append(values[a % len(values)] * 0.5 + views[view](values[b % len(values)]))
        for target, source in writes:
            state[target][...] = values[-1 - source % len(values)]

    expected = list(rng.normal(size=(5, 200, 200)))
    state = [placed(x, seed % 2 * 3) for x in expected]
    gm.compile(update)(state)
    update(expected)
    assert_same(state, expected)


def test_an_optimiser_passes_over_its_arrays_once(monkeypatch, capsys):
    optimizer, weights = gm.optimizers.adamw(), gm.arange(50_000.0)
    monkeypatch.setenv("GRADMESH_SHOW", "statements")
    arguments = weights, weights * 2, optimizer.init(weights)
    capsys.readouterr()
    gm.compile(lambda *own: optimizer.update(*own))(*arguments)
    assert capsys.readouterr().err.count("Kernel(i") == 1
