"""Arrays on XLA's devices, and their ways in and out."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from backends.xla.meshes import mesh, split
from helpers import assert_same, layouts, modes

import gradmesh as gm

X = np.random.default_rng(0).normal(size=(7, 5))


def test_every_layout_holds_its_shards():
    grid, double = mesh(a=2, b=3), gm.compile(lambda x: x * 2)
    for layout in list(layouts(2, grid))[2:]:
        native = gm.relayout(2 * X[:, :2], gm.Layout(layout.specs, grid.host_mesh()))
        doubled = double(gm.relayout(X[:, :2], layout))
        assert doubled.layout == layout
        assert_same(gm.unpack(doubled), gm.unpack(native))
        assert_same(gm.pack(gm.unpack(doubled), layout), gm.relayout(doubled, native.layout))


def test_float64_needs_no_flag_and_changes_none():
    for run in modes(lambda x: gm.sum(x + 2.0**-40) - gm.sum(x)):
        assert float(run(split(np.ones(4), 3))) == 2.0**-38
    assert int(gm.max(split(np.array([2**62 + 1, 5]), 3))) == 2**62 + 1
    assert jax.numpy.ones(1).dtype == np.float32


def test_arrays_stay_on_the_devices_between_calls(monkeypatch):
    state, table = split(X, 3), gm.asarray(X[0])

    @gm.compile
    def step(x):
        state[...] += x * table
        return x / 2

    x = step(split(X, 3))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", None)
        patch.setattr("gradmesh.backends.xla.device_storage.DeviceConstant._fetch", None)
        x = step(step(x))
    assert_same(state, X + 1.75 * X * X[0])


def test_a_write_on_the_host_reaches_the_devices():
    host, table = X.copy(), gm.asarray(X[0]) * 1
    scaled, x = gm.compile(lambda x, y: x * y * table), split(X, 3)
    first = scaled(x, host)
    host[0], table[1] = 7, 9
    assert_same([first, scaled(x, host)], [X * X * X[0], X * host * np.asarray(table)])


def test_random_numbers_are_those_of_the_native_backend():
    def draw(key):
        return gm.random.uniform(key, (7, 5)), gm.random.permutation(key, 11)

    with gm.default_layout(gm.Layout(["d"], mesh(d=3))):
        found = gm.compile(draw)(gm.random.key(4))
    assert found[0].layout.mesh.backend == "xla"
    for got, wanted in zip(found, draw(gm.random.key(4)), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_linear_algebra_raises_as_numpy_does():
    batch = np.stack([np.eye(2) * 4, np.ones((2, 2)), -np.eye(2)])
    for function in (gm.linalg.inv, gm.linalg.cholesky):
        with pytest.raises(np.linalg.LinAlgError):
            function(split(batch, 3))
    assert np.isnan(gm.linalg.inv(split(batch * np.nan, 3))).all()


def test_calls_from_several_threads_and_asynchronous_ones():
    step = gm.compile(lambda x, i: x + gm.sum(x, axis=0) * 0 + x[i] * 0 + 1)

    def count(start):
        x = split(X + start, 3)
        for _ in range(20):
            x = step(x, 2)
        return x

    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(count, range(3))), [X + 20, X + 21, X + 22])
    with gm.asynchronous():
        assert_same(count(5), X + 25)
        failed = step(split(X, 3), 7)
        with pytest.raises(IndexError):
            np.asarray(failed)


def test_a_long_queue_of_calls_on_all_devices_does_not_deadlock():
    step, x = gm.compile(lambda x: x.T - gm.mean(x) + 1), split(np.ones((64, 64)), 8)
    for _ in range(1000):
        x = step(x) * 1
    assert float(gm.sum(x)) == 64 * 64


def check_input_and_checkpoints(folder):
    grid = mesh(d=2 * gm.process_count())
    rows, totals = gm.Layout(["d"], grid), gm.relayout(np.zeros(5), gm.Layout(["d"], grid))
    add = gm.compile(lambda totals, batch: totals + gm.sum(batch, axis=0), outputs=rows)
    for batch in gm.data.distribute(gm.data.Dataset.from_arrays(X).batch(3), rows):
        totals = add(totals, batch)
    gm.save(f"{folder}/state", {"totals": totals})
    for layout in (rows, gm.Layout([], grid.host_mesh())):
        loaded = gm.load(f"{folder}/state", {"totals": layout})["totals"]
        assert loaded.layout == layout
        assert_same(loaded + loaded, 2 * X.sum(0))


def test_input_and_checkpoints(tmp_path):
    check_input_and_checkpoints(tmp_path)


def test_devices_are_checked():
    gm.sum(split(X, 2))
    beyond = gm.Mesh({"d": 2}, backend="xla", devices=[0, jax.local_device_count()])
    with pytest.raises(gm.LayoutError, match="devices="):
        gm.sum(gm.relayout(X, gm.Layout(["d"], beyond)))
    last = [jax.local_device_count() - 1, 0]
    backwards = gm.Layout(["d"], gm.Mesh({"d": 2}, backend="xla", devices=last))
    assert_same(gm.cumulative_sum(gm.relayout(X, backwards), axis=0), X.cumsum(0))


def test_a_forked_child_is_refused(monkeypatch):
    x = split(X, 2) + 1
    monkeypatch.setattr(os, "getpid", lambda: -1)
    for use in (np.asarray, lambda x: x + 1):
        with pytest.raises(gm.Error, match="fork"):
            use(x)


def test_without_jax_the_error_names_the_extra():
    script = """
import sys; sys.modules["jax"] = None
import gradmesh as gm
gm.relayout(1.0, gm.Layout([], gm.Mesh({"d": 1}, backend="xla"))) + 1
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "gradmesh[xla]"' in done.stderr
