"""`check_finite` names the line of the first NaN or infinity."""

import inspect

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm


def line_of(function, marker):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if marker in line)}"


def logarithm(x):
    y = x - 2
    z = gm.log(y)
    return gm.sum(z * 2)


def overflow(x):
    def step(state):
        return state[0] + 1, state[1] * 1e200

    return gm.while_loop(lambda state: state[0] < 5, step, (0, x))[1]


def root(x):
    y = gm.sqrt(x)
    return gm.sum(y + 1)


@pytest.mark.parametrize("place", [gm.asarray, lambda x: split(x, 3)])
@pytest.mark.parametrize(
    ("function", "run", "marker"),
    [
        (logarithm, logarithm, "gm.log"),
        (overflow, overflow, "1e200"),
        (root, gm.grad(root), "sqrt"),
    ],
)
def test_it_names_the_line(function, run, marker, place):
    x = place(np.array([4.0, 3.0, 5.0, 0.0]))
    for call in modes(run):
        before = call(x)
        with pytest.raises(FloatingPointError) as raised, gm.check_finite():
            call(x)
        assert line_of(function, marker) in str(raised.value)
        assert_same(call(x), before)


def test_a_scope_inside_a_compiled_gradient_covers_only_its_own_lines():
    def function(x, y):
        with gm.check_finite():
            inner = gm.sqrt(x)
        return inner + gm.sqrt(y)

    gradient = gm.compile(gm.grad(function, (0, 1)))
    assert [float(x) for x in gradient(4.0, 0.0)] == [0.25, np.inf]
    with pytest.raises(FloatingPointError, match=line_of(function, "inner =")):
        gradient(0.0, 4.0)


def test_masks_pass_and_values_are_unchanged():
    def loss(x):
        scores = gm.where(gm.arange(4) < 3, x.astype(gm.bfloat16), -gm.inf)
        return gm.nn.cross_entropy(scores, np.array([0, 2]))

    x = gm.asarray(np.arange(8.0).reshape(2, 4))
    for call in modes(gm.value_and_grad(loss)):
        with gm.check_finite():
            checked = call(x)
        assert_same(checked, call(x))


def test_nan_from_outside_raises_where_it_is_first_used():
    for call in modes(lambda x: x + 1):
        with pytest.raises(FloatingPointError, match="add"), gm.check_finite():
            call(gm.asarray([1.0, np.nan]))
