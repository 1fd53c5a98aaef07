"""Functions and dtypes beyond the standard, and special values on which NumPy differs from it."""

import math

import numpy as np
import pytest
import scipy.special
from api.standard.cases import agrees, draw, placed
from helpers import assert_same, modes, split

import gradmesh as gm
from gradmesh.backends.eager.execute import FUSED_SIZE

SUMS = {
    "ij,jk": [(5, 4), (4, 7)],
    "bij,bjk->kbi": [(2, 5, 4), (2, 4, 3)],
    "ii": [(5, 5)],
    "iji->ji": [(4, 2, 4)],
    "ij,kl->": [(2, 5), (4, 3)],
    "i,j,k->kji": [(2,), (4,), (5,)],
    "ij,jk,kl,l->i": [(2, 7), (7, 4), (4, 5), (5,)],
    "...ij,...j->...i": [(2, 1, 4, 5), (3, 5)],
    "ij,ij->j": [(1, 4), (5, 4)],
    "bA,A...": [(2, 4), (4, 5)],
    ",i->i": [(), (4,)],
    "ij,jk->ik": [(4, 0), (0, 2)],
}


@pytest.mark.parametrize(("subscripts", "shapes"), SUMS.items(), ids=list(SUMS))
def test_einsum(subscripts, shapes):
    rng = np.random.default_rng(len(subscripts))
    arrays = [draw(rng, *shape) for shape in shapes]

    def einsum(*arrays):
        return gm.einsum(subscripts, *arrays)

    agrees(einsum, arrays, np.einsum(subscripts, *arrays), rng)
    gm.testing.check_gradients(einsum, *placed(rng, arrays), order=1)
    for others in ([(9 * x).astype(np.int8) for x in arrays], [x > 0 for x in arrays]):
        assert_same(einsum(*placed(rng, others)), np.einsum(subscripts, *others))


@pytest.mark.parametrize("subscripts", ["i,jk", "ij,ij", "ij,jk->ii", "ij,jk->l", "ij", "ii,jk"])
def test_einsum_refuses(subscripts):
    with pytest.raises(ValueError, match="einsum"):
        gm.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(mode):
    rng = np.random.default_rng(len(mode))
    x, widths = draw(rng, 5, 2), [1, (0, 3), [(7, 2), (0, 5)]]
    options = {"constant_values": [(1, 2), (3, 4)]} if mode == "constant" else {}

    def pads(x, xp=gm):
        return [xp.pad(x, width, mode, **options) for width in widths]

    agrees(pads, [x], pads(x, np), rng)
    gm.testing.check_gradients(pads, split(x, 3), order=1)


def test_special_functions():
    rng, special = np.random.default_rng(0), scipy.special
    x = draw(rng, 5, 7) * [[1], [10], [1000], [1], [1]]
    x[3, :5] = -np.inf
    expected = special.erf(x), special.expit(x), special.softmax(x, 1), special.logsumexp(x, 0)
    agrees(
        lambda x: (gm.erf(x), gm.sigmoid(x), gm.softmax(x), gm.logsumexp(x, 0)), [x], expected, rng
    )


@pytest.mark.parametrize("half", [gm.float16, gm.bfloat16], ids=str)
def test_halves_compute_and_accumulate_in_float32(half):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 1.5, (5000, 2)).astype(half)

    def results(x, xp=gm):
        totals = xp.sum(x, axis=0), xp.var(x), x.T @ x, xp.cumulative_sum(x, axis=0)
        return *totals, xp.exp(x), x * 0.1, xp.sort(x[:9, 0]), xp.linalg.inv(x[:2] + 2 * x[:2] ** 4)

    agrees(results, [x], [y.astype(half) for y in results(x.astype(np.float32), np)], rng)
    ones, zero = np.ones(3000, half), np.zeros(1, half)
    agrees(lambda x: gm.add_at(zero, np.zeros(3000, int), x), [ones], np.full(1, 3000, half), rng)
    for gradient in modes(gm.grad(lambda w: gm.sum(w * ones))):
        assert_same(gradient(gm.asarray(1, half)), np.array(3000, half))


def test_promotion_of_halves():
    assert gm.result_type(gm.float16, gm.bfloat16) == gm.float32
    assert gm.result_type(gm.bfloat16, gm.int8, 2.0) == gm.bfloat16
    assert gm.result_type(gm.bfloat16, gm.int32) == gm.float64


def test_floor_division_at_infinity():
    x = np.array([np.inf, np.inf, -np.inf, np.inf, -1, 7, 1])
    y = np.array([2, -2, 2, np.inf, np.inf, 2, 0.1])
    expected = np.array([np.inf, -np.inf, -np.inf, np.nan, -1, 3, 9])
    agrees(gm.floor_divide, [x, y], expected, np.random.default_rng(0))


def test_complex_expm1_at_infinity():
    x = np.array([complex(math.inf, 0), complex(-math.inf, math.nan), 1e-20 + 1e-20j])
    for expm1 in modes(gm.expm1):
        np.testing.assert_array_equal(expm1(x), [complex(math.inf, 0), -1, x[2]])


def test_large_eager_arrays_are_compiled_to_the_same_values():
    side = math.isqrt(FUSED_SIZE)
    x = np.random.default_rng(0).random((side, side), np.float32)

    def results(xp, x):
        yield from (xp.argmax(x, axis=1), xp.count_nonzero(x > 0.5, axis=0), xp.tril(x, k=3))
        yield from (xp.clip(x, 0.25, bound) for bound in (0.75, 0.7500001))
        yield from (xp.take(x, np.array([5, -1]), axis=0), xp.roll(x, 3, axis=0))
        yield from (xp.eye(side, dtype=np.int8), xp.arange(3, 2 * FUSED_SIZE + 3, 2))

    for got, wanted in zip(results(gm, split(x, 3)), results(np, x), strict=True):
        assert np.array_equal(got, wanted)
    with pytest.raises(IndexError):
        gm.take(split(x, 3), side, axis=0)


def test_long_sums_across_rows_stay_accurate():
    x = np.full((1_100_003, 2), [0.1, 0.7], np.float32)
    exact = x.sum(axis=0, dtype=np.float64).astype(np.float32)
    x = gm.asarray(x)
    assert_same([gm.sum(x, axis=0), gm.sum(x.T, axis=1), gm.sum(x[:, 0])], [exact, exact, exact[0]])


@pytest.mark.parametrize("length", [70_001, FUSED_SIZE + 5])
def test_the_first_extreme_of_a_long_vector(length):
    for places, peak in ([0, 9], 2), ([4096, 60_000], 2), ([-2, -1], 2), ([5000, -1], np.nan):
        x = np.ones(length, np.float32)
        x[places] = peak
        for given in (gm.asarray(x), split(x, 3)):
            assert_same([gm.argmax(given), gm.argmin(-given, axis=0)], [np.argmax(x)] * 2)
    assert gm.argmax(gm.asarray(x[None]), keepdims=True).shape == (1, 1)


def test_a_diagonal_far_outside():
    assert_same([gm.eye(2, k=2**70), gm.tril(np.ones((2, 2)), k=-(2**70))], [np.zeros((2, 2))] * 2)
