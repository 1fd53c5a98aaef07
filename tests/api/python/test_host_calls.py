"""SciPy, random numbers and logging, called as the compiled code runs."""

import logging
import random

import numpy as np
import pytest
import scipy.interpolate
import scipy.linalg
import scipy.sparse.linalg
import scipy.spatial
import scipy.stats
from api.python.agree import agrees, assert_close, compilations, loops

import gradmesh as gm

X = np.cos(np.arange(16.0) ** 2)


def implicit_steps(matrix, x):
    factors = scipy.linalg.lu_factor(np.eye(4) * 3 + x.reshape(4, 4))
    for _ in range(5):
        x = scipy.sparse.linalg.spsolve(matrix, matrix.T @ x + 1)
        x[:4] = scipy.linalg.lu_solve(factors, x[:4])
    spline = scipy.interpolate.CubicSpline(np.arange(16), x)
    return spline.derivative()([0.5, 7.25]), scipy.spatial.distance.pdist(x.reshape(8, 2))


def test_scipys_functions_and_objects():
    matrix = scipy.sparse.diags_array([1.0, 4], offsets=[1, 0], shape=(16, 16), format="csc")
    compiled = gm.compile(implicit_steps)
    for x in (X, 2 * X):
        assert_close(compiled(matrix, x), implicit_steps(matrix, x))
    assert compilations(compiled) == 1


def test_a_tuple_with_further_attributes():
    def fit(y):
        found = scipy.stats.linregress(np.arange(16), y)
        return found[0], found.rvalue, found.intercept_stderr

    agrees(fit, (X,), (X**2,))


def test_what_scipy_cannot_do_there():
    with pytest.raises(gm.TraceError, match="depends on the data"):
        gm.compile(lambda x: scipy.linalg.orth(x.reshape(4, 4)))(np.ones(16))
    with pytest.raises(gm.TraceError, match="derivative"):
        gm.compile(gm.grad(lambda x: scipy.spatial.distance.pdist(x.reshape(8, 2)).sum()))(X)


def samples(x):
    order = np.arange(16)
    for _ in range(40):
        np.random.shuffle(order)
        x = np.random.normal(x[order], 0.1)
        x[np.random.choice(16, p=x * x / (x @ x))] *= random.choice([(0, 0.5), (1, 2.0)])[1]
    return x


def test_draws_take_traced_arguments():
    compiled, found = gm.compile(samples), []
    for function in (compiled, compiled, samples):
        np.random.seed(0), random.seed(0)
        found.append(function(X))
    assert_close(found[:2], found[2:] * 2)
    assert loops(samples, X) == 1


def test_a_generator_that_the_function_seeds_starts_again_at_each_call():
    def walk(x):
        rng = np.random.default_rng(3)
        x = x + rng.random()
        while abs(x).max() < 5:
            x = x + rng.normal(size=16)
        return x

    agrees(walk, (X,), (X,), (-X,))


def test_a_logger_is_called_each_time(caplog):
    def function(x):
        for i in range(16):
            if x[i] > 0.9:
                logging.getLogger("solver").warning("at %d", i)

    gm.compile(function)(X)
    assert caplog.messages == [f"at {i}" for i in np.flatnonzero(X > 0.9)]


def test_labels_become_static_where_python_needs_them():
    def means(x, labels):
        return {int(k): x[labels == k].mean() for k in np.unique(labels)}, np.eye(labels.max())

    first, second = np.arange(16) % 3, np.arange(16) % 4
    assert compilations(agrees(means, (X, first), (-X, first), (X, second))) == 2
