"""Machine code that all programs share: waiting, tapes, calls into Python, and worker threads.

Functions that can fail return whether they did. The cause is then in the thread's context.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

from gradmesh.backends.native import disk_cache
from gradmesh.backends.native.llvm import jit
from gradmesh.backends.native.llvm.writer import (
    BYTE,
    INT32,
    POINTER,
    Function,
    Module,
    Register,
    Variable,
)
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX

# Python gets this often a chance to run signal handlers and to notice a stall.
POLL_NANOSECONDS = 50_000_000
# A thread that has waited this long sleeps between looks; an idle worker sleeps until it is woken.
AWAKE_NANOSECONDS = 2_000_000


class Context(IntEnum):
    """The 64-bit words that one thread has for a run."""

    ENTRY, THREAD, THREADS, ARENA, TAPES, MAILBOXES, MAILBOX_BYTES, ABORT = range(8)
    HOST, SPINS, EPOCH, LAST_POLL, ERROR, ERROR_VALUE, ERROR_TRACEBACK, ARRAYS = range(8, 16)
    WORKERS, TIMINGS = range(16, 18)


class TapeHeader(IntEnum):
    """A tape's header. `TABLE` has its chunks' addresses, or from `RESIDENT` on, file offsets."""

    LENGTH, TABLE, CHUNKS, RESIDENT = range(4)


class FileWindow(IntEnum):
    """The one spilled chunk that a statement has mapped: its tape's header, number and address."""

    TAPE, CHUNK, ADDRESS = range(3)


class Phase(IntEnum):
    """How far a call is with the arrays that it overwrites. It leaves `INTACT` only once."""

    INTACT, OVERWRITING, HALTED = range(3)


class Worker(IntEnum):
    """The words through which a worker gets its jobs."""

    STATE, LOCK, CONTEXT, SPINS = range(4)


class WorkerState(IntEnum):
    IDLE, ASLEEP, BUSY, STOPPED = range(4)


class Request(IntEnum):
    """What a call into Python asks for. Numbers from 0 up are a program's own operations."""

    POLL, STALLED, GROW, MAP, OVERRUN = range(-1, -6, -1)


# Contexts and workers are this many words apart, so that no two share a cache line.
WORDS = 32
TAPE_WORDS = 8
# A tape grows by about this much at a time, or by one entry, but by no more than 4,096 entries.
CHUNK_BYTES = 1 << 22
# A profile keeps the times of this many runs of statements for each thread, and totals of all.
MOST_EVENTS = 100_000


def word(record: Register, field: int) -> Register:
    return record.at(int(field), INDEX)


def _acquire(pointer: Register) -> Any:
    return pointer.code.emit(f"load atomic i64, {pointer} acquire, align 8", INDEX)


def _release(pointer: Register, value: Register | int) -> None:
    value = pointer.code.constant(value) if isinstance(value, int) else value
    pointer.code.line(f"store atomic {value}, {pointer} release, align 8")


def _swap(pointer: Register, expected: int, new: Register) -> Register:
    """Store `new` if the word is as expected, in one step. Returns what the word was."""
    outcome = pointer.code.emit(
        f"cmpxchg {pointer}, i64 {expected:d}, {new} seq_cst seq_cst", INDEX
    )
    return pointer.code.emit(f"extractvalue {{i64, i1}} {outcome.text}, 0", INDEX)


def is_aborted(context: Register) -> Any:
    return _acquire(word(context, Context.ABORT).load(POINTER)).differs(0)


def clock(code: Function) -> Any:
    parts = code.stack("[2 x i64]")
    code.call("clock_gettime", [code.constant(time.CLOCK_MONOTONIC, INT32), parts], INT32)
    return parts.load() * 10**9 + word(parts, 1).load()


def fill(start: Register, byte: int, nbytes: Register | int) -> None:
    code = start.code
    code.run("llvm.memset", start, code.constant(byte, BYTE), nbytes, code.constant(False, BOOL))


def _call_python(module: Module) -> None:
    """ctypes would swallow an exception, so this calls the interpreter itself and keeps it."""
    code = Function(module, POINTER, INDEX, INDEX, INDEX, result=BOOL)
    context, *numbers = code.parameters
    state = code.call("PyGILState_Ensure", [], INT32)
    arguments = code.call("PyTuple_New", [4], POINTER)
    for position, number in enumerate([word(context, Context.THREAD).load(), *numbers]):
        item = code.call("PyLong_FromLongLong", [number], POINTER)
        code.call("PyTuple_SetItem", [arguments, position, item], INT32)
    function = word(context, Context.HOST).load(POINTER)
    result = code.call("PyObject_CallObject", [function, arguments], POINTER)
    with code.when(result.equals(0)):
        fields = Context.ERROR, Context.ERROR_VALUE, Context.ERROR_TRACEBACK
        code.run("PyErr_Fetch", *(word(context, field) for field in fields))
        _release(word(context, Context.ABORT).load(POINTER), 1)
    code.run("Py_DecRef", result)
    code.run("Py_DecRef", arguments)
    code.run("PyGILState_Release", state)
    code.give(result.equals(0))
    code.finish("gm_call_python")


