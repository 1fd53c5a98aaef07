"""Compiled loop nests against NumPy. `NESTS=1000:5000 pytest ...` tries other seeds."""

import os
import runpy

import numpy as np
import pytest
from backends.native.loop_nests import loop_nest
from backends.test_random_programs import random_machine

import gradmesh as gm

SEEDS = range(*map(int, os.environ.get("NESTS", "0:50").split(":")))


def outcome(path, wrap):
    names = runpy.run_path(str(path), {"np": np})
    arguments = [x.copy() for x in names["arguments"]]
    with np.errstate(over="ignore"):
        return [*map(np.asarray, wrap(names["f"])(*arguments)), *arguments]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_loops_agree_with_numpy(seed, monkeypatch, tmp_path, run_by_numpy):
    random_machine(seed, monkeypatch)
    (path := tmp_path / "nest.py").write_text(text := "\n".join(loop_nest(seed)))
    expected = outcome(path, lambda f: f)
    scale = max(np.abs(x).max() for x in expected[:-2])
    tolerance = {"float32": 1e-4, "float64": 1e-11}.get(expected[0].dtype.name, 0)
    for got, wanted in zip(outcome(path, gm.compile), expected, strict=True):
        assert got.dtype == wanted.dtype
        is_close = np.abs(got - wanted) <= tolerance * scale if tolerance else got == wanted
        assert is_close.all(), text
    assert not run_by_numpy
