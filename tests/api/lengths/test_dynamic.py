"""`compile(dynamic=)`."""

import numpy as np
import pytest
from backends.xla import meshes as xla
from helpers import assert_same, passes_in_job, split

import gradmesh as gm

RNG = np.random.default_rng(0)
W = RNG.normal(size=(7, 4))


def attend(w, tokens, scale):
    x = w[tokens] * scale[..., None]
    positions = gm.arange(tokens.shape[1])
    scores = gm.where(positions <= positions[:, None], x @ x.mT, -gm.inf)
    mixed = gm.softmax(scores) @ (x / gm.std(x, axis=-1, keepdims=True))
    return gm.mean(mixed[:, 1:] ** 2) + mixed[:, -1].sum() / len(tokens[0]), mixed.reshape(-1, 4)


def check_lengths(lengths, place):
    function = gm.value_and_grad(attend, has_aux=True)
    compiled = gm.compile(
        lambda w, tokens, scale: function(w, tokens, scale), dynamic={"tokens": 1, "scale": -1}
    )
    for n in lengths:
        arguments = W, place(RNG.integers(7, size=(2, n))), place(RNG.uniform(1, 2, (2, n)))
        found, expected = compiled(*arguments), function(*arguments)
        assert_same(found, expected, 1e-9)
    return compiled._cache.misses


def test_it_compiles_once_for_each_power_of_two():
    assert check_lengths([2, 3, 4, 9, 16, 12, 3], gm.asarray) == 3


def test_a_split_axis_may_be_dynamic():
    assert check_lengths([5, 7], lambda x: split(x, 3, axis=1)) == 1
    doubled = gm.compile(lambda x: 2 * x, dynamic={"x": 0})(split(np.arange(10.0), 3))
    assert [len(part) for part in gm.unpack(doubled)] == [4, 3, 3]


def test_on_xla():
    assert check_lengths([5, 7], lambda x: xla.split(x, 2, axis=1)) == 1


def across_processes():
    assert check_lengths([5, 7], lambda x: split(x, 2, axis=1)) == 1


def test_across_processes():
    passes_in_job(across_processes)


@pytest.mark.parametrize("place", [np.array, gm.asarray])
def test_writes_and_views_reach_the_callers_array(place):
    def function(state):
        state["x"].reshape(-1)[::2] += 1
        state["total"] = state["x"].sum()
        return state["x"][1:]

    compiled = gm.compile(function, dynamic={"state": (0, 1)})
    for shape in [(3, 5), (4, 8), (0, 1), (1, 1), (3, 6)]:
        host = {"x": RNG.normal(size=shape), "total": 0.0}
        state = {"x": place(host["x"]), "total": 0.0}
        found, expected = compiled(state), function(host)
        assert_same([found, state], [expected, host])
    if place is gm.asarray:
        found[...] = expected[...] = 0
        assert_same(state, host)


@pytest.mark.parametrize("mask", [None, "keys", "pairs"])
def test_causal_attention(mask):
    def loss(x):
        marks = {None: None, "keys": x[:, 0] < 1, "pairs": x @ x.T > -1}[mask]
        return gm.sin(gm.nn.attention(x, 2 * x, 1 / x, mask=marks, causal=True)).sum()

    x = RNG.normal(size=(5, 4))
    compiled = gm.compile(lambda x: gm.value_and_grad(loss)(x), dynamic={"x": 0})
    assert_same(compiled(x), gm.value_and_grad(loss)(x), 1e-9)


def test_arguments_may_alias():
    def function(x, y):
        x += 1
        return y.sum()

    x = gm.zeros(5)
    compiled = gm.compile(function, dynamic={"x": 0, "y": 0})
    assert compiled(x, x) == 5 and compiled(x[1:4], x[2:]) == 5


def test_under_an_eager_derivative():
    compiled = gm.compile(lambda x: gm.log(x) / len(x), dynamic={"x": 0})
    x = np.arange(1.0, 6)
    assert_same(gm.grad(lambda x: compiled(x).sum())(x), 1 / x / 5)


def test_lengths_that_differ_raise():
    compiled = gm.compile(lambda x, y: x + y, dynamic={"x": 0, "y": 0})
    assert_same(compiled(np.ones(5), np.ones(1)), np.full(5, 2.0))
    with pytest.raises(ValueError, match="got 6 and 5"):
        compiled(np.ones(5), np.ones(6))


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"\['y'\]"):
        gm.compile(lambda x: x, dynamic={"y": 0})
    with pytest.raises(ValueError, match="axis 1 of x"):
        gm.compile(lambda x: x, dynamic={"x": 1})(np.ones(3))
    with pytest.raises(gm.TraceError, match="fixed length"):
        gm.compile(lambda x: gm.fft.rfft(x), dynamic={"x": 0})(np.ones(3))
