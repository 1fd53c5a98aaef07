"""Reductions of which one tile holds every term, so that no loop is left to reduce."""

import numpy as np
import pytest

import gradmesh as gm
from gradmesh.backends.native import codegen


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("rows", [5, 6])
@pytest.mark.parametrize(("name", "sign"), [("min", 1), ("max", -1), ("sum", 1), ("prod", 1)])
def test_a_reduction_in_one_tile_ignores_what_its_memory_held(name, sign, rows, cores, monkeypatch):
    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")
    monkeypatch.setattr(codegen, "core_count", lambda: cores)

    def f(xp, x):
        return getattr(xp, name)(x, axis=0), x + x

    compiled, rng = gm.compile(lambda x: f(gm, x)), np.random.default_rng(0)
    for _ in range(3):
        x = sign * rng.integers(1, 9, (rows, 20_001)).astype(np.float64)
        for got, wanted in zip(compiled(gm.asarray(x)), f(np, x), strict=True):
            np.testing.assert_array_equal(got, wanted)
