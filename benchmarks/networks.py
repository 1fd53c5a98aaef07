"""The parts of neural networks, compiled, beside PyTorch. The two take turns.

python benchmarks/networks.py [words that a row's name must hold]
"""

import sys
import time

import numpy as np
import torch
from turns import median_time, show

import gradmesh as gm
from gradmesh import nn

F = torch.nn.functional


def conv(batch, channels, side, filters, size, stride=1, groups=1):
    options = {"stride": stride, "padding": size // 2, "groups": groups}
    return (
        lambda x, w: nn.conv(x, w, **options),
        lambda x, w: F.conv2d(x, w, **options),
        [(batch, channels, side, side), (filters, channels // groups, size, size)],
    )


def attention(*shape, causal=False):
    return (
        lambda *x: nn.attention(*x, causal=causal),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal),
        [shape] * 3,
    )


def linear(rows, inputs, outputs):
    return nn.linear, F.linear, [(rows, inputs), (outputs, inputs)]


def product(rows, inner, columns):
    return gm.matmul, torch.matmul, [(rows, inner), (inner, columns)]


POOL = lambda x: nn.max_pool(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1), [(8, 64, 112, 112)]
TOP = lambda x: gm.top_k(x, 50)[0], lambda x: torch.topk(x, 50)[0], [(10, 49152)]
BOTH = {
    "conv 3 x 3, 8 x 64 x 56 x 56": conv(8, 64, 56, 64, 3),
    "conv 3 x 3, 8 x 512 x 7 x 7": conv(8, 512, 7, 512, 3),
    "conv 3 x 3, stride 2, 8 x 256 x 28 x 28": conv(8, 256, 28, 256, 3, 2),
    "conv 1 x 1, 8 x 256 x 14 x 14 to 1,024": conv(8, 256, 14, 1024, 1),
    "conv 1 x 1, 8 x 256 x 56 x 56 to 64": conv(8, 256, 56, 64, 1),
    "conv 7 x 7, stride 2, 8 x 3 x 224 x 224": conv(8, 3, 224, 64, 7, 2),
    "conv 3 x 3, depthwise, 8 x 192 x 28 x 28": conv(8, 192, 28, 192, 3, groups=192),
    "max pool 3 x 3, 8 x 64 x 112 x 112": POOL,
    "attention, causal, 9 x 1,024 x 64": attention(1, 9, 1024, 64, causal=True),
    "attention, 48 x 197 x 64": attention(4, 12, 197, 64),
    "linear, 128 x 768 to 3,072": linear(128, 768, 3072),
    "linear, 1,024 x 3,072 to 768": linear(1024, 3072, 768),
    "bfloat16 (2,048 x 576) @ (576 x 1,536)": product(2048, 576, 1536),
}
FORWARD = {
    "top 50 of 10 x 49,152": TOP,
    "conv 3 x 3, 1 x 256 x 14 x 14": conv(1, 256, 14, 256, 3),
    "linear, 1 x 576 to 49,152": linear(1, 576, 49152),
    "linear, 10 x 576 to 49,152": linear(10, 576, 49152),
    "bfloat16 linear, 1 x 576 to 49,152": linear(1, 576, 49152),
    "bfloat16 linear, 10 x 576 to 49,152": linear(10, 576, 49152),
    "(10 x 576) @ (576 x 49,152)": product(10, 576, 49152),
    "bfloat16 (10 x 576) @ (576 x 49,152)": product(10, 576, 49152),
}


def calls(name, ours, theirs, shapes):
    dtype = "bfloat16" if "bfloat16" in name else "float32"
    hosts = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    arrays = [gm.asarray(x).astype(getattr(gm, dtype)) for x in hosts]
    tensors = [torch.tensor(x, dtype=getattr(torch, dtype)) for x in hosts]
    forward = gm.compile(ours)
    if not name.endswith("and gradient"):
        return lambda: forward(*arrays), lambda: theirs(*tensors)

    @gm.compile
    def both(seed, *arrays):
        result, pull_back = gm.vjp(ours, *arrays)
        return result, pull_back(seed)

    tensors = [x.requires_grad_() for x in tensors]
    seed, their_seed = forward(*arrays), theirs(*tensors).detach()
    return (
        lambda: both(seed, *arrays),
        lambda: torch.autograd.grad(theirs(*tensors), tensors, their_seed),
    )


def main(words):
    rows = FORWARD | {
        name + end: own for name, own in BOTH.items() for end in ("", ", and gradient")
    }
    columns = {"gradmesh": {}, "PyTorch": {}}
    for name, row in rows.items():
        if words and not any(word in name for word in words):
            continue
        turns = list(zip(columns.values(), calls(name, *row), strict=True))
        for figures, call in turns * 2:
            # The other's threads spin for a while after each call.
            time.sleep(0.02)
            figures[name] = min(figures.get(name, np.inf), median_time(call, 0.04))
    columns["Speed-up"] = {
        row: x / columns["gradmesh"][row] / 1e3 for row, x in columns["PyTorch"].items()
    }
    show("Milliseconds", columns, 1e3)


if __name__ == "__main__":
    main(sys.argv[1:])
