"""Machine code that runs a call's contexts on whichever threads the system is running.

A context is a device's program, or one part of a divided kernel. Each has a home thread, but a
thread with nothing to do takes any context that is ready and that nobody runs. No thread holds a
context while it yields or sleeps, so a busy core delays the others only when it is taken away in
the middle of some work. What a context computes does not depend on who runs it.

The first context stays on the calling thread. The other devices have stacks of their own, on which
they are parked while they wait at a barrier.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from gradmesh.backends.native.emit import stacks
from gradmesh.backends.native.emit.support import (
    WORDS,
    Context,
    Request,
    acquire,
    clock,
    is_aborted,
    mailbox,
    release,
    swap,
    word,
)
from gradmesh.backends.native.llvm.writer import (
    INT32,
    POINTER,
    Function,
    Module,
    Register,
    Variable,
)
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX

# A thread that has waited this long sleeps between looks; an idle worker sleeps until it is woken.
AWAKE_NANOSECONDS = 2_000_000
# Up to this many contexts read each other's flags. More count their arrivals in a tree, with this
# many to a node, so that a barrier moves a few cache lines for each context and not one for each
# pair.
FAN_IN = 8
# The words between the tree's counters. The one before the first holds the last finished barrier.
COUNTER_WORDS = 16


class Worker(IntEnum):
    """The words through which a worker gets its jobs."""

    STATE, LOCK, FIRST_CONTEXT, SPINS, NUMBER = range(5)


class WorkerState(IntEnum):
    """A worker touches a call's memory only while it is `BUSY`, so an offer can be taken back."""

    IDLE, ASLEEP, OFFERED, BUSY, STOPPED = range(5)


class State(IntEnum):
    """A context's state. From `PARKED` up, the excess is the thread that ran it last."""

    DONE, RUNNING, PARKED = range(3)


class Stop(IntEnum):
    """Why a context has left its stack."""

    ENDED, WAITS, CALLS_PYTHON = range(3)


class Search(IntEnum):
    """A thread's search for work found some; or none yet; or none, and its own has all ended."""

    RAN, WAITING, FINISHED = range(3)


def _get(record: Register, field: int) -> Any:
    return word(record, field).load()


def _put(record: Register, field: int, value: Register | int) -> None:
    word(record, field).store(record.code.constant(value) if isinstance(value, int) else value)


def _row(first: Register, number: Any) -> Register:
    return first.at(number * WORDS, INDEX)


def _pause(code: Function) -> None:
    if current_target().is_x86:
        code.run("llvm.x86.sse2.pause")
    else:
        # Most ARM cores treat `yield` as no instruction at all, while this one takes a moment.
        code.run("llvm.aarch64.isb", code.constant(15, INT32))


class _Wait:
    """A wait that spins at first, and then lets other threads have the core."""

    def __init__(self, spins: Register) -> None:
        self._code, self._spins = spins.code, spins
        self._tries, self._began, self._waited = (Variable(spins.code, INDEX) for _ in range(3))
        self.restart()

    def restart(self) -> None:
        self._tries.set(0)
        self._waited.set(0)

    @property
    def is_long(self) -> Any:
        return self._waited.get() > AWAKE_NANOSECONDS

    @property
    def has_spun(self) -> Any:
        return self._tries.get() > self._spins

    @contextmanager
    def pause(self) -> Iterator[Any]:
        """The block runs once the spinning is over, and gets the nanoseconds since then."""
        code, count = self._code, self._tries.get()
        self._tries.set(count + 1)
        _pause(code)
        with code.when(count > self._spins):
            now = clock(code)
            self._began.set(count.equals(self._spins + 1).select(now, self._began.get()))
            code.call("sched_yield", [], INT32)
            self._waited.set(now - self._began.get())
            yield self._waited.get()


def _sleep_if_long(code: Function, waited: Any) -> None:
    with code.when(waited > AWAKE_NANOSECONDS):
        # Oversleeping by a small part of the wait so far costs little.
        microseconds = (waited > 64_000_000).select(1000, waited >> 16)
        code.call("usleep", [microseconds.cast("trunc", INT32)], INT32)


