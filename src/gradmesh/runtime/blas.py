"""Keeping BLAS and device threads from oversubscribing the cores."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders = 0
_limiter: Any = None


def _controller() -> Any:
    # SciPy brings a BLAS of its own.
    return _controller_after("scipy.linalg" in sys.modules)


@cache
def _controller_after(has_scipy: bool) -> Any:
    # Making one costs milliseconds.
    return ThreadpoolController().select(user_api="blas")


def limit(threads: int) -> None:
    """Let BLAS use at most this many threads from now on, also if it is loaded later."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))
    _controller().limit(limits=threads)


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The limit is the whole process's, so it lasts until the last of overlapping scopes ends."""
    global _holders, _limiter
    with _lock:
        if not _holders:
            _limiter = _controller().limit(limits=1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limiter.restore_original_limits()
