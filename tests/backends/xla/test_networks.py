"""Neural networks through XLA give what they give natively."""

import numpy as np
import pytest
from backends.xla.meshes import mesh, split
from helpers import assert_same

import gradmesh as gm
from gradmesh import nn
from gradmesh.primitives.neural import attention


def loss(weights, images):
    x = nn.max_pool(nn.gelu(nn.conv(images, weights["filters"], padding=1)), 3, 2, 1)
    x = nn.avg_pool(nn.conv_transpose(x, weights["filters"], stride=2), 2)
    x = nn.attention(x, x[:, :1], x[:, 1:], causal=True).reshape(len(x), -1)
    return nn.cross_entropy(gm.top_k(nn.linear(x, weights["dense"]), 3).values, np.arange(3))


@pytest.mark.parametrize(("dtype", "axis"), [(gm.float32, 2), (gm.bfloat16, 0)])
def test_a_gradient_with_every_layer(dtype, axis):
    rng = np.random.default_rng(0)
    shapes = {"filters": (4, 2, 3, 3), "dense": (6, 40)}
    weights = {name: rng.normal(0, 0.2, shape).astype(dtype) for name, shape in shapes.items()}
    images, both = rng.normal(size=(3, 2, 10, 8)).astype(dtype), gm.compile(gm.value_and_grad(loss))
    tolerance = 1e-4 if dtype == gm.float32 else 5e-2
    assert_same(both(weights, split(images, 2, axis)), both(weights, images), tolerance)


def test_attention_in_several_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 1)
    q, k, v, bias = np.random.default_rng(0).normal(size=(4, 1, 2, 70, 70))
    both = gm.compile(
        gm.value_and_grad(
            lambda *x: gm.sum(nn.attention(*x, mask=bias, causal=True) ** 2), (0, 1, 2)
        )
    )
    assert_same(both(split(q, 1), k, v), both(q, k, v))


def test_narrow_products_accumulate_in_float32():
    x = gm.relayout(np.ones((2, 3000), gm.bfloat16), gm.Layout([], mesh(d=1)))
    assert_same(gm.compile(lambda x: x @ x.T)(x), np.full((2, 2), 3000, gm.bfloat16))


def test_check_finite():
    with pytest.raises(FloatingPointError, match="log"), gm.check_finite():
        gm.compile(gm.log)(split(np.arange(4.0), 2)).tolist()
