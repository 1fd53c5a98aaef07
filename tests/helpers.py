"""What many tests share."""

import itertools

import numpy as np

import gradmesh as gm


def modes(function):
    """The function as it is, and compiled."""
    return [function, gm.compile(function)]


def layouts(ndim, mesh):
    """Every way to give the mesh's dimensions, in order, to the axes of an array or to none."""
    for chosen in itertools.product([None, *range(ndim)], repeat=len(mesh.dims)):
        pairs = list(zip(mesh.dims, chosen, strict=True))
        yield gm.Layout([tuple(d for d, a in pairs if a == axis) for axis in range(ndim)], mesh)


def split(x, devices, axis=0):
    """The array with one axis split over a mesh of that many devices."""
    return gm.relayout(x, gm.Layout([None] * axis + ["d"], gm.Mesh({"d": devices})))


def assert_same(actual, expected, tolerance=None):
    """Trees of arrays agree in shape, dtype and value, up to rounding."""
    for got, wanted in zip(gm.tree.leaves(actual), gm.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
            continue
        precise = wanted.dtype in (np.float64, np.complex128)
        bound = tolerance or (1e-11 if precise else 1e-2 if wanted.dtype.itemsize == 2 else 2e-5)
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), rtol=bound, atol=bound)
