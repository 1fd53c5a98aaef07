"""The checked mode's guards: known bytes on both sides of each buffer, which must not change."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradmesh.backends.native.code import BYTE, POINTER, Function, Register
from gradmesh.backends.native.support import Request, call_python, fill
from gradmesh.ir import NDArray

# As wide as the widest store.
GUARD_BYTES = 256
_GUARD = 0xA5
# Memory that has not been written yet reads as NaN, or as -1.
_UNWRITTEN = 0xFF


def overrun() -> AssertionError:
    return AssertionError("compiled code wrote outside a buffer, which is a fault of gradmesh")


def set_around(buffer: Register, nbytes: int) -> None:
    fill(buffer.at(-GUARD_BYTES), _GUARD, nbytes + 2 * GUARD_BYTES)
    fill(buffer, _UNWRITTEN, nbytes)


def check_around(context: Register, buffer: Register, nbytes: int) -> None:
    code = context.code
    checker = Function(code.module, POINTER, result=BYTE)
    changes = checker.parameters[0].load(BYTE, GUARD_BYTES) ^ _GUARD
    checker.give(checker.call("llvm.vector.reduce.or", [changes], BYTE))
    name = checker.finish()
    before, after = (code.call(name, [buffer.at(start)], BYTE) for start in (-GUARD_BYTES, nbytes))
    with code.when((before | after).differs(0), rarely=True):
        code.fail_if(call_python(context, Request.OVERRUN))


@contextmanager
def guarded(
    arrays: Sequence[NDArray], overwritten: Container[int], new: range
) -> Iterator[tuple[NDArray, ...]]:
    """Stand-ins for a call's inputs and `new` outputs. Only the `overwritten` inputs may change."""
    originals = [x.reshape(-1).view(np.uint8) for x in arrays[: new.stop]]
    blocks = [np.full(len(x) + 2 * GUARD_BYTES, _GUARD, np.uint8) for x in originals]
    insides = [block[GUARD_BYTES:-GUARD_BYTES] for block in blocks]
    for position, inside in enumerate(insides):
        inside[:] = _UNWRITTEN if position in new else originals[position]
    try:
        yield (*(block[GUARD_BYTES:] for block in blocks), *arrays[new.stop :])
    finally:
        for position, block in enumerate(blocks):
            if (block[:GUARD_BYTES] != _GUARD).any() or (block[-GUARD_BYTES:] != _GUARD).any():
                raise overrun()
            if position in new or position in overwritten:
                originals[position][:] = insides[position]
            elif not np.array_equal(originals[position], insides[position]):
                raise overrun()
