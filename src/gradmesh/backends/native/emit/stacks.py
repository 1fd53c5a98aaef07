"""Switching between stacks, so that a device's code can stop at a barrier and go on elsewhere."""

from typing import NamedTuple

import llvmlite.binding as llvm

from gradmesh.backends.native.llvm.writer import Function, Module, Register
from gradmesh.backends.native.target import current_target
from gradmesh.ir import INDEX

# Only generated code runs on such a stack. Pages cost nothing until they are touched.
STACK_BYTES = 1 << 20


class _Switch(NamedTuple):
    """It saves the registers that calls preserve, swaps stacks, and restores them from the other.

    Attributes:
        frame_words: What a new stack starts with, such that its function finds it aligned.
        return_word: Where in that frame the address to return to lies.
    """

    instructions: list[str]
    frame_words: int
    return_word: int


_X86_KEPT = ["rbp", "rbx", "r12", "r13", "r14", "r15"]
# By the System V ABI for x86-64, section 3.2.1.
_X86 = _Switch(
    [
        *(f"push %{name}" for name in _X86_KEPT),
        "mov %rsp, (%rsi)",
        "mov (%rdx), %rsp",
        *(f"pop %{name}" for name in reversed(_X86_KEPT)),
        "ret",
    ],
    frame_words=8,
    return_word=6,
)
_ARM_KEPT = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)]
_ARM_KEPT += [f"d{n}, d{n + 1}" for n in range(8, 16, 2)]
# By the procedure call standard for AArch64, section 6.1.
_ARM = _Switch(
    [
        "sub sp, sp, #160",
        *(f"stp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_KEPT)),
        "mov x9, sp",
        "str x9, [x1]",
        "ldr x9, [x2]",
        "mov sp, x9",
        *(f"ldp {pair}, [sp, #{16 * n}]" for n, pair in enumerate(_ARM_KEPT)),
        "add sp, sp, #160",
        "ret",
    ],
    frame_words=20,
    return_word=11,
)


def _switch() -> _Switch:
    return _X86 if current_target().is_x86 else _ARM


def define_switch(module: Module) -> None:
    """`gm_switch(argument, save, load)`. A new stack's function gets the argument."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmparser()
    text = "\\0A".join(_switch().instructions)
    body = f'call void asm sideeffect "{text}", ""()\nunreachable'
    module.define("gm_switch", "void", f"(ptr, ptr, ptr) naked noinline nounwind {{\n{body}\n}}")


def new_stack(code: Function, memory: Register, function: Register) -> Register:
    """The stack pointer to switch to, for a function that never returns."""
    pointer = memory.at(STACK_BYTES - 8 * _switch().frame_words)
    pointer.at(_switch().return_word, INDEX).store(function)
    return pointer
