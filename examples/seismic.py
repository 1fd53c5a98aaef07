"""Recover a medium's wave speed from recordings, by waveform inversion (Tarantola, 1984).

The grid's rows are split over the devices, which exchange one row with each neighbour per step.
The gradient passes back through the time loop from a few checkpoints. Lengths are in grid cells,
and times in steps.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import gradmesh as gm

BACKGROUND, FASTEST, SPONGE, PERIOD = 0.5, 0.7, 12, 32


def true_medium(size):
    """A fast body, a slow one and a dipping layer."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, size, dtype=np.float32)] * 2, indexing="ij")
    fast, slow = np.hypot(x + 0.22, y + 0.2) < 0.18, np.hypot(x - 0.25, y + 0.1) < 0.13
    layer = (abs(y - 0.3 + 0.2 * x) < 0.06) & (abs(x) < 0.4)
    return (BACKGROUND + 0.05 * fast - 0.05 * slow + 0.04 * layer).astype(np.float32)


def on_circle(count, size):
    """The rows and columns of points around the medium, just inside the sponge."""
    angles, radius = 2 * np.pi * np.arange(count) / count, size / 2 - SPONGE - 1
    return tuple(np.rint(size / 2 + radius * f(angles)).astype(int) for f in (np.sin, np.cos))


def laplacian(u):
    p = gm.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def record(speed, source, receivers):
    """What the receivers hear, at each step, of a Ricker wavelet from one source."""
    size = len(speed)
    phase = (np.pi * (np.arange(3 * size) / PERIOD - 1.2)) ** 2
    wavelet = ((1 - 2 * phase) * np.exp(-phase)).astype(speed.dtype)
    # Waves fade towards the edges (Cerjan et al., 1985).
    depth = np.maximum(0, abs(np.arange(size) - (size - 1) / 2) - (size / 2 - SPONGE))
    fade = np.exp(-0.1 * (depth / SPONGE) ** 2).astype(speed.dtype)
    sponge, stiffness = fade[:, None] * fade, speed**2

    before = now = gm.zeros_like(speed)
    heard = gm.zeros((len(wavelet), len(receivers[0])), speed.dtype)
    for step, pulse in enumerate(wavelet):
        after = sponge * (2 * now - sponge * before + stiffness * laplacian(now))
        before, now = now, gm.add_at(after, source, pulse)
        heard[step] = now[receivers]
    return heard


def survey(speed, sources, receivers):
    """The recordings of each source in turn."""
    return gm.scan(lambda _, source: (None, record(speed, source, receivers)), None, sources)[1]


def misfit_and_gradient(speed, sources, receivers, observed, checkpoints):
    """Sums over the sources. One source's history is gone before the next one starts."""

    def misfit(speed, source, heard):
        return gm.sum((record(speed, source, receivers) - heard) ** 2)

    with_slope = gm.value_and_grad(gm.checkpoint(misfit, checkpoints=checkpoints))
    total, slope = 0.0, gm.zeros_like(speed)
    for row, column, heard in zip(*sources, observed, strict=True):
        value, gradient = with_slope(speed, (row, column), heard)
        total, slope = total + value, slope + gradient
    return total, slope


def invert(truth, layout, shots, iterations, checkpoints):
    """The recovered medium, and the misfit before each iteration."""
    sources, receivers = on_circle(shots, len(truth)), on_circle(64, len(truth))
    observed = gm.compile(survey)(gm.relayout(truth, layout), sources, receivers)
    optimizer = gm.optimizers.sgd(lambda done: 0.002 * (1 - done / iterations) ** 2, momentum=0.8)

    @gm.compile
    def improve(speed, state):
        misfit, slope = misfit_and_gradient(speed, sources, receivers, observed, checkpoints)
        # Beside the sources the slope is steep, and would set the step for all the rest.
        optimizer.update(speed, gm.tanh(slope / (3 * gm.std(slope))), state)
        # The scheme is stable up to a speed of 1 / sqrt(2).
        speed[...] = gm.clip(speed, 0, FASTEST)
        return misfit

    speed = gm.full(truth.shape, BACKGROUND, truth.dtype, device=layout)
    state, misfits = optimizer.init(speed), []
    for _ in (bar := tqdm(range(iterations), disable=gm.process_index() > 0)):
        misfits.append(float(improve(speed, state)))
        bar.set_postfix(misfit=f"{misfits[-1]:.3g}")
    return np.asarray(gm.relayout(speed, gm.Layout([], layout.mesh))), misfits


def draw(path, **media):
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(1, len(media))
    for panel, (name, speed) in zip(panels, media.items(), strict=True):
        image = panel.imshow(speed, cmap="RdBu_r", vmin=BACKGROUND - 0.06, vmax=BACKGROUND + 0.06)
        panel.set(title=f"{name} medium".capitalize(), xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label="Wave speed (cells per step)")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--size", type=int, default=160, help="cells along each side")
    parser.add_argument("--shots", type=int, default=8)
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--checkpoints", type=int, default=32, help="0 keeps every step")
    parser.add_argument("--picture", type=Path, default=Path("seismic.png"))
    options = parser.parse_args(arguments)
    if options.size < 4 * SPONGE or min(options.shots, options.iterations) < 1:
        parser.error(f"this needs a size of at least {4 * SPONGE}, a shot and an iteration")

    truth = true_medium(options.size)
    rows = gm.Layout(["rows"], gm.Mesh({"rows": options.devices}))
    found, misfits = invert(
        truth, rows, options.shots, options.iterations, options.checkpoints or None
    )
    error = np.linalg.norm(found - truth) / np.linalg.norm(BACKGROUND - truth)
    if gm.process_index() == 0:
        draw(options.picture, true=truth, recovered=found)
        print(f"misfit: {misfits[-1] / misfits[0]:.2%} of the first; medium's error: {error:.0%}")
    return error, misfits


if __name__ == "__main__":
    main()
