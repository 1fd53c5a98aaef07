"""Lengths that are found at run time: their cost against the capacity's, and `dynamic=`.

python benchmarks/lengths.py [prefixes] [dynamic]
"""

import sys

import numpy as np
from turns import median_time, show

import gradmesh as gm
from gradmesh import nn

WIDTH, HEADS = 256, 4
# Just above a power of two, nearly half of the room is padding.
LENGTHS = [33, 130, 520, 800, 1024]


def over_prefixes(a, counts):
    total = 0.0
    for i in range(counts[0]):
        a[:i] *= 0.999
        total += a[:i] @ a[:i]
    return total


def prefixes():
    counts, compiled = np.array([2000]), gm.compile(over_prefixes)
    columns = {"NumPy": {}, "gradmesh": {}}
    for capacity in (2000, 200_000, 20_000_000):
        host, row = np.ones(capacity), f"2,000 prefixes of {capacity:,}"
        own = gm.asarray(host)
        columns["NumPy"][row] = median_time(lambda a=host: over_prefixes(a, counts))
        columns["gradmesh"][row] = median_time(lambda a=own: compiled(a, counts))
    show("Milliseconds", columns, 1e3)


def perceptron(w, x):
    return x + nn.gelu(nn.layer_norm(x) @ w["up"]) @ w["down"]


def transformer_block(w, x):
    q, k, v = (
        (nn.layer_norm(x) @ w["qkv"]).reshape(-1, 3, HEADS, WIDTH // HEADS).transpose(1, 2, 0, 3)
    )
    mixed = nn.attention(q, k, v, causal=True).transpose(1, 0, 2).reshape(x.shape)
    return perceptron(w, x + mixed)


def dynamic():
    rng = np.random.default_rng(0)

    def draw(*shape):
        return gm.asarray(rng.normal(size=shape).astype(np.float32) / 16)

    w = {
        "qkv": draw(WIDTH, 3 * WIDTH),
        "up": draw(WIDTH, 4 * WIDTH),
        "down": draw(4 * WIDTH, WIDTH),
    }
    columns = {}
    for function in (perceptron, transformer_block):
        both = gm.compile(function, dynamic={"x": 0}), gm.compile(function)
        ratios = columns[function.__name__] = {}
        for n in LENGTHS:
            x = draw(n, WIDTH)
            np.testing.assert_allclose(*(run(w, x) for run in both), atol=1e-3)
            times = [[median_time(lambda f=f, x=x: f(w, x), 0.03) for f in both] for _ in range(3)]
            ratios[f"{n} tokens"] = np.divide(*np.min(times, axis=0))
    show("Time with dynamic=, over static", columns)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["prefixes", "dynamic"]:
        {"prefixes": prefixes, "dynamic": dynamic}[name]()
