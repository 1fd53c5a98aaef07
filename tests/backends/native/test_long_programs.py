"""A long program's statements run from functions of their own, and mean the same there."""

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm
from gradmesh.backends.native.emit import driver


def program(x, w, rows):
    def trip(state, row):
        x, total = state
        for _ in range(2):
            x = gm.tanh(x @ w) + x[row]
            x = gm.cond(gm.sum(x) > 0, lambda x=x: gm.sin(x @ w), lambda x=x: x / 2)
            total = total + gm.max(gm.cumsum(x, axis=1))
        return (x, total), None

    x, total = gm.scan(trip, (gm.checkpoint(lambda x: x @ w)(x), 0.0), rows)[0]
    return gm.sum(x @ w) + total


@pytest.mark.parametrize("place", [gm.asarray, lambda x: split(x, 2)])
def test_loops_branches_and_barriers_around_outlined_runs(place, monkeypatch):
    monkeypatch.setattr(driver, "LONG_PROGRAM", 0)
    monkeypatch.setattr(driver, "RUN_LENGTH", 3)
    x, w = np.random.default_rng(0).normal(size=(2, 70, 70)) / 8
    both = gm.value_and_grad(program, (0, 1))
    compiled = gm.compile(both)
    assert_same(compiled(place(x), w, np.array([3, 60])), both(x, w, np.array([3, 60])), 1e-9)
    with pytest.raises(IndexError):
        compiled(place(x), w, np.array([3, 70]))
