"""Results have the order of axes that NumPy's have, so that the same reshapes are views."""

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

VALUES = np.arange(60.0).reshape(5, 4, 3)
ARRANGEMENTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x.transpose(1, 0, 2),
    lambda x: x[:, :2],
    lambda x: x[::-1, ::-1, ::-1],
    lambda x: x.T * 2,
    lambda x: x[:, [0, 2]],
]


def marked(x):
    """Which reshapes are views shows in what is added to `x`."""
    x.reshape(-1)[0] += 100
    x.T.reshape(-1)[0] += 1000
    x.reshape(-1, x.shape[-1])[0, 0] += 10_000
    x.ravel()[0] += 100_000
    return x


@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_arguments_captures_and_results(arrange):
    expected = marked(arrange(VALUES.copy()))
    plain, padded = gm.compile(marked), gm.compile(marked, dynamic={"x": (0, 1)})
    for make in (np.array, gm.asarray):
        for run in (plain, padded, lambda x: gm.compile(lambda: marked(x))()):
            run(x := arrange(make(VALUES)))
            assert_same(x, expected)
    result = gm.compile(lambda x: arrange(x) + 0)(VALUES)
    assert_same(marked(result), marked(arrange(VALUES) + 0))


def test_a_capture_that_changes_its_order_is_traced_again():
    state = {}
    run = gm.compile(lambda: marked(state["x"]))
    for order in "CFC":
        state["x"] = gm.asarray(VALUES.copy(order))
        assert_same(run(), marked(VALUES.copy(order)))


def test_loops_and_branches_keep_the_order():
    def function(x, count):
        y = x.T * 2
        for _ in range(count):
            y = y + 1 if y[0, 0, 0] > 1 else y + 3
        return marked(y)

    assert_same(gm.compile(function)(VALUES, 3), function(VALUES, 3))


def test_transformations_give_copies_in_the_same_order():
    host = np.asfortranarray(VALUES)
    assert_same(gm.vjp(marked, host)[0], marked(host.copy("K")))
    assert_same(gm.vmap(marked, in_axes=1)(host)[1], marked(host[:, 1].copy("K")))


def test_dynamic_lengths_of_a_transpose_share_a_program():
    run = gm.compile(marked, dynamic={"x": 0})
    for length in (5, 6, 7):
        host = np.ones((3, length))
        assert_same(run(gm.asarray(host).T), marked(host.T))
    assert run._cache.misses == 1


def test_an_index_array_with_no_axes_selects_a_copy():
    def function(x, boxed):
        x[boxed][0] = -1
        x[np.array(2), ...][0] = -2
        x[boxed + 2][0] = -3
        x[boxed] += 1

    function(expected := VALUES.copy(), np.array(1))
    for run in modes(function):
        for boxed in (np.array(1), gm.asarray(1)):
            run(x := split(VALUES, 3), boxed)
            assert_same(x, expected)
