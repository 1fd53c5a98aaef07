"""Work moves to the threads that run, and gives the same bits wherever it does."""

import types

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm
from gradmesh.backends.native import codegen
from gradmesh.backends.native.emit.support import WORDS
from gradmesh.backends.native.runtime import workers

X = np.random.default_rng(0).normal(size=(83, 999)).astype(np.float32)


def iterate(x):
    def step(state):
        count, x = state
        return count + 1, gm.sin(x) + gm.sum(x * x) * 1e-5

    x = gm.while_loop(lambda state: state[0] < 20, step, (0, x))[1]
    # The sort makes each device call Python.
    return gm.sum(gm.sort(x, axis=1), axis=0)


def starve_workers(monkeypatch):
    """Pools whose threads never get a core."""

    def borrow(size):
        words = np.zeros((size, WORDS), np.int64)
        return types.SimpleNamespace(words=words, address=words.ctypes.data)

    monkeypatch.setattr(workers, "borrow", borrow)
    monkeypatch.setattr(workers, "idle", [])


# Eleven devices meet through a tree of counters, and not through flags.
@pytest.mark.parametrize("devices", [0, 3, 11])
def test_the_caller_does_the_work_of_threads_that_never_run(devices, monkeypatch):
    monkeypatch.setattr(codegen, "core_count", lambda: devices or 4)
    x, compiled = split(X, devices) if devices else gm.asarray(X), gm.compile(iterate)
    together = np.asarray(compiled(x))
    assert_same(together, iterate(gm.asarray(X)), 1e-3)
    starve_workers(monkeypatch)
    for _ in range(2):
        np.testing.assert_array_equal(compiled(x), together)


def test_an_error_in_a_borrowed_context_is_raised_and_the_mesh_goes_on(monkeypatch):
    monkeypatch.setattr(codegen, "core_count", lambda: 3)
    starve_workers(monkeypatch)
    pick = gm.compile(lambda indices: gm.sum(gm.arange(5.0)[indices]))
    with pytest.raises(IndexError):
        pick(split(np.array([0, 1, 7]), 3))
    assert float(pick(split(np.array([0, 1, 4]), 3))) == 5
