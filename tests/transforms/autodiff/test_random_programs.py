"""Random nested control flow agrees with the same program unrolled in Python, to second order."""

import numpy as np
import pytest
from helpers import assert_same, passes_in_job, split

import gradmesh as gm

ROWS, COLUMNS, BUFFER = 4, 3, 5


class Unrolled:
    """Python's own control flow, under gradmesh's names."""

    @staticmethod
    def while_loop(cond, body, state, maximum_iterations=None, checkpoints=None):
        trips = 0
        while cond(state) and trips != maximum_iterations:
            state, trips = body(state), trips + 1
        return state

    @staticmethod
    def scan(body, carry, xs, reverse=False, checkpoints=None):
        ys = [None] * len(xs)
        for row in sorted(range(len(xs)), reverse=reverse):
            carry, ys[row] = body(carry, xs[row])
        return carry, gm.stack(ys) if ys else gm.zeros(0)

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    @staticmethod
    def switch(index, branches, *operands):
        return branches[int(index)](*operands)

    @staticmethod
    def checkpoint(fn):
        return fn

    @staticmethod
    def vmap(fn):
        def mapped(*columns):
            rows = [fn(*row) for row in zip(*columns, strict=True)]
            return gm.tree.map(lambda *leaves: gm.stack(leaves), *rows)

        return mapped


# A statement maps (flow, weights, (matrix, scalar, integer, buffer)) to the next such state.


def write(flow, w, state):
    x, s, n, buffer = state
    buffer = buffer.copy()
    buffer[n % BUFFER] = gm.sin(s * buffer[(n + 1) % BUFFER]) + x[n % ROWS, 0]
    return x, s, n + 1, buffer


SIMPLE = [
    write,
    lambda flow, w, t: (gm.tanh(t[0] @ w) + 0.3 * t[0], *t[1:]),
    lambda flow, w, t: (gm.sin(t[0] * t[1] + t[3][t[2] % BUFFER]), *t[1:]),
    lambda flow, w, t: (t[0], gm.cos(t[1] + gm.mean(t[0] * t[0])), t[2] + 1, t[3]),
    lambda flow, w, t: (t[0], w[0, 1] * w[1, 0], *t[2:]),
    lambda flow, w, t: (t[0], gm.asarray(0.7), 3 * t[2] % 7, t[3]),
    lambda flow, w, t: (gm.where(t[0] > 0, gm.sqrt(t[0] + 0.1), t[0] * t[1]), *t[1:]),
]


def block(rng, depth):
    statements = [statement(rng, depth) for _ in range(rng.integers(1, 3))]

    def run(flow, w, state):
        for step in statements:
            state = step(flow, w, state)
        return state

    return run


def statement(rng, depth):
    if not depth or rng.random() < 0.25:
        return SIMPLE[rng.integers(len(SIMPLE))]
    body, other = block(rng, depth - 1), block(rng, depth - 1)
    count, reverse = int(rng.integers(4)), bool(rng.integers(2))
    checkpoints = [None, None, None, 1, 2][rng.integers(5)]

    def counted(flow, w, state):
        trips = (state[2] + count) % 4
        return flow.while_loop(
            lambda t: t[0] < trips,
            lambda t: (t[0] + 1, body(flow, w, t[1])),
            (0, state),
            checkpoints=checkpoints,
        )[1]

    def data_dependent(flow, w, state):
        return flow.while_loop(
            lambda t: gm.max(t[0]) + t[1] > 0.83,
            lambda t: body(flow, w * state[1], t),
            state,
            maximum_iterations=count,
            checkpoints=checkpoints,
        )

    def scanned(flow, w, state):
        def step(t, row):
            t = body(flow, w, (t[0], t[1] * row, *t[2:]))
            return t, t[1] * row

        t, ys = flow.scan(step, state, state[3][:count], reverse=reverse, checkpoints=checkpoints)
        return (t[0], t[1] + gm.sum(ys * gm.arange(count)), *t[2:]) if count % 2 else t

    def branched(flow, w, state):
        sides = (lambda t: body(flow, w, t), lambda t: other(flow, w, t))
        return flow.cond(gm.sum(state[0]) > state[1], *sides, state)

    def switched(flow, w, state):
        sides = [lambda: body(flow, w, state), lambda: state, lambda: other(flow, w, state)]
        return flow.switch((state[2] + count) % 3, sides)

    def differentiated(flow, w, state):
        slope = gm.grad(lambda s: total(body(flow, w, (state[0], s, *state[2:]))))(state[1])
        return (state[0], gm.sin(slope), *state[2:])

    def recomputed(flow, w, state):
        return flow.checkpoint(lambda t: body(flow, w, t))(state)

    def mapped(flow, w, state):
        def lane(s, n):
            return body(flow, w, (state[0], s, n if reverse else state[2], state[3]))

        x, s, n, buffer = flow.vmap(lane)(state[1] * state[3][:2], state[2] + gm.arange(2))
        return x[0] * x[1], s[0] - s[1], gm.sum(n), gm.mean(buffer, axis=0)

    kinds = [counted, data_dependent, scanned, branched, switched]
    kinds = [*kinds, *kinds, differentiated, recomputed, mapped, mapped]
    return kinds[rng.integers(len(kinds))]


