"""Compiled complex arithmetic and small solves agree with NumPy, special values included."""

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm

FUNCTIONS = [
    lambda xp, x, y: x * y - xp.conj(y) + -x,
    lambda xp, x, y: x / y,
    lambda xp, x, y: xp.exp(x),
    lambda xp, x, y: xp.where(xp.abs(x) < xp.imag(y), x, xp.real(y)),
    lambda xp, x, y: (x == y, x != 0, x.astype(bool), x.astype(np.complex64)),
    lambda xp, x, y: (xp.sum(x, axis=0), xp.sum(y), xp.cumulative_sum(x, axis=1), x[::-1] * y[:1]),
]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_complex_operations(function, dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 5, 37, 2)).view(complex)[..., 0].astype(dtype)
    assert_same(gm.compile(lambda *z: function(gm, *z))(split(x, 2), y), function(np, x, y))


@np.errstate(all="ignore")
def test_special_values():
    edges = [0.0, -0.0, 1, -2, 710, np.inf, -np.inf, np.nan]
    x = np.array([complex(a, b) for a in edges for b in edges])
    for name, operands in {"exp": [x], "abs": [x], "divide": [x[:, None], x]}.items():
        found, wanted = (
            np.asarray(gm.compile(getattr(gm, name))(*operands)),
            getattr(np, name)(*operands),
        )
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(found), part(wanted), rtol=1e-14)


ELEMENTARY = "sqrt log log2 log10 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh sign"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@np.errstate(all="ignore")
def test_elementary_functions(dtype, run_by_numpy):
    rng, edges = np.random.default_rng(0), [0.0, -0.0, 1, -2, 1e-25, 1e30, np.inf, -np.inf, np.nan]
    ordinary = rng.normal(size=(500, 2)) * 10 ** rng.uniform(-3, 1.5, (500, 2))
    circle = np.exp(1j * rng.uniform(0, 7, 50))
    plain = np.concatenate([ordinary.view(complex)[:, 0], circle]).astype(dtype)
    x = np.concatenate([plain, [complex(a, b) for a in edges for b in edges]]).astype(dtype)
    y = np.resize([2, -3, 0, 0.5, 1 + 1j, 7], len(plain)).astype(dtype)

    def parts(xp, x):
        found = [getattr(xp, name)(x) for name in ELEMENTARY.split()]
        return [part for z in found for part in (z.real, z.imag)] + [xp.isinf(x), xp.isfinite(x)]

    def wholes(xp, x, y):
        return [x**2, x**5, x**y, (0 * x) ** y, xp.expm1(x), xp.log1p(x + 0.5), xp.round(x)]

    info = np.finfo(dtype)
    for found, wanted in zip(gm.compile(lambda x: parts(gm, x))(x), parts(np, x), strict=True):
        np.testing.assert_allclose(np.asarray(found), wanted, 8 * info.eps, info.eps**2 * 4)
    found = gm.compile(lambda *z: wholes(gm, *z))(plain, y)
    for own, wanted in zip(found, wholes(np, plain, y), strict=True):
        np.testing.assert_allclose(np.asarray(own), wanted, 16 * info.eps, info.eps)
    assert not run_by_numpy


@pytest.mark.parametrize("count", [1, 2, 5])
def test_small_systems_pivot_and_refuse_singular_matrices(count):
    a, b = np.random.default_rng(0).normal(size=(2, 19, count, count))
    a[:, 0, 0] *= count == 1
    solve = gm.compile(gm.linalg.solve)
    assert_same(solve(a, b), np.linalg.solve(a, b), tolerance=1e-9)
    a[7] = 0
    with pytest.raises(np.linalg.LinAlgError):
        solve(a, b)


def test_an_index_in_a_loop_that_never_starts_is_not_checked():
    def total(x, index, trips):
        return gm.while_loop(
            lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] + x[index]), (0, 0.0)
        )[1]

    assert float(gm.compile(total)(np.ones(3), 5, 0)) == 0
    with pytest.raises(IndexError, match="5"):
        gm.compile(total)(np.ones(3), 5, 1)
