"""Where XLA's arithmetic differs from NumPy's unless it is told otherwise."""

import jax
import numpy as np
import pytest
from backends.native.math import errors
from backends.native.math.test_exact import assert_identical, integer_pairs
from backends.xla.meshes import mesh, split

import gradmesh as gm
from gradmesh.api.operands import value_of
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS
from gradmesh.primitives.arrays.gather_scatter import Scatter


@pytest.fixture(autouse=True)
def _without_warnings():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", errors.UNARY + errors.BINARY)
def test_elementary_functions_are_within_eight_ulp(name, dtype):
    given, info = errors.operands(name, dtype, 1000), np.finfo(dtype)
    reference = errors.long_erf if name == "erf" else SCALAR_OPS[name].function
    exact = reference(*(x.astype(errors.LONG) for x in given))
    # XLA flushes subnormal numbers to zero, also the smaller term of `logaddexp`.
    scale = np.abs(np.maximum(*given)) + info.tiny / info.eps**2 if name == "logaddexp" else 0
    is_subnormal = np.any([(x != 0) & (np.abs(x) < info.tiny) for x in (*given, exact)], axis=0)
    got = np.asarray(errors.native(name)(*(split(x, 1) for x in given)))
    assert errors.ulps(got, exact, scale)[~is_subnormal].max() <= 8


def check_exactly(function, *given):
    found = gm.compile(function)(*(split(x, 1) for x in given))
    for got, wanted in zip(found, function(*map(gm.asarray, given)), strict=True):
        assert_identical(got, np.asarray(wanted))


def test_constants_are_neither_merged_nor_inverted():
    x = np.array([0.1, 49, -3.3, 1e300, -0.0, np.inf])
    check_exactly(lambda x: [x + 1e16 - 1e16, x * 1e200 * 1e-200, x + 0.0, x / 49, x / x[1]], x)


def test_floor_division_of_floats():
    x, y = (a.ravel() for a in np.meshgrid(*[[0.0, -0.0, 0.1, -7, 7, 1e30, np.inf, np.nan]] * 2))
    check_exactly(lambda x, y: [x // y, x % y], x, y)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_integer_edge_cases(dtype):
    x, y = integer_pairs(np.dtype(dtype))
    check_exactly(lambda x, y, n: [x // y, x % y, x**n, x << y, x >> y], x, y, np.maximum(y, 0))


def test_negative_integer_exponents_are_refused():
    with pytest.raises(ValueError, match="negative"):
        split(np.arange(3), 2) ** np.array([1, 2, -1])


def test_half_precision_accumulates_in_float32():
    ones = split(np.ones(3000, gm.bfloat16), 2)
    assert float(gm.sum(ones)) == float(np.asarray(3000, gm.bfloat16))


def test_the_last_duplicate_wins_without_ordered_writes(monkeypatch):
    """The way that accelerators take."""
    rng = np.random.default_rng(0)
    rows, values = rng.integers(7, size=(2, 40)), rng.normal(size=40)
    x, expected = split(np.zeros((7, 7)), 2), np.zeros((7, 7))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x[rows[0], rows[1]] = expected[rows[0], rows[1]] = values
    assert_identical(x, expected)


@pytest.mark.parametrize(("op", "arrays"), list(Scatter.examples(np.random.default_rng(0))))
def test_scatters_merge_their_duplicates_for_accelerators(op, arrays, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    scatter = gm.compile(lambda *x: gm.Array(op(*map(value_of, x))))
    found = scatter(gm.relayout(arrays[0], gm.Layout([], mesh(d=1))), *arrays[1:])
    np.testing.assert_allclose(found, op.evaluate(*arrays)[0], rtol=1e-12)
