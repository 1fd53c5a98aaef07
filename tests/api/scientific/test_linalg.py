"""`gm.linalg` and `gm.fft` take NumPy's and SciPy's arguments, by either spelling."""

import inspect

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse.linalg
from api.standard.cases import draw, placed
from helpers import assert_same, modes, split

import gradmesh as gm
from gradmesh.api import dispatch

# a is a batch of square matrices, t is tall, v is a vector, and z is complex.
CALLS = [
    "linalg.cond(a)",
    "linalg.cond(a * [[[1]], [[0]], [[1]]], 'fro')",
    "linalg.cond(t, -2)",
    "linalg.eigvalsh(z, UPLO='U')",
    "linalg.lstsq(t, t[:, :2] ** 2, rcond=None)",
    "linalg.lstsq(t.T, v)",
    "linalg.matrix_rank(a, tol=[0.1, 1, 2])",
    "linalg.matrix_rank(v)",
    "linalg.matrix_power(a=a, n=-2)",
    "linalg.multi_dot([v, t.T, t, a[0], v])",
    "linalg.norm(a, 'nuc', (2, 0), True)",
    "linalg.norm(a, axis=(0, 1))",
    "linalg.norm(z, 3, -1)",
    "linalg.pinv(z, 0.3, hermitian=True)",
    "linalg.qr(t, mode='r')",
    "linalg.solve(a[:2], np.ones((5, 1, 4, 2)) * v[:, None])",
    "linalg.svd(t, compute_uv=False)",
    "linalg.svd(z, compute_uv=False, hermitian=True)",
    "linalg.tensorinv(z.reshape(4, 2, 2), ind=1)",
    "linalg.tensorsolve(z.reshape(2, 4, 2), v, axes=(0, 2))",
    "fft.fft2(a=z, s=(3, 6))",
    "fft.ifft2(a, norm='ortho')",
    "fft.rfft2(a, axes=(2, 0))",
    "fft.irfft2(z, (5, 7))",
    "fft.fftn(z, axes=(0, 0))",
]


@pytest.mark.parametrize("call", CALLS)
@np.errstate(all="ignore")
def test_numpys_spelling(call):
    rng = np.random.default_rng(0)
    given = draw(rng, 3, 4, 4), draw(rng, 7, 4), draw(rng, 4), draw(rng, 4, 4, dtype=complex)
    function = eval(f"lambda a, t, v, z: np.{call}")
    wanted = gm.tree.map(np.asarray, function(*given))
    assert_same(function(*placed(rng, given)), wanted, 1e-9)
    assert_same(gm.compile(function)(*given), wanted, 1e-9)


@pytest.mark.parametrize("module", [np.linalg, np.fft])
def test_every_function_takes_numpys_parameters(module):
    own = getattr(gm, module.__name__.removeprefix("numpy."))
    for name in set(module.__all__) - {"LinAlgError"}:
        assert dispatch.lookup(getattr(module, name)) is not None
        ours = inspect.signature(getattr(own, name)).parameters
        for parameter in inspect.signature(getattr(module, name)).parameters.values():
            assert parameter.kind is parameter.POSITIONAL_ONLY or parameter.name in ours, name


def test_a_batch_whose_length_is_traced():
    a, b = np.eye(3) + draw(np.random.default_rng(0), 5, 3, 3) / 9, np.arange(3.0)
    a[3:] = 0

    def totals(a, n):
        la, own = gm.linalg, a[:n]
        return [x.sum(0) for x in (la.inv(own), la.solve(a[0], own), la.lstsq(own, b)[0])]

    assert_same(gm.compile(totals)(a, np.array(3)), totals(a, 3))


def test_scipys_spelling_in_a_compiled_function():
    a, b = system(np.random.default_rng(0), float, True)
    places = np.nonzero(a)

    def solutions(a, b):
        sparse = scipy.sparse.coo_array((a.reshape(-1), places)).tocsr()
        return [
            scipy.linalg.solve(a, b, assume_a="pos"),
            scipy.sparse.linalg.cg(sparse, b, rtol=1e-13)[0],
            scipy.fft.rfft(b, workers=2),
        ]

    assert_same(gm.compile(solutions)(a, b), solutions(a, b))


def test_least_squares_without_full_rank():
    a, b = np.outer([1.0, 2, 3], [1, 1]), np.array([1.0, 0, 2])
    assert_same(gm.linalg.lstsq(a, b), gm.tree.map(np.asarray, np.linalg.lstsq(a, b)))
    assert_same(gm.compile(gm.linalg.lstsq)(a, b)[0], np.linalg.lstsq(a, b)[0])
    # Equal singular values have no derivatives of their own vectors.
    gm.testing.check_gradients(lambda a, b: gm.linalg.lstsq(a, b)[:2], np.eye(3, 2), b)