def _arrive(context: Register, epoch: Any) -> None:
    code, count = context.code, _get(context, Context.THREADS)
    release(mailbox(context, _get(context, Context.THREAD), epoch), epoch)
    with code.when(count > FAN_IN):
        tree = word(context, Context.TREE).load(POINTER)
        position, width, start = (Variable(code, INDEX) for _ in range(3))
        position.set(_get(context, Context.THREAD))
        width.set(count)
        start.set(1)
        with code.forever() as leave:
            node = position.get() / FAN_IN
            members = (width.get() - node * FAN_IN).intrinsic("smin", FAN_IN)
            counter = tree.at((start.get() + node) * COUNTER_WORDS, INDEX)
            before = code.emit(f"atomicrmw add {counter}, i64 1 acq_rel", INDEX)
            # The last to arrive at a node goes on to its parent.
            with code.when(before + 1 < epoch * members):
                code.leave(leave)
            position.set(node)
            width.set((width.get() + (FAN_IN - 1)) / FAN_IN)
            start.set(start.get() + width.get())
            with code.when(width.get().equals(1)):
                release(tree, epoch)
                code.leave(leave)


def _has_passed(context: Register, epoch: Any) -> Register:
    """Whether all contexts have reached a barrier."""
    code, count = context.code, _get(context, Context.THREADS)
    passed = Variable(code, BOOL)
    with code.forever() as leave:
        with code.when(count > FAN_IN):
            passed.set(acquire(word(context, Context.TREE).load(POINTER)) >= epoch)
            code.leave(leave)
        passed.set(False)
        with (
            code.count(0, count) as peer,
            code.when(acquire(mailbox(context, peer, epoch)) < epoch),
        ):
            code.leave(leave)
        passed.set(True)
        code.leave(leave)
    return passed.get()


def _stop(context: Register, why: Stop) -> None:
    """Leave a context's stack, for that of the thread which is running it."""
    _put(context, Context.STOP, why)
    own, threads = word(context, Context.STACK_POINTER), word(context, Context.THREAD_POINTER)
    context.code.run("gm_switch", context, own, threads)


def _run_entry(context: Register) -> None:
    context.code.call(word(context, Context.ENTRY).load(POINTER).text, [context], BOOL)


def _begin(module: Module) -> None:
    code = Function(module, POINTER)
    _run_entry(code.parameters[0])
    _stop(code.parameters[0], Stop.ENDED)
    code.finish("gm_begin")


def _call_python(module: Module) -> None:
    """Python checks the bounds of its thread's stack, so it must run on that one."""
    code = Function(module, POINTER, INDEX, INDEX, INDEX, result=BOOL)
    context, *numbers = code.parameters
    with code.when(_get(context, Context.STACK).equals(0)):
        code.give(code.call("gm_interpreter", code.parameters, BOOL))
    for position, number in enumerate(numbers):
        _put(context, Context.REQUEST + position, number)
    _stop(context, Stop.CALLS_PYTHON)
    code.give(_get(context, Context.ERROR).differs(0))
    code.finish("gm_call_python")


def _resume(module: Module) -> None:
    """Run a context that this thread has claimed, until it ends or must wait."""
    code = Function(module, POINTER, INDEX)
    context, thread = code.parameters
    own, state = word(context, Context.STACK_POINTER), word(context, Context.STATE)
    with code.when(_get(context, Context.STACK).equals(0)):
        _put(context, Context.LAST_POLL, clock(code))
        _run_entry(context)
        release(state, State.DONE)
        code.give()
    with code.when(own.load().equals(0)):
        _put(context, Context.LAST_POLL, clock(code))
        memory = word(context, Context.STACK).load(POINTER)
        own.store(stacks.new_stack(code, memory, Register(code, "@gm_begin", POINTER)))
    with code.forever():
        code.run("gm_switch", context, word(context, Context.THREAD_POINTER), own)
        why = _get(context, Context.STOP)
        with code.when(why.equals(Stop.ENDED)):
            own.store(code.constant(0))
            release(state, State.DONE)
            code.give()
        with code.when(why.equals(Stop.WAITS)):
            release(state, thread + State.PARKED)
            code.give()
        request = [_get(context, Context.REQUEST + position) for position in range(3)]
        code.call("gm_interpreter", [context, *request], BOOL)
    code.finish("gm_resume")


