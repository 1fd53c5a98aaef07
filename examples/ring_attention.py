"""Causal ring attention (Liu, Zaharia and Abbeel, 2023), checked against plain attention.

Each device holds one block of the sequence. Keys and values travel round the ring, and a running
softmax (Milakov and Gimelshein, 2018) takes in each block, so no device holds all the keys.
"""

import argparse
import math

from tqdm import tqdm

import gradmesh as gm


def plain_attention(q, k, v):
    return gm.nn.attention(q, k, v, causal=True)


def ring(comm, q, k, v):
    """For arrays of (heads, positions, features)."""
    block = q.shape[1]
    onwards = [(rank, (rank + 1) % comm.size) for rank in range(comm.size)]

    # The backward pass computes each block's scores again, instead of keeping them.
    @gm.checkpoint
    def absorb(running, k, v, owner):
        peak, total, result = running
        is_past = owner * block + gm.arange(block) <= comm.rank * block + gm.arange(block)[:, None]
        own = gm.where(is_past, q @ k.mT / math.sqrt(q.shape[2]), -gm.inf)
        higher = gm.stop_gradient(gm.maximum(peak, gm.max(own, axis=2, keepdims=True)))
        weights, fade = gm.exp(own - higher), gm.exp(peak - higher)
        total = total * fade + gm.sum(weights, axis=2, keepdims=True)
        return higher, total, result * fade + weights @ v

    running = absorb((-gm.inf, 0, 0), k, v, comm.rank)
    for hop in range(1, comm.size):
        k, v = comm.permute(k, onwards), comm.permute(v, onwards)
        # The blocks that come later are from the future, and have nothing to add.
        if hop <= comm.rank:
            running = absorb(running, k, v, comm.rank - hop)
    _, total, result = running
    return result / total


def ring_attention(layout):
    """Attention for arrays whose positions the layout splits into equal blocks."""
    return gm.per_device(ring, inputs=[layout] * 3, outputs=layout)


def with_gradients(attention):
    @gm.compile
    def run(q, k, v, cotangent):
        result, pull_back = gm.vjp(attention, q, k, v)
        return result, *pull_back(cotangent)

    return run


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--blocks", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--features", type=int, default=64)
    options = parser.parse_args(arguments)

    layout = gm.Layout([None, "ring"], gm.Mesh({"ring": options.devices}))
    both = with_gradients(ring_attention(layout)), with_gradients(plain_attention)
    is_first, errors = gm.process_index() == 0, []
    for block in tqdm(options.blocks, unit="length", disable=not is_first):
        shape = options.heads, block * options.devices, options.features
        keys = gm.random.split(gm.random.key(block), 4)
        with gm.default_layout(layout):
            inputs = [gm.random.normal(key, shape, gm.float32) for key in keys]
        pairs = zip(*(run(*inputs) for run in both), strict=True)
        errors.append(max(float(gm.max(abs(ours - plain))) for ours, plain in pairs))
        if is_first:
            tqdm.write(f"{shape[1]} positions: value and gradients within {errors[-1]:.0e}")
    return errors


if __name__ == "__main__":
    main()
