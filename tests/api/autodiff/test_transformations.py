"""vmap, whole matrices of derivatives, custom rules, fixed points and the checker."""

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

rng = np.random.default_rng(0)
TABLE = rng.normal(size=(4, 3))


def written(x, n):
    x = x.copy()
    x[n], x[0, 1:] = x[n] * 2, 7.0
    return x


# Functions of a 4x3 matrix and an index, which between them reach every batching rule.
LANES = [
    lambda x, n: gm.tanh(x @ TABLE.T) @ x * n + gm.sum(x, axis=0),
    lambda x, n: gm.concat([gm.flip(x, axis=1)[::2], gm.pad(x, 1)[1:, :3], TABLE]).T.reshape(-1),
    lambda x, n: (gm.cumulative_sum(x, axis=1), gm.sort(x, axis=0), gm.argmax(x), gm.argsort(x[n])),
    lambda x, n: (x[n], x[:, n % 3], gm.asarray(TABLE)[n], x[gm.stack([n, 0])], x[[2, 0], [1, 1]]),
    lambda x, n: (gm.dynamic_slice(x, (n % 2, 1), (2, 2)), written(x, n)),
    lambda x, n: gm.add_at(x, gm.stack([n, n, 1]), x[:3]) + gm.add_at(x, gm.asarray([1, 1]), 2.0),
    lambda x, n: gm.take_along_axis(x, gm.argsort(x * (n - 1.5), axis=1), axis=1),
    lambda x, n: (gm.linalg.solve(x.T @ x + gm.eye(3), x[0]), gm.fft.rfft(x[:, 0] * n)),
    lambda x, n: (gm.searchsorted(gm.sort(x[0]), x[n]), gm.searchsorted(gm.arange(3.0), x)),
    lambda x, n: gm.random.normal(gm.random.fold_in(gm.random.key(0), n), (5,)),
]


@pytest.mark.parametrize("axes", [(0, 0), (2, None), (None, 0)])
def test_vmap_agrees_with_a_python_loop(axes):
    def lane(x, n):
        return [function(x, n) for function in LANES]

    xs, ns = rng.normal(size=(5, 4, 3)), np.array([3, 0, 1, 3, 2])
    rows = [
        lane(gm.asarray(xs[i * (axes[0] is not None)]), gm.asarray(ns[i * (axes[1] is not None)]))
        for i in range(5)
    ]
    x = xs[0] if axes[0] is None else split(np.moveaxis(xs, 0, axes[0]), 2, axes[0])
    for mapped in modes(gm.vmap(lane, axes)):
        found = mapped(x, ns[0] if axes[1] is None else ns)
        assert_same(found, gm.tree.map(lambda *row: gm.stack(row), *rows))


def test_under_vmap_each_lane_runs_only_its_own_branch():
    def lane(x, n):
        def halved():
            return gm.while_loop(lambda y: gm.abs(y - 1) > 0.5, gm.sqrt, x) * gm.arange(3.0)[n]

        return gm.cond(x > 0, halved, lambda: x * x)

    x, n = np.array([16.0, 0, -3, 2]), np.array([1, 99, 99, 2])
    slopes = np.array([16 ** (1 / 8 - 1) / 8, 0, -6, 2**-0.5])
    inside, outside = gm.vmap(gm.grad(lane)), gm.grad(lambda *p: gm.sum(gm.vmap(lane)(*p)))
    for slope in (*modes(inside), *modes(outside)):
        assert_same(slope(x, n), slopes)


def test_under_vmap_a_callback_sees_the_lanes_that_reach_it():
    seen = []

    def lane(x):
        return gm.cond(x > 0, lambda: gm.callback(lambda x: seen.append(float(x)), x), lambda: None)

    for mapped in modes(gm.vmap(lane)):
        seen.clear()
        mapped(np.array([1.0, -2, 3]))
        assert seen == [1, 3]


