"""Calls from a running program to Python."""

# mypy: allow-untyped-calls

import contextvars
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from gradmesh.errors import PeerFailure
from gradmesh.ir import ArrayType, Equation, NDArray
from gradmesh.runtime.deadlines import SLICE_SECONDS
from gradmesh.runtime.threads import check_cancelled, in_background, stall_error

Evaluation = Callable[[], Sequence[Any]]

# Whether this thread is serving a program, whose devices wait for it.
serving: contextvars.ContextVar[bool] = contextvars.ContextVar("serving", default=False)
_WORD = np.dtype(np.uint32)


class Host:
    """The host's side of one call at a time, which may take several runs as its tapes grow.

    Args:
        timeout: The seconds for which a callback may keep other processes waiting.
    """

    def __init__(self, may_repeat: bool, timeout: float) -> None:
        self._may_repeat, self._timeout = may_repeat, timeout
        self._is_interrupted = False
        self._running: list[Future[Any]] = []
        self._errors: list[BaseException] = []
        # The user's callbacks, for the calling thread to run. None says that the run has ended.
        self._requests: SimpleQueue[tuple[Evaluation, Future[Sequence[Any]]] | None] = SimpleQueue()
        # What each operation with effects has returned, so that no later run calls it again.
        self._journal: dict[Hashable, list[Sequence[Any]]] = defaultdict(list)
        self._replayed: dict[Hashable, Iterator[Sequence[Any]]] = {}

    @contextmanager
    def call_in_progress(self) -> Iterator[None]:
        token = serving.set(True)
        try:
            yield
        finally:
            serving.reset(token)
            self._errors.clear()
            self._journal.clear()
            self._replayed.clear()

    def attend[T](self, run: Callable[[], T]) -> T:
        """Run a program on another thread, since XLA would keep this one from seeing Ctrl-C."""
        # After a second Ctrl-C, the last run may still be on its way out.
        wait(self._running)
        self._errors.clear()
        self._replayed = {key: iter(list(results)) for key, results in self._journal.items()}
        self._is_interrupted, self._requests, self._running = False, SimpleQueue(), []
        try:
            self._running.append(running := in_background(run))
            self._answer_requests(running)
        except BaseException:
            # The program sees this at its next call or poll, and then ends on all devices.
            self._is_interrupted = True
            wait(self._running)
            raise
        finally:
            self._running = [run for run in self._running if not run.done()]
        return running.result()

    def _answer_requests(self, running: Future[Any]) -> None:
        # This loop has a frame of its own: in some Pythons, a signal at the back edge of a loop
        # that opens a `try` block escapes that block.
        requests = self._requests
        running.add_done_callback(lambda _: requests.put(None))
        while not running.done():
            check_cancelled()
            request = None
            with suppress(Empty):
                request = requests.get(timeout=SLICE_SECONDS)
            if request:
                request[1].set_result(request[0]())

    def error(self, _: int) -> BaseException:
        """Why a call to the host failed."""
        elsewhere = PeerFailure(
            "another process failed, timed out in a callback or was interrupted during this call"
        )
        return self._errors[0] if self._errors else elsewhere

    def poll(self) -> Array:
        """Emit the question whether to stop."""
        answer = jax.ShapeDtypeStruct((), np.bool_)
        stop: Array = io_callback(lambda: np.bool_(self._is_interrupted), answer)
        return stop

    def call(
        self, equation: Equation, wanted: Array, device: Array, operands: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """Emit `op.evaluate`, if `wanted`. Returns whether it failed, and its results."""
        types = [result.type for result in equation.results]
        failed, *results = (io_callback if equation.op.has_effects else jax.pure_callback)(
            partial(self._serve, equation),
            [jax.ShapeDtypeStruct((), np.bool_), *map(_wire_type, types)],
            wanted,
            device,
            *map(_to_wire, operands),
        )
        return failed, list(map(_from_wire, results, types))

    def _serve(self, equation: Equation, wanted: Any, device: Any, *words: Any) -> list[NDArray]:
        types = [result.type for result in equation.results]
        try:
            if wanted and not self._is_interrupted:
                operands = [
                    np.ascontiguousarray(x).view(value.dtype).reshape(value.shape)
                    for x, value in zip(words, equation.operands, strict=True)
                ]
                evaluate = partial(equation.op.evaluate, *operands)
                if equation.op.has_effects:
                    results = self._once(equation, int(device), evaluate)
                else:
                    results = np.errstate(all="ignore")(evaluate)()
                return [np.asarray(False), *map(_host_wire, results, types)]
        except BaseException as error:
            self._errors.append(error)
        return [np.asarray(True), *(_host_wire(np.zeros(t.shape), t) for t in types)]

    def _once(self, equation: Equation, device: int, evaluate: Evaluation) -> Sequence[Any]:
        key, deadline = (equation, device), time.monotonic() + self._timeout
        if (results := next(self._replayed.get(key, iter(())), None)) is None:
            answer: Future[Sequence[Any]] = Future()
            self._requests.put((evaluate, answer))
            while not wait([answer], SLICE_SECONDS).done:
                if self._is_interrupted:
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise stall_error([device], self._timeout)
            results = answer.result()
            if self._may_repeat:
                self._journal[key].append(results)
        return results


# JAX's float64 switch belongs to a thread, and XLA calls back on threads of its own, where JAX
# would narrow wide types. So those cross as 32-bit words.


def _wire_type(type: ArrayType) -> jax.ShapeDtypeStruct:
    if type.dtype.itemsize < 8:
        return jax.ShapeDtypeStruct(type.shape, type.dtype)
    return jax.ShapeDtypeStruct((type.nbytes // _WORD.itemsize,), _WORD)


def _host_wire(x: Any, type: ArrayType) -> NDArray:
    array = np.asarray(x, type.dtype)
    return array if type.dtype.itemsize < 8 else np.ravel(array).view(_WORD)


def _to_wire(x: Array) -> Array:
    if x.dtype.itemsize < 8:
        return x
    parts = jnp.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x
    return lax.bitcast_convert_type(parts, _WORD).ravel()


def _from_wire(words: Array, type: ArrayType) -> Array:
    if type.dtype.itemsize < 8:
        return words
    if type.dtype.kind != "c":
        return words.view(type.dtype).reshape(type.shape)
    parts = words.view(np.finfo(type.dtype).dtype).reshape(*type.shape, 2)
    return lax.complex(parts[..., 0], parts[..., 1])
