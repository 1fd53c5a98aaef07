"""`SparseArray`, against SciPy."""

import numpy as np
import pytest
import scipy.sparse
from api.standard.cases import MESHES, draw
from helpers import TESTS, assert_same, layouts, modes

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


def operations(a, b, x):
    """`a` is 7 by 5, `b` is 5 by 5, and `x` is dense and like `a`."""
    return [
        a.T @ x,
        x[:, 0] @ a,
        x @ b.T,
        x.sum() * a / 4 - a,
        a * x[:, :1] + a * x[0] + x * a,
        b + b.T,
        b * b.T,
        a.T @ a @ b,
        x - abs(a) ** 2,
        a.T / x[:, 0],
        *(a.sum(axis) for axis in (None, 0, 1)),
        *(a.T.diagonal(k) for k in (0, 3, -9)),
    ]


def dense(results):
    return [x.toarray() if hasattr(x, "toarray") else x for x in results]


@pytest.mark.parametrize("layout", [None, ROWS, BY_ROW[-1]], ids=str)
def test_arithmetic_as_in_scipy(layout, run_by_numpy):
    a, b, x = matrix(7), matrix(5), draw(np.random.default_rng(0), 7, 5)
    given = [gm.relayout(own, layout) if layout else gm.SparseArray(own) for own in (a, b)]
    for run in modes(lambda *own: dense(operations(*own)))[: 1 if layout is BY_ROW[-1] else 2]:
        assert_same(run(*given, gm.asarray(x)), dense(operations(a, b, x)))
    assert not run_by_numpy


@pytest.mark.parametrize("dtype", [np.float32, complex, np.int32])
def test_dtypes_and_wide_operands(dtype):
    a, x = (matrix(7) * 9).astype(dtype), draw(np.random.default_rng(0), 5, 71, dtype=dtype)
    for run in modes(lambda a, x: (a @ x, a.T @ (a @ x))):
        assert_same(run(gm.SparseArray(a), x), (a @ x, a.T @ (a @ x)), 1e-4)


def test_padding_does_not_reach_gradients():
    a = gm.relayout(matrix(7), ROWS)
    gm.testing.check_gradients(lambda s, x: ((s * a / x) ** 0.5).sum(), 2.0, np.arange(1.0, 6))


def test_assembly_from_traced_values():
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(6, size=(2, 40))
    values, x = draw(rng, 40), draw(rng, 6)

    def loss(make, values, x):
        a = make(values)
        return gm.sum(gm.sin(x @ a) * (a @ x))

    def sparse(values):
        return gm.SparseArray((values, (rows, columns)), (6, 6), ROWS)

    def whole(values):
        return gm.add_at(gm.zeros((6, 6)), (rows, columns), values)

    wanted = gm.value_and_grad(lambda *own: loss(whole, *own), (0, 1))(values, x)
    for run in modes(gm.value_and_grad(lambda *own: loss(sparse, *own), (0, 1))):
        assert_same(run(values, x), wanted)
    assert_same(
        *(gm.vmap(lambda v: make(v) @ x)(np.stack([values] * 2)) for make in (sparse, whole))
    )
    with pytest.raises(IndexError, match="index 5"):
        gm.SparseArray((values, (rows, columns)), (5, 6))


def test_a_step_along_a_gradient():
    a, x = matrix(7), draw(np.random.default_rng(0), 5)
    sparse, wanted = gm.relayout(a, ROWS), a.toarray() - 0.1 * x * (a.toarray() != 0)

    def step(a):
        gradient = gm.grad(lambda a: gm.sum(a @ x))(a)
        return a - 0.1 * gradient, gm.tree.map(lambda own, g: own - 0.1 * g, a, gradient)

    for run in modes(step):
        assert_same(dense(run(sparse)), [wanted] * 2)
    # Whatever arithmetic leaves in the padding is never read.
    ones = gm.tree.map(lambda own: own / own, sparse)
    assert_same([ones.sum(), ones.T @ np.ones(7)], [float(a.nnz), (a != 0).sum(0) * 1.0])
    with pytest.raises(ValueError):
        gm.tree.map(gm.add, sparse, gm.relayout(matrix(7, 0.5), ROWS))
    assert_same(sparse.with_data(2 * sparse.data).toarray(), 2 * a.toarray())


def test_scaling_and_writes_to_data_reach_other_names():
    def change(a):
        other = a.T
        a *= 2
        a /= 4
        a.data[::2] = 7
        a.data **= 2
        a.data = a.data - 1
        return other @ np.arange(7.0)

    for run in modes(change):
        a = scipy.sparse.csr_array(matrix(7))
        a.sum_duplicates()
        sparse = gm.relayout(a, ROWS)
        found = run(sparse)
        change(a)
        assert_same([found, sparse.toarray()], [a.T @ np.arange(7.0), a.toarray()])


def test_a_checkpoint_holds_the_pattern(tmp_path):
    a, like = matrix(7), gm.relayout(matrix(7)[:, ::-1], ROWS)
    gm.save(tmp_path / "saved", {"a": gm.relayout(a, ROWS)})
    assert_same(gm.load(tmp_path / "saved", like={"a": like})["a"].toarray(), a.toarray())


def test_a_checkpoint_of_version_1_still_opens():
    """The first release wrote it."""
    dense = np.arange(35.0).reshape(7, 5)
    dense[(dense % 3 != 0) | (dense // 5 == 4)] = 0
    layouts = {"split": ROWS, "replicated": gm.Layout([], gm.Mesh({"d": 2}))}
    other = scipy.sparse.csr_array(-dense[:, ::-1])
    like = {name: gm.relayout(other, layout) for name, layout in layouts.items()}
    like["replicated"] = like["replicated"].astype(np.float32)
    loaded = gm.load(TESTS / "storage" / "sparse-v1", like=like)
    assert_same(loaded["split"] @ np.arange(5.0), dense @ np.arange(5.0))
    assert_same(loaded["split"].toarray(), dense)
    assert_same(loaded["replicated"].toarray(), dense.astype(np.float32))


def test_a_solve_with_an_assembled_matrix():
    chain = np.arange(8)
    rows, columns = (
        np.r_[chain, chain + 1, chain, chain + 1, 0],
        np.r_[chain, chain + 1, chain + 1, chain, 0],
    )

    def stretch(springs):
        values = gm.concat([springs, springs, -springs, -springs, gm.ones(1)])
        stiffness = gm.SparseArray((values, (rows, columns)), layout=ROWS)
        return gm.linalg.cg(stiffness, np.eye(9)[-1], rtol=1e-13)[0][-1]

    springs = np.linspace(1, 2, 8)
    for run in modes(gm.grad(stretch)):
        assert_same(run(springs), -1 / springs**2, 1e-9)


def test_misuse():
    a, dense = matrix(5), np.ones((5, 5))
    sparse = gm.relayout(a, ROWS)
    for mix in (gm.add, np.add, gm.matmul, lambda a, x: a[0]):
        with pytest.raises(TypeError):
            mix(sparse, dense)
    with pytest.raises(gm.LayoutError, match="rows only"):
        gm.relayout(a, gm.Layout([None, "d"], ROWS.mesh))
    with pytest.raises(ValueError, match="5 rows"):
        sparse @ dense[:4]
    with pytest.raises((TypeError, gm.LayoutError), match="sparse"):
        gm.pack([a, dense, a], ROWS)