def call_python(context: Register, request: int, first: Any = 0, second: Any = 0) -> Register:
    return context.code.call("gm_call_python", [context, int(request), first, second], BOOL)


def _poll(module: Module) -> None:
    code = Function(module, POINTER, INDEX, INDEX, INDEX, result=BOOL)
    context, request, first, second = code.parameters
    code.fail_if(is_aborted(context))
    now, last = clock(code), word(context, Context.LAST_POLL)
    with code.when(now - last.load() > POLL_NANOSECONDS):
        last.store(now)
        code.give(code.call("gm_call_python", [context, request, first, second], BOOL))
    code.succeed()
    code.finish("gm_poll")


@contextmanager
def _waiting(code: Function, spins: Register) -> Iterator[tuple[str, Any, Any]]:
    """A loop that spins, and then yields. It gives its exit, a place for the test that leaves it,
    and the nanoseconds spent yielding."""
    tries, began = Variable(code, INDEX), Variable(code, INDEX)
    tries.set(0)
    with code.forever() as leave:
        test = code.place()
        count = tries.get()
        tries.set(count + 1)
        if current_target().is_x86:
            code.run("llvm.x86.sse2.pause")
        with code.when(count >= spins):
            now = clock(code)
            began.set(count.equals(spins).select(now, began.get()))
            code.call("sched_yield", [], INT32)
            yield leave, test, now - began.get()


def _sleep_if_long(code: Function, waited: Any) -> None:
    with code.when(waited > AWAKE_NANOSECONDS):
        # Oversleeping by a small part of the wait so far costs little.
        microseconds = (waited > 64_000_000).select(1000, waited >> 16)
        code.call("usleep", [microseconds.cast("trunc", INT32)], INT32)


def mailbox(context: Register, thread: Any, epoch: Any) -> Register:
    boxes, nbytes = word(context, Context.MAILBOXES), word(context, Context.MAILBOX_BYTES).load()
    return boxes.load(POINTER).at(((epoch & 1) + thread * 2) * nbytes)


def _barrier(module: Module) -> None:
    code = Function(module, POINTER, INDEX, result=BOOL)
    context, timeout = code.parameters
    epoch = word(context, Context.EPOCH).load() + 1
    word(context, Context.EPOCH).store(epoch)
    _release(mailbox(context, word(context, Context.THREAD).load(), epoch), epoch)
    with code.count(0, word(context, Context.THREADS).load()) as peer:
        flag = mailbox(context, peer, epoch)
        with _waiting(code, word(context, Context.SPINS).load()) as (leave, test, waited):
            with code.appending(test), code.when(_acquire(flag) >= epoch):
                code.leave(leave)
            code.fail_if(
                code.call("gm_poll", [context, int(Request.STALLED), timeout, waited], BOOL)
            )
            _sleep_if_long(code, waited)
    code.succeed()
    code.finish("gm_barrier")


def _tape_entry(module: Module) -> None:
    """The address of an entry, or null. Entries that come into being on the way are zeroed."""
    code = Function(module, *[POINTER] * 3, INDEX, INDEX, INDEX, BOOL, result=POINTER)
    context, header, window, position, nbytes, shift, overwritten = code.parameters
    start = Variable(code, POINTER)

    def request(what: Request, subject: Register) -> None:
        with code.when(
            call_python(context, what, subject.cast("ptrtoint", INDEX), nbytes << shift)
        ):
            code.give(code.constant(0, POINTER))

    with code.forever():
        length = header.load()
        current = (position < length).select(position, length)
        chunk = current >> shift
        with code.when(chunk >= word(header, TapeHeader.CHUNKS).load(), rarely=True):
            request(Request.GROW, header)
        start.set(word(header, TapeHeader.TABLE).load(POINTER).at(chunk, INDEX).load(POINTER))
        with code.when(chunk >= word(header, TapeHeader.RESIDENT).load(), rarely=True):
            mapped = word(window, FileWindow.CHUNK)
            with code.when(window.load(POINTER).differs(header) | mapped.load().differs(chunk)):
                window.store(header)
                mapped.store(chunk)
                request(Request.MAP, window)
            start.set(word(window, FileWindow.ADDRESS).load(POINTER))
        entry = start.get().at((current - (chunk << shift)) * nbytes)
        arrived = current.equals(position)
        with code.when(current.equals(length)):
            header.store(length + 1)
            with code.when(~(arrived & overwritten)):
                fill(entry, 0, nbytes)
        with code.when(arrived):
            code.give(entry)
    code.finish("gm_tape_entry")


def _enter_phase(module: Module) -> None:
    """Move a call to a `Phase` unless it has left the first, and return the one that it is in."""
    code = Function(module, POINTER, INDEX, result=INDEX)
    phase, wanted = code.parameters
    before = _swap(phase, Phase.INTACT, wanted)
    code.give(before.equals(Phase.INTACT).select(wanted, before))
    code.finish("gm_enter_phase")


