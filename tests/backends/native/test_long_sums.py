"""Long float32 sums and products are as accurate as NumPy's."""

import numpy as np
import pytest
from helpers import modes, split

import gradmesh as gm
from gradmesh.backends.native import codegen

FORMS = {
    "gram": lambda x: x.T @ x,
    "vector by matrix": lambda x: x[:, 0] @ x,
    "matrix by vector": lambda x: x.T @ x[:, 0],
    "vectors": lambda x: x[:, 0] @ x[:, 1],
    "batch": lambda x: x.reshape(2, -1, x.shape[1]).mT @ x.reshape(2, -1, x.shape[1]),
    "columns": lambda x: x.sum(axis=0),
    "all": lambda x: x.sum(),
}


@pytest.mark.parametrize("shape", [(4_000_002, 2), (200_002, 37), (20_482, 70), (1030, 90)])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_random_terms(form, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    true = form(x.astype(np.float64))
    for given in (x, split(x, 3)):
        np.testing.assert_allclose(gm.compile(form)(given), true, rtol=3e-6)


def test_a_total_grows_beyond_the_precision_of_its_terms():
    ones = gm.ones((20_000_000, 2), gm.float32) + 0
    for name in ("gram", "vector by matrix", "vectors", "columns"):
        assert np.unique(gm.compile(FORMS[name])(ones)).tolist() == [20_000_000]


def test_complex_columns():
    x = np.full((100_000, 20), 0.1 + 0.3j, np.complex64)
    for f in modes(lambda x: gm.sum(x, axis=0)):
        np.testing.assert_allclose(f(x), 10_000 + 30_000j, rtol=2e-5)


def test_the_bits_of_a_long_product_do_not_depend_on_its_blocking(monkeypatch):
    rng, found = np.random.default_rng(1), set()
    a, b = rng.random((50, 3001), np.float32), rng.random((3001, 150), np.float32)
    for cores in (1, 3, 8):
        monkeypatch.setattr(codegen, "core_count", lambda: cores)
        found.add(np.asarray(gm.compile(gm.matmul)(a, b)[:, :7]).tobytes())
    found.add(np.asarray(gm.compile(lambda a, b: a @ b[:, :7])(a, b)).tobytes())
    assert len(found) == 1
