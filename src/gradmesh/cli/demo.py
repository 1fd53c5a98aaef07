"""`gradmesh demo`: fit a neural ODE through an adaptive solver, data parallel over the cores."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from tqdm import tqdm

import gradmesh as gm
from gradmesh.cli.arguments import at_least
from gradmesh.layout.job import core_count

EXAMPLES, BATCH, HIDDEN, DURATION, TOLERANCE = 1000, 256, 32, 1.5, 1e-3
Weights = dict[str, Any]


def solve(slope: Callable[[Any], Any], y: Any) -> Any:
    """Heun's method. Its difference from Euler's sets the step, so the data decides the trips."""
    t, dt = 0.0, 0.1
    while t < DURATION:
        dt = min(dt, DURATION - t)
        first = slope(y)
        second = slope(y + dt * first)
        error: Any = gm.stop_gradient(gm.max(abs(second - first)) * dt / (2 * TOLERANCE))
        if error <= 1:
            t, y = t + dt, y + dt / 2 * (first + second)
        dt *= min(max(0.9 / error**0.5, 0.2), 4)
    return y


def pendulum(y: Any) -> Any:
    angle, speed = y[:, 0], y[:, 1]
    return gm.stack([speed, -gm.sin(angle) - 0.2 * speed], axis=1)


def network(weights: Weights, y: Any) -> Any:
    return gm.tanh(y @ weights["inner"] + weights["bias"]) @ weights["outer"]


def loss(weights: Weights, start: Any, end: Any) -> Any:
    return gm.mean((solve(functools.partial(network, weights), start) - end) ** 2)


@gm.compile
def train_step(weights: Weights, velocity: Weights, start: Any, end: Any) -> tuple[Any, ...]:
    value, gradient = gm.value_and_grad(loss)(weights, start, end)
    velocity = gm.tree.map(lambda v, g: 0.9 * v + g, velocity, gradient)
    return gm.tree.map(lambda w, v: w - 0.02 * v, weights, velocity), velocity, value


def run(options: argparse.Namespace) -> int:
    began, rng = time.perf_counter(), np.random.default_rng(0)
    mesh = gm.Mesh({"batch": options.devices})
    starts = rng.uniform(-2, 2, (EXAMPLES, 2)).astype(np.float32)
    ends = np.asarray(solve(pendulum, starts))
    dataset = gm.data.Dataset.from_arrays((starts, ends)).shuffle(seed=0).batch(BATCH)
    batches = gm.data.distribute(dataset, gm.Layout(["batch"], mesh))
    shapes = {"inner": (2, HIDDEN), "bias": (HIDDEN,), "outer": (HIDDEN, 2)}
    weights = {
        name: gm.relayout(rng.normal(0, 0.3, shape).astype(np.float32), gm.Layout([], mesh))
        for name, shape in shapes.items()
    }
    velocity = gm.tree.map(gm.zeros_like, weights)

    print("Learning a pendulum's dynamics from the two ends of its trajectories.\n")
    print(train_step.explain(weights, velocity, *next(iter(batches))), end="\n\n")
    losses = []
    for epoch in tqdm(range(options.epochs), unit="epoch"):
        total = 0.0
        for start, end in batches:
            weights, velocity, value = train_step(weights, velocity, start, end)
            total += float(value) * len(start)
        losses.append(total / EXAMPLES)
        if epoch % max(1, options.epochs // 8) == 0:
            tqdm.write(f"epoch {epoch:4}  loss {losses[-1]:.5f}")
    seconds = time.perf_counter() - began
    print(f"\nThe loss fell from {losses[0]:.5f} to {losses[-1]:.5f} in {seconds:.1f} s.")
    return 0


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=at_least(1), default=core_count(), help="default: all cores"
    )
    parser.add_argument("--epochs", type=at_least(1), default=200)
    parser.set_defaults(command=run)
