"""A call that overwrites its caller's arrays, which Ctrl-C must not leave half written."""

import _signal  # type: ignore[import-not-found]
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from gradmesh.backends.native.emit.support import Phase
from gradmesh.backends.native.runtime.library import library
from gradmesh.ir import NDArray

_phase: ContextVar[NDArray | None] = ContextVar("phase", default=None)


def current_phase() -> NDArray:
    """The word through which a call says that it has begun to overwrite."""
    phase = _phase.get()
    return np.zeros(1, np.int64) if phase is None else phase


class Overwriting:
    """A scope for one call. Once that has begun, the first Ctrl-C waits until the scope ends.

    A second one stops it, if it `can_stop`.

    It uses `_signal`, since the enums of `signal` would cost more than many calls do.
    """

    def __init__(self, what: str, can_stop: bool) -> None:
        self._what, self._can_stop = what, can_stop
        self._word = np.zeros(1, np.int64)
        self._handler: Any = None
        self._postponed: BaseException | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._word[0] == Phase.OVERWRITING)

    def __enter__(self) -> None:
        self._token = _phase.set(self._word)
        if threading.current_thread() is threading.main_thread():
            self._handler = _signal.getsignal(_signal.SIGINT)
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            phase = library().enter_phase(self._word.ctypes.data, Phase.HALTED)
            if phase == Phase.HALTED or (self._postponed and self._can_stop):
                raise
            self._postponed = error
            way_out = "; press Ctrl-C again to stop it and lose them" * self._can_stop
            print(
                f"{self._what} has begun to overwrite its arrays, so it finishes first{way_out}",
                file=sys.stderr,
                flush=True,
            )

    def __exit__(self, kind: type | None, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
        _phase.reset(self._token)
        if self._postponed and kind is None:
            raise self._postponed
