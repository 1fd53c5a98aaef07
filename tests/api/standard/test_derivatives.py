"""Derivatives of linear algebra, Fourier transforms and complex functions, on split batches."""

import numpy as np
import pytest
from api.standard.cases import draw
from helpers import assert_same, split

import gradmesh as gm
from gradmesh import fft, linalg


def positive(x):
    return x @ gm.conj(x.mT) + gm.eye(x.shape[-2])


def squares(*factors):
    """What does not depend on the phases of eigenvectors and singular vectors."""
    return [gm.real(x * gm.conj(x)) for x in factors]


def rebuilt(u, s, vh):
    return *squares(u, vh), s, (u * s[..., None, :] ** 2) @ vh


def tall(x):
    return x[..., :2]


def wide(x):
    return x[..., :2, :]


FUNCTIONS = {
    "cholesky": lambda x: [linalg.cholesky(positive(x), upper=upper) for upper in (False, True)],
    "det": lambda x: (linalg.det(x), *linalg.slogdet(x)),
    "solve": lambda x: (linalg.solve(x, tall(x * x)), linalg.solve(x, x[0, 0]), linalg.inv(x)),
    "eigh": lambda x: (*squares(*linalg.eigh(positive(x))), linalg.eigvalsh(positive(x))),
    "eigh of a triangle": lambda x: squares(*linalg.eigh(x)),
    "eig": lambda x: (*squares(*linalg.eig(x)), linalg.eigvals(x)),
    "qr": lambda x: [linalg.qr(y) for y in (x, tall(x), wide(x))],
    "svd": lambda x: [rebuilt(*linalg.svd(y, full_matrices=False)) for y in (x, tall(x), wide(x))],
    "svdvals": lambda x: (linalg.svdvals(tall(x)), linalg.matrix_norm(x, ord="nuc")),
    "pinv": lambda x: [linalg.pinv(y) for y in (tall(x), wide(x))],
    "norms": lambda x: [linalg.vector_norm(x, axis=1, ord=p) for p in (1, 2, 3, np.inf)],
    "products": lambda x: (linalg.cross(x, x * x), gm.vecdot(x, x[0]), linalg.matrix_power(x, -2)),
    "fft": lambda x: (fft.fft(x, 5), fft.ifft(x, 2, norm="ortho"), fft.fftn(x, norm="forward")),
    "rfft": lambda x: (fft.rfft(x.real), fft.rfft(x.real, 4), fft.ihfft(x.real), fft.rfftn(x.real)),
    "irfft": lambda x: (fft.irfft(x), fft.irfft(x, 5), fft.hfft(x, 3), fft.irfftn(x)),
    "elementwise": lambda x: (
        abs(x),
        gm.sign(x),
        x.imag,
        gm.expm1(x),
        gm.tanh(x),
        2**x,
        gm.atan(x),
    ),
    "reductions": lambda x: (gm.prod(x, 1), gm.var(x, 0), gm.cumulative_prod(x, 2)),
}


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives(name, dtype):
    function, x = FUNCTIONS[name], draw(np.random.default_rng(1), 4, 3, 3, dtype=dtype)
    gm.testing.check_gradients(function, gm.asarray(x))

    def total(x):
        return sum(gm.sum(gm.sin(gm.real(y) + gm.imag(y))) for y in gm.tree.leaves(function(x)))

    both = gm.value_and_grad(total)
    assert_same(gm.compile(both)(split(x, 3)), both(x), 1e-8)


@pytest.mark.parametrize("function", [linalg.inv, linalg.svd, linalg.eigh, linalg.qr, fft.fft])
def test_batches_stay_split(function):
    x = split(draw(np.random.default_rng(0), 4, 3, 3), 3)
    assert not gm.compile(function).explain(x).collectives
    assert all(y.layout == x.layout for y in gm.tree.leaves(function(x)))


def test_the_determinant_of_a_singular_matrix_has_a_derivative():
    assert_same(gm.grad(linalg.det)(np.array([[1.0, 2], [2, 4]])), np.array([[4.0, -2], [-2, 1]]))


def test_a_failed_factorization_raises_in_compiled_code():
    for function in (linalg.inv, linalg.cholesky):
        with pytest.raises(np.linalg.LinAlgError):
            gm.compile(function)(split(np.zeros((4, 2, 2)), 3))
