"""Tests neither touch the user's cache of machine code nor depend on how they were started."""

import os
import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["GRADMESH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setenv("GRADMESH_CHECK", os.environ.get("GRADMESH_CHECK", "1"))


@pytest.fixture
def run_by_numpy(monkeypatch):
    """The names of the operations that machine code hands back to NumPy."""
    from gradmesh.backends.native.runtime import python_calls

    names, evaluate = set(), python_calls._evaluate
    monkeypatch.setattr(
        python_calls, "_evaluate", lambda op, *x: (names.add(op.name), evaluate(op, *x))
    )
    return names


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
