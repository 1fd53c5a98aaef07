"""Loading, storing and folding vectors of which not all lanes may exist."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradmesh.backends.native.llvm.writer import INT32, Function, Register
from gradmesh.backends.native.math import operations
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, FLOAT32, FLOAT64, INDEX, DType


class Tail(NamedTuple):
    """The first `count` lanes of a vector: at least one, and known only at run time."""

    count: Register  # type: ignore[assignment]
    mask: Register

    @staticmethod
    def of(count: Register, lanes: int) -> Tail:
        numbers = count.code.vector(range(lanes), INT32)
        return Tail(count, numbers < count.cast("trunc", INT32).splat(lanes))

    def places(self, first: Register, dtype: DType, step: int) -> list[Register]:
        """An address for each lane. Those that are missing repeat the last that is not."""
        last, lanes = self.count - 1, range(1, self.mask.lanes)
        return [first, *(first.at(last.intrinsic("smin", lane) * step, dtype) for lane in lanes)]


# Which lanes take part: all, those marked in a list, the first few, or as a register says.
type Lanes = list[bool] | Tail | Register | None


def _has_masked_moves() -> bool:
    """NEON and SSE2 have none, and LLVM makes up for that by a branch for each lane."""
    return current_target().is_x86 and current_target().vector_bytes > 16


def both(masks: Sequence[Any], code: Function) -> Register:
    registers = [
        code.vector(m, BOOL) if isinstance(m, list) else m.mask if isinstance(m, Tail) else m
        for m in masks
    ]
    lanes = max(register.lanes for register in registers)
    result: Register = registers[0].splat(lanes)
    for register in registers[1:]:
        result = result & register.splat(lanes)
    return result


def load(pointer: Register, dtype: DType, lanes: int, step: int, mask: Lanes) -> Register:
    """Elements `step` apart. Lanes that are left out hold some finite value."""
    code = pointer.code
    by_lanes = isinstance(mask, Tail) and not _has_masked_moves()
    if pointer.lanes == 1 and ((step == 1 and not by_lanes) or lanes == 1):
        return pointer.load(dtype, lanes, None if mask is None else both([mask], code))
    if isinstance(mask, Register):
        offsets = code.vector([lane * step for lane in range(lanes)], INDEX)
        return pointer.at(offsets, dtype).load(dtype, lanes, mask)
    if step == -1 and mask is None:
        return pointer.at(1 - lanes, dtype).load(dtype, lanes).shuffle(range(lanes)[::-1])
    # Separate loads are faster than the processor's gather instruction.
    if isinstance(mask, Tail):
        return code.join([x.load(dtype) for x in mask.places(pointer, dtype, step)], lanes)
    zero = code.constant(0, dtype)
    elements = [
        pointer.at(lane * step, dtype).load(dtype) if mask is None or mask[lane] else zero
        for lane in range(lanes)
    ]
    return code.join(elements, lanes)


def store(pointer: Register, value: Register, step: int, mask: list[bool] | Tail | None) -> None:
    """Write the first lanes to elements `step` apart."""
    code, dtype = pointer.code, value.dtype
    if isinstance(mask, Tail) and not _has_masked_moves():
        # The last place is written for each missing lane, and then with its own value.
        for number, place in reversed(list(enumerate(mask.places(pointer, dtype, step)))):
            place.store(value.lane(number))
    elif isinstance(mask, Tail) and step == 1 and dtype in (FLOAT32, FLOAT64):
        code.run("llvm.masked.store", value, f"ptr align 1 {pointer.text}", mask.mask)
    elif isinstance(mask, Tail):
        spilled = code.stack(f"[{value.lanes * dtype.itemsize} x i8], align 16")
        spilled.store(value)
        with code.count(0, mask.count) as lane:
            pointer.at(lane * step, dtype).store(spilled.at(lane, dtype).load(dtype))
    elif step == 1 or value.lanes == 1:
        pointer.store(value, sum(mask) if mask else None)
    elif step == -1 and not mask:
        pointer.at(1 - value.lanes, dtype).store(value.shuffle(range(value.lanes)[::-1]))
    else:
        for number in range(sum(mask) if mask else value.lanes):
            pointer.at(number * step, dtype).store(value.lane(number))


def fold(op: str, vector: Register) -> Register:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = operations.operate(
            op, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))
        )
    return vector