def test_vmap_takes_trees_nests_and_checks_its_axes():
    def scaled(pair, scale):
        return {"y": pair["a"] * pair["b"] * scale, "z": 1.0}

    a, b = rng.normal(size=(2, 3)), rng.normal(size=3)
    for mapped in modes(gm.vmap(scaled, ({"a": 1, "b": 0}, None), {"y": -1, "z": 0})):
        assert_same(mapped({"a": a, "b": b}, 2), {"y": a * b * 2, "z": np.ones(3)})
    assert_same(gm.vmap(lambda x: gm.vmap(lambda y: x * y)(b))(b[:2]), np.outer(b[:2], b))
    assert gm.vmap(gm.sum)(np.zeros((0, 3))).shape == (0,)
    for mapped in modes(gm.vmap(lambda x, w: (x + w, w * 2), (0, None), (0, None))):
        assert_same(mapped(a, b), (a + b, b * 2))
    with pytest.raises(ValueError, match=r"None in out_axes for result\[1\]"):
        gm.vmap(lambda x: (1.0, -x), out_axes=None)(a)
    with pytest.raises(ValueError, match=r"one length, got \[2, 3\]"):
        gm.vmap(gm.add)(a, b)


@pytest.mark.parametrize("checkpoints", [None, 2])
def test_jacobians_and_hessians_of_a_loop(checkpoints):
    def cubed(x, w):
        def step(state):
            return state[0] + 1, state[1] * (w @ x)

        return gm.while_loop(lambda s: s[0] < 3, step, (0, gm.ones(4)), checkpoints=checkpoints)[1]

    def matrices(x, w):
        both = [gm.jacobian(cubed, (0, 1), mode=mode)(x, w) for mode in ("forward", "reverse")]
        return both, gm.hessian(cubed)(x, w)

    x, w = rng.normal(size=3), TABLE
    first = 3 * (w @ x)[:, None] ** 2 * w, np.diag(3 * (w @ x) ** 2)[:, :, None] * x
    second = np.einsum("i,ij,ik->ijk", 6 * w @ x, w, w)
    for run in modes(matrices):
        assert_same(run(x, split(w, 3)), ([first, first], second))


def softplus_by(kind):
    softplus = kind(lambda x, w: gm.stop_gradient(gm.logaddexp(x, 0) * w))
    if kind is gm.custom_jvp:

        @softplus.defjvp
        def _(primals, tangents):
            (x, w), (dx, dw) = primals, tangents
            return softplus(x, w), gm.sigmoid(x) * w * dx + softplus(x, 1.0) * dw

    else:
        softplus.defvjp(
            lambda x, w: (softplus(x, w), (x, w)),
            lambda kept, g: (g * gm.sigmoid(kept[0]) * kept[1], gm.sum(g * softplus(kept[0], 1.0))),
        )
    return softplus


@pytest.mark.parametrize("kind", [gm.custom_jvp, gm.custom_vjp])
def test_custom_rules_hold_in_loops_under_vmap_and_to_second_order(kind):
    softplus = softplus_by(kind)

    def repeated(x, w):
        return gm.scan(lambda h, _: (softplus(h, w), None), x, length=2)[0]

    def slopes(x):
        inside = gm.vmap(gm.grad(repeated), (0, None))(x, 1.0)
        outside = gm.grad(lambda x: gm.sum(gm.vmap(repeated, (0, None))(x, 1.0)))(x)
        return inside, outside, gm.jvp(lambda x: repeated(x, 1.0), (x,), (gm.ones(2),))[1]

    for run in modes(slopes):
        assert_same(run(np.array([0.0, 1000])), [np.array([1 / 3, 1])] * 3)
    for run in modes(repeated):
        gm.testing.check_gradients(run, rng.normal(size=3), 0.7)


def test_a_backward_rule_may_be_no_derivative_at_all():
    clipped = gm.custom_vjp(lambda most, x: x, nondiff_argnums=(0,))
    clipped.defvjp(lambda most, x: (x, None), lambda most, _, g: (gm.clip(g, -most, most),))
    for slope in modes(gm.grad(lambda x: gm.sum(clipped(2, x) * np.array([1.0, -5])))):
        assert_same(slope(np.ones(2)), np.array([1.0, -2]))


