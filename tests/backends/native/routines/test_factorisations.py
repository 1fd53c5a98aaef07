"""Compiled factorisations and solves agree with NumPy in each workspace, and never call it."""

import numpy as np
import pytest
import scipy.linalg
from api.standard.cases import draw
from helpers import assert_same, modes, split

import gradmesh as gm

# Straight-line code, loops alone and in a batch, and LAPACK alone and in a batch.
SIZES = [((), 1), ((7,), 3), ((), 7), ((2, 5), 17), ((), 45), ((3,), 41)]
DTYPES = [np.complex128, np.float64, np.float32, np.complex64, np.float64, np.complex128]
CASES = [(*size, dtype) for size, dtype in zip(SIZES, DTYPES, strict=True)]


def direct(xp, triangular, a, b, positive):
    la = xp.linalg
    return [
        la.cholesky(positive),
        la.solve(a, b),
        la.solve(a.mT, b[..., :1]),
        la.slogdet(a),
        la.det(a / a.shape[-1] ** 0.5),
        la.qr(b),
        la.qr(b.mT[..., :2, :]),
        la.qr(b, "complete"),
        triangular(positive, b, lower=True),
        triangular(positive, b[..., :1], "C", unit_diagonal=a.shape[-1] < 5),
    ]


def iterative(xp, a, b, positive):
    la = xp.linalg
    values, vectors = la.eigh(positive, "U")
    u, s, vh = la.svd(b, full_matrices=False)
    return [
        values,
        abs(vectors),
        la.eigvalsh(positive),
        s,
        (u * s[..., None, :]) @ vh,
        abs(la.svd(b.mT)[0]),
        la.svdvals(a),
        la.pinv(b),
    ]


def inputs(batch, order, dtype):
    rng = np.random.default_rng(order)
    a, b = draw(rng, *batch, order, order, dtype=dtype), draw(rng, *batch, order, 3, dtype=dtype)
    return a, b, a @ a.mT.conj() / order + np.eye(order, dtype=dtype)


def tolerance(dtype):
    return 1e-9 if np.finfo(dtype).bits == 64 else 1e-3


@pytest.mark.parametrize(("batch", "order", "dtype"), CASES)
def test_direct_methods(batch, order, dtype, run_by_numpy):
    given = inputs(batch, order, dtype)
    found = gm.compile(lambda *x: direct(gm, gm.linalg.solve_triangular, *x))(*given)
    assert_same(found, direct(np, scipy.linalg.solve_triangular, *given), tolerance(dtype))
    assert not run_by_numpy


@pytest.mark.parametrize(("batch", "order", "dtype"), CASES[2:])
def test_iterative_methods(batch, order, dtype, run_by_numpy):
    a, *others = inputs(batch, order, dtype)
    found = gm.compile(lambda *x: iterative(gm, *x))(a, *others)
    assert_same(found, iterative(np, a, *others), tolerance(dtype))
    values, vectors = map(np.asarray, gm.compile(gm.linalg.eig)(a))
    assert_same(a @ vectors, vectors * values[..., None, :], tolerance(dtype))
    assert_same(np.linalg.norm(vectors, axis=-2), np.ones(values.shape, a.real.dtype))
    assert not run_by_numpy


@pytest.mark.parametrize(
    ("batch", "order", "dtype"), [((), 9, complex), ((5,), 20, float), ((), 50, float)]
)
def test_a_gradient_reuses_the_factors(batch, order, dtype, run_by_numpy):
    a, b, _ = inputs(batch, order, dtype)

    def loss(a, b):
        return gm.sum(abs(gm.linalg.solve(a, b)) ** 2) + gm.sum(abs(gm.linalg.det(a / order**0.5)))

    gradient = gm.grad(loss, (0, 1))
    assert_same(gm.compile(gradient)(a, b), gradient(a, b), 1e-7)
    assert not run_by_numpy


