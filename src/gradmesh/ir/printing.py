"""Programs as text. The same program gives the same text in every process."""

import dataclasses
from collections.abc import Iterator

from gradmesh.ir.primitive import Primitive
from gradmesh.ir.program import Constant, Program, Value
from gradmesh.ir.types import ArrayType


def format_program(program: Program) -> str:
    return "\n".join(_lines(program, {}, ""))


def _lines(program: Program, names: dict[Value, str], indent: str) -> Iterator[str]:
    def use(value: Value) -> str:
        return f"{value.dtype}({value.whole()})" if isinstance(value, Constant) else names[value]

    def define(value: Value) -> str:
        return f"{names.setdefault(value, f'v{len(names)}')}: {value.type}"

    yield f"{indent}program({', '.join(map(define, program.inputs))})"
    for equation in program.equations:
        results = ", ".join(map(define, equation.results))
        arguments = ", ".join([*map(use, equation.operands), *_parameters(equation.op)])
        yield f"{indent}  {results} = {equation.op.name}({arguments})"
        for body in equation.op.bodies:
            yield from _lines(body, names, indent + "    ")
    yield f"{indent}  return {', '.join(map(use, program.outputs))}"


def _parameters(op: Primitive) -> Iterator[str]:
    for field in dataclasses.fields(op):  # type: ignore[arg-type]
        value = getattr(op, field.name)
        if field.repr and value != field.default:
            yield f"{field.name}={value if isinstance(value, ArrayType) else repr(value)}"
