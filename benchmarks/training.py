"""What training a large model costs besides arithmetic: its first step, and its memory.

python benchmarks/training.py first-step
python benchmarks/training.py attention
python benchmarks/training.py sharded
"""

import os
import resource
import sys
import tempfile
import time

import numpy as np
from turns import report, show, take_turns

import gradmesh as gm
from gradmesh import nn

# The shape of SmolLM2-135M.
LAYERS, WIDTH, HIDDEN, HEADS, KEY_HEADS, WORDS = 30, 576, 1536, 9, 3, 49152
HEAD = WIDTH // HEADS
OPTIMIZER = gm.optimizers.adamw(max_norm=1.0)


def language_model():
    shapes = {"q": (WIDTH, WIDTH), "o": (WIDTH, WIDTH), "down": (WIDTH, HIDDEN)}
    shapes |= dict.fromkeys("kv", (KEY_HEADS * HEAD, WIDTH))
    shapes |= dict.fromkeys(["gate", "up"], (HIDDEN, WIDTH))
    shapes |= dict.fromkeys(["norm1", "norm2"], (WIDTH,))
    block = {n: np.random.default_rng(0).random(x, np.float32) / 50 for n, x in shapes.items()}
    blocks = [gm.tree.map(gm.asarray, block) for _ in range(LAYERS)]
    return {"words": gm.full((WORDS, WIDTH), 0.01, gm.float32), "blocks": blocks}


def next_word_loss(weights, tokens):
    x = weights["words"][tokens[:, :-1]]
    batch, length, _ = x.shape
    angles = np.arange(length)[:, None] * 1e5 ** -np.tile(np.arange(0, 1, 2 / HEAD), 2)
    cos, sin = (gm.asarray(f(angles), gm.float32) for f in (np.cos, np.sin))

    def heads(x, w):
        return gm.permute_dims(nn.linear(x, w).reshape(batch, length, -1, HEAD), (0, 2, 1, 3))

    def rotated(x):
        return x * cos + gm.concat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin

    for w in weights["blocks"]:
        y = nn.rms_norm(x, w["norm1"])
        q, k, v = (heads(y, w[name]) for name in "qkv")
        y = nn.attention(rotated(q), rotated(k), v, causal=True)
        x = x + nn.linear(gm.permute_dims(y, (0, 2, 1, 3)).reshape(x.shape), w["o"])
        y = nn.rms_norm(x, w["norm2"])
        x = x + nn.linear(nn.silu(nn.linear(y, w["gate"])) * nn.linear(y, w["up"]), w["down"])
    return nn.cross_entropy(nn.linear(nn.rms_norm(x), weights["words"]), tokens[:, 1:])


def trainer(loss):
    @gm.compile
    def step(weights, state, batch):
        value, gradient = gm.value_and_grad(loss)(weights, batch)
        OPTIMIZER.update(weights, gradient, state)
        return value

    return step


def time_steps(column):
    weights, step, figures = language_model(), trainer(next_word_loss), {}
    state, tokens = OPTIMIZER.init(weights), np.arange(129)[None]
    for name in ("First step", "Second step"):
        start = time.perf_counter()
        float(step(weights, state, tokens))
        figures[name] = time.perf_counter() - start
    report(column, figures)


def first_step():
    with tempfile.TemporaryDirectory() as os.environ["GRADMESH_CACHE_DIR"]:
        columns = ["No cache", "With the disk cache"]
        show("Seconds", take_turns([[*COMMAND, "time_steps", own] for own in columns], 1))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def attend(library):
    def gradient(length):
        arrays = [np.ones((1, 18, length, 64), np.float32) for _ in range(3)]
        if library == "PyTorch":
            import torch

            tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]
            attention = torch.nn.functional.scaled_dot_product_attention
            return torch.autograd.grad((attention(*tensors, is_causal=True) ** 2).sum(), tensors)
        total = gm.grad(lambda *x: gm.sum(nn.attention(*x, causal=True) ** 2), (0, 1, 2))
        return gm.compile(total)(*arrays)

    gradient(16)
    before = peak()
    gradient(2048)
    report(library, {"The gradient of causal attention, 18 heads of 2,048 x 64": peak() - before})


def attention():
    show("MB", take_turns([[*COMMAND, "attend", own] for own in ("gradmesh", "PyTorch")], 1), 1e-6)


def residual_loss(weights, x):
    for w in weights:
        x = gm.checkpoint(lambda x, w: x + nn.gelu(nn.linear(x, w)))(x, w)
    return gm.mean(x**2)


def hold(column):
    mesh = gm.Mesh({"data": gm.process_count()})
    rows = gm.Layout(["data"], mesh)
    with gm.default_layout(rows if column == "Fully sharded" else gm.Layout([], mesh)):
        weights = [gm.full((1024, 1024), 1e-4, gm.float32) for _ in range(32)]
    with gm.default_layout(rows):
        x = gm.ones((1024, 1024), gm.float32)
    step, state = trainer(residual_loss), OPTIMIZER.init(weights)
    for _ in range(2):
        float(step(weights, state, x))
    peaks = gm.pack([np.array([peak()])], rows)
    figures = {"The largest peak of a process": int(gm.max(peaks))}
    figures["By `explain`, which leaves out Python"] = step.explain(weights, state, x).peak_bytes
    if gm.process_index() == 0:
        report(column, figures)


def sharded():
    job = [sys.executable, "-m", "gradmesh", "run", "-n", "8", __file__, "hold"]
    show("MB", take_turns([[*job, own] for own in ("Fully sharded", "Replicated")], 1), 1e-6)


COMMAND = [sys.executable, __file__]

if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or sys.exit(__doc__)
    globals()[name.replace("-", "_")](*arguments)