def test_misused_rules_are_explained():
    def closing(w):
        scaled = gm.custom_jvp(lambda x: x * w)
        scaled.defjvp(lambda x, dx: (scaled(*x), dx[0] * w))
        return scaled(w)

    short = gm.custom_vjp(lambda x, y: x * y)
    short.defvjp(lambda x, y: (x * y, y), lambda y, g: (g * y,))
    for function, message in [
        (closing, "pass that as an argument"),
        (gm.custom_jvp(gm.sin), r"give it one with \.defjvp"),
        (lambda x: short(x, x), "a tuple of 2 cotangents"),
    ]:
        for slope in modes(gm.grad(function)):
            with pytest.raises(TypeError, match=message):
                slope(1.0)


def root(a):
    return gm.fixed_point(lambda x, a: (x + a / x) / 2, gm.ones_like(a), a)


def test_a_fixed_point_differentiates_to_any_order_and_under_vmap():
    def orders(a):
        slope = gm.grad(root)
        forward = gm.jvp(slope, (a,), (1.0,))[1]
        return root(a), slope(a), forward, gm.grad(slope)(a), gm.grad(gm.grad(slope))(a)

    a = np.array([2.0, 900])
    expected = [a**0.5, a**-0.5 / 2, -(a**-1.5) / 4, -(a**-1.5) / 4, 3 / 8 * a**-2.5]
    assert_same(orders(2.0), [x[0] for x in expected], 1e-9)
    assert_same(gm.compile(gm.vmap(orders))(a), expected, 1e-9)


def test_a_sharded_fixed_point_keeps_no_steps():
    def loss(w, x):
        def layer(h):
            return {"h": gm.tanh(h["h"] @ w + x)}

        return gm.sum(gm.fixed_point(layer, {"h": gm.zeros_like(x)})["h"] ** 2)

    def unrolled(w, x):
        return gm.sum(gm.scan(lambda h, _: (gm.tanh(h @ w + x), None), x, length=60)[0] ** 2)

    w, x = rng.normal(size=(3, 3)) / 4, split(TABLE, 3)
    slope = gm.compile(gm.grad(loss, (0, 1)))
    assert_same(slope(w, x), gm.compile(gm.grad(unrolled, (0, 1)))(w, x), 1e-9)
    equations = slope.explain(w, x)._lowered.program.walk()
    assert not any(result.type.tape for equation in equations for result in equation.results)


@pytest.mark.parametrize("step", [lambda x: -x, lambda x: x * np.nan, lambda x: x * 1e30])
def test_an_iteration_that_does_not_settle_raises(step):
    for run in modes(lambda x: gm.fixed_point(step, x, maximum_iterations=50)):
        with pytest.raises(ValueError, match="did not converge within 50"):
            run(1.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_the_checker_finds_a_wrong_derivative_at_its_order(dtype):
    sine = gm.custom_jvp(gm.sin)
    sine.defjvp(lambda x, dx: (sine(*x), gm.stop_gradient(gm.cos(*x)) * dx[0]))
    x = TABLE.astype(dtype)
    gm.testing.check_gradients(lambda x, n: {"y": gm.sin(x) * n}, x, 2, order=3)
    gm.testing.check_gradients(sine, x, order=1)
    with pytest.raises(AssertionError, match="order 2"):
        gm.testing.check_gradients(sine, x)


def test_an_eager_forward_rule_runs_at_the_call_and_gives_the_value():
    rng = np.random.default_rng(0)

    def noisy_product(x):
        for scale in (2.0, 3.0):

            def forward(x):
                gain = scale * rng.random()
                return x * gain, gain

            noisy = gm.custom_vjp(lambda x: forward(x)[0])
            noisy.defvjp(forward, lambda gain, g: (g * gain,))
            x = noisy(x)
        return 2 * x

    for value, slope in (
        gm.value_and_grad(noisy_product)(1.0),
        gm.jvp(noisy_product, (1.0,), (1.0,)),
    ):
        assert_same(slope, value)
