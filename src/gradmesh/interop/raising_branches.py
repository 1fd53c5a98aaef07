"""An `if` or `assert` of a module that only raises becomes a check in the compiled code.

if labels.max() >= size: raise ValueError(...)   ->   not taken, and checked when the code runs
"""

import dis
import itertools
import sys
from collections.abc import Iterable
from types import FrameType

import gradmesh as gm
from gradmesh.api.lengths.checks import insist
from gradmesh.api.operands import value_of

_TESTS = ("TO_BOOL", "COMPARE_OP")
_JUMPS = {"POP_JUMP_IF_TRUE": True, "POP_JUMP_IF_FALSE": False}
# PyTorch's dispatch puts fewer frames than this between a test and its rule.
_MOST_FRAMES = 12


def require(holds: gm.Array, file: str, line: int | None) -> None:
    place = f"{file}, line {line}".replace("{", "{{").replace("}", "}}")
    insist(value_of(holds), RuntimeError, f"the module's check in {place} failed", list)


def _raises(instructions: Iterable[dis.Instruction]) -> bool:
    """Whether they raise before they jump or return."""
    ends = (x for x in instructions if x.opcode in dis.hasjump or x.opname.startswith("R"))
    return next((x.opname for x in ends if x.opname != "RESUME"), "") == "RAISE_VARARGS"


def passing(condition: gm.Array, is_equality: bool = False) -> bool | None:
    """The truth of a traced condition that Python is testing, if the other way only raises."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_FRAMES):
        if (frame := frame and frame.f_back) is None:
            break
        code = [x for x in dis.get_instructions(frame.f_code) if x.opname != "EXTENDED_ARG"]
        test, *rest = itertools.dropwhile(lambda x, at=frame.f_lasti: x.offset < at, code)  # type: ignore[misc]
        if test.opname not in _TESTS:
            continue
        jump, *following = rest
        if jump.opname not in _JUMPS:
            break
        jumps = _raises(following)
        if not jumps and not _raises(x for x in code if x.offset >= jump.argval):
            break
        # Shapes are unequal if their lengths are not equal.
        truth = (jumps == _JUMPS[jump.opname]) != (is_equality and test.argval == "!=")
        require(condition if truth else ~condition, frame.f_code.co_filename, frame.f_lineno)
        return truth
    return None
