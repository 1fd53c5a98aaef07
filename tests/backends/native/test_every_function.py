"""Every array function, compiled on random layouts and differentiated, against NumPy."""

import zlib

import numpy as np
import pytest
from calls import CALLS, EAGER_ONLY, NUMPY, host_inputs
from helpers import LEFT_TO_NUMPY, assert_same, layouts

import gradmesh as gm

MESH = gm.Mesh({"a": 2, "b": 3})
# Their values are not defined, or only up to signs and order.
UNDEFINED = ("empty", "empty_like", "linalg.eig", "linalg.eigvals")
COMPILED = [name for name in sorted(CALLS) if not name.startswith(EAGER_ONLY)]


def call(name, xp, given):
    return gm.tree.leaves(eval(CALLS[name], {"xp": xp, **given}))


def used_inputs(name, dtype):
    used = compile(CALLS[name], name, "eval").co_names
    return {key: x for key, x in host_inputs(1000, dtype, order=5).items() if key in used}


def test_the_table_has_every_function():
    chapters = {"": gm, "linalg.": gm.linalg, "fft.": gm.fft}
    public = {
        prefix + name
        for prefix, module in chapters.items()
        for name, value in vars(module).items()
        if getattr(value, "__module__", "").startswith("gradmesh.api.standard")
        and name in getattr(module, "__all__", [name])
        and not (name.startswith("_") or (prefix and hasattr(gm, name)))
    }
    about_types = {"broadcast_shapes", "finfo", "iinfo", "isdtype", "result_type"}
    assert public - set(CALLS) == {*about_types, "from_dlpack"}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_on_a_random_layout(name, run_by_numpy):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    hosts = used_inputs(name, "float64")
    placed = {
        key: gm.relayout(x, rng.choice(list(layouts(x.ndim, MESH)))) for key, x in hosts.items()
    }
    found = gm.compile(lambda given: call(name, gm, given))(placed)
    reference = gm if name in UNDEFINED else NUMPY
    assert_same(found, call(name, reference, hosts), tolerance=1e-9)
    assert run_by_numpy <= LEFT_TO_NUMPY


@pytest.mark.parametrize(
    "name", sorted(set(CALLS) - {"nextafter", "isin", "searchsorted", *UNDEFINED})
)
def test_derivatives(name):
    hosts = used_inputs(name, "float64")
    if "s" in hosts:
        hosts["s"] = hosts["s"] + np.arange(len(hosts["s"]))
    fixed = {key: gm.asarray(x) for key, x in hosts.items()}
    varied = {key: x for key, x in fixed.items() if x.dtype.kind in "fc"}
    gm.testing.check_gradients(
        lambda own: call(name, gm, fixed | own), varied, step=1e-7, tolerance=1e-4
    )
