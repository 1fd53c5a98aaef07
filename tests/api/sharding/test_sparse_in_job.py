"""Sparse matrices whose rows lie in two processes."""

import numpy as np
import scipy.sparse
from helpers import assert_same, passes_in_job

import gradmesh as gm


def check_arithmetic():
    a = scipy.sparse.random_array((7, 5), density=0.4, rng=0, format="csr")
    x, layout = np.arange(7.0), gm.Layout(["d"], gm.Mesh({"d": 2}))
    uneven = gm.pack([[a[:1], a[1:]][gm.process_index()]], layout)
    for sparse in (gm.relayout(a, layout), uneven):
        found = gm.compile(lambda a: [x @ a, (a @ a.T).diagonal()])(sparse)
        assert_same(found, [x @ a, (a @ a.T).diagonal()])


def test_arithmetic():
    passes_in_job(check_arithmetic)
