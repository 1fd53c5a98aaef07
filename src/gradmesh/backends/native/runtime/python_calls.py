"""What machine code asks of Python: operations with no native rule, memory, and decisions."""

import contextvars
import ctypes
import time
import types
from collections.abc import Sequence
from functools import partial

import numpy as np

from gradmesh.backends.native.codegen import Image, ThreadPrograms
from gradmesh.backends.native.emit.support import Context, Request
from gradmesh.backends.native.runtime.guarded_calls import overrun
from gradmesh.backends.native.runtime.tape_chunks import Chunks
from gradmesh.errors import CollectiveTimeout, raised_at
from gradmesh.ir import NDArray, Primitive
from gradmesh.primitives.communication.messages import Remote
from gradmesh.runtime.courier import Courier, Errand, errands_of
from gradmesh.runtime.threads import check_cancelled, stall_error

Form = tuple[list[int], str, list[int]]


def _array(form: Form, address: int) -> NDArray:
    shape, name, strides = form
    dtype = np.dtype(name)
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(dtype)


class _Call:
    """The arrays are the program's own memory, so an operation must copy what it keeps."""

    def __init__(self, op: Primitive, source: str, forms: Sequence[Form]) -> None:
        self.op, self.source, self._forms = op, source, forms
        self._table = ctypes.c_char * (8 * len(forms))
        self._seen: dict[bytes, tuple[list[NDArray], list[Errand]]] = {}

    def prepared(self, table: int, count: int) -> tuple[list[NDArray], list[Errand]]:
        """The `count` operands and then the results, and the transfers that start on them."""
        addresses = self._table.from_address(table).raw
        if found := self._seen.get(addresses):
            return found
        if len(self._seen) > 8:
            self._seen.clear()
        op, arrays = self.op, list(map(_array, self._forms, memoryview(addresses).cast("q")))
        errands = []
        if isinstance(op, Remote) and op.phase != "finish":
            errands = errands_of(op, arrays[:count], arrays[count:])
        self._seen[addresses] = arrays, errands
        return arrays, errands


@np.errstate(all="ignore")
def _evaluate(op: Primitive, arrays: Sequence[NDArray], count: int) -> None:
    for target, result in zip(arrays[count:], op.evaluate(*arrays[:count]), strict=True):
        target[...] = result


class Host:
    def __init__(self, source: ThreadPrograms, image: Image) -> None:
        self._source, self._threads = source, image.threads
        self._calls = [
            [
                _Call(self._operation(number, position), self._line(number, line), forms)
                for position, line, forms in own.calls
            ]
            for number, own in enumerate(image.threads)
        ]
        self.chunks = [
            Chunks(number, [(partial(self._line, number, p), spills) for p, spills in own.tapes])
            for number, own in enumerate(image.threads)
        ]
        self.messenger: Courier | None = None
        self.contexts: NDArray
        # The last barrier that any thread was seen to have reached, and when that was first seen.
        self._reached = 0, 0.0

    def _operation(self, thread: int, position: int) -> Primitive:
        op = self._source.equations[self._threads[thread].program][position].op
        if isinstance(op, Remote) and op.is_shared:
            return op.as_done_by(self._source.lowered.mesh.local_device_ids[thread])
        return op

    def _line(self, thread: int, position: int) -> str:
        return self._source.equations[self._threads[thread].program][position].source

    def __call__(self, thread: int, request: int, first: int, second: int) -> None:
        if request >= 0:
            # The members of a lone device's team make that device's calls.
            call = self._calls[thread % len(self._calls)][request]
            op, (arrays, errands) = call.op, call.prepared(first, second)
            if isinstance(op, Remote) and self.messenger:
                self._trade(self.messenger, op, arrays, errands)
            else:
                try:
                    # No trace or scope of the caller applies inside a running program.
                    contextvars.Context().run(_evaluate, op, arrays, second)
                except Exception as error:
                    raise error if op.has_effects else raised_at(call.source, error)  # noqa: B904
        elif request == Request.GROW:
            self.chunks[thread].grow(first, second)
        elif request == Request.MAP:
            self.chunks[thread].map(first, second)
        elif request == Request.OVERRUN:
            raise overrun()
        else:
            check_cancelled()
            if request == Request.STALLED:
                self._check_stall()

    def _trade(
        self, courier: Courier, op: Remote, arrays: Sequence[NDArray], errands: Sequence[Errand]
    ) -> None:
        try:
            if op.phase == "start":
                arrays[-1][...] = courier.start(errands)
            elif op.phase == "finish":
                courier.finish(int(arrays[0]))
            else:
                courier.trade(errands)
        except BaseException as error:
            # Other threads may be waiting for messages too.
            courier.fail(error)
            raise

    def _check_stall(self) -> None:
        mesh, reached = self._source.lowered.mesh, self.contexts[:, Context.EPOCH].tolist()
        last = max(reached)
        if last != self._reached[0]:
            self._reached = last, time.monotonic()
        waited = time.monotonic() - self._reached[1]
        timeout = int(self.contexts[reached.index(last), Context.TIMEOUT]) / 1e9 or mesh.timeout
        # A thread that waits for another process has its own deadline, and knows who is late.
        if self.messenger:
            waited = min(waited, time.monotonic() - self.messenger.last_wait)
        late = [team for n, team in enumerate(self._source.teams) if reached[n] < last]
        if waited > timeout and late:
            devices = [mesh.local_device_ids[position] for team in late for position in team]
            error: CollectiveTimeout = stall_error(devices, timeout)
            if self.messenger:
                self.messenger.fail(error)
            raise error
