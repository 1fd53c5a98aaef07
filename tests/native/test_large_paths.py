"""What large arrays take, on small random programs: divided kernels, lending, updates in place."""

import os

import pytest
from compiling.random_programs import random_program
from compiling.test_random_programs import difference, shrunk

from gradmesh.backends import lowering
from gradmesh.backends.native import image, parallel
from gradmesh.primitives import communication

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "200:240").split(":")))


@pytest.mark.parametrize(("devices", "cores"), [(1, 3), (4, 3)])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, devices, cores, monkeypatch):
    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")
    monkeypatch.setattr(image, "core_count", lambda: cores)
    monkeypatch.setattr(parallel, "LEAST_WORK", 4)
    monkeypatch.setattr(lowering, "IN_PLACE_BYTES", 0)
    monkeypatch.setattr(communication, "COPY_LIMIT", 64)
    lines = random_program(seed)
    if difference(lines, devices):
        lines = shrunk(lines, devices)
        pytest.fail("\n".join([difference(lines, devices), *lines]), pytrace=False)
