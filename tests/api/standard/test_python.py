"""Arrays among Python's own numbers and functions."""

import math

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

VALUES = np.arange(12.0).reshape(4, 3)


def test_builtins():
    x = split(VALUES, 3)
    assert (str(x), f"{x.sum()}", f"{x.mean():.2f}") == (str(VALUES), "66.0", "5.50")
    assert (round(x.mean()), round(x.mean() / 3, 2)) == (6, 1.83)
    assert 7 in x and 7.5 not in x
    assert_same([divmod(x, 5), divmod(5, x + 1)], [divmod(VALUES, 5), divmod(5, VALUES + 1)])


def test_integers_do_not_wrap_into_a_narrow_dtype():
    x = split(np.arange(5, dtype=np.uint8), 3)
    for add in modes(lambda x, n: x + n):
        assert add(x, 251).tolist() == [251, 252, 253, 254, 255]
        for number in (256, -1):
            with pytest.raises((OverflowError, ValueError), match="out of bounds for uint8"):
                add(x, number)
    for run in modes(lambda x, low, high: (gm.clip(x, low, high), x < high)):
        assert_same(run(x, -1, 257), (x, np.ones(5, bool)))


def test_a_traced_array_knows_its_layout():
    def like(x, y):
        return gm.relayout(y, (2 * x).layout), gm.zeros(3, device=x.device)

    x = split(VALUES, 3)
    for run in modes(like):
        assert [y.layout for y in run(x, VALUES)] == [x.layout, gm.Layout([], x.device)]


def test_errors_give_the_way_out():
    counting = gm.compile(lambda n: gm.arange(n[0]))
    assert [counting(np.array([n])).tolist() for n in (3, 2)] == [[0, 1, 2], [0, 1]]
    with pytest.raises(gm.TraceError, match="static="):
        gm.compile(lambda n: gm.arange(n[0]))(gm.asarray([3]))
    for nested in ({"w": VALUES}, (VALUES, VALUES[0])):
        with pytest.raises(TypeError, match=r"tree\.map"):
            gm.relayout(nested, split(VALUES, 3).layout)
    with pytest.raises(gm.TraceError):
        gm.grad(math.sin)(1.0)
