"""What happens to a program after each stage of the compiler."""

import os

from gradmesh.ir.program import Program
from gradmesh.ir.verify import verify


def is_checking() -> bool:
    """Whether the compiler verifies its own work, and guards its buffers."""
    return os.environ.get("GRADMESH_CHECK", "0") not in ("", "0")


def after(stage: str, program: Program) -> Program:
    """Hand on the result of a stage."""
    if is_checking():
        try:
            verify(program)
        except AssertionError as error:
            error.add_note(f"It was found after the stage {stage!r}.")
            raise
    return program
