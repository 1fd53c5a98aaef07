"""Printing and verifying a program after each stage of the compiler."""

import os
import sys
from collections.abc import Callable

from gradmesh.ir.printing import format_program
from gradmesh.ir.program import Program
from gradmesh.ir.verify import verify


def is_checking() -> bool:
    """Whether the compiler verifies its own work, and guards its buffers."""
    return os.environ.get("GRADMESH_CHECK", "0") not in ("", "0")


def shown_stages() -> list[str]:
    return os.environ.get("GRADMESH_SHOW", "").replace(",", " ").split()


def show(stage: str, text: Callable[[], str]) -> None:
    """Print the result of a stage, if `GRADMESH_SHOW` asks for it."""
    if not {stage, "all"}.isdisjoint(shown_stages()):
        print(f"== {stage} ==\n{text()}", file=sys.stderr)


def after(stage: str, program: Program) -> Program:
    """Hand on the result of a stage."""
    show(stage, lambda: format_program(program))
    if is_checking():
        try:
            verify(program)
        except AssertionError as error:
            error.add_note(f"It was found after the stage {stage!r}.")
            raise
    return program
