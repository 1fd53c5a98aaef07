"""Iterating over an epoch, saving the position in it, and reading ahead."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

from gradmesh.data.stage import Epoch, Stage
from gradmesh.errors import CheckpointError
from gradmesh.layout import Mesh
from gradmesh.runtime.messenger import gather

STATE_VERSION = 2
_EXIT_SECONDS = 1.0
_readers: weakref.WeakKeyDictionary[threading.Thread, _Requests] = weakref.WeakKeyDictionary()


class Epochs:
    """Which epoch comes next. A dataset whose epochs differ shares it with those made from it."""

    def __init__(self, salt: int = 0) -> None:
        self.upcoming = Epoch(0, salt)

    def start(self, epoch: Epoch | None = None) -> Epoch:
        epoch = epoch or self.upcoming
        self.upcoming = Epoch(epoch.number + 1, epoch.salt)
        return epoch


class Chain(NamedTuple):
    """What a dataset consists of."""

    stage: Stage
    epochs: Epochs
    # Builds the stage that states of version 1 count in, where that has other elements.
    version_1: Callable[[], Stage] | None


class DataIterator:
    """One epoch of a dataset, distributed or not, whose position can be saved and restored."""

    def __init__(
        self,
        chain: Chain,
        open: Callable[[Stage, Epoch, int], Iterator[Any]],
        mesh: Mesh | None = None,
        outline: str | None = None,
    ) -> None:
        self._chain = chain
        self._open = open
        self._mesh = mesh
        self._fixed_outline = outline
        self._stage = chain.stage
        self._position = 0
        self._elements: Iterator[Any] | None = None
        # A process may have counted epochs and shuffles on its own, so process 0's count holds.
        own = [self._outline(chain.stage), chain.epochs.upcoming, 2 if chain.version_1 else 1]
        outlines, epochs, versions = zip(*self._gather("iter()", own), strict=True)
        _require_alike("the same pipeline, with the same seeds and files,", outlines)
        self._epoch = chain.epochs.start(Epoch(*epochs[0]))
        self._version: int = max(versions)

    def _outline(self, stage: Stage) -> str:
        return self._fixed_outline or stage.outline()

    def _gather(self, call: str, value: Any) -> list[Any]:
        if self._mesh is None or self._mesh.is_local:
            return [value]
        return gather(f"{call} of a distributed dataset", value, self._mesh.timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._elements is None:
            self._elements = self._open(self._stage, self._epoch, self._position)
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
            "version": self._version,
            "pipeline": self._outline(self._stage),
            "epoch": self._epoch.number,
            "salt": self._epoch.salt,
            "position": self._position,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state()` of the same pipeline. The next `iter()` is the epoch after."""
        version, number, salt, position = numbers = self._parse(state)
        _require_alike("the same state", self._gather("restore()", numbers))
        chain = self._chain
        stage = chain.version_1() if version == 1 and chain.version_1 else chain.stage
        if state.get("pipeline") != self._outline(stage):
            raise ValueError(
                f"restore needs a state of this pipeline, {self._outline(stage)}, got one of "
                f"{state.get('pipeline')}; build the pipeline as it was when the state was saved"
            )
        self.close()
        self._stage, self._version = stage, version
        self._epoch, self._position = chain.epochs.start(Epoch(number, salt)), position

    def _parse(self, state: Mapping[str, Any]) -> list[int]:
        if not isinstance(state, Mapping):
            raise TypeError(f"restore needs the dict from iterator.state(), got {state!r}")
        version = state.get("version")
        if type(version) is int and version > STATE_VERSION:
            raise CheckpointError(
                f"restore reads iterator states up to version {STATE_VERSION}, got version "
                f"{version}; upgrade gradmesh"
            )
        numbers: list[Any] = [version, *map(state.get, ("epoch", "salt", "position"))]
        if not version or not all(type(n) is int and n >= 0 for n in numbers):
            raise ValueError(f"restore needs the dict from iterator.state(), got {state!r}")
        return numbers

    def close(self) -> None:
        """Stop reading ahead, as dropping the iterator does. The position is kept."""
        self._elements = None


def _require_alike(what: str, values: Sequence[Any]) -> None:
    for process, value in enumerate(values):
        if value != values[0]:
            raise ValueError(
                f"a distributed dataset needs {what} in every process, but process 0 has "
                f"{values[0]} and process {process} has {value}"
            )


# True asks the reading thread for one more element, and False ends it.
_Requests = SimpleQueue[bool]


def prefetched(elements: Iterator[Any], depth: int, starts_here: bool) -> Iterator[Any]:
    """The elements, with up to `depth` of them made ahead on another thread.

    With `starts_here`, the first is made on the caller's.
    """
    requests = _Requests()
    results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    stopped = threading.Event()

    def work() -> None:
        try:
            while requests.get() and not stopped.is_set():
                results.put((next(elements), None))
        except BaseException as error:
            results.put((None, error))

    if starts_here:
        try:
            results.put((next(elements), None))
        except StopIteration:
            return
    thread = threading.Thread(target=work, name="gradmesh-prefetch", daemon=True)
    _readers[thread] = requests
    for _ in range(depth - starts_here):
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
