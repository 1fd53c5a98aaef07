"""Derivatives that are easily dropped, or that the chain rule alone would turn into NaN."""

import cmath
import math

import numpy as np
import pytest
import scipy.sparse
from helpers import modes, split

import gradmesh as gm


def through_buffer(x):
    buffer = np.zeros(2)
    buffer[0] = 2 * x
    return x * buffer[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * math.sin(x),
        lambda x: x * np.float64(x),
        lambda x: x * cmath.exp(x).real,
        lambda x: x * np.array([x, x])[0],
        through_buffer,
        gm.checkpoint(lambda x: x * float(x * 2)),
        lambda x: gm.checkpoint(lambda y: y * float(x * 2))(gm.ones(())),
        lambda x: gm.grad(lambda y: y * float(x))(1.0),
    ],
)
def test_a_conversion_does_not_drop_a_derivative(function):
    for derivative in (gm.grad(function), lambda x: gm.jvp(function, [x], [1.0])):
        with pytest.raises(gm.TraceError):
            derivative(1.0)
    slope = (float(function(1.0 + 1e-6)) - float(function(1.0 - 1e-6))) / 2e-6
    assert float(gm.compile(gm.grad(function))(1.0)) == pytest.approx(slope)


def test_what_may_drop_a_derivative():
    kept = []

    def f(x):
        kept.extend([x * 2, f"{x:.1f}", "%.1f" % x])  # noqa: UP031
        stopped = gm.stop_gradient(x) + 0
        numbers = [x.item(), x.tolist(), float(stopped), np.asarray(stopped), int(x), float(x > 0)]
        return x * sum(numbers)

    assert float(gm.grad(f)(3.0)) == 16
    assert [float(kept[0]), *kept[1:]] == [6, "3.0", "3.0"]


def test_a_function_with_its_own_rule_may_use_numbers():
    sine = gm.custom_jvp(lambda x: gm.asarray(math.sin(x)))
    sine.defjvp(lambda x, t: (sine(*x), gm.cos(*x) * t[0]))
    assert float(gm.grad(sine)(1.0)) == pytest.approx(math.cos(1))


LENGTHS = {
    "norm": gm.linalg.norm,
    "its square": lambda x: gm.linalg.norm(x) ** 2,
    "3-norm": lambda x: gm.linalg.vector_norm(x, ord=3),
    "complex": lambda x: gm.linalg.norm(x * 1j),
    "Frobenius": lambda x: gm.linalg.matrix_norm(x.reshape(2, 3)),
    "std": lambda x: gm.std(x + 2),
    "root of a sum": lambda x: gm.sqrt(gm.sum(x**2)),
    "root of a mean": lambda x: gm.mean((x - 0) * (x - 0)) ** 0.5,
    "root of a dot": lambda x: gm.sqrt(x @ x),
    "by component": lambda x: np.sqrt(x[0] ** 2 + 2 * x[1] ** 2),
}


@pytest.mark.parametrize("length", LENGTHS.values(), ids=LENGTHS)
def test_a_length_is_flat_at_the_origin(length):
    for x in (gm.zeros(6), split(np.zeros(6), 3)):
        for gradient in modes(gm.grad(length)):
            assert gradient(x).tolist() == [0] * 6
        assert float(gm.jvp(length, [x], [np.ones(6)])[1]) == 0
    gm.testing.check_gradients(length, np.arange(1.0, 7))


@pytest.mark.parametrize(
    "length", [gm.linalg.vector_norm, lambda d, axis: gm.sqrt(gm.sum(d**2, axis))]
)
def test_pairwise_distances(length):
    x = np.array([[0.0, 0], [6, 8]])
    for gradient in modes(gm.grad(lambda x: gm.sum(length(x[:, None] - x, -1)))):
        np.testing.assert_allclose(gradient(x), [[-1.2, -1.6], [1.2, 1.6]])


def test_a_root_of_anything_else_stays_steep():
    assert float(gm.grad(lambda x: gm.sqrt(x * x + x))(0.0)) != 0


def test_logsumexp_of_nothing_but_impossibilities():
    def f(x):
        return gm.logsumexp(gm.stack([gm.logsumexp(x + np.full(3, -np.inf)), 3 * x]))

    assert [float(g(1.0)) for g in modes(gm.grad(f))] == [3, 3]
    assert float(gm.jvp(f, [1.0], [1.0])[1]) == 3


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (gm.grad(lambda x: gm.logaddexp(x, 0)), math.exp(-42)),
        (gm.sigmoid, math.exp(-42)),
        (gm.tanh, 4 * math.exp(-84)),
    ],
)
def test_slopes_keep_their_digits_in_the_tails(function, slope):
    for gradient in modes(gm.grad(function)):
        for x in (42.0, -42.0):
            assert float(gradient(x)) == pytest.approx(slope, rel=1e-13, abs=0)


def test_the_curvature_of_logaddexp_in_float32():
    curvature = gm.grad(gm.grad(lambda x: gm.logaddexp(x, 0)))
    found = [float(curvature(np.float32(x))) for x in (42, 0, -42)]
    np.testing.assert_allclose(found, [math.exp(-42), 0.25, math.exp(-42)], rtol=1e-6)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_sparse_matrix_has_a_gradient_with_its_own_pattern(devices):
    host = scipy.sparse.random_array((7, 5), density=0.4, rng=0, format="csr")
    matrix, x = split(host, devices), np.arange(1.0, 6)

    def total(given):
        return gm.sum(given["A"] @ x)

    for gradient in (*modes(gm.grad(total)), lambda given: gm.vjp(total, given)[1](1.0)[0]):
        found = gradient({"A": matrix, "b": x})["A"].to_scipy()
        np.testing.assert_array_equal(found.toarray(), (host.toarray() != 0) * x)
