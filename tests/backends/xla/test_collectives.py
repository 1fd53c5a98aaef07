"""`per_device` and `run` on XLA meshes."""

import numpy as np
import pytest
from api.collectives import test_values
from api.collectives.test_per_device import BODIES
from backends.xla.meshes import mesh, use_xla_by_default
from helpers import assert_same

import gradmesh as gm


@pytest.mark.parametrize("check", ["check_vectors", "check_reported_cases", "check_sub_groups"])
def test_known_values(check, monkeypatch):
    use_xla_by_default(monkeypatch)
    getattr(test_values, check)()


@pytest.mark.parametrize(("devices", "length"), [(2, 0), (3, 4)])
def test_every_collective(devices, length, monkeypatch):
    use_xla_by_default(monkeypatch)
    test_values.check_every_collective(devices, length)


def check_per_device(name):
    rng, grid = np.random.default_rng(0), mesh(d=3 * gm.process_count())
    x, w = rng.normal(size=(grid.size + 2, 4)), rng.normal(size=4)

    def results(grid):
        rows = gm.Layout(["d"], grid)
        mapped = gm.per_device(BODIES[name], [rows, gm.Layout([], grid)], rows)
        return gm.compile(gm.value_and_grad(lambda *xs: gm.sum(gm.sin(mapped(*xs))), (0, 1)))(x, w)

    assert_same(results(grid), results(grid.host_mesh()))


@pytest.mark.parametrize("name", BODIES)
def test_gradients_of_per_device_on_uneven_shards(name):
    check_per_device(name)
