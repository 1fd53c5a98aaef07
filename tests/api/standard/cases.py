"""Running one function in every way that must agree with NumPy."""

import numpy as np
from helpers import assert_same, layouts, modes

import gradmesh as gm

MESHES = [gm.Mesh({"d": 3}), gm.Mesh({"a": 2, "b": 3})]


def draw(rng, *shape, dtype=np.float64):
    values = rng.normal(size=shape)
    is_complex = np.dtype(dtype).kind == "c"
    return np.asarray(values + 1j * rng.normal(size=shape) if is_complex else values).astype(dtype)


def placed(rng, arrays):
    """The arrays in random layouts on one mesh."""
    mesh = MESHES[rng.integers(len(MESHES))]
    choices = [list(layouts(np.ndim(x), mesh)) for x in arrays]
    return [gm.relayout(x, c[rng.integers(len(c))]) for x, c in zip(arrays, choices, strict=True)]


def agrees(function, arrays, expected, rng, tolerance=None):
    """Eager and compiled, on one device and sharded."""
    for run in modes(function):
        for given in (map(gm.asarray, arrays), placed(rng, arrays)):
            assert_same(run(*given), expected, tolerance)
