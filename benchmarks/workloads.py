"""The eight workloads, each written once against a small array namespace `xp`.

A workload takes `xp` and a size, and returns a function, its NumPy arguments, and for each
argument the axis to split over the devices (or None).
"""

import itertools
import math

import numpy as np


def loops(workload):
    """Mark a workload as more than straight-line code."""
    workload.loops = True
    return workload


def normal(rng, *shape, scale=1.0, dtype=np.float32):
    return (rng.normal(size=shape) * scale).astype(dtype)


def descend(xp, loss, rate=0.01):
    def step(weights, *batch):
        value, gradients = xp.value_and_grad(loss)(weights, *batch)
        return value, [w - rate * g for w, g in zip(weights, gradients, strict=True)]

    return step


def softmax(xp, x):
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def mlp(xp, size):
    """A training step of a three-layer classifier, data parallel."""
    rng, widths = np.random.default_rng(0), [size, size, size, 10]
    weights = []
    for rows, columns in itertools.pairwise(widths):
        weights += [normal(rng, rows, columns, scale=rows**-0.5), normal(rng, columns, scale=0.1)]

    def loss(w, x, labels):
        hidden = xp.tanh(xp.tanh(x @ w[0] + w[1]) @ w[2] + w[3])
        logits = hidden @ w[4] + w[5]
        logits = logits - xp.max(logits, axis=1, keepdims=True)
        totals = xp.sum(xp.exp(logits), axis=1, keepdims=True)
        return -xp.mean(xp.sum(labels * (logits - xp.log(totals)), axis=1))

    labels = np.eye(10, dtype=np.float32)[rng.integers(10, size=size)]
    return descend(xp, loss), [weights, normal(rng, size, size), labels], [[None] * 6, 0, 0]


def transformer(xp, size):
    """A training step of one transformer block, tensor parallel."""
    rng, batch, length, heads = np.random.default_rng(0), 8, size // 3, 4
    depth = size // heads
    inner = heads * depth
    shapes = [(size, inner)] * 3 + [(inner, size), (size, 4 * size), (4 * size, size)]
    weights = [normal(rng, *shape, scale=shape[0] ** -0.5) for shape in shapes]

    def normalize(x):
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)

    def by_head(x):
        return xp.permute_dims(xp.reshape(x, (batch, length, heads, depth)), (0, 2, 1, 3))

    def loss(w, x, target):
        h = normalize(x)
        q, k, v = by_head(h @ w[0]), by_head(h @ w[1]), by_head(h @ w[2])
        attended = softmax(xp, q @ xp.permute_dims(k, (0, 1, 3, 2)) / math.sqrt(depth)) @ v
        x = x + xp.reshape(xp.permute_dims(attended, (0, 2, 1, 3)), (batch, length, inner)) @ w[3]
        h = normalize(x) @ w[4]
        x = x + (0.5 * h * (1 + xp.tanh(0.79788456 * (h + 0.044715 * h * h * h)))) @ w[5]
        return xp.mean((x - target) ** 2)

    x, target = normal(rng, batch, length, size), normal(rng, batch, length, size)
    return descend(xp, loss), [weights, x, target], [[1, 1, 1, 0, 1, 0], None, None]


@loops
def gru(xp, size):
    """A training step of a gated recurrent unit by `scan`, data parallel."""
    rng, steps, batch = np.random.default_rng(0), 150, 32
    weights = [normal(rng, size, 3 * size, scale=size**-0.5) for _ in range(2)]
    weights.append(normal(rng, 3 * size, scale=0.1))

    def loss(w, h, xs, targets):
        def cell(h, x):
            a, b = x @ w[0] + w[2], h @ w[1]
            reset = xp.sigmoid(a[:, :size] + b[:, :size])
            update = xp.sigmoid(a[:, size : 2 * size] + b[:, size : 2 * size])
            candidate = xp.tanh(a[:, 2 * size :] + reset * b[:, 2 * size :])
            h = (1 - update) * candidate + update * h
            return h, h

        return xp.mean((xp.scan(cell, h, xs)[1] - targets) ** 2)

    xs, targets = normal(rng, steps, batch, size), normal(rng, steps, batch, size)
    h = np.zeros((batch, size), np.float32)
    return descend(xp, loss), [weights, h, xs, targets], [[None] * 3, 0, 1, 1]


