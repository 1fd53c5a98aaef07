"""Products whose division among cores leaves a part with a single row or column."""

import numpy as np
import pytest
from helpers import assert_same

import gradmesh as gm
from gradmesh.backends.native import codegen
from gradmesh.backends.native.schedule import divide_among_cores


@pytest.mark.parametrize("cores", [3, 8])
@pytest.mark.parametrize(("rows", "columns"), [(7, 49), (7, 25), (9, 9), (13, 13), (25, 8)])
def test_a_transpose_times_a_matrix(monkeypatch, cores, rows, columns):
    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")
    monkeypatch.setattr(codegen, "core_count", lambda: cores)
    monkeypatch.setattr(divide_among_cores, "LEAST_WORK", 4)
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2051, rows)), rng.normal(size=(2051, columns))
    assert_same(gm.compile(lambda a, b: a.T @ b)(a, b), a.T @ b)
