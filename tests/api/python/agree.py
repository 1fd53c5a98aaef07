"""Comparing a compiled function with Python on NumPy arrays."""

import copy

import numpy as np

import gradmesh as gm
from gradmesh.primitives.control.loop_switch import Loop


def assert_close(found, expected):
    for x, y in zip(gm.tree.leaves(found), gm.tree.leaves(expected), strict=True):
        if isinstance(y, str):
            assert x == y
        else:
            np.testing.assert_allclose(np.asarray(x), np.asarray(y), 1e-8, 1e-9, strict=False)
            assert np.shape(x) == np.shape(y)


def agrees(function, *calls):
    """Results and writes are Python's for each tuple of arguments. Returns the function."""
    compiled = gm.compile(function)
    for call in calls:
        given, expected = copy.deepcopy(call), copy.deepcopy(call)
        assert_close([compiled(*given), given], [function(*expected), expected])
    return compiled


def program(function, *args):
    compiled = gm.compile(function)
    return compiled._specialize(*compiled._flatten(args, {}))[0]._program


def loops(function, *args):
    return sum(isinstance(equation.op, Loop) for equation in program(function, *args).walk())


def compilations(compiled):
    return compiled._cache.misses
