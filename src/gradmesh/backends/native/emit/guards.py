"""The checked mode's guards: known bytes on both sides of each buffer, which must not change."""

from gradmesh.backends.native.emit.support import Request, call_python, fill
from gradmesh.backends.native.llvm.writer import BYTE, POINTER, Function, Register
from gradmesh.backends.native.schedule.arena import GUARD_BYTES

GUARD = 0xA5
# Memory that has not been written yet reads as NaN, or as -1.
UNWRITTEN = 0xFF


def set_around(buffer: Register, nbytes: int) -> None:
    fill(buffer.at(-GUARD_BYTES), GUARD, nbytes + 2 * GUARD_BYTES)
    fill(buffer, UNWRITTEN, nbytes)


def check_around(context: Register, buffer: Register, nbytes: int) -> None:
    code = context.code
    checker = Function(code.module, POINTER, result=BYTE)
    changes = checker.parameters[0].load(BYTE, GUARD_BYTES) ^ GUARD
    checker.give(checker.call("llvm.vector.reduce.or", [changes], BYTE))
    name = checker.finish()
    before, after = (code.call(name, [buffer.at(start)], BYTE) for start in (-GUARD_BYTES, nbytes))
    with code.when((before | after).differs(0), rarely=True):
        code.fail_if(call_python(context, Request.OVERRUN))
