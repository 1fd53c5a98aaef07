"""NumPy's own functions, called on gradmesh's arrays."""

import pickle

import numpy as np
import pytest
from einops import array_api as einops

import gradmesh as gm
from gradmesh.api import dispatch

HOST = np.array([[3.0, -1.0, 2.0], [-4.0, 0.5, 6.0]])


def test_functions_and_their_methods_are_found():
    assert dispatch.lookup(np.zeros) is gm.zeros
    assert dispatch.lookup(np.add.outer) == gm.add.outer
    assert dispatch.lookup(np.savetxt) is None
    assert dispatch.lookup([]) is None


def test_numpys_functions_compile_and_differentiate():
    slope = gm.compile(gm.grad(lambda x: np.sum(np.cumsum(np.where(x > 0, x, 0), axis=1))))
    assert slope(HOST).tolist() == [[3, 0, 1], [0, 2, 1]]


def test_a_missing_function_runs_in_numpy_or_is_named():
    assert np.array2string(gm.asarray(HOST)) == np.array2string(HOST)
    with pytest.raises(gm.TraceError, match=r"numpy\.array2string"):
        gm.compile(np.array2string)(gm.asarray(HOST))


def test_options_that_gradmesh_lacks_run_in_numpy_or_are_named():
    x = gm.asarray(HOST)
    assert np.where(x > 0, "yes", "no").tolist() == np.where(HOST > 0, "yes", "no").tolist()
    np.negative.at(x, ([0, 0, 1], [0, 0, 2]))
    assert x.tolist() == [[3, -1, 2], [-4, 0.5, -6]]
    with pytest.raises(gm.TraceError, match=r"divide\.reduce"):
        gm.compile(np.divide.reduce)(x)


def test_numpy_gives_a_python_number_a_dtype():
    def scaled(x, number):
        return x * np.sqrt(number)

    narrow = HOST.astype(np.float32)
    assert gm.compile(scaled)(narrow, 2.0).dtype == scaled(narrow, 2.0).dtype == np.float64


def test_numpys_generators_leave_an_array_alone():
    x = gm.arange(9)
    assert sorted(np.random.default_rng(0).permutation(x)) == x.tolist() == list(range(9))


def test_elements_are_keys():
    labels = gm.asarray([2, 0, 2])
    assert dict(zip(*np.unique(labels, return_counts=True), strict=True)) == {0: 1, 2: 2}
    with pytest.raises(TypeError, match="unhashable"):
        hash(labels)
    with pytest.raises(gm.TraceError, match="derivative"):
        gm.grad(lambda x: {x: x}[x])(1.0)


def test_dtype_names_serve_as_dtypes_and_as_types():
    x = gm.ones(2, gm.float32)
    assert {gm.float32: "found"}[x.dtype] and gm.float32.itemsize == 4
    assert issubclass(x.dtype.type, gm.float32) and isinstance(x[0], gm.float32)
    assert pickle.loads(pickle.dumps(gm.bfloat16)) is gm.bfloat16
    assert gm.compile(gm.int8)(x).dtype == np.int8
    gm.testing.assert_equal({"x": x}, {"x": np.ones(2)})


def test_einops():
    def pooled(x):
        return einops.reduce(einops.rearrange(x, "a b -> b a"), "b (c 2) -> c b", "max")

    assert gm.compile(pooled)(HOST).tolist() == [[3, 0.5, 6]]
    assert gm.grad(lambda x: pooled(x).sum())(HOST).tolist() == [[1, 0, 0], [0, 1, 1]]


def test_shuffling_keeps_every_row_and_is_never_frozen():
    host = np.arange(40).reshape(20, 2)
    x, shuffle = gm.asarray(host), gm.compile(lambda x: gm.random.shuffle(x))
    np.random.seed(0)
    gm.random.shuffle(x), shuffle(x), shuffle(x)
    np.random.seed(0)
    for _ in range(3):
        np.random.shuffle(host)
    assert x.tolist() == host.tolist()


def test_functions_that_numpy_calls_may_branch():
    def ramp(x):
        return x if x > 0 else -0.5 * x

    for module in (np, gm):
        found = gm.compile(lambda x: module.vectorize(ramp)(x))(HOST)
        assert found.tolist() == np.vectorize(ramp)(HOST).tolist()
        rows = gm.compile(lambda x: module.apply_along_axis(lambda row: ramp(row[0]), 1, x))(HOST)
        assert rows.tolist() == [3, 2]


def test_no_result_shares_memory_with_a_numpy_argument():
    edges = np.array([-5.0, 0, 9])
    _, found, _ = np.histogram2d(*gm.asarray(HOST), [edges, edges])
    edges[0] = 1
    assert found.tolist() == [-5, 0, 9]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_composed_elementary_functions_are_accurate(dtype):
    x = np.random.default_rng(0).uniform(-120, 120, 4000).astype(dtype)
    whole = np.arange(200, dtype=dtype)
    for function, given in (np.exp2, x), (np.cbrt, np.exp2(x)), (np.sinc, x / 200):
        np.testing.assert_array_max_ulp(np.asarray(gm.compile(function)(given)), function(given), 4)
    assert gm.compile(np.cbrt)(whole**3).tolist() == whole.tolist()
    assert gm.compile(np.exp2)(whole - 140).tolist() == np.exp2(whole - 140).tolist()
