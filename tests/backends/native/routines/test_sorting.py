"""Compiled sorts and searches give NumPy's order, ties and NaN included."""

import numpy as np
import pytest

import gradmesh as gm

DTYPES = ["f8", "f4", "u8", "i2", "?", "c16"]


def awkward(rng, shape, dtype):
    """Ties, extremes, and values that differ only in their last bits."""
    if dtype.kind == "c":
        return awkward(rng, (*shape, 2), np.dtype("f8")).view(dtype)[..., 0]
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        near = 1 + np.arange(40) * np.finfo(dtype).eps
        pool = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, *near, *-near, *rng.normal(size=20)]
        return rng.choice(np.array(pool, dtype), shape)
    limits = np.iinfo(dtype)
    pool = [*range(limits.min, limits.min + 20), *range(limits.max - 20, limits.max + 1), 0, 1, 77]
    return rng.choice(np.array(pool, dtype), shape)


@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)), ids=str)
def test_sorts_and_searches(dtype, run_by_numpy):
    rng = np.random.default_rng(0)
    x, y = awkward(rng, (13, 300), dtype), awkward(rng, (50, 1, 9), dtype)

    def orders(xp, x, y, table):
        lines = [(x, 0), (x, 1), (y, 0), (y, 1), (y[0], 1)]
        return [
            *(xp.sort(*line) for line in lines),
            *(xp.argsort(*line, stable=True) for line in lines),
            *(xp.searchsorted(table[:n], y, side) for n in (1, 300) for side in ("left", "right")),
            xp.searchsorted(table[:0], y),
        ]

    table = np.sort(x[0])
    found = gm.compile(lambda *given: orders(gm, *given))(x, y, table)
    for own, wanted in zip(found, orders(np, x, y, table), strict=True):
        np.testing.assert_array_equal(np.asarray(own), wanted, strict=True)
    assert not run_by_numpy
