"""Padding and cropping at the end of each axis."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import lax

from gradmesh.ir import Shape


def enclosing(shapes: Iterable[Shape]) -> Shape:
    return tuple(map(max, zip(*shapes, strict=True)))


def fit(x: jax.Array, shape: Shape) -> jax.Array:
    """`x` cropped, or padded with zeros, to a shape."""
    if x.shape == shape:
        return x
    if not x.size:
        return lax.full(shape, 0, x.dtype)
    x = lax.slice(x, (0,) * x.ndim, tuple(map(min, x.shape, shape)))
    if x.shape == shape:
        return x
    widths = [(0, wanted - length, 0) for length, wanted in zip(x.shape, shape, strict=True)]
    return lax.pad(x, np.zeros((), x.dtype), widths)