def _search(module: Module) -> None:
    """Go once round the contexts, from this thread's own, and run those that are ready.

    Another thread's context is taken only if this one ran it last, or `has_spun` in vain.
    """
    code = Function(module, POINTER, INDEX, BOOL, result=INDEX)
    first, thread, has_spun = code.parameters
    count, runners = _get(first, Context.THREADS), _get(first, Context.RUNNERS)
    parks, found = _get(first, Context.PARKS).differs(0), Variable(code, INDEX)
    may_move = _get(first, Context.IS_PINNED).equals(0)
    start = (thread * count + runners - 1) / runners
    found.set(Search.FINISHED)
    with code.count(0, count) as step:
        number = start + step
        context = _row(first, (number < count).select(number, number - count))
        state, is_own = (
            acquire(word(context, Context.STATE)),
            _get(context, Context.HOME).equals(thread),
        )
        with code.when(is_own & parks & state.differs(State.DONE)):
            found.set(found.get().intrinsic("smin", Search.WAITING))
        # Whoever took that part will look at those after it.
        with code.when(~parks & ~is_own & (state < State.PARKED) & thread.differs(0)):
            code.give(found.get())
        takes_any = may_move & (~parks | (has_spun & found.get().differs(Search.RAN)))
        is_wanted = is_own | state.equals(thread + State.PARKED) | takes_any
        with code.when((state >= State.PARKED) & is_wanted), code.when(~is_aborted(first)):
            is_ready = Variable(code, BOOL)
            is_ready.set(True)
            with code.when(parks):
                is_ready.set(_has_passed(first, _get(context, Context.EPOCH)))
            with (
                code.when(is_ready.get()),
                code.when(swap(word(context, Context.STATE), state, State.RUNNING).equals(state)),
            ):
                # A guest parks at every barrier, so that its home thread can take it back.
                with code.when(parks & ~is_own):
                    _put(context, Context.PATIENCE, -1)
                    _put(_row(first, start), Context.PATIENCE, 0)
                code.run("gm_resume", context, thread)
                with code.when(parks & is_own & count.equals(runners)):
                    _put(context, Context.PATIENCE, _get(first, Context.SPINS))
                with code.when(parks):
                    found.set(Search.RAN)
    code.give(found.get())
    code.finish("gm_search")


def _barrier(module: Module) -> None:
    code = Function(module, POINTER, INDEX, result=BOOL)
    context, timeout = code.parameters
    epoch = _get(context, Context.EPOCH) + 1
    _put(context, Context.EPOCH, epoch)
    _put(context, Context.TIMEOUT, timeout)
    _arrive(context, epoch)
    with code.when(_get(context, Context.STACK).differs(0)):
        patience = _get(context, Context.PATIENCE)
        with code.when(patience >= 0), code.count(0, patience + 1):
            with code.when(_has_passed(context, epoch)):
                code.succeed()
            _pause(code)
        with code.forever():
            _stop(context, Stop.WAITS)
            with code.when(_has_passed(context, epoch)):
                code.succeed()
    wait = _Wait(_get(context, Context.SPINS))
    with code.forever():
        with code.when(_has_passed(context, epoch)):
            code.succeed()
        found = code.call("gm_search", [context, 0, wait.has_spun], INDEX)
        with code.when(found.equals(Search.RAN)):
            wait.restart()
        with code.when(found.differs(Search.RAN)), wait.pause() as waited:
            code.fail_if(code.call("gm_poll", [context, int(Request.STALLED), 0, 0], BOOL))
            _sleep_if_long(code, waited)
    code.finish("gm_barrier")


