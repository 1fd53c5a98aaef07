"""Ending an eager loop before what its derivative keeps outgrows the memory."""

from gradmesh.ir import current_builder
from gradmesh.ir.source_lines import current_source
from gradmesh.runtime import memory

# About what Python needs to record one operation.
_EQUATION_BYTES = 1 << 10
_CHECK_BYTES = 1 << 23
_RESERVE_BYTES = 1 << 27


class MemoryGuard:
    """Counts the results that the current eager derivative, if there is one, records from now."""

    def __init__(self) -> None:
        builder = current_builder()
        self._equations = builder.equations if builder else []
        self._counted = len(self._equations)
        self._held = self._checked = 0

    def check(self) -> None:
        for equation in self._equations[self._counted :]:
            self._held += _EQUATION_BYTES + sum(x.type.nbytes for x in equation.results)
        self._counted = len(self._equations)
        if self._held < self._checked + _CHECK_BYTES:
            return
        self._checked = self._held
        # The backward pass adds partial derivatives to what is held.
        if _RESERVE_BYTES + self._held // 2 > memory.available_bytes():
            raise MemoryError(
                f"the derivative of the loop at {current_source()} keeps every step, and at "
                f"{self._held:,} bytes it would outgrow the memory; give the loop checkpoints= "
                "to recompute steps"
            )
