"""The contexts and mailboxes that one call of a compiled program works with."""

import ctypes
from collections.abc import Sequence

import numpy as np

from gradmesh.backends.native.codegen import Image, ThreadPrograms
from gradmesh.backends.native.emit.scheduler import COUNTER_WORDS
from gradmesh.backends.native.emit.stacks import STACK_BYTES
from gradmesh.backends.native.emit.support import MOST_EVENTS, WORDS, Context
from gradmesh.backends.native.runtime import workers
from gradmesh.backends.native.runtime.library import library
from gradmesh.backends.native.runtime.python_calls import Host
from gradmesh.backends.native.runtime.scratch import Scratch, idle_scratch
from gradmesh.errors import PeerFailure
from gradmesh.ir import NDArray
from gradmesh.runtime.threads import pinned

# After a failure, MPI may still be moving data to or from a workspace.
_abandoned: list[object] = []


class Workspace:
    """The contexts are those of the program's threads, or of its one thread and then its team.

    Last comes one for each worker, through which that reports a stall.

    Attributes:
        timings: For each thread the number of events, then a total and a count for each timed
            statement, then the statement, start and end of each of the first events.
    """

    def __init__(self, source: ThreadPrograms, image: Image, entries: Sequence[int]) -> None:
        count = len(image.threads)
        self.host = Host(source, image)
        runners = count if source.lowered.mesh.devices else min(count, source.cores)
        self._others = max(runners, image.team) - 1
        self._cores = source.lowered.mesh.local_cores
        self._taping = [chunks for chunks in self.host.chunks if chunks.is_used]
        self._arena_bytes = [own.arena_bytes for own in image.threads]
        self._pool_bytes, self._unread_bytes = image.common_bytes
        self._idle_scratch = idle_scratch[source.lowered.mesh]
        # That of the scratch memory whose addresses the contexts and tapes hold.
        self._stamp: object = None
        self._memory: list[NDArray] = []
        self._contexts = self._words(WORDS * (count + image.team + runners - 1)).reshape(-1, WORDS)
        self._address = self._contexts.ctypes.data
        self._launch = library().launch
        mailboxes = self._words(2 * count * image.mailbox_bytes // 8)
        self.host.contexts = self._contexts[:count]
        self.timings = [
            self._words(1 + 2 * len(own.timed) + 3 * MOST_EVENTS * bool(own.timed))
            for own in image.threads
        ]
        fields = self._contexts.T
        fields[Context.ENTRY, :count] = entries
        fields[Context.THREAD, :count] = range(count)
        fields[Context.HOME, :count] = np.arange(count) * runners // count
        fields[Context.THREADS], fields[Context.RUNNERS] = count, runners
        team = fields[:, count : count + image.team]
        team[Context.THREAD] = team[Context.HOME] = range(image.team)
        team[Context.THREADS] = team[Context.RUNNERS] = image.team
        fields[Context.TAPES, :count] = [chunks.address for chunks in self.host.chunks]
        fields[Context.TIMINGS, :count] = [own.ctypes.data for own in self.timings]
        fields[Context.MAILBOXES, :count] = mailboxes.ctypes.data
        fields[Context.PARKS, :count] = count > 1
        fields[Context.TREE] = self._words(COUNTER_WORDS * (count + 1)).ctypes.data
        fields[Context.IS_PINNED] = bool(self._cores)
        fields[Context.MAILBOX_BYTES] = image.mailbox_bytes
        fields[Context.ABORT] = self._words(16).ctypes.data
        fields[Context.HOST] = id(self.host)
        fields[Context.SPINS] = workers.spins(self._others + 1)
        fields[Context.PATIENCE] = fields[Context.SPINS] * (count == runners)

    def _words(self, count: int) -> NDArray:
        self._memory.append(workers.aligned(8 * count).view(np.int64))
        return self._memory[-1]

    def _move_into(self, scratch: Scratch) -> None:
        for thread, nbytes in enumerate(self._arena_bytes):
            self._contexts[thread, Context.ARENA] = scratch.arena(thread, nbytes)
            if thread:
                self._contexts[thread, Context.STACK] = scratch.arena(
                    ("stack", thread), STACK_BYTES
                )
        for turn in (0, 1):
            self._contexts[:, Context.POOLS + turn] = scratch.arena(
                ("pools", turn), self._pool_bytes
            )
        self._contexts[:, Context.UNREAD] = scratch.arena("unread", self._unread_bytes)
        for chunks in self._taping:
            chunks.forget()
        self._stamp = scratch.stamp

    def run(self, arrays: tuple[NDArray, ...]) -> None:
        """Run on the inputs' and outputs' blocks. After an exception, the workspace is spent."""
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = Scratch()
        if scratch.stamp is not self._stamp:
            self._move_into(scratch)
        for chunks in self._taping:
            chunks.scratch = scratch
        pool = workers.borrow(self._others) if self._others else None
        try:
            if self._cores:
                with pinned(self._cores[0]), workers.pinned_to(pool, self._cores[1:]):
                    failed = self._launch(self._address, pool and pool.address, arrays)
            else:
                failed = self._launch(self._address, pool and pool.address, arrays)
        finally:
            if pool:
                workers.idle.append(pool)
            for chunks in self._taping:
                chunks.finish_call()
        if failed:
            if self.host.messenger:
                _abandoned.append((self._memory, scratch, arrays))
            else:
                # The traceback would keep what may be all of the machine's memory.
                scratch.release()
            raise min(self._errors(), key=lambda error: type(error) is PeerFailure)
        self._idle_scratch.append(scratch)

    def _errors(self) -> list[BaseException]:
        errors = []
        for fetched in self._contexts[:, Context.ERROR : Context.ERROR_TRACEBACK + 1].tolist():
            try:
                # ctypes raises whatever exception a call into the interpreter leaves set.
                ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, fetched))
            except BaseException as error:
                errors.append(error)
        return errors