def _record(module: Module) -> None:
    """Add a statement's run to the thread's timings, whose events follow `count` totals."""
    code = Function(module, POINTER, INDEX, INDEX, INDEX)
    context, statement, count, start = code.parameters
    timings, end = word(context, Context.TIMINGS).load(POINTER), clock(code)
    for field, amount in ((1, end - start), (2, code.constant(1))):
        total = timings.at(statement * 2 + field, INDEX)
        total.store(total.load() + amount)
    events = timings.load()
    with code.when(events < MOST_EVENTS):
        timings.store(events + 1)
        for field, value in enumerate((statement, start, end), 1):
            timings.at(count * 2 + events * 3 + field, INDEX).store(value)
    code.finish("gm_record")


def _run_entry(context: Register) -> None:
    context.code.call(word(context, Context.ENTRY).load(POINTER).text, [context], BOOL)


def _serve(module: Module) -> None:
    """A worker's life. Python's locks work without the GIL, on every system."""
    code = Function(module, POINTER)
    (worker,) = code.parameters
    state = word(worker, Worker.STATE)
    with code.forever():
        with _waiting(code, word(worker, Worker.SPINS).load()) as (leave, test, waited):
            with code.appending(test), code.when(_acquire(state) >= WorkerState.BUSY):
                code.leave(leave)
            with code.when(waited > AWAKE_NANOSECONDS):
                before = _swap(state, WorkerState.IDLE, code.constant(WorkerState.ASLEEP))
                with code.when(before.equals(WorkerState.IDLE)):
                    lock = word(worker, Worker.LOCK).load(POINTER)
                    code.call("PyThread_acquire_lock", [lock, code.constant(1, INT32)], INT32)
        with code.when(_acquire(state).equals(WorkerState.STOPPED)):
            code.give()
        _run_entry(word(worker, Worker.CONTEXT).load(POINTER))
        _release(state, WorkerState.IDLE)
    code.finish("gm_serve")


def _signal(module: Module) -> None:
    code = Function(module, POINTER, INDEX)
    worker, state = code.parameters
    before = code.emit(f"atomicrmw xchg {word(worker, Worker.STATE)}, {state} seq_cst", INDEX)
    with code.when(before.equals(WorkerState.ASLEEP)):
        code.run("PyThread_release_lock", word(worker, Worker.LOCK).load(POINTER))
    code.finish("gm_signal")


def _launch(module: Module) -> None:
    """Run the first context on this thread and the others on workers. Returns the abort flag."""
    code = Function(module, POINTER, POINTER, POINTER, result=INDEX)
    first, workers, arrays = code.parameters
    others = word(first, Context.THREADS).load() - 1
    word(first, Context.ARRAYS).store(arrays)
    word(first, Context.WORKERS).store(workers)
    now = clock(code)
    word(first, Context.LAST_POLL).store(now)
    with code.when(others > 0), code.count(0, others) as number:
        worker, context = workers.at(number * WORDS, INDEX), first.at((number + 1) * WORDS, INDEX)
        word(context, Context.ARRAYS).store(arrays)
        word(context, Context.LAST_POLL).store(now)
        word(worker, Worker.CONTEXT).store(context)
        code.run("gm_signal", worker, int(WorkerState.BUSY))
    _run_entry(first)
    with code.when(others > 0), code.count(0, others) as number:
        state = word(workers.at(number * WORDS, INDEX), Worker.STATE)
        with _waiting(code, word(first, Context.SPINS).load()) as (leave, test, waited):
            with code.appending(test), code.when(_acquire(state).differs(WorkerState.BUSY)):
                code.leave(leave)
            # Even after a failure the workers must finish, since they use the caller's memory.
            code.call("gm_poll", [first, int(Request.POLL), 0, 0], BOOL)
            _sleep_if_long(code, waited)
    code.give(word(first, Context.ABORT).load(POINTER).load())
    code.finish("gm_launch")


_FUNCTIONS = (
    _call_python,
    _poll,
    _barrier,
    _tape_entry,
    _enter_phase,
    _record,
    _serve,
    _signal,
    _launch,
)


def _assembled() -> bytes:
    module = Module()
    for define in _FUNCTIONS:
        define(module)
    return jit.assemble(str(module))


class Support:
    def __init__(self) -> None:
        names = [f"gm{define.__name__}" for define in _FUNCTIONS]
        self._library = jit.load(disk_cache.cached("support", _assembled), names, {})
        # Workers may still be inside this code when the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))
        self.symbols: dict[str, int] = {name: self._library[name] for name in names}
        address, integer = ctypes.c_void_p, ctypes.c_int64
        self.serve = ctypes.CFUNCTYPE(None, address)(self.symbols["gm_serve"])
        self.signal = ctypes.CFUNCTYPE(None, address, integer)(self.symbols["gm_signal"])
        self.enter_phase = ctypes.CFUNCTYPE(integer, address, integer)(
            self.symbols["gm_enter_phase"]
        )
        launcher = ctypes.CFUNCTYPE(integer, address, address, ctypes.py_object)
        self.launch = launcher(self.symbols["gm_launch"])


support = cache(Support)
