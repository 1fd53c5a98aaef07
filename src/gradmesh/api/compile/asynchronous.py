"""Compiled calls that return before they have run."""

import contextvars
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.ir import ArrayType, Constant, NDArray
from gradmesh.layout import Layout, Mesh
from gradmesh.runtime.threads import cancellation

Call = Future[Sequence[Constant]]


class _Pending(Constant):
    """An output of a call. If that fails, an array that it was to write keeps its `old` value."""

    __slots__ = ("_position", "_scope", "_state")

    def __init__(
        self,
        type: ArrayType,
        layout: Layout,
        scope: _Queue,
        call: Call,
        position: int,
        old: Constant | None,
    ) -> None:
        super().__init__(type, layout)
        self._scope, self._position = scope, position
        # One field, because the worker and the user may settle it at once.
        self._state: Constant | tuple[Call, Constant | None] = call, old

    def settled(self) -> Constant:
        # After a failure, every later call that writes the array adds a link to this chain.
        value: Constant = self
        while isinstance(value, _Pending):
            value = value._outcome()
        self._state = value
        return value

    def _outcome(self) -> Constant:
        if isinstance(state := self._state, Constant):
            return state
        call, found = state
        if (error := self._scope.outcome(call)) is None:
            found = call.result()[self._position]
        elif self._scope.take(error) or found is None:
            raise error
        return found

    def whole(self) -> NDArray:
        return self.settled().whole()

    def shards(self) -> Sequence[NDArray]:
        return self.settled().shards()


class _Queue:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queues: dict[Mesh, tuple[ThreadPoolExecutor, deque[Call]]] = {}
        self._unreported: list[BaseException] = []
        self._interrupts: list[BaseException] = []
        self._workers: set[int] = set()

    def submit(
        self,
        lowered: Lowered,
        executable: Executable,
        inputs: Sequence[Constant],
        replaced: Mapping[int, Constant],
    ) -> list[Constant]:
        if lowered.mesh not in self._queues:
            # Processes pair up their calls by the name of the thread.
            self._queues[lowered.mesh] = ThreadPoolExecutor(1, f"gradmesh {lowered.mesh}"), deque()
        worker, calls = self._queues[lowered.mesh]
        while len(calls) >= self._limit:
            self.outcome(calls[0])
            calls.popleft()

        def run() -> Sequence[Constant]:
            self._workers.add(threading.get_ident())
            cancellation.set(self._interrupts)
            try:
                return executable(lowered.with_copies([x.settled() for x in inputs]))
            except BaseException as error:
                if error not in self._unreported:
                    self._unreported.append(error)
                raise

        calls.append(worker.submit(run))
        pairs = enumerate(zip(lowered.program.output_types, lowered.output_layouts, strict=True))
        return [
            _Pending(type, layout, self, calls[-1], n, replaced.get(n))
            for n, (type, layout) in pairs
        ]

    def outcome(self, call: Call) -> BaseException | None:
        try:
            return call.exception()
        except KeyboardInterrupt as interrupt:
            self._interrupts.append(interrupt)
            raise

    def take(self, error: BaseException) -> bool:
        """Whether the user has yet to see this error, which the caller will now raise."""
        is_new = error in self._unreported
        if is_new and threading.get_ident() not in self._workers:
            self._unreported.remove(error)
        return is_new

    def wait(self) -> None:
        for _, calls in self._queues.values():
            while calls:
                self.outcome(calls[0])
                calls.popleft()
        errors, self._unreported = self._unreported, []
        was_interrupted = bool(self._interrupts)
        self._interrupts.clear()
        if errors and not was_interrupted:
            raise errors[0]

    def close(self, error: BaseException | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._interrupts.append(error)
        try:
            self.wait()
        except Exception:
            if error is None:
                raise
        finally:
            for worker, _ in self._queues.values():
                worker.shutdown(cancel_futures=True)


_current: contextvars.ContextVar[_Queue | None] = contextvars.ContextVar("async", default=None)
current_queue = _current.get


@contextmanager
def asynchronous(limit: int = 8) -> Iterator[None]:
    """A scope in which compiled calls return at once, with at most `limit` in flight on a mesh.

    An error is raised at the first read of a result, at `wait`, or where the scope ends.
    """
    if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
        raise ValueError(f"asynchronous needs a positive integer as its limit, got {limit!r}")
    scope, failure = _Queue(limit), None
    token = _current.set(scope)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _current.reset(token)
        scope.close(failure)


@contextmanager
def synchronous() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def wait() -> None:
    """Wait for the calls in flight, and raise the first error that has not been raised yet."""
    if scope := current_queue():
        scope.wait()
