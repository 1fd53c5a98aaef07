"""Draws have their distributions and derivatives, and are the same in every mode and layout."""

import numpy as np
import pytest
import scipy.stats as stats
from helpers import assert_same, modes, split

import gradmesh as gm
from gradmesh import random

KEY, COUNT = random.key(3), 20_000
# With these seeds, chance alone would fail one of the tests in a hundred runs.
LEAST_CHANCE = 3e-4
CONTINUOUS = [
    ("exponential", (), stats.expon),
    ("gumbel", (), stats.gumbel_r),
    ("logistic", (), stats.logistic),
    ("cauchy", (), stats.cauchy),
    ("laplace", (), stats.laplace),
    *(("gamma", (a,), stats.gamma(a)) for a in (0.05, 1, 2.5, 1e6)),
    ("loggamma", (1e-3,), stats.loggamma(1e-3)),
    *(("beta", ab, stats.beta(*ab)) for ab in ((0.3, 0.5), (4, 1))),
    ("chisquare", (3,), stats.chi2(3)),
    ("t", (1.5,), stats.t(1.5)),
    *(("truncated_normal", ab, stats.truncnorm(*ab)) for ab in ((-2, 1), (9, np.inf))),
]


@pytest.mark.parametrize(("name", "parameters", "law"), CONTINUOUS)
def test_continuous(name, parameters, law):
    values = getattr(random, name)(KEY, *parameters, COUNT)
    assert stats.kstest(np.asarray(values), law.cdf).pvalue > LEAST_CHANCE


@pytest.mark.parametrize("mean", [0.01, 3, 9.99, 10, 45, 1e4, 1e17])
def test_poisson(mean):
    counts = np.asarray(random.poisson(KEY, mean, COUNT))
    # Spreading each count over its step of the distribution function makes it uniform.
    law = stats.poisson(mean) if mean < 1e9 else stats.norm(mean, mean**0.5)
    spread = np.random.default_rng(0).uniform(law.cdf(counts - 1), law.cdf(counts))
    assert stats.kstest(spread, "uniform").pvalue > LEAST_CHANCE


def test_vectors():
    alpha, cov = np.array([0.01, 2, 5]), np.array([[2.0, 1], [1, 3]])
    assert_same(random.dirichlet(KEY, alpha, COUNT).mean(0), alpha / alpha.sum(), 0.01)
    points = np.asarray(random.multivariate_normal(KEY, [1, -1], cov, COUNT))
    assert_same([points.mean(0), np.cov(points.T)], [np.array([1.0, -1]), cov], 0.05)


def test_choice():
    p = np.array([0, 0.5, 0, 0.2, 0.3, 0])
    counts = np.bincount(np.asarray(random.choice(KEY, 6, COUNT, p=p)), minlength=6)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], p[p > 0] * COUNT).pvalue > LEAST_CHANCE
    pairs = gm.vmap(lambda key: random.choice(key, 6, 2, False, p))(random.split(KEY, COUNT))
    assert float(gm.mean((pairs[:, 0] == 3) & (pairs[:, 1] == 1))) == pytest.approx(0.125, abs=0.01)
    assert sorted(random.choice(KEY, 6, (2, 3), replace=False).ravel().tolist()) == list(range(6))
    assert random.choice(KEY, np.ones((2, 7, 3)), (4, 5), axis=1).shape == (2, 4, 5, 3)
    assert random.choice(KEY, 0, 0).shape == (0,)


def test_every_mode_and_layout_draws_the_same(run_by_numpy):
    a = np.random.default_rng(0).uniform(0.1, 5, 37) ** 2

    def draws(key, a):
        return [
            random.gamma(key, a),
            random.beta(key, a, 2, (2, 37), np.float32),
            random.poisson(key, a),
            random.choice(key, a, 9, p=a),
            gm.grad(lambda a: gm.sum(random.gamma(key, a)))(a),
        ]

    for run in modes(draws):
        assert_same(run(KEY, split(a, 3)), draws(KEY, a))
    assert not run_by_numpy


@pytest.mark.parametrize("a", [0.3, 1.0, 7.0, 900.0, 2e5])
def test_the_derivative_of_a_gamma_draw(a):
    values, slopes = gm.jvp(lambda a: random.gamma(KEY, a, 4000), [a], [1.0])
    assert float(slopes.mean()) == pytest.approx(1, abs=0.08)
    if a >= 1:
        chances, step = stats.gamma.cdf(np.asarray(values), a), a * 1e-5
        ahead, behind = (stats.gamma.ppf(chances, a + h) for h in (step, -step))
        assert_same(slopes, (ahead - behind) / (2 * step), 1e-7)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: random.gamma(KEY, x),
        lambda x: random.beta(KEY, 1, x),
        lambda x: random.poisson(KEY, x),
        lambda x: random.poisson(KEY, -200 * x, dtype=np.int8),
        lambda x: random.choice(KEY, 2, p=gm.stack([x, 3 - x])),
        lambda x: random.choice(KEY, 2, 2, False, gm.stack([x + 1, -x])),
        lambda x: random.truncated_normal(KEY, 0, x),
    ],
)
def test_invalid_parameters(draw):
    for run in modes(draw):
        with pytest.raises(ValueError, match="needs"):
            run(gm.asarray(-1.0))


def test_numpys_generators_are_there_but_never_take_a_key():
    assert random.default_rng is np.random.default_rng
    assert not hasattr(random, "weibull")
    with pytest.raises(TypeError, match="needs a key"):
        random.choice(5, 3)
