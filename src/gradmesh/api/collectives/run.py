"""`run`: plain Python on every device at once."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.collectives.communicator import Communicator, Options
from gradmesh.api.compile.asynchronous import synchronous
from gradmesh.api.dtypes import host_array
from gradmesh.api.scope import keep_derivative, untraced
from gradmesh.api.sharding.defaults import default_layout
from gradmesh.errors import TraceError, brief_traceback
from gradmesh.ir import Constant, NDArray, current_builder
from gradmesh.layout import Mesh
from gradmesh.layout.groups import Groups
from gradmesh.runtime import memory
from gradmesh.runtime.blas import single_threaded_blas
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.numpy_collectives import CollectiveCall
from gradmesh.runtime.relayed_collectives import turn_class
from gradmesh.runtime.threads import Promise, in_background, pinned, run_together


def _name(key: Any) -> str:
    """A key as text that is the same in every process."""
    if isinstance(key, tuple):
        return f"({', '.join(map(_name, key))},)"
    key = key.item() if isinstance(key, np.generic) else key
    if not isinstance(key, str | bytes | int | float):
        raise TypeError(f"a collective's key must be a string, a number or a tuple, got {key!r}")
    return repr(key)


class _Device:
    def __init__(self, messenger: Messenger, id: int) -> None:
        self._messenger, self._id = messenger, id
        self.futures: set[Promise[Any]] = set()
        self.has_returned = False

    def number(self, find: Any, groups: Groups, static: bool = False) -> Any:
        return find(self._id)

    def perform(self, groups: Groups, call: CollectiveCall, x: ArrayLike, options: Options) -> Any:
        if current_builder() is not None:
            raise TraceError(
                f"under run, {call.kind} cannot be compiled or differentiated; call it outside "
                "compile and grad, or use gm.per_device"
            )
        if self.has_returned:
            raise TraceError(f"{call.kind} needs its run, which has ended; call it inside gm.run")
        messenger, key, waits = self._messenger, options.get("key"), options.get("wait", True)
        messenger.require_unfailed(call.kind)
        # The caller may change a NumPy array once this returns, while a slower thread reads it.
        is_lent = waits and messenger.share == 1 and call.kind not in ("broadcast", "permute")
        host = None if x is None else _host(x, is_lent)
        timeout = options.get("timeout") or messenger.mesh.timeout
        name = None if key is None else _name(key)
        group = groups.of(self._id)
        kind = turn_class(messenger, group)
        turn = kind(messenger, group, self._id, call, host, name, timeout, waits)

        def finish() -> Array | None:
            result = turn.run()
            return None if result is None else Array(Constant.of(result))

        if waits:
            return finish()
        future = in_background(finish)
        self.futures.add(future)
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: Any) -> None:
        if not future.exception():
            self.futures.discard(future)


def _host(x: ArrayLike, is_lent: bool) -> NDArray:
    if isinstance(x, Array):
        keep_derivative(x._read(), "a collective of gm.run")
        return x._concrete("a collective", "use gm.per_device").whole()
    host = host_array(x)
    return host if is_lent else memory.copied(host)


def run[T](fn: Callable[[Communicator], T], mesh: Mesh) -> list[T]:
    """Call `fn(comm)` on every local device at once, and return the results in id order.

    There, arrays are ordinary single-device ones. If a device raises, the others' collectives end
    with `PeerFailure`, and the first real exception is raised here.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"run needs a Mesh as its second argument, got {mesh!r}")
    if current_builder() is not None:
        raise TraceError("run cannot be compiled or differentiated; use gm.per_device")
    mesh.require_own()
    devices, groups = mesh.local_device_ids, Groups.whole(mesh)

    def on_device(thread: int) -> T:
        device = _Device(messenger, devices[thread])
        core = mesh.local_cores[thread] if mesh.local_cores else None
        with untraced(), default_layout(None), synchronous(), pinned(core):
            try:
                result = fn(Communicator(device, groups))
            finally:
                device.has_returned = True
        for future in list(device.futures):
            # Peers may still need this device's part. An error that nobody saw is not lost.
            if (error := future.exception()) and not future.was_read:
                raise error
        messenger.publish(f"{messenger.channel} left {devices[thread]}", messenger.number)
        return result

    def abort(error: BaseException, thread: int) -> None:
        messenger.fail(error, f"device {devices[thread]}" if thread >= 0 else "")

    try:
        limit = single_threaded_blas() if len(devices) > 1 else nullcontext()
        with Messenger(mesh, "run", f"run on {dict(mesh.dims)}") as messenger, limit:
            return run_together(on_device, len(devices), abort, supervised=True)
    except Exception as error:
        error.__traceback__ = brief_traceback(error)
        raise
