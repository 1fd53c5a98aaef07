"""NumPy's functions, with NumPy's signatures, composed from those of `standard`."""

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.numpy import (
    bits,
    calculus,
    convolution,
    creation,
    diagonals,
    grids,
    histograms,
    joining,
    mapping,
    moments,
    nans,
    numbers,
    padding,
    polynomials,
    products,
    quantiles,
    queries,
    ranges,
    reductions,
    scalar_types,
    selection,
    sets,
    shapes,
    sorting,
    universal,
)  # fmt: skip
from gradmesh.api.numpy.unchanged import lib

CHAPTERS = (
    bits, calculus, convolution, creation, diagonals, grids, histograms, joining, mapping, moments,
    nans, numbers, padding, polynomials, products, quantiles, queries, ranges, reductions,
    scalar_types, selection, sets, shapes, sorting, universal,
)  # fmt: skip

for chapter in CHAPTERS:
    dispatch.register("numpy", {name: getattr(chapter, name) for name in chapter.__all__})
dispatch.register(np.lib.stride_tricks.__name__, vars(lib.stride_tricks))
