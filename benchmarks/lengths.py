"""Lengths that are found at run time: their cost against the capacity's, and `dynamic=`.

python benchmarks/lengths.py [prefixes] [perceptron] [transformer_block]
"""

import functools
import sys
import timeit
import warnings

import numpy as np
from turns import median_time, show

import gradmesh as gm
from gradmesh import nn

WIDTH, HEADS = 256, 4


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


def dynamic(*functions):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return gm.asarray(rng.normal(size=shape).astype(np.float32) / 16)

    w = {
        "qkv": draw(WIDTH, 3 * WIDTH),
        "up": draw(WIDTH, 4 * WIDTH),
        "down": draw(4 * WIDTH, WIDTH),
    }
    lengths = np.unique(np.linspace(1, 1024, 200).round().astype(int)).tolist()
    columns = {}
    for function in functions:
        both = gm.compile(function, dynamic={"x": 0}), gm.compile(function)
        ratios, compilations = {}, 0
        for n in lengths:
            x, misses = draw(n, WIDTH), gm.stats()["miss"]
            found = both[0](w, x)
            compilations += gm.stats()["miss"] - misses
            np.testing.assert_allclose(found, both[1](w, x), atol=1e-3)
            calls = [functools.partial(f, w, x) for f in both]
            times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(5 + 900 // n)]
            ratios[n] = np.divide(*np.min(times, axis=0))
        columns[function.__name__] = {
            "compilations": compilations,
            "median": np.median(list(ratios.values())),
            "lengths over 1.2": sum(ratio > 1.2 for ratio in ratios.values()),
            **{
                f"worst from {least} tokens": max(x for n, x in ratios.items() if n >= least)
                for least in (1, 32, 128)
            },
        }
    show(f"Time with dynamic=, over static, for {len(lengths)} lengths", columns)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*has been compiled")
    names = sys.argv[1:] or ["prefixes", "perceptron", "transformer_block"]
    if "prefixes" in names:
        prefixes()
    if chosen := [f for f in (perceptron, transformer_block) if f.__name__ in names]:
        dynamic(*chosen)
