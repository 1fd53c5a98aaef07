"""Lowering an operation as a composition of other primitives."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.lower.equations import lower_equations
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.ir import Program, Value, trace


def expand(frame: Frame, function: Callable[..., Value], operands: Sequence[Tensor]) -> Tensor:
    """The tensor for `function(*operands)`, all of whose primitives must have native rules."""
    program, _ = trace(lambda *values: [function(*values)], [x.type for x in operands])
    equations = [replace(equation, source=frame.source) for equation in program.equations]
    (result,) = lower_equations(
        frame, Program(program.inputs, equations, program.outputs), operands
    )
    frame.values.discard(program.outputs[0])
    return result
