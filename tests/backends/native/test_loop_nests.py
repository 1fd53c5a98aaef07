"""Compiled loop nests against NumPy. `NESTS=1000:5000 pytest ...` tries other seeds."""

import os
import runpy

import numpy as np
import pytest
from backends.native.loop_nests import loop_nest
from backends.test_random_programs import random_machine

import gradmesh as gm
from gradmesh.transforms.autodiff import undoing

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


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_gradients_of_loops_agree_with_differences(seed, monkeypatch, tmp_path):
    random_machine(seed, monkeypatch)
    if seed % 2:
        monkeypatch.setattr(undoing, "pays", lambda *_, **__: True)
    (path := tmp_path / "nest.py").write_text(text := "\n".join(loop_nest(seed, ["float64"])))
    names, rng = runpy.run_path(str(path), {"np": np}), np.random.default_rng(seed)
    function, (*arrays, order, k) = names["f"], names["arguments"]
    weights, directions = ([rng.normal(size=x.shape) for x in arrays] for _ in "wd")

    def loss(arrays):
        own = [x.copy() for x in arrays]
        s, t = function(*own, order, k)
        return s - 2 * t + sum([(x * w).sum() for x, w in zip(own, weights, strict=True)])

    # A small step crosses few corners of `maximum`, and no threshold of a branch.
    step = 1e-8
    up, down = (
        loss([x + h * d for x, d in zip(arrays, directions, strict=True)]) for h in (step, -step)
    )
    gradients = gm.compile(gm.grad(loss))(arrays)
    terms = [np.asarray(g) * d for g, d in zip(gradients, directions, strict=True)]
    size = sum(np.abs(term).sum() for term in terms) + abs(up)
    assert abs(sum(term.sum() for term in terms) - (up - down) / (2 * step)) <= 1e-6 * size, text
