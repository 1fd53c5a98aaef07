"""Emitting the function that runs one device's statements: its loops, branches and barriers."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from gradmesh.backends.native.emit import guards
from gradmesh.backends.native.emit.elements import Elements, Pointers
from gradmesh.backends.native.emit.kernels import KernelWriter, emit_kernel
from gradmesh.backends.native.emit.matmul import emit_product
from gradmesh.backends.native.emit.parallel import emit_parallel
from gradmesh.backends.native.emit.pointers import address_of, array_at
from gradmesh.backends.native.emit.polling import POLL_WORK, Poller
from gradmesh.backends.native.emit.recipes import call_tasks
from gradmesh.backends.native.emit.support import (
    CHUNK_BYTES,
    TAPE_WORDS,
    Context,
    FileWindow,
    Phase,
    call_python,
    clock,
    mailbox,
    word,
)
from gradmesh.backends.native.ir.expressions import Buffer, Moved, Node, Symbol
from gradmesh.backends.native.ir.folding import integer
from gradmesh.backends.native.ir.pointers import Point
from gradmesh.backends.native.ir.statements import (
    Barrier,
    BeginOverwrite,
    Block,
    Check,
    Choice,
    HostCall,
    Job,
    Kernel,
    Let,
    OpenTape,
    Outbox,
    Parallel,
    Product,
    Statement,
    TapeEntry,
    Tasks,
    While,
)
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register, Variable
from gradmesh.backends.native.schedule.arena import Arena
from gradmesh.ir import BOOL, INDEX
from gradmesh.primitives.communication.messages import Remote
from gradmesh.primitives.control.callback import Callback

# A loop that cannot do more than this counts its work once it has ended, and not on every trip.
BRIEF_WORK = 16 * POLL_WORK
# A statement with this much work counts it itself. Thousands of smaller ones take milliseconds.
COUNTED_WORK = POLL_WORK // 16
# In a loop, a call would be a noticeable part of a kernel with less work.
INLINE_WORK = 48
# LLVM's time grows faster than a function's length, so a program with more statements has runs of
# this many in functions of their own.
LONG_PROGRAM, RUN_LENGTH = 256, 16


class Driver:
    """Writes one thread's function as it is made.

    Attributes:
        host_calls: What each request number of the program stands for.
        optimised: The functions whose scalar loops repay LLVM's optimiser.
        tapes: The statement that opens each tape, in the order of their headers.
        timed: The kind and source line of each statement whose time is recorded.
    """

    def __init__(
        self,
        module: Module,
        name: str,
        block: Block,
        external: Mapping[Buffer, tuple[int, int]],
        helpers: dict[Any, str],
        is_timed: bool,
    ) -> None:
        """`external` gives buffers as a position among the call's arrays and a byte offset."""
        self.arena, self.helpers = Arena(block), helpers
        self.host_calls: list[HostCall] = []
        self.tapes: list[OpenTape] = []
        self.optimised = [name] * _has_scalar_loops(block)
        timed = [s for s in block.walk() if is_timed and _kind(s)]
        self.timed = [(_kind(statement), statement.source) for statement in timed]
        self.timers = {statement: number for number, statement in enumerate(timed)}
        self._external = external
        code = Function(module, POINTER, result=BOOL)
        (context,) = code.parameters
        base = word(context, Context.ARENA).load(POINTER)
        writer = _BlockWriter(
            self, context, self.arena, base, functools.partial(self.argument, context)
        )
        writer.outlines = sum(1 for _ in block.walk()) > LONG_PROGRAM
        writer.run(block)
        code.succeed()
        code.finish(name)

    def argument(self, context: Register, buffer: Buffer) -> Register:
        position, offset = self._external[buffer]
        return array_at(context, position).at(offset)

    def write_job(self, context: Register, job: Job, argument: Pointers) -> None:
        arena, thread = Arena(job.block), word(context, Context.THREAD).load()
        base = argument(job.scratch).at(thread * arena.nbytes)
        writer = _BlockWriter(self, context, arena, base, argument)
        writer.set(job.thread, thread)
        writer.point_all(job.redirected)
        writer.run(job.block)


