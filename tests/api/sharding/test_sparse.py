"""`SparseArray`, against SciPy."""

import numpy as np
import pytest
import scipy.sparse
from api.standard.cases import MESHES, draw
from helpers import assert_same, layouts, modes

import gradmesh as gm

ROWS = gm.Layout(["d"], MESHES[0])
BY_ROW = [layout for mesh in MESHES for layout in layouts(1, mesh)]


def matrix(rows, density=0.4):
    return scipy.sparse.random_array((rows, 5), density=density, rng=rows, format="csr")


@pytest.mark.parametrize("layout", BY_ROW, ids=str)
@pytest.mark.parametrize(("rows", "density"), [(7, 0.4), (2, 1), (4, 0)])
def test_products(layout, rows, density):
    a, x = matrix(rows, density), draw(np.random.default_rng(0), 5, 2)
    sparse, dense = gm.relayout(a, layout), gm.relayout(x, layout)
    for run in modes(lambda a, x: (a @ x, a @ x[:, 0], gm.grad(lambda x: gm.sum(a @ x))(x))):
        assert_same(run(sparse, dense), (a @ x, a @ x[:, 0], a.T @ np.ones((rows, 2))))
    assert_same(sparse.to_scipy().toarray(), a.toarray())


def test_padding_does_not_spread_infinities():
    a, x = scipy.sparse.csr_array(np.tril(np.ones((5, 5)))), np.array([1, 1, 1, 1, np.inf])
    for run in modes(lambda a, x: a @ x):
        assert_same(run(gm.relayout(a, ROWS), x), a @ x)


def test_derivatives_with_respect_to_the_entries():
    sparse, x = gm.relayout(matrix(7), ROWS), draw(np.random.default_rng(0), 5, 2)
    gm.testing.check_gradients(lambda a, x: gm.sin(a @ x), sparse, x)


@pytest.mark.parametrize("cuts", [(3, 5), (0, 6)])
def test_pack_and_unpack(cuts):
    a = matrix(7)
    packed = gm.pack([a[: cuts[0]], a[cuts[0] : cuts[1]], a[cuts[1] :]], ROWS)
    assert_same([x.toarray() for x in gm.unpack(packed)], np.array_split(a.toarray(), 3))
    assert_same(gm.relayout(packed, BY_ROW[-1]).to_scipy().toarray(), a.toarray())


def test_misuse():
    a, dense = matrix(5), np.ones((5, 5))
    sparse = gm.relayout(a, ROWS)
    for mix in (gm.add, np.add, gm.matmul, lambda a, x: gm.asarray(x) @ a, lambda a, x: a * x):
        with pytest.raises(TypeError):
            mix(sparse, dense)
    with pytest.raises(gm.LayoutError, match="rows only"):
        gm.relayout(a, gm.Layout([None, "d"], ROWS.mesh))
    with pytest.raises(ValueError, match="5 rows"):
        sparse @ dense[:4]
    with pytest.raises((TypeError, gm.LayoutError), match="sparse"):
        gm.pack([a, dense, a], ROWS)
