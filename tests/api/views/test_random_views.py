"""Random programs of views and writes give NumPy's values, and alias as they do in NumPy.

`VIEW_PROGRAMS=0:2000` runs a longer campaign.
"""

import os

import numpy as np
import pytest
from api.views.programs import K, generate, probes, run, start
from helpers import assert_same, layouts

import gradmesh as gm

SEEDS = range(*map(int, os.environ.get("VIEW_PROGRAMS", "0:24").split(":")))
MESHES = [None, {"a": 3}, {"a": 2, "b": 3}, {"a": 1}]


def placed(rng, x, seed, backend="native"):
    dims = MESHES[seed % len(MESHES)]
    if dims is None and backend == "native":
        return gm.asarray(x)
    choices = list(layouts(x.ndim, gm.Mesh(dims or {"a": 2}, backend=backend)))
    return gm.relayout(x, choices[rng.integers(len(choices))])


def program(seed, length, dtype=float):
    rng = np.random.default_rng(seed)
    first = start(rng, dtype)
    statements = generate(rng, first, length)
    print(*statements, sep="\n")
    return rng, first, statements


def check(seed, compiles, backend="native"):
    """The middle of the program is one call, so its arguments and results alias."""
    rng, first, statements = program(seed, 12, complex if seed % 5 == 0 else float)
    expected = run(statements, [first.copy()])
    cut, end = rng.integers(5), rng.integers(9, 13)
    x = run(statements[:cut], [placed(rng, first, seed, backend)])
    layout = x[0].layout
    # Some are captured. A scalar is passed, since `+=` rebinds it.
    outside = {n: a for n, a in enumerate(x) if a.ndim and rng.random() < 0.3}

    def middle(given, k):
        return run(statements[cut:end], [outside.get(n, a) for n, a in enumerate(given)], k)

    given = [None if n in outside else a for n, a in enumerate(x)]
    x = run(statements[end:], (gm.compile(middle) if compiles else middle)(given, K))
    assert_same(x, expected)
    assert_same(run(probes(expected), x), run(probes(expected), expected))
    assert x[0].layout == layout


@pytest.mark.parametrize("seed", SEEDS)
def test_eager(seed):
    check(seed, compiles=False)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_compiled(seed):
    check(seed + 10_000, compiles=True)


@pytest.mark.parametrize("seed", SEEDS[::24])
def test_on_xla(seed):
    check(seed + 20_001, compiles=True, backend="xla")


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_gradient(seed):
    rng, first, statements = program(seed + 30_000, 10)

    def loss(a, k=K):
        return sum((x * x).sum() * (n + 1) for n, x in enumerate(run(statements, [a.copy()], k)))

    direction, step = rng.normal(size=first.shape), 1e-6
    slope = (loss(first + step * direction) - loss(first - step * direction)) / (2 * step)
    gradient = gm.compile(gm.grad(loss)) if seed % 4 else gm.grad(loss)
    found = np.asarray(gradient(placed(rng, first, seed // 4), K))
    assert np.vdot(found, direction) == pytest.approx(slope, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_vmap(seed):
    rng, first, statements = program(seed + 40_000, 10)
    batch, ks = np.stack([first, -first, first**2]), np.array([K, K[::-1], (0, 0)])
    expected = [run(statements, [a.copy()], k) for a, k in zip(batch, ks.tolist(), strict=True)]
    mapped = gm.vmap(lambda a, k: run(statements, [a], k))
    found = (gm.compile(mapped) if seed % 4 else mapped)(placed(rng, batch, seed // 4), ks)
    assert_same(found, [np.stack(each) for each in zip(*expected, strict=True)])
