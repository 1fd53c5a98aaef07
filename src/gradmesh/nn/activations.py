"""Functions of each element, or of each row."""

import math
from typing import Literal

from gradmesh.api import random
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_array, value_of
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementary import erf, exp, log, logaddexp, sigmoid
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.statistics import max as largest, sum as total
from gradmesh.nn.operands import float_dtype, rounded, widened
from gradmesh.primitives.arrays.elementwise import StopGradient


@fused
def relu(x: ArrayLike) -> Array:
    """`x` where it is positive, and otherwise 0. The derivative at 0 is 0."""
    x = as_array(x)
    return where(x <= 0, 0, x)


@fused
def gelu(x: ArrayLike, approximate: Literal["none", "tanh"] = "none") -> Array:
    """`x` times the normal distribution's function at `x` (Hendrycks and Gimpel, 2016)."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu needs approximate='none' or 'tanh', got {approximate!r}")
    x = widened(x, dtype := float_dtype("gelu", x))
    if approximate == "none":
        return rounded(x * (0.5 + 0.5 * erf(x * math.sqrt(0.5))), dtype)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its digits for negative u.
    return rounded(x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)), dtype)


@fused
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`."""
    x = widened(x, dtype := float_dtype("silu", x))
    return rounded(x * sigmoid(x), dtype)


@fused
def softplus(x: ArrayLike, beta: float = 1.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    x = widened(x, dtype := float_dtype("softplus", x))
    return rounded(logaddexp(x * beta, 0) / beta, dtype)


def centred_on_peak(x: Array, axis: int) -> Array:
    """`x` less its largest element, so that large logits lose no digits."""
    if 0 in value_of(x).shape:
        return x
    return x - Array(StopGradient()(value_of(largest(x, axis, keepdims=True))))


@fused
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`log(softmax(x))`, without overflow."""
    x = centred_on_peak(widened(x, dtype := float_dtype("log_softmax", x)), axis)
    return rounded(x - log(total(exp(x), axis, keepdims=True)), dtype)


def dropout(key: ArrayLike, x: ArrayLike, p: ArrayLike = 0.5, training: bool = True) -> Array:
    """Zero each element with probability `p`, and scale the others to keep the mean.

    Which are dropped depends on the key alone, and not on the layout.
    """
    is_number = isinstance(p, int | float)
    if is_number and not 0 <= p <= 1:
        raise ValueError(f"dropout needs a probability from 0 to 1, got {p}")
    if not training or (is_number and p == 0):
        return as_array(x)
    x = widened(x, dtype := float_dtype("dropout", x))
    gain = widened(1 / where(p < 1, 1 - p, 1), dtype)
    return rounded(where(random.bernoulli(key, p, x.shape), 0, x * gain), dtype)
