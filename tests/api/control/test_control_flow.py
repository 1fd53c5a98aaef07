"""Derivatives of loops and branches whose right values are known."""

import math

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

rng = np.random.default_rng(0)


def power(x, trips, **options):
    return gm.while_loop(
        lambda s: s[0] < trips, lambda s: (s[0] + 1, s[1] * x), (0, 1.0), **options
    )[1]


@pytest.mark.parametrize("options", [{}, {"checkpoints": 2}, {"swap_memory": True}])
def test_a_loop_that_multiplies(options):
    for slope in modes(gm.grad(lambda x, trips: power(x, trips, **options))):
        assert [float(slope(0.5, trips)) for trips in range(4)] == [0, 1, 1, 0.75]


def test_a_branch_in_a_loop():
    def fourth(x):
        def step(y, n):
            return gm.cond(n % 2 == 0, lambda: y * x, lambda: y), None

        return gm.scan(step, 1.0, gm.arange(8))[0]

    for slope in modes(gm.grad(fourth)):
        assert float(slope(3.0)) == 108


def test_every_nesting_to_third_order():
    def grown(x):
        return gm.while_loop(lambda y: y <= 10, lambda y: y * x, 1.0)

    def forward(f):
        return lambda x: gm.jvp(f, (x,), (1.0,))[1]

    def orders(x):
        level, found = [grown], []
        for _ in range(3):
            level = [derivative(f) for f in level for derivative in (gm.grad, forward)]
            found += [f(x) for f in level]
        return [grown(x), *found]

    for run in modes(orders):
        assert list(map(float, run(2.0))) == [16, *[32] * 2, *[48] * 4, *[48] * 8]


def test_a_replicated_weight_is_counted_once():
    mesh = gm.Mesh({"d": 2})
    whole, rows = gm.Layout([], mesh), gm.Layout(["d"], mesh)
    loss = gm.per_device(
        lambda comm, w, d: comm.all_reduce(gm.sum((w * w + 1) * d)),
        inputs=[whole, rows],
        outputs=whole,
    )
    for both in modes(gm.value_and_grad(loss)):
        value, slope = both(gm.relayout(1.0, whole), gm.relayout(np.arange(2.0), rows))
        assert float(value) == 2
        assert list(map(float, gm.unpack(slope))) == [2, 2]


def test_the_side_that_where_left_out_contributes_zero():
    def guarded(x):
        return gm.sum(gm.where(x > 0, gm.log(x) * gm.sqrt(x), 0) + gm.where(x > 0, gm.sqrt(x), 0))

    def orders(x):
        first = gm.grad(guarded)
        second = gm.grad(lambda x: gm.sum(first(x)))(x), gm.jvp(first, (x,), (gm.ones(3),))[1]
        return first(x), *second

    x = np.array([-1.0, 0, 1])
    for run in modes(orders):
        assert_same(run(x), [np.array([0, 0, y]) for y in (1.5, -0.25, -0.25)])
    for slope in modes(gm.grad(lambda x: gm.sqrt(x) * gm.sqrt(x))):
        assert np.isnan(float(slope(0.0)))


def test_maximum_iterations_may_be_traced():
    for both in modes(gm.value_and_grad(lambda x, most: power(x, 9, maximum_iterations=most))):
        assert [tuple(map(float, both(2.0, n))) for n in (0, 3, 99)] == [
            (1, 0),
            (8, 12),
            (512, 2304),
        ]


@pytest.mark.parametrize("checkpoints", [None, 3])
def test_a_replicated_gradient_is_reduced_once_after_its_loop(checkpoints):
    def by_scan(w, h):
        return gm.scan(lambda h, _: (gm.tanh(h @ w), None), h, length=9, checkpoints=checkpoints)[0]

    def by_while(w, h):
        def step(state):
            n, h = state
            return n + 1, gm.cond(n % 3 > 0, lambda: gm.tanh(h @ w), lambda: h @ w.T)

        return gm.while_loop(lambda s: s[0] < 9, step, (0, h), checkpoints=checkpoints)[1]

    w, h = rng.normal(size=(4, 4)) / 2, rng.normal(size=(7, 4))
    for loop in (by_scan, by_while):
        slope = gm.compile(gm.grad(lambda w, h: gm.sum(loop(w, h))))
        (reduction,) = slope.explain(w, split(h, 3)).collectives
        assert (reduction.kind, reduction.nbytes, reduction.depth) == ("all_reduce", w.nbytes, 0)
        assert_same(slope(w, split(h, 3)), slope(w, h))


def test_writes_into_a_long_buffer_tape_one_element_a_trip():
    """Taping or copying the whole buffer at each trip would take 2 TB."""
    n = 500_000

    def filled(x):
        def step(state):
            i, buffer = state
            buffer[i] = buffer[i - 1] * x
            return i + 1, buffer

        return gm.while_loop(lambda s: s[0] < n, step, (1, gm.ones(n)))[1][-1]

    assert float(gm.compile(gm.grad(filled))(1.0)) == n - 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: {"h": h[None]}, r"state\[1\]\['h'\].*float64\[1, 3\] and float64\[3\]"),
        (lambda h: {"h": gm.astype(h, gm.float32)}, r"state\[1\]\['h'\].*float32"),
        (lambda h: {"g": h}, "one structure for state.*'g'"),
    ],
)
def test_compiled_state_that_changes_is_named(change, message):
    def run(h):
        return gm.while_loop(lambda s: s[0] < 1, lambda s: (1, change(s[1]["h"])), (0, {"h": h}))

    assert_same(run(gm.ones(3))[1], change(gm.ones(3)))
    with pytest.raises(gm.TraceError, match=message):
        gm.compile(run)(gm.ones(3))


def test_an_eager_gradient_of_a_compiled_function():
    scale, traces = gm.asarray([0.5, 1.5, 1.0]), []

    @gm.compile
    def shrunk(x):
        traces.append(1)
        return gm.while_loop(lambda h: gm.max(h) > 0.3, lambda h: gm.sin(h * x * scale) / 2, x)

    def outer(x):
        return gm.sum(shrunk(x) * x) if x[0] > 0 else gm.sum(x)

    x = split(np.array([0.9, 1.1, 0.7]), 2)
    gm.testing.check_gradients(outer, x)
    before, count = gm.grad(outer)(x), len(traces)
    scale[0] = 0.25
    after = gm.grad(outer)(x)
    assert len(traces) == count <= 2
    assert_same(after, gm.compile(gm.grad(lambda x: gm.sum(shrunk(x) * x)))(x))
    assert float(after[0]) != float(before[0])
    assert after.layout == x.layout


def test_a_derivative_lost_to_math_raises_but_a_constant_does_not():
    with pytest.raises(gm.TraceError, match=r"float\(\), math .* drop the derivative"):
        gm.grad(lambda x: math.sin(x))(1.0)
    assert float(gm.grad(lambda x: x if x > 0 else 0.0)(-1.0)) == 0
