"""NumPy's own functions, called on gradmesh's arrays."""

import numpy as np
import pytest

import gradmesh as gm
from gradmesh.api import dispatch

HOST = np.array([[3.0, -1.0, 2.0], [-4.0, 0.5, 6.0]])


def test_functions_and_their_methods_are_found():
    assert dispatch.lookup(np.zeros) is gm.zeros
    assert dispatch.lookup(np.add.outer) == gm.add.outer
    assert dispatch.lookup(np.savetxt) is None
    assert dispatch.lookup([]) is None


def test_numpys_functions_compile_and_differentiate():
    slope = gm.compile(gm.grad(lambda x: np.sum(np.cumsum(np.where(x > 0, x, 0), axis=1))))
    assert slope(HOST).tolist() == [[3, 0, 1], [0, 2, 1]]


def test_a_missing_function_runs_in_numpy_or_is_named():
    assert np.array2string(gm.asarray(HOST)) == np.array2string(HOST)
    with pytest.raises(gm.TraceError, match=r"numpy\.array2string"):
        gm.compile(np.array2string)(gm.asarray(HOST))
