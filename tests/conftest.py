"""Tests never touch the user's own cache of machine code."""

import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GRADMESH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
