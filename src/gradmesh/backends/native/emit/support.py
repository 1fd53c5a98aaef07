"""Machine code that all programs share: tapes, timings and calls into Python.

Functions that can fail return whether they did. The cause is then in the thread's context.
"""

import time
from enum import IntEnum
from typing import Any

from gradmesh.backends.native.llvm.writer import (
    BYTE,
    INT32,
    POINTER,
    Function,
    Module,
    Register,
    Variable,
)
from gradmesh.ir import BOOL, INDEX

# Python gets this often a chance to run signal handlers and to notice a stall.
POLL_NANOSECONDS = 50_000_000


class Context(IntEnum):
    """The 64-bit words that one device's program, or one part of a kernel, has for a run.

    Each row below is a cache line. The last is what other threads look at for work.

    Attributes:
        THREAD, THREADS: This context's number, and how many there are.
        RUNNERS, HOME: The number of the system's threads, and the one that should run this context.
        EPOCH, TIMEOUT: The count of barriers that it has reached, and the last one's nanoseconds.
        PATIENCE: How often it looks at a barrier again before it parks.
        PARKS, STACK: Whether the contexts wait for each other, and then this one's own stack.
        POOLS, UNREAD: For devices that share code, two addresses and one: see `Origin`.
        REQUEST: The first of three words that it leaves for a call into Python.
    """

    THREAD, THREADS, ARENA, TAPES, MAILBOXES, MAILBOX_BYTES, ABORT, TREE = range(8)
    HOST, SPINS, RUNNERS, IS_PINNED, PARKS, STACK, TIMINGS, UNREAD = range(8, 16)
    EPOCH, TIMEOUT, LAST_POLL, PATIENCE, ERROR, ERROR_VALUE, ERROR_TRACEBACK = range(16, 23)
    STACK_POINTER, THREAD_POINTER, STOP, REQUEST = range(24, 28)
    STATE, HOME, ENTRY, ARRAYS, WORKERS, POOLS = range(32, 38)


class TapeHeader(IntEnum):
    """A tape's header. `TABLE` has its chunks' addresses, or from `RESIDENT` on, file offsets."""

    LENGTH, TABLE, CHUNKS, RESIDENT = range(4)


class FileWindow(IntEnum):
    """The one spilled chunk that a statement has mapped: its tape's header, number and address."""

    TAPE, CHUNK, ADDRESS = range(3)


class Phase(IntEnum):
    """How far a call is with the arrays that it overwrites. It leaves `INTACT` only once."""

    INTACT, OVERWRITING, HALTED = range(3)


class Request(IntEnum):
    """What a call into Python asks for. Numbers from 0 up are a program's own operations."""

    POLL, STALLED, GROW, MAP, OVERRUN = range(-1, -6, -1)


# Contexts and workers are this many words apart, so that no two share a cache line.
WORDS = 48
TAPE_WORDS = 8
# A tape grows by about this much at a time, or by one entry, but by no more than 4,096 entries.
CHUNK_BYTES = 1 << 22
# A profile keeps the times of this many runs of statements for each thread, and totals of all.
MOST_EVENTS = 100_000


def word(record: Register, field: int) -> Register:
    return record.at(int(field), INDEX)


def acquire(pointer: Register) -> Any:
    return pointer.code.emit(f"load atomic i64, {pointer} acquire, align 8", INDEX)


def _as_word(code: Function, value: Register | int) -> Register:
    return code.constant(value) if isinstance(value, int) else value


def release(pointer: Register, value: Register | int) -> None:
    pointer.code.line(f"store atomic {_as_word(pointer.code, value)}, {pointer} release, align 8")


def swap(pointer: Register, expected: Register | int, new: Register | int) -> Any:
    """Store `new` if the word is as expected, in one step. Returns what the word was."""
    code = pointer.code
    text = f"cmpxchg {pointer}, {_as_word(code, expected)}, {_as_word(code, new)} seq_cst seq_cst"
    return code.emit(f"extractvalue {{i64, i1}} {code.emit(text, INDEX).text}, 0", INDEX)


def is_aborted(context: Register) -> Any:
    return acquire(word(context, Context.ABORT).load(POINTER)).differs(0)


def clock(code: Function) -> Any:
    parts = code.stack("[2 x i64]")
    code.call("clock_gettime", [code.constant(time.CLOCK_MONOTONIC, INT32), parts], INT32)
    return parts.load() * 10**9 + word(parts, 1).load()


def fill(start: Register, byte: int, nbytes: Register | int) -> None:
    code = start.code
    code.run("llvm.memset", start, code.constant(byte, BYTE), nbytes, code.constant(False, BOOL))


def _interpreter(module: Module) -> None:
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
        release(word(context, Context.ABORT).load(POINTER), 1)
    code.run("Py_DecRef", result)
    code.run("Py_DecRef", arguments)
    code.run("PyGILState_Release", state)
    code.give(result.equals(0))
    code.finish("gm_interpreter")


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


def mailbox(context: Register, thread: Any, epoch: Any) -> Register:
    boxes, nbytes = word(context, Context.MAILBOXES), word(context, Context.MAILBOX_BYTES).load()
    return boxes.load(POINTER).at(((epoch & 1) + thread * 2) * nbytes)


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
    before = swap(phase, Phase.INTACT, wanted)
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


FUNCTIONS = (_interpreter, _poll, _tape_entry, _enter_phase, _record)
