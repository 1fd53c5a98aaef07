"""Random programs with run-time lengths give NumPy's values, and eager code's derivatives.

`LENGTH_PROGRAMS=0:1000` runs a longer campaign.
"""

import os

import numpy as np
import pytest
from api.lengths.programs import KS, generate
from api.views.programs import run
from api.views.test_random_views import placed
from helpers import assert_same

import gradmesh as gm

SEEDS = range(*map(int, os.environ.get("LENGTH_PROGRAMS", "0:4").split(":")))


def program(seed, length):
    rng = np.random.default_rng(seed)
    firsts = rng.normal(size=(len(KS), *[(7,), (6, 6), (5, 7), (4, 3, 5)][rng.integers(4)]))
    statements = generate(rng, firsts, length)
    print(*statements, sep="\n")

    def loss(a, k):
        x = run(statements, [a.copy()], k)
        return sum(np.sin(part * (n + 1)).sum() for n, part in enumerate(x))

    return rng, firsts, statements, loss


def check_values(seed, backend):
    rng, firsts, statements, _ = program(seed, 8)
    compiled = gm.compile(lambda a, k: run(statements, [a], k))
    layout = placed(rng, firsts[0], seed, backend).layout
    for first, k in zip(firsts, KS, strict=True):
        found = compiled(gm.relayout(first, layout), k)
        assert_same(found, run(statements, [first.copy()], k), 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed):
    check_values(seed, "native")


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_on_xla(seed):
    check_values(seed + 10_001, "xla")


@pytest.mark.parametrize("seed", SEEDS)
def test_derivatives(seed):
    rng, firsts, _, loss = program(seed + 20_000, 6)
    derivative = gm.grad(loss)
    if seed % 3 == 0:
        derivative = gm.grad(lambda a, k: gm.sum(gm.grad(loss)(a, k) * firsts[0]))
    compiled, layout = gm.compile(derivative), placed(rng, firsts[0], seed).layout
    for first, k in zip(firsts, KS, strict=True):
        assert_same(compiled(gm.relayout(first, layout), k), derivative(gm.asarray(first), k), 1e-8)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_vmap(seed):
    rng, firsts, _, loss = program(seed + 30_000, 6)
    expected = np.array([loss(a, k) for a, k in zip(firsts, KS, strict=True)])
    mapped = gm.compile(gm.vmap(loss)) if seed % 4 else gm.vmap(loss)
    assert_same(mapped(placed(rng, firsts, seed // 4), np.array(KS)), expected, 1e-9)
