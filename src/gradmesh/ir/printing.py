"""Programs as text. The same program gives the same text in every process."""

import dataclasses
from collections.abc import Iterator

from gradmesh.ir.primitive import Primitive
from gradmesh.ir.program import Program
from gradmesh.ir.types import ArrayType
from gradmesh.ir.values import Constant, Value


def format_program(program: Program) -> str:
    return "\n".join(_lines(program, {}, ""))


def _lines(program: Program, names: dict[object, str], indent: str) -> Iterator[str]:
    def use(value: Value) -> str:
        if not isinstance(value, Constant):
            return names[value]
        number = value.whole().item()
        # NaNs differ in their sign and payload.
        return f"{value.dtype}({number if number == number else value.whole().tobytes().hex()})"

    def define(value: Value) -> str:
        # Families are numbered as the process goes, so they get names of their own here.
        tape = ""
        if family := value.type.tape:
            tape = names.setdefault(family, " spilling" * family.spills + f" t{len(names)}")
        return f"{names.setdefault(value, f'v{len(names)}')}: {value.type}{tape}"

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
