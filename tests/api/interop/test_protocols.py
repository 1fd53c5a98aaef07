"""DLPack, and NumPy's protocols."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

VALUES = np.arange(20.0).reshape(5, 4)


@pytest.mark.parametrize("dtype", "? i1 u2 i8 f2 f4 f8 c16".split())  # noqa: SIM905
def test_dlpack_with_numpy(dtype):
    for host in (VALUES.astype(dtype)[::-1].T, np.ones((0, 3), dtype)):
        assert_same(np.from_dlpack(split(host, 3)[:, ::2]), host[:, ::2])
        assert_same(gm.from_dlpack(host), host)


@pytest.mark.parametrize("dtype", [gm.float32, gm.bfloat16, gm.int32, gm.bool], ids=str)
def test_dlpack_with_jax(dtype):
    host = VALUES.astype(dtype)
    assert_same(np.asarray(jnp.from_dlpack(split(host, 3))), host)
    assert_same(gm.from_dlpack(jnp.asarray(host)), host)


def test_dlpack_without_a_copy_is_read_only():
    x = split(VALUES, 3)
    view = np.from_dlpack(x, copy=False)
    assert np.shares_memory(view, np.asarray(x)) and not view.flags.writeable
    # Before version 1, DLPack could not say so.
    with pytest.raises(BufferError):
        x.__dlpack__(copy=False)
    with pytest.raises(BufferError):
        gm.from_dlpack(VALUES, copy=False)


def test_universal_functions_stay_sharded_and_differentiate():
    def function(x):
        return np.maximum(np.arctan(VALUES * x), np.float64(1) / np.exp(x)) @ VALUES.T

    x = split(VALUES / 9, 3)
    for run in modes(function):
        assert run(x).layout == x.layout
        assert_same(run(x), function(VALUES / 9))
    gm.testing.check_gradients(function, x)


def test_numpy_functions_take_arrays():
    def results(x):
        methods = np.sum(x, axis=0), np.mean(x), np.std(x, ddof=1), np.argmax(x), np.clip(x, 2, 9)
        moved = np.transpose(x), np.reshape(x, (2, 10)), np.squeeze(x), np.take(x, [1, 2], axis=1)
        hosted = np.median(x), np.cumsum(x), np.add.reduce(x), np.cbrt(x), np.concatenate([x, x])
        return *methods, *moved, *hosted, np.argsort(x), np.round(x), np.max(x, 1), np.all(x)

    assert_same(results(split(VALUES, 3)), results(VALUES))
    host = VALUES.copy()
    host += split(VALUES, 3)
    assert_same(host, 2 * VALUES)


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, np.array2string])
def test_no_derivative_is_dropped_silently(export):
    def function(x):
        return gm.sum(x * export(x))

    with pytest.raises(gm.TraceError):
        gm.grad(function)(VALUES)
    if export is np.asarray:
        assert_same(gm.compile(gm.grad(function))(VALUES), 2 * VALUES)
    else:
        with pytest.raises(gm.TraceError):
            gm.compile(function)(VALUES)
