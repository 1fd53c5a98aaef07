"""Loops, branches, their gradients, and failures in a running program."""

import _thread
import os
import threading

import numpy as np
import pytest
from backends import test_random_programs as random_code
from backends.xla.meshes import mesh, split, use_xla_by_default
from helpers import assert_same, modes
from transforms.autodiff import test_random_programs as random_flow

import gradmesh as gm
from gradmesh.backends.xla import tapes

X = np.linspace(0.1, 0.9, 14).reshape(7, 2)
# With more devices than XLA has, they all share its first.
DEVICES = pytest.mark.parametrize("devices", [1, 3, 9])


def seeds(default):
    """`PROGRAMS=1000:1100 pytest ...` tries others."""
    return pytest.mark.parametrize(
        "seed", range(*map(int, os.environ.get("PROGRAMS", default).split(":")))
    )


@seeds("0:8")
def test_random_views_writes_and_loops_agree_with_numpy(seed, monkeypatch):
    lines = random_code.random_program(seed)
    expected = random_code.outcome(lines, 3, lambda f: f)
    use_xla_by_default(monkeypatch)
    actual = random_code.outcome(lines, 3, gm.compile)
    scale = 1 + max(np.abs(x.astype(float)).max() for x in expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert_same(got, wanted, scale * (2e-3 if got.dtype == np.float32 else 1e-9))


@seeds("2:4")
def test_second_derivatives_of_random_control_flow(seed):
    rng = np.random.default_rng(seed)
    program = random_flow.block(rng, 2)
    (w, dw), (x, dx) = rng.normal(size=(2, 3, 3)), rng.normal(size=(2, 4, 3))
    expected = random_flow.derivatives(program, random_flow.Unrolled, seed)(w, x, dw, dx)
    run = gm.compile(random_flow.derivatives(program, gm, seed))
    assert_same(run(w, split(x, 3), dw, split(dx, 3)), expected, 1e-9)


def test_derivatives_of_a_loop_without_a_bound():
    def power(x):
        return gm.while_loop(lambda y: y <= 10, lambda y: y * x, 1.0)

    two = gm.relayout(2.0, gm.Layout([], mesh(d=2)))
    for run in modes(lambda x: (power(x), gm.grad(power)(x), gm.grad(gm.grad(power))(x))):
        assert_same(run(two), (16.0, 32.0, 48.0))


def decay(x, limit, each_trip=lambda y: None, **options):
    def body(y):
        each_trip(y)
        return y - 0.02 * gm.sin(y * x + y)

    return gm.sum(gm.while_loop(lambda y: gm.max(y) > limit, body, x, **options) ** 2)


@DEVICES
def test_tapes_grow_and_callbacks_still_run_once(devices, monkeypatch):
    monkeypatch.setattr(tapes, "FIRST_ENTRIES", 8)
    seen = []

    def loss(x, limit):
        return decay(x, limit, lambda y: gm.callback(seen.append, y))

    gradient = gm.compile(gm.value_and_grad(loss))
    for limit in (1.0, 0.8, 1e-3, 0.5):
        found = gradient(split(X, devices), limit)
        calls, seen[:] = seen[:], []
        assert_same(found, gm.value_and_grad(loss)(X, limit))
        assert_same(calls, seen)
        seen.clear()


def test_checkpoints_and_nested_loops():
    def loss(x):
        inner = gm.scan(lambda y, _: (y * decay(y, 0.3), None), x, length=2)[0]
        return decay(inner + x, 0.2, checkpoints=3)

    assert_same(gm.compile(gm.grad(loss))(split(X, 3)), gm.grad(loss)(X))


def test_a_carried_buffer_is_not_copied_on_each_trip():
    def fill(x):
        def body(state):
            i, buffer = state
            buffer[i] = gm.sin(buffer[i - 1] + x[i])
            return i + 1, buffer

        return gm.sum(gm.while_loop(lambda state: state[0] < len(x), body, (1, x * 1))[1])

    x, gradient = np.linspace(0, 1, 77), gm.compile(gm.grad(fill))
    assert_same(gradient(split(x, 1)), gm.grad(fill)(x))
    (specialization,) = gradient._cache.entries.values()
    loops = specialization._executable._code.function.as_text().split("ENTRY")[0]
    assert "f64[77]{0} dynamic-update-slice(" in loops
    assert "f64[77]{0} copy(" not in loops


def test_eager_gradients_pass_through_compiled_and_recomputed_loops():
    for loss in (gm.compile(decay), gm.checkpoint(decay)):
        assert_same(gm.grad(loss)(split(X, 3), 0.8), gm.grad(decay)(X, 0.8))


@DEVICES
def test_a_bad_index_raises_and_leaves_arrays_as_they_were(devices):
    @gm.compile
    def update(x, i, rows):
        x[i] = 0
        return x[rows]

    x, rows = split(X, devices), np.array([0, -1, 3, 2])
    for i, chosen, culprit in ((13, rows, 13), (-8, rows, -8), (1, rows * 3, 9)):
        with pytest.raises(IndexError, match=f"index {culprit} is out of bounds .* length 7"):
            update(x, i, split(chosen, devices))
    assert_same(x, X)
    assert_same(update(x, -1, split(rows, devices)), X[rows] * [[1], [0], [1], [1]])
    with pytest.raises(IndexError, match="index 7"):
        x[gm.asarray([7])]


@pytest.mark.parametrize("devices", [1, 3])
def test_a_bad_index_ends_a_loop_that_it_would_keep_going(devices):
    search = gm.compile(lambda x: gm.while_loop(lambda i: x[i, 0] < 5, lambda i: i + 1, 0))
    with pytest.raises(IndexError, match="index 7"):
        search(split(X, devices))


@pytest.mark.parametrize("devices", [1, 3])
def test_ctrl_c_ends_an_endless_loop(devices):
    @gm.compile
    def spin(x, limit):
        gm.callback(
            lambda limit: limit < 0 and threading.Timer(0.05, _thread.interrupt_main).start(), limit
        )
        return gm.while_loop(lambda y: gm.sum(y) > limit, lambda y: y / 2, x)

    with pytest.raises(KeyboardInterrupt):
        spin(split(X, devices), -1.0)
    assert_same(spin(split(X, devices), 2.0), X / 4)


@DEVICES
def test_callbacks_run_in_order_on_the_calling_thread(devices):
    seen = []

    def note(x):
        seen.append((x, threading.get_ident()))
        if x[0, 0] < 0:
            raise KeyError("negative")
        return x[::-1] * 1j

    @gm.compile
    def f(x):
        gm.callback(note, x)
        return gm.callback(note, x * 2, result=X * 1j) + x

    with pytest.raises(KeyError, match="negative"):
        f(split(-X, devices))
    assert_same(f(split(X, devices)), X[::-1] * 2j + X)
    assert_same([x for x, _ in seen], [-X, X, 2 * X])
    assert {thread for _, thread in seen} == {threading.get_ident()}


def test_a_callback_may_use_a_native_mesh_but_not_an_xla_one():
    def calling(backend):
        layout = gm.Layout(["d"], gm.Mesh({"d": 2}, backend=backend))
        return lambda x: gm.callback(lambda x: gm.sum(gm.relayout(x, layout)), x, result=0.0)

    assert_same(gm.compile(calling("native"))(split(X, 2)), X.sum())
    with pytest.raises(gm.Error, match=r"within gm\.callback"):
        gm.compile(calling("xla"))(split(X, 2))
