"""Running a program by NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.ir.program import Program
from gradmesh.ir.values import Literal, Value, Values


def interpret(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """A program's meaning in NumPy."""
    values: dict[Value, Any] = dict(zip(program.inputs, inputs, strict=True))

    def read(operands: Values) -> list[Any]:
        return [x.whole() if isinstance(x, Literal) else values[x] for x in operands]

    for equation, dying in zip(program.equations, program.last_uses, strict=True):
        results = equation.op.evaluate(*read(equation.operands))
        for var, result in zip(equation.results, results, strict=True):
            values[var] = result if var.type.tape else np.asarray(result)
        for value in dying:
            del values[value]
    return read(program.outputs)