def total(state):
    return gm.mean(gm.sin(state[0])) * state[1] + gm.sum(state[3] * state[3]) / 4


def derivatives(program, flow, seed):
    """The value, the gradient, and a Hessian-vector product by one of three nestings."""

    def loss(w, x):
        return total(program(flow, w, (x, w[2, 2], gm.asarray(seed % 5), gm.arange(1, 6) / 5)))

    def along(w, x, dw, dx):
        gradients = gm.grad(loss, (0, 1))(w, x)
        return gm.sum(gradients[0] * dw) + gm.sum(gradients[1] * dx), gradients

    def run(w, x, dw, dx):
        if seed % 3 == 0:
            return gm.jvp(gm.value_and_grad(loss, (0, 1)), (w, x), (dw, dx))
        if seed % 3 == 1:
            return gm.grad(along, (0, 1), has_aux=True)(w, x, dw, dx)
        return gm.value_and_grad(lambda *p: gm.jvp(loss, p, (dw, dx))[1], (0, 1))(w, x)

    return run


def check(seed, depth, mapped=False):
    """With `mapped`, the derivatives themselves are taken under `vmap`."""
    rng = np.random.default_rng(seed)
    program = block(rng, depth)
    w, dw = rng.normal(size=(2, COLUMNS, COLUMNS))
    x, dx = rng.normal(size=(2, ROWS, COLUMNS))

    def by(flow):
        run = derivatives(program, flow, seed)
        if not mapped:
            return run
        return lambda w, x, *d: flow.vmap(lambda x: run(w, x, *d))(gm.stack([x, -x / 3]))

    expected = by(Unrolled)(w, x, dw, dx)
    assert all(np.isfinite(leaf).all() for leaf in gm.tree.leaves(expected))
    run = by(gm)
    assert_same(gm.compile(run)(w, x, dw, dx), expected, 1e-9)
    assert_same(gm.compile(run)(w, split(x, 3), dw, split(dx, 3)), expected, 1e-9)
    assert_same(run(w, split(x, 3 if seed % 2 else 1), dw, dx), expected, 1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_the_unrolled_program(seed):
    check(seed, depth=2, mapped=seed % 4 == 3)


def across_processes():
    for seed in (3, 8, 14, 18):
        rng = np.random.default_rng(seed)
        program = block(rng, 2)
        w, x = rng.normal(size=(COLUMNS, COLUMNS)), rng.normal(size=(ROWS, COLUMNS))
        with gm.asynchronous():
            found = gm.compile(derivatives(program, gm, seed))(w, split(x, 6), w.T, x[::-1])
        assert_same(found, derivatives(program, Unrolled, seed)(w, x, w.T, x[::-1]), 1e-9)


def test_across_processes():
    passes_in_job(across_processes)