class _BlockWriter:
    """Writes statements into a function whose arena starts at `base`."""

    def __init__(
        self, driver: Driver, context: Register, arena: Arena, base: Register, argument: Pointers
    ) -> None:
        self._driver, self._context, self._code = driver, context, context.code
        self.arena, self._base, self._argument = arena, base, argument
        self._helpers, self._timers = driver.helpers, driver.timers
        self.host_calls, self.tapes = driver.host_calls, driver.tapes
        self._pointers: dict[Buffer, Variable] = {}
        self._poller = Poller(context)
        self._prologue = self._code.place()
        self._fixed: dict[Buffer, Register] = {}
        self._depth = 0
        self.outlines = False
        # For a run of statements in a function of its own: its caller, and what that passes.
        self._outer: _BlockWriter | None = None
        self._passed: dict[Buffer, Register] = {}

    def _pointer(self, buffer: Buffer) -> Register:
        if buffer in self._pointers:
            return self._pointers[buffer].get()
        if self._outer and (buffer in self._outer._pointers or buffer in self.arena.scalars):
            if buffer not in self._passed:
                self._passed[buffer] = self._code.parameter(POINTER)
            return self._passed[buffer]
        if isinstance(buffer, Moved):
            return self._pointer(buffer.base).at(
                self._value(integer(buffer.distance)) * buffer.itemsize
            )
        if buffer not in self._fixed:
            if buffer in self.arena.offsets:
                return self._base.at(self.arena.offsets[buffer])
            with self._code.appending(self._prologue):
                self._fixed[buffer] = self._outside_arena(buffer)
        return self._fixed[buffer]

    def _outside_arena(self, buffer: Buffer) -> Register:
        if buffer in self.arena.scalars:
            return self._code.stack(f"i{8 * (buffer.nbytes or 1)}")
        return self._argument(buffer)

    def _value(self, node: Node) -> Register:
        return Elements(self._code, self._pointer).value(node)

    def set(self, symbol: Symbol, value: Register) -> None:
        self._point(symbol, value.cast("inttoptr", POINTER))

    def _point(self, buffer: Buffer, address: Register) -> None:
        if buffer not in self._pointers:
            self._pointers[buffer] = Variable(self._code, POINTER)
        self._pointers[buffer].set(address)

    def point_all(self, sources: Mapping[Buffer, Buffer]) -> None:
        for buffer, address in {b: self._pointer(source) for b, source in sources.items()}.items():
            self._point(buffer, address)

    def _address(self, view: View) -> Register:
        return self._pointer(view.buffer).at(view.offset, view.dtype)

    def _scalar(self, view: View) -> Any:
        return self._address(view).load(view.dtype)

    def run(self, block: Block) -> None:
        is_long = self.outlines and not (self._depth and len(block.statements) < RUN_LENGTH)
        for moves, run in itertools.groupby(block.statements, lambda x: is_long and _can_move(x)):
            for statements in itertools.batched(run, RUN_LENGTH, strict=False):
                (self._call if moves and len(statements) > 1 else self._write)(statements)

    def _call(self, statements: Sequence[Statement]) -> None:
        code = Function(self._code.module, POINTER, POINTER, result=BOOL)
        context, base = code.parameters
        argument = functools.partial(self._driver.argument, context)
        inner = _BlockWriter(self._driver, context, self.arena, base, argument)
        inner._outer = self
        inner._write(statements)
        code.succeed()
        arguments = [self._context, self._base, *map(self._pointer, inner._passed)]
        self._code.fail_if(self._code.call(code.finish(), arguments, BOOL))
        self._poller.spend(sum(x.work for x in statements if x.work >= COUNTED_WORK))

    def _write(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            for buffer in self.arena.born[statement] if self.arena.is_guarded else ():
                guards.set_around(self._pointer(buffer), buffer.nbytes or 0)
            start = clock(self._code) if statement in self._timers else None
            self._emit(statement)
            if start is not None:
                number = self._timers[statement]
                self._code.run("gm_record", self._context, number, len(self._timers), start)
            for buffer in self.arena.dying[statement] if self.arena.is_guarded else ():
                guards.check_around(self._context, self._pointer(buffer), buffer.nbytes or 0)
            if statement.work >= COUNTED_WORK and not _has_unknown_work(statement):
                self._poller.spend(statement.work)

    @functools.singledispatchmethod
    def _emit(self, statement: Statement) -> None:
        raise TypeError(f"the driver cannot emit {statement}")

    @_emit.register
    def _kernel(self, kernel: Kernel) -> None:
        if kernel.has_unknown_work:
            KernelWriter(self._code, kernel, self._pointer, self._poller)
            return
        if self._depth and _is_small(kernel):
            KernelWriter(self._code, kernel, self._pointer)
            return
        routine, buffers = emit_kernel(self._code.module, kernel)
        routine.call(self._context, list(map(self._pointer, buffers)))

    @_emit.register
    def _product(self, product: Product) -> None:
        routine = emit_product(self._code.module, product, self._helpers)
        addresses = map(self._address, (product.result, product.left, product.right))
        routine.call(
            self._context, [*addresses, *map(self._pointer, [product.scratch, *product.symbols])]
        )

    @_emit.register
    def _tasks(self, statement: Tasks) -> None:
        call_tasks(self._context, statement, self._pointer, self._helpers)

    @_emit.register
    def _parallel(self, statement: Parallel) -> None:
        failed, name = emit_parallel(
            self._context, statement, self._pointer, self._helpers, self._driver.write_job
        )
        self._code.fail_if(failed)
        if isinstance(job := statement.parts[0], Job) and _has_scalar_loops(job.block):
            self._driver.optimised.append(name)

    @_emit.register
    def _begin_overwrite(self, begin: BeginOverwrite) -> None:
        arguments = [self._pointer(begin.phase), int(Phase.OVERWRITING)]
        self._code.fail_if(self._code.call("gm_enter_phase", arguments, INDEX).equals(Phase.HALTED))

    @_emit.register
    def _let(self, let: Let) -> None:
        assert let.symbol.definition is not None
        self.set(let.symbol, self._value(let.symbol.definition))

    @_emit.register
    def _check(self, check: Check) -> None:
        with self._code.when(~self._value(check.holds), rarely=True):
            self.run(check.failure)
            self._code.give(self._code.constant(True, BOOL))

    @_emit.register
    def _open_tape(self, tape: OpenTape) -> None:
        header = word(
            word(self._context, Context.TAPES).load(POINTER), TAPE_WORDS * len(self.tapes)
        )
        self.tapes.append(tape)
        header.store(self._code.constant(0))
        self._address(tape.handle).store(header)

    @_emit.register
    def _tape_entry(self, entry: TapeEntry) -> None:
        code, nbytes = self._code, entry.nbytes + -entry.nbytes % (64 if entry.nbytes > 256 else 8)
        header, position = self._address(entry.handle).load(POINTER), self._scalar(entry.position)
        shift = min(12, (CHUNK_BYTES // max(1, nbytes) // 2).bit_length())
        overwritten = code.constant(entry.overwritten, BOOL)
        window = code.stack(f"[{len(FileWindow)} x i64]")
        with code.appending(self._prologue):
            window.store(code.constant(0))
        arguments = [self._context, header, window, position, nbytes, shift, overwritten]
        address = code.call("gm_tape_entry", arguments, POINTER)
        self._code.fail_if(address.equals(0))
        self._point(entry.pointer, address)

    @_emit.register
    def _own_pointer(self, point: Point) -> None:
        self._point(point.pointer, address_of(self._context, point, self._pointer))

    def _next_outbox(self) -> Register:
        thread, epoch = (word(self._context, f).load() for f in (Context.THREAD, Context.EPOCH))
        return mailbox(self._context, thread, epoch + 1)

    @_emit.register
    def _outbox(self, outbox: Outbox) -> None:
        self._point(outbox.pointer, self._next_outbox().at(outbox.offset))

    @_emit.register
    def _barrier(self, barrier: Barrier) -> None:
        for offset, view in barrier.lent:
            self._next_outbox().at(offset).store(self._address(view))
        nanoseconds = int(min((barrier.timeout or 0) * 1e9, 2**62))
        self._code.fail_if(self._code.call("gm_barrier", [self._context, nanoseconds], BOOL))
        for pointer, thread, offset in barrier.received:
            slot = mailbox(self._context, thread, word(self._context, Context.EPOCH).load()).at(
                offset
            )
            self._point(pointer, slot.load(POINTER) if barrier.indirect else slot)

    @_emit.register
    def _host_call(self, call: HostCall) -> None:
        code, views = self._code, [*call.operands, *call.results]
        if call.op == Callback(None) or (isinstance(call.op, Remote) and not views):
            return
        with code.when(
            self._scalar(call.condition) if call.condition else code.constant(True, BOOL)
        ):
            addresses = code.stack(f"[{len(views)} x ptr]")
            for position, view in enumerate(views):
                word(addresses, position).store(self._address(view))
            request, table = len(self.host_calls), addresses.cast("ptrtoint", INDEX)
            self._code.fail_if(call_python(self._context, request, table, len(call.operands)))
        self.host_calls.append(call)

    @_emit.register
    def _while(self, loop: While) -> None:
        code = self._code
        self.point_all(loop.initial)
        trips, work = Variable(code, INDEX), loop.work + _uncounted_work(loop.body)
        is_brief, period = loop.most_trips * work <= BRIEF_WORK, POLL_WORK // work + 1
        trips.set(0)
        self._depth += 1
        with code.forever() as leave:
            # Polling stays outside the loop proper, where its call would keep values in memory.
            polled = trips.get()
            with code.forever() as pause:
                self.set(loop.trip, trips.get())
                with code.when(~self._value(loop.condition)):
                    code.leave(leave)
                self.point_all(loop.aliases)
                self.run(loop.body)
                self.point_all(loop.rotation)
                trips.set(trips.get() + 1)
                if not is_brief:
                    with code.when((trips.get() - polled).equals(period), rarely=True):
                        code.leave(pause)
            self._poller.spend(period * work)
        self._depth -= 1
        self.set(loop.total, trips.get())
        self._poller.spend((trips.get() - polled) * work)

    @_emit.register
    def _choice(self, choice: Choice) -> None:
        index = self._scalar(choice.index)
        for number, branch in enumerate(choice.branches):
            with self._code.when(index.equals(number)):
                self.run(branch)


def _can_move(statement: Statement) -> bool:
    """Whether it sets no pointer that later statements read, and holds no loop."""
    if isinstance(statement, Choice):
        inside = (x for branch in statement.branches for x in branch.walk())
        return not any(isinstance(x, While | TapeEntry) for x in inside)
    if isinstance(statement, Kernel):
        return not statement.has_unknown_work
    return isinstance(statement, Product | Tasks | Parallel | HostCall | Check)


def _is_small(statement: Statement) -> bool:
    if not isinstance(statement, Kernel):
        return isinstance(statement, Let)
    return not statement.loops or statement.work <= INLINE_WORK or statement.has_unknown_work


def _has_scalar_loops(block: Block) -> bool:
    """Whether some loop's time goes into the instructions of its own function."""
    return any(
        all(
            _is_small(x) or x.blocks or isinstance(x, HostCall | TapeEntry)
            for x in loop.body.walk()
        )
        for loop in block.walk()
        if isinstance(loop, While)
    )


def _has_unknown_work(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.has_unknown_work


def _uncounted_work(block: Block) -> int:
    return sum(
        x.work if x.work < COUNTED_WORK and not _has_unknown_work(x) else 1 for x in block.walk()
    )


def _kind(statement: Statement) -> str:
    """A statement's name in a profile, if it has one."""
    if isinstance(statement, Parallel):
        return _kind(statement.parts[0])
    if isinstance(statement, Tasks):
        return type(statement.recipe).__name__
    if isinstance(statement, HostCall):
        op = statement.op
        return "" if statement.condition else "messages" if isinstance(op, Remote) else op.name
    return {Kernel: "kernel", Job: "loop", Product: "product", Barrier: "collective"}.get(
        type(statement), ""
    )
