"""Running Python code on several device threads at once."""

import contextvars
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from gradmesh.errors import PeerFailure
from gradmesh.ir import NDArray

T = TypeVar("T")

IDLE_SECONDS = 5.0

_idle: list[SimpleQueue[Callable[[], None]]] = []
os.register_at_fork(after_in_child=_idle.clear)


def _work(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=IDLE_SECONDS)()
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # Somebody took this worker just now.
            return


def _borrow() -> SimpleQueue[Callable[[], None]]:
    try:
        return _idle.pop()
    except IndexError:
        inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="gradmesh", daemon=True).start()
        return inbox


def run_together(job: Callable[[int], T], count: int, abort: Callable[[], None]) -> list[T]:
    """Call `job(thread)` on `count` threads, of which this is the first.

    When one raises, `abort` must release the others. The first real exception is raised again.
    """
    results: list[Any] = [None] * count
    errors: list[BaseException] = []
    finished: SimpleQueue[None] = SimpleQueue()

    def attempt(thread: int) -> None:
        try:
            results[thread] = job(thread)
        except BaseException as error:
            errors.append(error)
            abort()

    def start(thread: int) -> None:
        inbox, context = _borrow(), contextvars.copy_context()

        def task() -> None:
            context.run(attempt, thread)
            _idle.append(inbox)
            finished.put(None)

        inbox.put(task)

    try:
        for thread in range(1, count):
            start(thread)
        attempt(0)
        for _ in range(1, count):
            finished.get()
    except BaseException:
        abort()
        raise
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerFailure))
    return results


class Table:
    """Where the threads of one run post arrays for each other."""

    def __init__(self, count: int) -> None:
        self._posts: list[Mapping[int, NDArray]] = [{}] * count
        self._complete: Sequence[Mapping[int, NDArray]] = ()
        self._barrier = threading.Barrier(count, self._publish)

    def _publish(self) -> None:
        self._complete = list(self._posts)

    def meet(self, thread: int, posts: Mapping[int, NDArray]) -> Sequence[Mapping[int, NDArray]]:
        self._posts[thread] = posts
        try:
            self._barrier.wait()
        except threading.BrokenBarrierError:
            raise PeerFailure("another device failed while this one waited for it") from None
        return self._complete

    def abort(self) -> None:
        self._barrier.abort()