@pytest.mark.parametrize(("order", "dtype"), [(3, np.float32), (8, complex)])
def test_rotations(order, dtype, run_by_numpy):
    a, b, _ = inputs((9,), order, dtype)
    a[0], a[1], a[2], b[3] = 0, np.eye(order), 1, b[3, :, :1]

    def values(xp, a, b):
        return [xp.linalg.eigvalsh(a, "U"), xp.linalg.svdvals(a), xp.linalg.svdvals(b.mT)]

    assert_same(gm.compile(lambda *x: values(gm, *x))(a, b), values(np, a, b))
    gradient = gm.grad(lambda a: gm.sum(gm.linalg.eigvalsh(a) ** 3))
    assert_same(gm.compile(gradient)(a), gradient(a), tolerance(dtype))
    assert not run_by_numpy


def test_many_right_hand_sides(run_by_numpy):
    a, b = draw(np.random.default_rng(0), 3, 3), draw(np.random.default_rng(1), 50, 3, 2)
    assert_same(gm.compile(gm.linalg.solve)(a, split(b, 3)), np.linalg.solve(a, b))
    assert not run_by_numpy


@pytest.mark.parametrize("order", [2, 9, 41])
@pytest.mark.parametrize("name", ["cholesky", "inv"])
def test_a_failure_names_its_matrix_or_gives_nan(name, order):
    function, (_, _, a) = getattr(gm.linalg, name), inputs((5, 2), order, float)
    wanted = getattr(np.linalg, name)(a)
    a[3, 1], wanted[3, 1] = 0, np.nan
    for run in modes(function):
        with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[3, 1\] of the batch"):
            run(split(a, 2))
    for run in modes(lambda a: function(a, on_failure="nan")):
        assert_same(run(a), wanted)


def test_a_failure_in_a_batch_that_threads_divide():
    a = np.tile(np.eye(3), (100_000, 1, 1))
    a[77_777] = -1
    with pytest.raises(np.linalg.LinAlgError, match=r"\[77777\]"):
        gm.linalg.cholesky(a)


def test_matrices_that_are_not_finite():
    a = draw(np.random.default_rng(0), 3, 4, 4)
    wanted = np.linalg.svdvals(a)
    a[1, 2, 2] = wanted[1] = np.nan
    for run in modes(lambda a: gm.linalg.svdvals(a, on_failure="nan")):
        assert_same(run(a), wanted)
    with pytest.raises(np.linalg.LinAlgError, match=r"\[1\]"):
        gm.compile(gm.linalg.eigvals)(a)


@np.errstate(all="ignore")
def test_hard_matrices_get_numpys_answer():
    a = np.array(
        [np.arange(1.0, 10).reshape(3, 3), np.diag([1e200, 1e200, 1e-300]), np.zeros((3, 3))]
    )
    scaled = np.array([a[0] ** 2 * 1e-200, a[0] ** 2 * 1e200, *a[1:]])
    np.testing.assert_allclose(gm.compile(gm.linalg.qr)(scaled).R, np.linalg.qr(scaled).R, 1e-12)
    assert_same(gm.compile(gm.linalg.slogdet)(a[1:]), np.linalg.slogdet(a[1:]))
    assert_same(gm.compile(gm.linalg.det)(a), np.linalg.det(a))
    gradient = gm.grad(lambda a: gm.sum(gm.linalg.det(a)))
    assert_same(gm.compile(gradient)(a[::2]), gradient(a[::2]))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_products(dtype, run_by_numpy):
    rng = np.random.default_rng(0)
    x, y = draw(rng, 4, 9, 13, dtype=dtype), draw(rng, 13, 4, 70, dtype=dtype)

    def products(xp, x, y):
        return [
            x[0] @ y[:, 0],
            x @ y[:, 0, :5],
            x[1].T @ x[0, :, 0],
            xp.einsum("bij,jbk->kbi", x, y),
            xp.einsum("bij,jbk->ik", x, y),
            x[0, :, :1] @ y[:1, 0],
        ]

    assert_same(gm.compile(lambda *z: products(gm, *z))(x, y), products(np, x, y))
    assert not run_by_numpy
