"""Classify scikit-learn's handwritten digits with a layer that iterates until it settles.

Data parallel: each device takes its rows of every batch, the short last one included.
The images are from the UCI optical recognition set (Alpaydin and Kaynak, 1998).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import gradmesh as gm

HIDDEN, BATCH, HELD_OUT = 64, 64, 360
OPTIMIZER = gm.optimizers.sgd(0.1, momentum=0.9)


def logits(weights, images):
    drive = images @ weights["input"] + weights["bias"]
    # With a small enough norm the iteration contracts, and so ends.
    feedback = weights["feedback"] / gm.sqrt(1 + gm.sum(weights["feedback"] ** 2))

    hidden, change = gm.zeros_like(drive), 1.0
    while change > 1e-3:
        updated = gm.tanh(drive + hidden @ feedback)
        hidden, change = updated, gm.max(gm.abs(updated - hidden))
    return hidden @ weights["output"]


def loss(weights, images, labels):
    return gm.nn.cross_entropy(logits(weights, images), labels)


@gm.compile
def train_step(weights, state, images, labels):
    value, gradient = gm.value_and_grad(loss)(weights, images, labels)
    OPTIMIZER.update(weights, gradient, state)
    return value


@gm.compile
def accuracy(weights, images, labels):
    return gm.mean(gm.argmax(logits(weights, images), axis=1) == labels)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--float64", action="store_true")
    parser.add_argument("--losses", type=Path, help="write the first epoch's losses as JSON")
    options = parser.parse_args(arguments)

    rng, dtype = np.random.default_rng(0), np.float64 if options.float64 else np.float32
    images, labels = load_digits(return_X_y=True)
    order = rng.permutation(len(images))
    examples = (images[order] / 16).astype(dtype), labels[order]
    mesh = gm.Mesh({"batch": options.devices})
    by_row = gm.Layout(["batch"], mesh)
    training = gm.data.Dataset.from_arrays([x[HELD_OUT:] for x in examples])
    batches = gm.data.distribute(training.shuffle(seed=0).batch(BATCH), by_row)

    shapes = {
        "input": (64, HIDDEN),
        "bias": (HIDDEN,),
        "feedback": (HIDDEN, HIDDEN),
        "output": (HIDDEN, 10),
    }
    weights = {name: rng.normal(0, 0.1, shape).astype(dtype) for name, shape in shapes.items()}
    weights = gm.nn.shard(weights, mesh, {})
    state = OPTIMIZER.init(weights)

    is_first, losses = gm.process_index() == 0, []
    for _ in (progress := tqdm(range(options.epochs), unit="epoch", disable=not is_first)):
        losses += [float(train_step(weights, state, *batch)) for batch in batches]
        progress.set_postfix(loss=f"{losses[-1]:.4f}")
    score = float(accuracy(weights, *(gm.relayout(x[:HELD_OUT], by_row) for x in examples)))
    if is_first:
        print(f"held-out accuracy: {score:.1%}")
        if options.losses:
            options.losses.write_text(json.dumps(losses[: batches.cardinality]))
    return score


if __name__ == "__main__":
    main()
