"""Worker threads that wait for compiled programs in machine code, without the GIL."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from gradmesh.backends.native.emit.scheduler import Worker, WorkerState
from gradmesh.backends.native.emit.support import WORDS
from gradmesh.backends.native.runtime.library import library
from gradmesh.ir import NDArray
from gradmesh.layout.job import core_count
from gradmesh.layout.mesh import on_close
from gradmesh.runtime.threads import pinned


def aligned(nbytes: int) -> NDArray:
    """Zeroed bytes that start a cache line. Pages cost nothing until they are touched."""
    memory = np.zeros(nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 128
    return memory[start : start + nbytes]


def spins(threads: int) -> int:
    """How long to spin before yielding. Spinning only helps if the awaited thread has a core."""
    return 1000 if threads <= core_count() else 0


class WorkerPool:
    """One call at a time uses a pool, so nested and concurrent calls never wait for each other."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._words = aligned(8 * WORDS * size).view(np.int64).reshape(size, WORDS)
        self.address: int = self._words.ctypes.data
        self._words[:, Worker.NUMBER] = range(1, size + 1)
        self.threads = [self._start(worker) for worker in self._words]

    def _start(self, worker: NDArray) -> threading.Thread:
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        worker[Worker.LOCK] = lock = allocate()
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
        worker[Worker.SPINS] = spins(self.size + 1)

        def serve() -> None:
            library().serve(worker.ctypes.data)

        thread = threading.Thread(target=serve, name="gradmesh", daemon=True)
        thread.start()
        return thread

    def stop(self) -> None:
        for worker, thread in zip(self._words, self.threads, strict=True):
            library().signal(worker.ctypes.data, WorkerState.STOPPED)
            thread.join()
            ctypes.pythonapi.PyThread_free_lock(ctypes.c_void_p(int(worker[Worker.LOCK])))


idle: list[WorkerPool] = []
os.register_at_fork(after_in_child=idle.clear)


def _dismiss(_: object) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().stop()


on_close.append(_dismiss)


@contextmanager
def pinned_to(pool: WorkerPool | None, cores: Sequence[int]) -> Iterator[None]:
    """Keep a pool's first workers on these cores."""
    with ExitStack() as stack:
        for thread, core in zip(pool.threads if pool else (), cores, strict=False):
            stack.enter_context(pinned(core, thread.native_id or 0))
        yield


def borrow(size: int) -> WorkerPool:
    """A pool of at least this size. Put it back in `idle` afterwards."""
    try:
        pool = idle.pop()
    except IndexError:
        return WorkerPool(size)
    if pool.size >= size:
        return pool
    pool.stop()
    return WorkerPool(size)
