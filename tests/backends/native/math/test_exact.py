"""Operations that give NumPy's very bits in compiled code."""

import ml_dtypes
import numpy as np
import pytest
from backends.native.math.errors import any_bits, native, operands

import gradmesh as gm
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
HALVES = [np.float16, ml_dtypes.bfloat16]


@pytest.fixture(autouse=True)
def _without_warnings():
    with np.errstate(all="ignore"):
        yield


def assert_identical(got, wanted):
    """Equal, signs of zero included. Any NaN stands for any other."""
    got = np.asarray(got)
    assert got.dtype == wanted.dtype
    if wanted.dtype.kind not in "biu":
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        numbers = ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(wanted[numbers]))
    np.testing.assert_array_equal(got, wanted)


def integer_pairs(dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    edges = np.array([0, 1, 2, 3, 7, info.max, info.max - 1, info.min, info.min + 1], dtype)
    edges = np.concatenate([edges, -edges])
    random = [any_bits(rng, dtype, 999) >> rng.integers(info.bits, size=999).astype(dtype)]
    random.append(rng.permutation(random[0]))
    return [np.append(a, b) for a, b in zip(np.meshgrid(edges, edges), random, strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name",
    [
        *["floor_divide", "remainder", "copysign", "nextafter", "divide"],
        *["floor", "ceil", "trunc", "round", "sign", "abs", "isinf", "isfinite", "signbit"],
    ],
)
def test_float_operations(name, dtype):
    op = SCALAR_OPS[name]
    given = operands("hypot", dtype, 1000)[: len(op.partials)]
    assert_identical(native(name)(*given), op.function(*given))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_never_traps(dtype):
    def divisions(x, y):
        divisors = [y, y[0], y[1], *(np.array(n).astype(dtype) for n in (0, -1, 7, -7))]
        return [result for d in divisors for result in (x // d, x % d, x[7] // d)]

    given = integer_pairs(dtype)
    for got, wanted in zip(gm.compile(divisions)(*given), divisions(*given), strict=True):
        assert_identical(got, wanted)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_powers_and_shifts(dtype):
    def results(x, y, n):
        return x**n, x**0, x**13, x << y, x >> y

    x, y = integer_pairs(dtype)
    given = x, y, np.maximum(y, 0)
    for got, wanted in zip(gm.compile(results)(*given), results(*given), strict=True):
        assert_identical(got, wanted)


def test_negative_integer_exponents_are_refused():
    with pytest.raises(ValueError, match="negative"):
        gm.compile(lambda x, y: gm.sum(x**y))(np.arange(3), np.array([1, -1, 2]))


def converted(x, dtype):
    return gm.compile(lambda x: gm.astype(x, dtype))(x)


@pytest.mark.parametrize("half", HALVES)
def test_every_half_widens_exactly(half):
    x = np.arange(2**16, dtype=np.uint16).view(half)
    for dtype in (np.float32, np.float64, np.bool_, *HALVES):
        assert_identical(converted(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_to_halves_at_and_beside_every_tie(dtype, half):
    halves = np.arange(2**16, dtype=np.uint16).view(half).astype(np.float64)
    ties = np.append((halves[1:] + halves[:-1]) / 2, [65520, 1e38, 3.4e38]).astype(dtype)
    beside = [np.nextafter(ties, dtype(limit)) for limit in (-np.inf, np.inf)]
    x = np.concatenate([ties, *beside, any_bits(np.random.default_rng(0), dtype, 9999)])
    assert_identical(converted(x, half), x.astype(half))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_conversions_of_integers(dtype):
    x = integer_pairs(dtype)[0]
    targets = [*INTEGERS, *HALVES, np.float32, np.float64, np.bool_]
    results = gm.compile(lambda x: [gm.astype(x, target) for target in targets])(x)
    for got, target in zip(results, targets, strict=True):
        assert_identical(got, x.astype(target))
    for source in (np.float32, np.float64):
        in_range = x.astype(source) * source(0.99)
        assert_identical(converted(in_range, dtype), in_range.astype(dtype))
