"""The memory that one call of a compiled program works in, and its way back into Python."""

import contextvars
import ctypes
import types
from collections.abc import Sequence

import numpy as np

from gradmesh.backends.native import crew
from gradmesh.backends.native.chunks import Chunks
from gradmesh.backends.native.driver import Driver
from gradmesh.backends.native.statements import HostCall
from gradmesh.backends.native.support import WORDS, Context, Request, support
from gradmesh.backends.native.tensors import View
from gradmesh.errors import CollectiveTimeout
from gradmesh.ir import NDArray
from gradmesh.layout import Mesh


class _Host:
    """What machine code calls."""

    def __init__(self, drivers: Sequence[Driver], mesh: Mesh) -> None:
        self._calls = [driver.host_calls for driver in drivers]
        self._mesh = mesh
        self.chunks = [Chunks(driver.tapes) for driver in drivers]

    def __call__(self, thread: int, request: int, first: int, second: int) -> None:
        if request >= 0:
            # No trace or scope of the caller applies inside a running program.
            contextvars.Context().run(_evaluate, self._calls[thread][request], first)
        elif request == Request.GROW:
            self.chunks[thread].grow(first, second)
        elif request == Request.STALLED and second > self._mesh.timeout * 1e9:
            late = self._mesh.local_device_ids[first]
            raise CollectiveTimeout(
                f"device {late} did not reach a collective within {self._mesh.timeout} s; "
                "if it is only slow, raise the mesh's timeout=",
                [late],
            )


def _array(view: View, address: int) -> NDArray:
    size = view.dtype.itemsize
    if not view.size:
        return np.empty(view.shape, view.dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{size}",
        "shape": view.shape,
        "strides": tuple(stride * size for stride in view.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(view.dtype)


@np.errstate(all="ignore")
def _evaluate(call: HostCall, table: int) -> None:
    """The operands are the program's own memory, so an operation must copy what it keeps."""
    views = [*call.operands, *call.results]
    arrays = list(map(_array, views, (ctypes.c_int64 * len(views)).from_address(table)))
    results = call.op.evaluate(*arrays[: len(call.operands)])
    for target, result in zip(arrays[len(call.operands) :], results, strict=True):
        target[...] = result


class Workspace:
    def __init__(
        self, drivers: Sequence[Driver], entries: Sequence[int], mailbox_bytes: int, mesh: Mesh
    ) -> None:
        count = len(drivers)
        self._others = count - 1
        self._host = _Host(drivers, mesh)
        self._memory: list[NDArray] = []
        self._contexts = crew.aligned(8 * WORDS * count).view(np.int64).reshape(count, WORDS)
        self._address = self._contexts.ctypes.data
        self._launch = support().launch
        fields = self._contexts.T
        fields[Context.ENTRY] = entries
        fields[Context.THREAD] = range(count)
        fields[Context.THREADS] = count
        fields[Context.ARENA] = [self._reserve(driver.arena.nbytes) for driver in drivers]
        fields[Context.TAPES] = [chunks.address for chunks in self._host.chunks]
        fields[Context.MAILBOXES] = self._reserve(2 * count * mailbox_bytes)
        fields[Context.MAILBOX_BYTES] = mailbox_bytes
        fields[Context.ABORT] = self._reserve(128)
        fields[Context.HOST] = id(self._host)
        fields[Context.SPINS] = crew.spins(count)

    def _reserve(self, nbytes: int) -> int:
        self._memory.append(crew.aligned(nbytes))
        return int(self._memory[-1].ctypes.data)

    def run(self, arrays: tuple[NDArray, ...]) -> None:
        """Run on the inputs' and outputs' blocks. After an exception, the workspace is spent."""
        if not self._others:
            failed = self._launch(self._address, None, arrays)
        else:
            workers = crew.borrow(self._others)
            try:
                failed = self._launch(self._address, workers.address, arrays)
            finally:
                crew.idle.append(workers)
        for chunks in self._host.chunks:
            chunks.finish_call()
        if failed:
            raise self._errors()[0]

    def _errors(self) -> list[BaseException]:
        errors = []
        for fetched in self._contexts[:, Context.ERROR : Context.ERROR_TRACEBACK + 1].tolist():
            try:
                # ctypes raises whatever exception a call into the interpreter leaves set.
                ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, fetched))
            except BaseException as error:
                errors.append(error)
        return errors
