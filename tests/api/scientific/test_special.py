"""Special functions against SciPy: their accuracy, their ends, and their derivatives."""

import numpy as np
import pytest
import scipy.special
from helpers import assert_same, modes, split

import gradmesh as gm

EDGES = [0.0, -0.0, 1, 2, 3, -1, -2, 0.5, 8, 1e-30, -1e-30, 1e30, np.inf, -np.inf, np.nan]
# The most error in units of the last place, which includes SciPy's own. Near a zero of one of the
# second group, the place is that of the values around it.
RELATIVE = "erfc erfcx erfinv erfcinv ndtr ndtri log_ndtr gamma i0 i1 i0e i1e k0 k1 k0e k1e logit"
ABSOLUTE = "gammaln psi j0 j1 y0 y1"
MOST_ULPS = 24


def arguments(dtype, count=300):
    rng = np.random.default_rng(0)
    small = 10 ** rng.uniform(np.log10(np.finfo(dtype).tiny) * 0.9, 0, count)
    groups = [rng.uniform(-width, width, count) for width in (1, 3, 9, 30)]
    return np.concatenate([EDGES, *groups, small, 1 - small**0.03]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@np.errstate(all="ignore")
def test_accuracy(dtype, run_by_numpy):
    names, x, info = f"{RELATIVE} {ABSOLUTE}".split(), arguments(dtype), np.finfo(dtype)
    results = gm.compile(lambda x: [getattr(scipy.special, name)(x) for name in names])(x)
    for name, found in zip(names, map(np.asarray, results), strict=True):
        wanted = getattr(scipy.special, name)(x.astype(float)).astype(dtype)
        # SciPy squares the argument of these with an error that grows in proportion.
        growth = 1 + x**2 / 16 if name in ("erfc", "erfcx", "ndtr", "log_ndtr") else 1
        # And it multiplies by pi before it reduces the argument of this one.
        growth = np.where(x < 0, 1 + abs(wanted), 1) if name == "psi" else growth
        scale = np.maximum(abs(wanted), 1 if name in ABSOLUTE.split() else info.tiny / info.eps)
        is_close = abs(found - wanted) <= MOST_ULPS * info.eps * scale * growth
        is_right = np.where(
            np.isfinite(wanted), is_close, (found == wanted) | (wanted != wanted) & (found != found)
        )
        assert found.dtype == dtype
        assert is_right.all(), (name, x[~is_right][:5], found[~is_right][:5], wanted[~is_right][:5])
    assert not run_by_numpy


def test_factorials_and_zeros_are_exact():
    n = np.arange(1.0, 24)
    assert gm.compile(gm.special.gamma)(n).tolist() == scipy.special.factorial(n - 1).tolist()
    assert gm.compile(gm.lgamma)(n[:2]).tolist() == [0, 0]


def several(s, a, x):
    return [
        *(getattr(s, name)(a, x) for name in ("gammainc", "gammaincc", "beta", "betaln", "xlogy")),
        *(getattr(s, name)(2.5, x) for name in ("jv", "yv", "iv", "kv", "ive", "kve")),
        *(s.polygamma(n, x - 4) for n in (0, 1, 2, 11)),
        *(s.yn(2, x), s.kn(2, x), s.exp1(x), s.expi(x), s.entr(x), s.xlog1py(a, x)),
        *(s.betaln(a, 30 * x), s.betainc(2, 3, x / 20), s.multigammaln(a + 1, 3), s.log_expit(x)),
    ]


def test_functions_of_several_arguments(run_by_numpy):
    a, x = np.random.default_rng(0).uniform(0.1, 20, (2, 31))
    for run in modes(lambda a, x: several(gm.special, a, x)):
        assert_same(run(split(a, 2), x), several(scipy.special, a, x), 1e-9)
    assert not run_by_numpy
    orders = np.arange(31) % 4
    assert_same(gm.compile(gm.polygamma)(orders, x), scipy.special.polygamma(orders, x))


def test_derivatives():
    a, x = np.random.default_rng(0).uniform(0.1, 0.9, (2, 9))
    for name in f"{RELATIVE} {ABSOLUTE}".split():
        gm.testing.check_gradients(getattr(gm.special, name), x)
    for number in range(len(several(gm.special, a, x))):
        function = lambda *own: several(gm.special, *own)[number]  # noqa: E731
        gm.testing.check_gradients(function, a * 9, x * 0.7 + 4.2, order=1 if number < 2 else 2)
    third = gm.grad(gm.grad(gm.grad(gm.j1)))
    assert_same([third(0.0), gm.grad(gm.special.log_ndtr)(-1e8)], [-0.375, 1e8])
    with pytest.raises(gm.TraceError, match="jv by its order"):
        gm.grad(gm.special.jv)(1.0, 2.0)


def test_complex_arguments_are_left_to_scipy():
    z = np.array([1 + 2j])
    assert_same(scipy.special.erfc(gm.asarray(z)), scipy.special.erfc(z))
    assert_same(gm.compile(lambda z: scipy.special.erfc(z))(z), scipy.special.erfc(z))
    with pytest.raises(gm.TraceError, match="real numbers"):
        gm.grad(lambda z: scipy.special.erfc(z).real.sum())(z)


@pytest.mark.parametrize("order", [0, 1, 2, 16, 17, -3])
def test_yn_of_a_fixed_order(order):
    x = np.array([0, 1e-200, 0.01, 0.7, 30, 900, -1, np.nan])
    assert_same(gm.special.yn(order, x), scipy.special.yn(order, x))