@pytest.mark.parametrize("dtype", [float, complex])
def test_scipys_solvers(dtype):
    rng = np.random.default_rng(0)
    root, b = draw(rng, 5, 4, 4, dtype=dtype), draw(rng, 4, dtype=dtype)
    a = root @ root.mT.conj() + np.eye(4)

    def solutions(la, a, b):
        return [
            la.cho_solve(la.cho_factor(a[0]), b),
            la.cho_solve((a, True), a),
            la.solve_triangular(a, b[:, None], trans="T"),
            la.expm(a * np.array([0, 0.1, -1, 1j, -9])[:, None, None]),
        ]

    for run in modes(lambda *x: solutions(gm.linalg, *x)):
        assert_same(run(split(a, 2), b), solutions(scipy.linalg, a, b))
    gm.testing.check_gradients(lambda *x: solutions(gm.linalg, *x), a, b, order=1, tolerance=1e-4)


def test_the_exponential_of_badly_scaled_matrices():
    a = np.array([[[0, 1], [-1e8, -1]], [[1, 1e8], [0, -1]], [[0, 1e30], [0, 0]], [[0, 0], [0, 0]]])
    np.testing.assert_allclose(gm.linalg.expm(a), scipy.linalg.expm(a), 1e-10)


def system(rng, dtype, symmetric):
    a = draw(rng, 6, 6, dtype=dtype)
    return (a @ a.mT.conj() if symmetric else a) + 6 * np.eye(6), draw(rng, 6, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("cg", float), ("cg", complex), ("bicgstab", float), ("gmres", complex)]
)
def test_iterative_solves_and_their_gradients(name, dtype):
    a, b = system(np.random.default_rng(0), dtype, name == "cg")
    options = {"rtol": 1e-12} | ({"restart": 4} if name == "gmres" else {})

    def iterated(a, b):
        scales = abs(gm.linalg.diagonal(a))
        return getattr(gm.linalg, name)(a, b, b, M=lambda x: x / scales, **options)[0]

    def gradient(solve):
        return gm.value_and_grad(lambda *x: gm.sum(abs(solve(*x)) ** 3), (0, 1))

    assert_same(iterated(a, b), np.linalg.solve(a, b), 1e-9)
    for run in modes(gradient(iterated)):
        assert_same(run(a, b), gradient(gm.linalg.solve)(a, b), 1e-9)


def test_an_iteration_that_ends_too_soon():
    a, b = system(np.random.default_rng(0), float, True)
    assert gm.linalg.cg(a, b, maxiter=2)[1] == 2
    assert_same(gm.linalg.cg(a, 0 * b, b), (np.zeros(6), np.array(0)))
    for run in modes(gm.grad(lambda b: gm.sum(gm.linalg.cg(a, b, maxiter=2)[0]))):
        with pytest.raises(ValueError, match="did not converge"):
            run(b)


def test_a_users_own_iteration_to_second_order():
    a, b = system(np.random.default_rng(1), float, False)

    def richardson(matvec, b):
        return gm.while_loop(
            lambda x: gm.linalg.norm(b["x"] - matvec(x)["x"]) > 1e-13,
            lambda x: {"x": x["x"] + (b["x"] - matvec(x)["x"]) / 7},
            b,
        )

    def implicit(p):
        return gm.linear_solve(lambda x: {"x": a @ x["x"] + p * x["x"]}, {"x": p * p}, richardson)[
            "x"
        ]

    def direct(p):
        return gm.linalg.solve(a + p * np.eye(6), p * p)

    wanted = gm.hessian(lambda p: gm.sum(direct(p) ** 2))(b)
    for run in modes(gm.hessian(lambda p: gm.sum(implicit(p) ** 2))):
        assert_same(run(b), wanted, 1e-9)
    assert_same(gm.vmap(implicit)(np.stack([b, b / 2])), gm.vmap(direct)(np.stack([b, b / 2])))


def test_a_method_that_ignores_its_operator_needs_a_transposed_one():
    a, b = system(np.random.default_rng(1), float, False)

    def total(b, **options):
        return gm.sum(
            gm.linear_solve(lambda x: a @ x, b, lambda _, b: gm.linalg.solve(a, b), **options)
        )

    for run in modes(gm.grad(total)):
        with pytest.raises(gm.TraceError, match="transpose_solve"):
            run(b)
    found = gm.grad(total)(b, transpose_solve=lambda _, b: np.linalg.solve(a.T, np.asarray(b)))
    assert_same(found, np.linalg.solve(a.T, np.ones(6)))
