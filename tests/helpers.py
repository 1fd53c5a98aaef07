"""What many tests share."""

import inspect
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import gradmesh as gm

TESTS = Path(__file__).parent
# The primitives that have no native rule, or one only for some operands.
LEFT_TO_NUMPY = {"Partition"}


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
        got, wanted = (
            whole(x) if isinstance(x, gm.Array) else np.asarray(x) for x in (got, wanted)
        )
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
            continue
        precise = wanted.dtype in (np.float64, np.complex128)
        bound = tolerance or (1e-11 if precise else 1e-2 if wanted.dtype.itemsize == 2 else 2e-5)
        wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
        np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), rtol=bound, atol=bound)


def launch(script, *arguments, processes=2, options=(), **popen):
    """Start a script as a job. Tests may import their neighbours there too."""
    command = [sys.executable, "-m", "gradmesh", "run", "-n", str(processes), *options]
    paths = os.pathsep.join(map(str, [TESTS, TESTS.parent / "examples", TESTS.parent / "src"]))
    return subprocess.Popen(
        [*command, script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **popen,
    )


def in_job(function, *arguments, processes=2, options=()):
    """The status and output of a job in which each process calls a test module's function."""
    script, module = TESTS / "call.py", inspect.getfile(function)
    job = launch(
        script,
        module,
        function.__name__,
        *map(repr, arguments),
        processes=processes,
        options=options,
    )
    try:
        output = job.communicate(timeout=240)[0]
    finally:
        job.terminate()
    return job.returncode, output


def passes_in_job(function, *arguments, processes=2):
    status, output = in_job(function, *arguments, processes=processes)
    assert status == 0, output
    assert output.count("returned") == processes, output


def vectors(name):
    return json.loads((TESTS / "vectors" / f"{name}.json").read_text("utf-8"))["cases"]


def whole(x):
    """All of an array, wherever its shards are."""
    return np.asarray(gm.relayout(x, gm.Layout([], x.layout.mesh)))