def _serve(module: Module) -> None:
    """A worker's life. Python's locks work without the GIL, on every system."""
    code = Function(module, POINTER)
    (worker,) = code.parameters
    state, thread = word(worker, Worker.STATE), _get(worker, Worker.NUMBER)
    wait, is_in_call = _Wait(_get(worker, Worker.SPINS)), Variable(code, BOOL)
    is_in_call.set(False)
    with code.forever():
        seen = acquire(state)
        is_in_call.set(is_in_call.get() & seen.equals(WorkerState.OFFERED))
        with code.when(seen.equals(WorkerState.STOPPED)):
            code.give()
        with (
            code.when(seen.equals(WorkerState.OFFERED)),
            code.when(swap(state, seen, WorkerState.BUSY).equals(seen)),
        ):
            first = word(worker, Worker.FIRST_CONTEXT).load(POINTER)
            with code.when(~is_in_call.get()):
                wait.restart()
            found = code.call("gm_search", [first, thread, wait.has_spun], INDEX)
            with code.when(found.differs(Search.WAITING)):
                wait.restart()
            with code.when(wait.is_long):
                # After the contexts comes one for each worker, through which it reports a stall.
                own = _row(first, _get(first, Context.THREADS) + thread - 1)
                code.call("gm_poll", [own, int(Request.STALLED), 0, 0], BOOL)
            is_finished = found.equals(Search.FINISHED)
            is_in_call.set(~is_finished)
            release(state, is_finished.select(code.constant(WorkerState.IDLE), WorkerState.OFFERED))
        with wait.pause() as waited, code.when(waited > AWAKE_NANOSECONDS):
            is_idle = swap(state, WorkerState.IDLE, WorkerState.ASLEEP).equals(WorkerState.IDLE)
            with code.when(is_idle):
                lock = word(worker, Worker.LOCK).load(POINTER)
                code.call("PyThread_acquire_lock", [lock, code.constant(1, INT32)], INT32)
                wait.restart()
            with code.when(~is_idle):
                _sleep_if_long(code, waited)
    code.finish("gm_serve")


def _signal(module: Module) -> None:
    code = Function(module, POINTER, INDEX)
    worker, state = code.parameters
    before = code.emit(f"atomicrmw xchg {word(worker, Worker.STATE)}, {state} seq_cst", INDEX)
    with code.when(before.equals(WorkerState.ASLEEP)):
        code.run("PyThread_release_lock", word(worker, Worker.LOCK).load(POINTER))
    code.finish("gm_signal")


def _finish_others(first: Register) -> None:
    """Wait until the other contexts have ended, and meanwhile run those that nobody does."""
    code, wait = first.code, _Wait(_get(first, Context.SPINS))
    with code.count(1, _get(first, Context.THREADS)) as number, code.forever() as leave:
        is_done = acquire(word(_row(first, number), Context.STATE)).equals(State.DONE)
        with code.when(is_done | is_aborted(first)):
            code.leave(leave)
        with code.when(code.call("gm_search", [first, 0, wait.has_spun], INDEX).equals(Search.RAN)):
            wait.restart()
        with wait.pause() as waited:
            code.call("gm_poll", [first, int(Request.POLL), 0, 0], BOOL)
            _sleep_if_long(code, waited)


def _take_back_offers(first: Register, workers: Register, count: Register) -> None:
    """Even after a failure the workers must finish, since they use the caller's memory."""
    code, wait = first.code, _Wait(_get(first, Context.SPINS))
    with code.when(count > 0), code.count(0, count) as number, code.forever() as leave:
        state = word(_row(workers, number), Worker.STATE)
        seen = acquire(state)
        with code.when(seen < WorkerState.OFFERED):
            code.leave(leave)
        with code.when(seen.equals(WorkerState.OFFERED)):
            swap(state, seen, WorkerState.IDLE)
        with code.when(seen.equals(WorkerState.BUSY)), wait.pause() as waited:
            code.call("gm_poll", [first, int(Request.POLL), 0, 0], BOOL)
            _sleep_if_long(code, waited)


def _launch(module: Module) -> None:
    """Run the first context on this thread, and offer the others. Returns the abort flag."""
    code = Function(module, POINTER, POINTER, POINTER, result=INDEX)
    first, workers, arrays = code.parameters
    count, others = _get(first, Context.THREADS), _get(first, Context.RUNNERS) - 1
    _put(first, Context.ARRAYS, arrays)
    _put(first, Context.WORKERS, workers)
    _put(first, Context.LAST_POLL, clock(code))
    with code.when(count > 1), code.count(1, count) as number:
        context = _row(first, number)
        _put(context, Context.ARRAYS, arrays)
        release(word(context, Context.STATE), _get(context, Context.HOME) + State.PARKED)
    with code.when(others > 0), code.count(0, others) as number:
        _put(_row(workers, number), Worker.FIRST_CONTEXT, first)
        code.run("gm_signal", _row(workers, number), int(WorkerState.OFFERED))
    _run_entry(first)
    with code.when(count > 1):
        _finish_others(first)
        _take_back_offers(first, workers, others)
    code.give(word(first, Context.ABORT).load(POINTER).load())
    code.finish("gm_launch")


FUNCTIONS = (_begin, _call_python, _resume, _search, _barrier, _serve, _signal, _launch)
