"""Iterating over an epoch, saving the position in it, and reading ahead."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any, Self

from gradmesh.data.stage import Epoch
from gradmesh.errors import CheckpointError

STATE_VERSION = 1
_EXIT_SECONDS = 1.0
_readers: weakref.WeakKeyDictionary[threading.Thread, _Requests] = weakref.WeakKeyDictionary()


class Epochs:
    """Which epoch comes next. A shuffled dataset shares this with those made from it."""

    def __init__(self, salt: int = 0) -> None:
        self.upcoming = Epoch(0, salt)

    def start(self, epoch: Epoch | None = None) -> Epoch:
        epoch = epoch or self.upcoming
        self.upcoming = Epoch(epoch.number + 1, epoch.salt)
        return epoch


class DataIterator:
    """One epoch of a dataset, distributed or not, whose position can be saved and restored."""

    def __init__(
        self, open: Callable[[Epoch, int], Iterator[Any]], outline: str, epochs: Epochs
    ) -> None:
        self._open = open
        self._outline = outline
        self._epochs = epochs
        self._epoch = epochs.start()
        self._position = 0
        self._elements: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._elements is None:
            self._elements = self._open(self._epoch, self._position)
        try:
            element = next(self._elements)
        except StopIteration:
            raise
        except BaseException:
            # Another call tries the same element again: a failure must not pass for the end.
            self.close()
            raise
        self._position += 1
        return element

    def state(self) -> dict[str, Any]:
        """The position after the elements consumed so far, as a small JSON-ready dict."""
        return {
            "version": STATE_VERSION,
            "pipeline": self._outline,
            "epoch": self._epoch.number,
            "salt": self._epoch.salt,
            "position": self._position,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state()` of the same pipeline. The next `iter()` is the epoch after."""
        epoch, position = self._parse(state)
        self.close()
        self._epoch, self._position = self._epochs.start(epoch), position

    def _parse(self, state: Mapping[str, Any]) -> tuple[Epoch, int]:
        if not isinstance(state, Mapping):
            raise TypeError(f"restore needs the dict from iterator.state(), got {state!r}")
        version = state.get("version")
        if type(version) is int and version > STATE_VERSION:
            raise CheckpointError(
                f"restore reads iterator states up to version {STATE_VERSION}, got version "
                f"{version}; upgrade gradmesh"
            )
        numbers: list[Any] = [state.get(name) for name in ("epoch", "salt", "position")]
        if version != STATE_VERSION or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError(f"restore needs the dict from iterator.state(), got {state!r}")
        if state.get("pipeline") != self._outline:
            raise ValueError(
                f"restore needs a state of this pipeline, {self._outline}, got one of "
                f"{state.get('pipeline')}; build the pipeline as it was when the state was saved"
            )
        number, salt, position = numbers
        return Epoch(number, salt), position

    def close(self) -> None:
        """Stop reading ahead, as dropping the iterator does. The position is kept."""
        self._elements = None


# True asks the reading thread for one more element, and False ends it.
_Requests = SimpleQueue[bool]


def prefetched(elements: Iterator[Any], depth: int) -> Iterator[Any]:
    """The elements, with up to `depth` of them made ahead on another thread."""
    requests = _Requests()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    stopped = threading.Event()

    def work() -> None:
        try:
            while requests.get() and not stopped.is_set():
                results.put((next(elements), None))
        except BaseException as error:
            results.put((None, error))

    thread = threading.Thread(target=work, name="gradmesh-prefetch", daemon=True)
    _readers[thread] = requests
    for _ in range(depth):
        requests.put(True)
    thread.start()
    try:
        while True:
            element, error = results.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            requests.put(True)
            yield element
    finally:
        stopped.set()
        requests.put(False)


@atexit.register
def _end_readers() -> None:
    """Python may abort if it shuts down while a thread is inside a C++ library."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread, requests in list(_readers.items()):
        requests.put(False)
        thread.join(max(0, deadline - time.monotonic()))
