"""Tests neither touch the user's cache of machine code nor depend on how they were started."""

import os
import signal

import pytest

# Mirrors of the model hub advise a timeout of decades, which its client cannot wait for.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

# Open MPI's launcher refuses root, which is the only user of many containers.
os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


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
