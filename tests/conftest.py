"""Tests never touch the user's own cache of machine code."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

import pytest

# benchmarks/ is on the import path too, where a script would hide the test folder of its name.
TESTS = Path(__file__).parent
for script in TESTS.parent.glob("benchmarks/*.py"):
    if (TESTS / script.stem).is_dir():
        sys.modules[script.stem] = module_from_spec(PathFinder.find_spec(script.stem, [str(TESTS)]))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GRADMESH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
