"""Running Python code on several device threads at once."""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from gradmesh.errors import CollectiveTimeout, PeerFailure
from gradmesh.ir import NDArray
from gradmesh.layout.mesh import on_close

# A task returns what is to be done once its thread is free for the next.
Inbox = SimpleQueue[Callable[[], Callable[[], object]] | None]

IDLE_SECONDS = 5.0
# After a failure, a thread that is stuck in the user's code is left behind after this long.
ABANDON_SECONDS = 0.75

_idle: list[Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)

# Not empty once the work that this thread is a part of has failed.
cancellation: contextvars.ContextVar[Sequence[object]] = contextvars.ContextVar(
    "cancel", default=()
)


def check_cancelled() -> None:
    """Long waits and loops call this, so that one device's failure or Ctrl-C ends them all."""
    if cancellation.get():
        raise PeerFailure("this work was given up after a failure or Ctrl-C")


def _work(inbox: Inbox) -> None:
    while True:
        try:
            task = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # Somebody took this worker just now.
            return
        if task is None:
            return
        report = task()
        _idle.append(inbox)
        report()
        del task, report


def _dismiss(_: object) -> None:
    with contextlib.suppress(IndexError):
        while True:
            _idle.pop().put(None)


on_close.append(_dismiss)


def _start(task: Callable[[], Callable[[], object]]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="gradmesh", daemon=True).start()
    inbox.put(partial(contextvars.copy_context().run, task))


class Promise[T](Future[T]):
    """A future that knows whether anybody has asked for its result."""

    was_read = False

    def result(self, timeout: float | None = None) -> T:
        self.was_read = True
        return super().result(timeout)


def in_background[T](job: Callable[[], T]) -> Promise[T]:
    """Run a job on a thread of its own, which does not keep the process alive."""
    future: Promise[T] = Promise()
    future.set_running_or_notify_cancel()

    def task() -> Callable[[], object]:
        try:
            return partial(future.set_result, job())
        except BaseException as error:
            return partial(future.set_exception, error)

    _start(task)
    return future


@contextlib.contextmanager
def pinned(core: int | None, thread: int = 0) -> Iterator[None]:
    """Keep a thread, by default this one, on one core, where the system allows that."""
    if core is None or not hasattr(os, "sched_setaffinity"):
        yield
        return
    before = os.sched_getaffinity(thread)
    os.sched_setaffinity(thread, [core])
    try:
        yield
    finally:
        os.sched_setaffinity(thread, before)


def run_together[T](
    job: Callable[[int], T],
    count: int,
    abort: Callable[[BaseException, int], None] = lambda error, thread: None,
    supervised: bool = False,
) -> list[T]:
    """Call `job(thread)` on `count` threads. The first real exception is raised again.

    When one raises, `abort` must release the others. This thread runs the first job, unless they
    are `supervised`: then it stays free, and so can give up on a job that does not end.
    """
    if count == 1 and not supervised:
        try:
            return [job(0)]
        except BaseException as error:
            abort(error, 0)
            raise
    results: list[Any] = [None] * count
    errors: list[BaseException] = []
    finished: SimpleQueue[None] = SimpleQueue()
    given_up: list[str] = []

    def attempt(thread: int) -> Callable[[], object]:
        if supervised:
            cancellation.set(given_up)
        try:
            results[thread] = job(thread)
        except BaseException as error:
            errors.append(error)
            abort(error, thread)
        return partial(finished.put, None)

    try:
        for thread in range(not supervised, count):
            _start(partial(attempt, thread))
        if not supervised:
            attempt(0)()
        deadline = None
        for _ in range(count):
            while deadline is None or time.monotonic() < deadline:
                if supervised and errors and deadline is None:
                    deadline = time.monotonic() + ABANDON_SECONDS
                with contextlib.suppress(Empty):
                    finished.get(timeout=0.05)
                    break
    except BaseException as error:
        abort(error, -1)
        raise
    finally:
        given_up.append("abandoned")
    if errors:
        raise min(errors, key=lambda error: type(error) is PeerFailure)
    return results


class Table:
    """Where the threads of one run post arrays for each other."""

    def __init__(self, devices: Sequence[int], timeout: float) -> None:
        self._devices, self._timeout = devices, timeout
        self._posts: dict[int, Mapping[int, NDArray]] = {}
        self._complete: Mapping[int, Mapping[int, NDArray]] = {}
        self._barrier = threading.Barrier(len(devices), self._publish)
        self._is_aborted = False

    def _publish(self) -> None:
        self._complete, self._posts = self._posts, {}

    def meet(
        self, thread: int, posts: Mapping[int, NDArray], timeout: float | None
    ) -> Mapping[int, Mapping[int, NDArray]]:
        self._posts[thread], timeout = posts, timeout or self._timeout
        try:
            self._barrier.wait(min(timeout, threading.TIMEOUT_MAX))
        except threading.BrokenBarrierError:
            if self._is_aborted:
                raise PeerFailure("another device failed while this one waited for it") from None
            late = [d for number, d in enumerate(self._devices) if number not in self._posts]
            raise stall_error(late, timeout) from None
        return self._complete

    def abort(self) -> None:
        self._is_aborted = True
        self._barrier.abort()


def stall_error(devices: Sequence[int], timeout: float) -> CollectiveTimeout:
    return CollectiveTimeout(
        f"a collective waited {timeout} s for devices {list(devices)}; if they are only slow, "
        "raise timeout=",
        devices,
    )
