"""Eight programs of other kinds, in the form of `workloads.py`, to see if speed carries over."""

import math

import numpy as np
from workloads import WORKLOADS, descend, loops, normal, softmax


def n_body(xp, size):
    """Gravitational accelerations between all pairs."""
    rng = np.random.default_rng(0)

    def accelerations(targets, sources, masses):
        offsets = sources[None, :, :] - targets[:, None, :]
        squared = xp.sum(offsets * offsets, axis=-1) + 0.01
        return xp.sum(offsets * (masses / (squared * xp.sqrt(squared)))[:, :, None], axis=1)

    positions, masses = normal(rng, size, 3), np.abs(normal(rng, size))
    return accelerations, [positions, positions, masses], [0, None, None]


@loops
def heat(xp, size):
    """Thirty steps of a seven-point stencil in three dimensions."""

    def diffuse(u):
        def step(u, _):
            p = xp.pad(u, 1)
            around = p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1] + p[1:-1, :-2, 1:-1] + p[1:-1, 2:, 1:-1]
            return u + 0.1 * (around + p[1:-1, 1:-1, :-2] + p[1:-1, 1:-1, 2:] - 6 * u), None

        return xp.scan(step, u, None, length=30)[0]

    return diffuse, [normal(np.random.default_rng(0), size, size, size)], [0]


@loops
def hamiltonian(xp, size):
    """Hamiltonian Monte Carlo for a logistic regression, with the chains split."""
    rng, features, examples, draws, rate = np.random.default_rng(0), 20, 400, 8, 0.01

    def sample(start, momenta, thresholds, x, y):
        def energies(w):
            scores = w @ xp.permute_dims(x, (1, 0))
            return xp.sum(xp.log1p(xp.exp(scores)) - y * scores, axis=1) + xp.sum(w * w, axis=1) / 2

        force = xp.grad(lambda w: -xp.sum(energies(w)))

        def leap(state, _):
            w, p = state
            w = w + rate / 2 * p
            p = p + rate * force(w)
            return (w + rate / 2 * p, p), None

        def draw(w, row):
            p, threshold = row[:, :features], row[:, features]
            (moved, q), _ = xp.scan(leap, (w, p), None, length=10)
            change = energies(moved) - energies(w) + xp.sum(q * q - p * p, axis=1) / 2
            w = xp.where((change < threshold)[:, None], moved, w)
            return w, w

        return xp.scan(draw, start, xp.concat([momenta, thresholds], axis=2))[1]

    arguments = [
        normal(rng, size, features, scale=0.1, dtype=np.float64),
        normal(rng, draws, size, features, dtype=np.float64),
        rng.exponential(size=(draws, size, 1)),
        normal(rng, examples, features, dtype=np.float64),
        rng.integers(2, size=examples).astype(np.float64),
    ]
    return sample, arguments, [0, 1, 1, None, None]


@loops
def lstm(xp, size):
    """A training step of a long short-term memory, data parallel."""
    rng, steps, batch = np.random.default_rng(0), 60, 48
    weights = [normal(rng, 2 * size, 4 * size, scale=size**-0.5), normal(rng, 4 * size, scale=0.1)]

    def loss(w, xs, target):
        def cell(state, x):
            h, c = state
            gates = xp.concat([x, h], axis=1) @ w[0] + w[1]
            i, f, g, o = (gates[:, n * size : (n + 1) * size] for n in range(4))
            c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
            return (xp.sigmoid(o) * xp.tanh(c), c), None

        zeros = xp.zeros_like(target)
        return xp.mean((xp.scan(cell, (zeros, zeros), xs)[0][0] - target) ** 2)

    arguments = [weights, normal(rng, steps, batch, size), normal(rng, batch, size)]
    return descend(xp, loss), arguments, [[None] * 2, 1, 0]


