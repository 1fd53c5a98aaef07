import numpy as np
import pytest
import ring_attention as example
import scipy.special
from helpers import assert_same

import gradmesh as gm


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_value_and_gradients_match_plain_attention(devices):
    q, k, v, _ = inputs = np.random.default_rng(0).normal(size=(4, 2, 12, 4))
    layout = gm.Layout([None, "ring"], gm.Mesh({"ring": devices}))
    ring = example.with_gradients(example.ring_attention(layout))
    assert_same(ring(*inputs), example.with_gradients(example.plain_attention)(*inputs))
    weights = scipy.special.softmax(np.where(np.tri(12), q @ k.mT / 2, -np.inf), axis=2)
    assert_same(ring(*inputs)[0], weights @ v)


def test_runs():
    assert max(example.main(["--blocks", "16"])) < 1e-5
