"""Time a training step on gradmesh's XLA backend, and the same step written in JAX.

    python benchmarks/xla_step.py

Both run in this process, on the same devices, and take turns. Each keeps its median turn.
"""

import argparse
import itertools
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import gradmesh as gm

# The batch size, and the widths of the layers.
MODELS = [(128, [64, 128, 10]), (256, [784, 512, 512, 10]), (1024, [1024, 1024, 1024, 10])]
# The devices, and the mesh dimensions of the batch and of the hidden units.
SPLITS = {"one device": (1, None, None), "data": (2, "d", None), "model": (2, None, "d")}


def training_step(xp, value_and_grad, logsumexp, layers, x, y):
    """One step of gradient descent for a classifier."""

    def loss(layers):
        h = x
        for w, b in layers[:-1]:
            h = xp.tanh(h @ w + b)
        logits = h @ layers[-1][0] + layers[-1][1]
        return xp.mean(logsumexp(logits, axis=1) - xp.sum(logits * y, axis=1))

    value, gradients = value_and_grad(loss)(layers)
    pairs = zip(layers, gradients, strict=True)
    return [(w - 0.01 * dw, b - 0.01 * db) for (w, b), (dw, db) in pairs], value


def inputs(batch, widths, rows, hidden, place):
    rng, layers = np.random.default_rng(0), []
    for number, shape in enumerate(itertools.pairwise(widths)):
        # Layers are split by columns and by rows in turn.
        specs = [hidden, None] if number % 2 else [None, hidden]
        w = rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        layers.append((place(w, specs), place(np.zeros(shape[1], np.float32), specs[1:])))
    x = rng.standard_normal((batch, widths[0]), np.float32)
    y = np.eye(widths[-1], dtype=np.float32)[rng.integers(widths[-1], size=batch)]
    return layers, place(x, [rows, None]), place(y, [rows, None])


def with_gradmesh(model, devices, *dims):
    mesh = gm.Mesh({"d": devices}, backend="xla")
    given = inputs(*model, *dims, lambda x, specs: gm.relayout(x, gm.Layout(specs, mesh)))
    return gm.compile(partial(training_step, gm, gm.value_and_grad, gm.logsumexp)), *given


def with_jax(model, devices, *dims):
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ["d"])

    def place(x, specs):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*specs)))

    step = partial(training_step, jnp, jax.value_and_grad, jax.nn.logsumexp)
    return jax.jit(step), *inputs(*model, *dims, place)


def train(steps, step, layers, x, y):
    """The seconds a step, and the last loss. Reading that waits for all the steps."""
    start = time.perf_counter()
    for _ in range(steps):
        layers, loss = step(layers, x, y)
    loss = float(loss)
    return (time.perf_counter() - start) / steps, loss


def measure(model, split, options):
    contenders = []
    for make in (with_gradmesh, with_jax):
        contenders.append(make(model, *split))
        train(2, *contenders[-1])
    (seconds, loss), (_, expected) = (train(3, *own) for own in contenders)
    np.testing.assert_allclose(loss, expected, rtol=1e-4)
    steps = max(2, round(options.seconds / seconds))
    turns = [[train(steps, *own)[0] for own in contenders] for _ in range(options.rounds)]
    return map(statistics.median, zip(*turns, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of one turn")
    options = parser.parse_args()
    # gradmesh always multiplies float32 matrices in full precision. On a GPU, JAX must be asked.
    jax.config.update("jax_default_matmul_precision", "highest")
    print(
        "| Batch, widths | Split | gradmesh, ms | JAX, ms | Ratio |\n| --- | --- |" + " ---: |" * 3
    )
    ratios = []
    for model in MODELS:
        for name, split in SPLITS.items():
            # The first case has one device, and lets gradmesh set JAX's devices up.
            if ratios and split[0] > jax.local_device_count():
                continue
            ours, theirs = measure(model, split, options)
            ratios.append(ours / theirs)
            cells = [f"{model[0]}, {'-'.join(map(str, model[1]))}", name]
            cells += [f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{ratios[-1]:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| Geometric mean | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