@loops
def solver(xp, size):
    """The gradient through an adaptive Bogacki-Shampine solver of Van der Pol oscillators."""
    rng, end, tolerance = np.random.default_rng(0), 20.0, 2e-6

    def loss(damping, y):
        def slope(y):
            position, velocity = y[:, 0], y[:, 1]
            force = damping * (1 - position * position) * velocity - position
            return xp.stack([velocity, force], axis=1)

        def attempt(state):
            t, dt, y = state
            dt = xp.minimum(dt, end - t)
            k1 = slope(y)
            k2 = slope(y + 0.5 * dt * k1)
            k3 = slope(y + 0.75 * dt * k2)
            proposal = y + dt * (2 / 9 * k1 + 1 / 3 * k2 + 4 / 9 * k3)
            error = dt * (-5 / 72 * k1 + 1 / 12 * k2 + 1 / 9 * k3 - 1 / 8 * slope(proposal))
            ratio = xp.stop_gradient(xp.max(xp.abs(error))) / tolerance
            factor = xp.clip(0.9 * (ratio + 1e-10) ** (-1 / 3), 0.2, 5.0)
            accepted = ratio <= 1
            return xp.where(accepted, t + dt, t), dt * factor, xp.where(accepted, proposal, y)

        start = xp.asarray(0.0, dtype=y.dtype), xp.asarray(0.01, dtype=y.dtype), y
        return xp.mean(xp.while_loop(lambda state: state[0] < end, attempt, start)[2] ** 2)

    arguments = [rng.uniform(0.5, 2, size), rng.uniform(-2, 2, (size, 2))]
    return xp.value_and_grad(loss), arguments, [0, 0]


def _laplacian(xp, u):
    padded = xp.pad(u, 1)
    return padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u


@loops
def conjugate_gradients(xp, size):
    """Conjugate gradients on a row-sharded five-point stencil."""

    def solve(b):
        def step(state):
            x, r, p, norm = state
            q = 0.01 * p - _laplacian(xp, p)
            alpha = norm / xp.sum(p * q)
            x, r = x + alpha * p, r - alpha * q
            new_norm = xp.sum(r * r)
            return x, r, r + new_norm / norm * p, new_norm

        norm = xp.sum(b * b)
        start = xp.zeros_like(b), b, b, norm
        return xp.while_loop(lambda state: state[3] > 1e-12 * norm, step, start)[0]

    return solve, [np.random.default_rng(0).normal(size=(size, size))], [0]


@loops
def wave(xp, size):
    """The gradient of a row-sharded wave simulation with respect to the medium."""
    rng = np.random.default_rng(0)

    def loss(speed, u, target):
        def step(state, _):
            u, before = state
            return (2 * u - before + speed * _laplacian(xp, u), u), None

        (u, _), _ = xp.scan(step, (u, u), None, length=120)
        return xp.mean((u - target) ** 2)

    speed = rng.uniform(0.1, 0.2, (size, size)).astype(np.float32)
    arguments = [speed, normal(rng, size, size), normal(rng, size, size)]
    return xp.value_and_grad(loss), arguments, [0, 0, 0]


def kmeans(xp, size):
    """One k-means step, written with broadcasting."""
    rng, columns, count = np.random.default_rng(0), 10, 12

    def step(points, centres):
        distances = xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1)
        chosen = xp.argmin(distances, axis=1)[:, None] == xp.arange(count)
        members = xp.astype(chosen, points.dtype)
        return xp.permute_dims(members, (1, 0)) @ points / xp.sum(members, axis=0)[:, None]

    return step, [normal(rng, size, columns), normal(rng, count, columns)], [0, None]


# Each workload at a usual size, an odd one, and a larger or smaller one.
WORKLOADS = {
    "small MLP": (mlp, (96, 101, 128)),
    "large MLP": (mlp, (768, 811, 1024)),
    "transformer": (transformer, (192, 205, 256)),
    "GRU": (gru, (48, 53, 64)),
    "solver": (solver, (200, 151, 512)),
    "conjugate gradients": (conjugate_gradients, (400, 333, 512)),
    "wave": (wave, (200, 157, 256)),
    "k-means": (kmeans, (100_000, 77_777, 200_000)),
}
