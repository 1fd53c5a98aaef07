"""Solves, special functions, draws and sparse matrices on XLA agree with eager NumPy and SciPy."""

import numpy as np
import pytest
import scipy.sparse
from backends.xla.meshes import mesh, split
from helpers import assert_same

import gradmesh as gm

RNG = np.random.default_rng(0)


def test_special_functions_and_draws():
    names = "gammaln gamma psi erfc erfinv ndtri log_ndtr j1 y0 i0e k1"

    def values(x):
        key = gm.random.key(0)
        return [
            *(
                getattr(gm.special, name)(x * 0.05 if "inv" in name else x)
                for name in names.split()
            ),
            gm.special.polygamma(2, x),
            gm.special.jv(1.5, x),
            gm.random.poisson(key, 3 * abs(x)),
            gm.jvp(lambda a: gm.random.gamma(key, a), [abs(x)], [x]),
        ]

    x = RNG.uniform(-9, 19, 50)
    assert_same(gm.compile(values)(split(x, 1)), values(gm.asarray(x)), 1e-10)


def test_solves_and_their_failures():
    a, b = RNG.normal(size=(3, 9, 9)), RNG.normal(size=9)

    def loss(a):
        return gm.sum(gm.linalg.solve(a, b) ** 2)

    assert_same(gm.compile(gm.grad(loss))(split(a, 1)), gm.grad(loss)(a), 1e-8)
    a[2] = 0
    with pytest.raises(np.linalg.LinAlgError, match=r"matrix \[2\]"):
        gm.linalg.inv(split(a, 2)).tolist()
    assert_same(*(gm.linalg.inv(x, on_failure="nan") for x in (split(a, 1), a)), 1e-9)


def test_sparse_matrices():
    a, x = scipy.sparse.random_array((7, 5), density=0.4, rng=0), RNG.normal(size=(5, 2))

    def loss(a, x):
        return gm.sum(gm.sin(a.T @ (a @ x))) + a.trace()

    gradient = gm.grad(loss, (0, 1))
    found = gm.compile(gradient)(gm.relayout(a, gm.Layout(["d"], mesh(d=3))), x)
    wanted = gradient(gm.SparseArray(a), x)
    assert_same([found[0].data, found[1]], [wanted[0].data, wanted[1]])
