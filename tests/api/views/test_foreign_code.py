"""Outside code that assumes NumPy's memory."""

import operator
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, modes, split
from numpy.lib.stride_tricks import as_strided
from scipy import ndimage

import gradmesh as gm

VALUES = np.arange(28.0).reshape(7, 4)
PLACES = [gm.asarray, lambda x: split(x, 3)]


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("place", PLACES)
def test_numpys_shuffle_gives_numpys_order(generator, place):
    def shuffled(x):
        rng = generator(3)
        for part in (x, x[1:], x.T, x[:, 0], x):
            rng.shuffle(part)
        return x

    expected = shuffled(VALUES.copy())
    assert_same(shuffled(place(VALUES)), expected)
    weighted = gm.grad(lambda x: gm.sum(shuffled(x) * VALUES))(place(VALUES))
    assert_same(weighted.reshape(-1), np.argsort(expected, axis=None).astype(float))


def test_swaps_in_python_repeat_a_row_as_in_numpy():
    def swapped(x):
        x[0], x[len(x) - 1] = x[len(x) - 1], x[0]
        for i, j in [(1, 2), (2, 1)]:
            operator.setitem(x, i, x[j])
        random.Random(0).shuffle(x)
        return x

    assert_same(swapped(gm.asarray(VALUES)), swapped(VALUES.copy()))


@pytest.mark.parametrize("place", PLACES)
def test_ndimage_writes_to_its_output(place):
    def filtered(x, y):
        before = y.copy()
        ndimage.zoom(x[:3], 1, output=y[4:])
        between = y.copy()
        ndimage.gaussian_filter(y, 1, output=y)
        ndimage.shift(x.T, 0.5, output=x.T)
        return x, y, before, between

    assert_same(filtered(place(VALUES), place(-VALUES)), filtered(VALUES.copy(), -VALUES))


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.T * 2, lambda x: x[1:, 1::2]])
def test_as_strided_follows_the_strides_that_an_array_reports(arrange):
    def windows(x):
        x = arrange(x)
        return as_strided(x, (len(x) - 1, 2, x.shape[1]), (x.strides[0], *x.strides))

    for run in modes(windows):
        assert_same(run(split(VALUES, 3)), windows(VALUES))
    with pytest.raises(ValueError, match="own elements"):
        gm.lib.stride_tricks.as_strided(gm.asarray(VALUES)[:, :2], (3,), (8,)).tolist()


def test_threads_fill_their_own_outputs():
    images = np.random.default_rng(0).random((8, 200, 200))
    filtered = gm.zeros(images.shape)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x, y: ndimage.median_filter(x, 3, output=y), images, filtered))
    assert_same(filtered, ndimage.median_filter(images, (1, 3, 3)))


def test_a_later_write_to_that_output_raises():
    y = gm.zeros((7, 4))
    result = ndimage.zoom(VALUES, 1, output=y)
    assert_same(y, VALUES)
    with pytest.raises(ValueError, match="read-only"):
        result[0] = 1
    with pytest.raises(ValueError, match="read-only"):
        ndimage.zoom(VALUES, 1, output=gm.broadcast_to(y[0], (7, 4)))
