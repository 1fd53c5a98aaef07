"""Random plain Python gives Python's results and writes when compiled, and eager gradients.

`PYTHON_PROGRAMS=0:3000` runs a longer campaign.
"""

import os
import runpy

import numpy as np
import pytest
from api.python.agree import assert_close
from api.python.random_python import Writer
from helpers import split

import gradmesh as gm

SEEDS = range(*map(int, os.environ.get("PYTHON_PROGRAMS", "0:24").split(":")))


def written(seed, folder, renames):
    path = folder / f"program{seed}.py"
    path.write_text(Writer(seed, renames).function())
    print(path.read_text().partition("def function")[2])
    return runpy.run_path(str(path))["function"]


def arguments(seed, case):
    rng = np.random.default_rng([seed, case])
    arrays = [rng.uniform(-1, 1, shape) for shape in [(4, 5), 5, 5]]
    return [*arrays, int(rng.integers(6)), float(rng.uniform(-1, 1))]


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize("seed", SEEDS)
def test_results_and_writes_are_pythons(seed, tmp_path):
    renames = seed % 3 == 2
    function = written(seed, tmp_path, renames)
    compiled = gm.compile(function)
    for case in range(4):
        expected, given = arguments(seed, case), arguments(seed, case)
        if seed % 12 == 1:
            given[:3] = [split(x, 3) for x in given[:3]]
        try:
            found = compiled(*given)
        except gm.TraceError as error:
            if not renames or "copy()" not in str(error):
                raise
            pytest.skip("which array a name refers to depends on the data")
        assert_close([found, given], [function(*expected), expected])


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_gradients_are_the_eager_ones(seed, tmp_path):
    function = written(seed, tmp_path, renames=False)

    def loss(m, u, v, n, t):
        number, _, vector = function(m, u, v, n, t)
        return number + (vector * u).sum() + (m * m).sum()

    gradient = gm.grad(loss, (0, 1, 2))
    compiled = gm.compile(gradient)
    for case in range(2):
        assert_close(compiled(*arguments(seed, case)), gradient(*arguments(seed, case)))