def convolution(xp, size):
    """A training step of two 3x3 convolutions written with slices, data parallel."""
    rng, batch, channels = np.random.default_rng(0), 16, 32
    weights = [normal(rng, 3, 3, channels, channels, scale=0.06) for _ in range(2)]

    def convolve(x, w):
        n = x.shape[1] - 2
        return sum(x[:, i : i + n, j : j + n] @ w[i, j] for i in range(3) for j in range(3))

    def loss(w, images):
        hidden = convolve(images, w[0])
        return xp.mean(convolve(xp.where(hidden > 0, hidden, 0), w[1]) ** 2)

    return descend(xp, loss), [weights, normal(rng, batch, size, size, channels)], [[None] * 2, 0]


def embedding(xp, size):
    """A training step of word vectors, with the table's columns split."""
    rng, width, batch = np.random.default_rng(0), 128, 2048

    def loss(w, words, contexts, signs):
        scores = xp.sum(w[0][words][:, None, :] * w[0][contexts], axis=-1)
        return xp.mean(xp.log1p(xp.exp(-signs * scores)))

    words, contexts = rng.integers(size, size=batch), rng.integers(size, size=(batch, 6))
    signs = np.array([1, -1, -1, -1, -1, -1], np.float32)
    arguments = [[normal(rng, size, width, scale=0.1)], words, contexts, signs]
    return descend(xp, loss), arguments, [[1], None, None, None]


@loops
def page_rank(xp, size):
    """PageRank to convergence over a list of edges, which is split."""
    rng = np.random.default_rng(0)

    def rank(sources, targets, degrees):
        def spread(state):
            scores, _ = state
            arriving = xp.add_at(xp.zeros_like(scores), targets, (scores / degrees)[sources])
            updated = 0.15 / size + 0.85 * arriving
            return updated, xp.sum(xp.abs(updated - scores))

        start = xp.ones_like(degrees) / size
        return xp.while_loop(lambda state: state[1] > 1e-8, spread, (start, xp.sum(start)))[0]

    sources, targets = rng.integers(size, size=(2, 10 * size))
    degrees = np.maximum(1.0, np.bincount(sources, minlength=size))
    return rank, [sources, targets, degrees], [0, 0, None]


@loops
def decoding(xp, size):
    """Attention decoding with a cache of keys and values, with the heads split."""
    rng, heads, depth = np.random.default_rng(0), 8, 32
    width = heads * depth

    def decode(w, x, keys, values):
        def step(state, position):
            x, keys, values = state
            q, k, v = (xp.reshape(x @ w[n], (heads, 1, depth)) for n in range(3))
            start = (0 * position, position, 0 * position)
            keys = xp.dynamic_update_slice(keys, k, start)
            values = xp.dynamic_update_slice(values, v, start)
            scores = q @ xp.permute_dims(keys, (0, 2, 1)) / math.sqrt(depth)
            attended = softmax(xp, xp.where(xp.arange(size) <= position, scores, -1e9)) @ values
            x = xp.tanh(0.5 * x + 0.3 + xp.reshape(attended, (1, width)) @ w[3])
            return (x, keys, values), x

        return xp.scan(step, (x, keys, values), xp.arange(size))[1]

    weights = [normal(rng, width, width, scale=0.5 * width**-0.5) for _ in range(4)]
    caches = [np.zeros((heads, size, depth), np.float32) for _ in range(2)]
    return decode, [weights, normal(rng, 1, width), *caches], [[1, 1, 1, 0], None, 0, 0]


OTHERS = {
    "n-body": (n_body, (2000, 777)),
    "3-D stencil": (heat, (96, 61)),
    "HMC": (hamiltonian, (64, 23)),
    "LSTM": (lstm, (96, 37)),
    "convolution": (convolution, (32, 21)),
    "embedding": (embedding, (20_000, 5_003)),
    "PageRank": (page_rank, (50_000, 9_999)),
    "decoding": (decoding, (256, 101)),
}
PROGRAMS = WORKLOADS | OTHERS
