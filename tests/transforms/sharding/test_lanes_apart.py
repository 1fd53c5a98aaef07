"""Under `vmap`, each device loops for its own lanes, unless the loop makes devices meet anyway."""

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm

# The first device's lanes all end at once, and 9 devices leave one without any.
STARTS = np.array([200.0, 150.0, 300.0, 1.5, 40.0, 1.01, 7.0, 90.0])


def grow(rate, x):
    def step(state):
        count, x = state
        return count + 1, gm.cond(x < 10, lambda x: x * x, lambda x: x * rate, x)

    return gm.while_loop(lambda state: state[1] < 100, step, (0, x))


def all_lanes(rate, starts):
    return gm.vmap(lambda x: grow(rate, x))(starts)


@pytest.mark.parametrize("devices", [3, 9])
def test_independent_loops_and_their_gradients_communicate_nothing_on_the_way(devices):
    gradient = gm.grad(lambda *arguments: gm.sum(all_lanes(*arguments)[1]), (0, 1))
    for function in (all_lanes, gradient):
        compiled, arguments = gm.compile(function), (gm.asarray(1.3), split(STARTS, devices))
        assert not [x for x in compiled.explain(*arguments).collectives if x.depth]
        assert_same(compiled(*arguments), function(gm.asarray(1.3), gm.asarray(STARTS)))


def test_a_loop_that_communicates_keeps_the_devices_in_step():
    def function(table, starts):
        def lane(x):
            return gm.while_loop(lambda x: x < 100, lambda x: x + gm.sum(gm.abs(table * x)), x)

        return gm.vmap(lane)(starts)

    table = np.linspace(0, 0.2, 7)
    found = gm.compile(function)(split(table, 3), split(STARTS, 3))
    assert_same(found, function(gm.asarray(table), gm.asarray(STARTS)))


def test_nested_batches():
    function, starts = gm.vmap(lambda row: all_lanes(1.3, row)), STARTS.reshape(2, 4)
    for axis in (0, 1):
        assert_same(gm.compile(function)(split(starts, 2, axis)), function(gm.asarray(starts)))
