"""Elementary functions in compiled code are within 4 ulp everywhere."""

import numpy as np
import pytest
from backends.native.math.errors import (
    BINARY,
    LONG,
    UNARY,
    arguments,
    native,
    operands,
    specials,
    ulps,
    worst,
)

import gradmesh as gm

FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@FLOATS
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_error_over_the_whole_range(name, dtype):
    error, where = worst(name, dtype, 3000)
    assert error <= 4, where


@FLOATS
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_scalar_code_gives_the_bits_of_vector_code(name, dtype):
    given, function = operands(name, dtype, 100), native(name)
    one_by_one = gm.compile(lambda *xs: gm.scan(lambda _, x: (0, function(*x)), 0, xs)[1])
    np.testing.assert_array_equal(one_by_one(*given), function(*given))


@FLOATS
@pytest.mark.parametrize("exponent", [-3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 7.25])
def test_constant_exponents(exponent, dtype):
    x = np.concatenate([specials(dtype), arguments(np.random.default_rng(1), dtype, 3000)])
    got = gm.compile(lambda x: native("pow")(x, dtype(exponent)))(x)
    with np.errstate(all="ignore"):
        exact = x.astype(LONG) ** np.full(x.shape, exponent, LONG)
        # NumPy takes a square root for this one, which differs at -0 and at minus infinity.
        exact = np.sqrt(x.astype(LONG)) if exponent == 0.5 else exact
        assert ulps(np.asarray(got), exact).max() <= 4


@FLOATS
def test_results_that_are_representable_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 300) for y in range(54) if abs(x**y) <= limit]
    x, y, powers = np.array(cases, dtype).T
    np.testing.assert_array_equal(native("pow")(x, y), powers)
    n = np.arange(-120, 120).astype(dtype)
    np.testing.assert_array_equal(native("log2")(np.exp2(n)), n)
    tens = np.array([float(f"1e{k}") for k in range(-30, 31)], dtype)
    np.testing.assert_array_equal(native("log10")(tens), np.arange(-30, 31))
    assert float(native("hypot")(dtype(3), dtype(4))) == 5
    for name in ("exp", "cos", "cosh"):
        assert float(native(name)(dtype(0))) == 1


@FLOATS
def test_bounded_functions_stay_within_their_bounds(dtype):
    x = arguments(np.random.default_rng(2), dtype, 3000)
    for name in ("sin", "cos", "tanh", "erf", "sigmoid"):
        assert np.nanmax(np.abs(np.asarray(native(name)(x)))) == 1
    assert np.nanmin(np.asarray(native("cosh")(x))) == 1
