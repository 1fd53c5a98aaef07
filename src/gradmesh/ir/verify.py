"""The checked mode's verifier of programs."""

from gradmesh.ir.program import Program
from gradmesh.ir.values import Literal, Value


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"{fault}, which is a fault of gradmesh")


def verify(program: Program) -> None:
    """Each variable is defined once, before its uses, with the type that its operation gives."""
    defined: set[Value] = set(program.inputs)
    require(len(defined) == len(program.inputs), "an input is repeated")

    def is_known(value: Value) -> bool:
        return value in defined or isinstance(value, Literal)

    for equation in program.equations:
        op, types = equation.op, [value.type for value in equation.operands]
        where = f"{op.name} from {equation.source}"
        require(all(map(is_known, equation.operands)), f"{where} reads an undefined value")
        require(defined.isdisjoint(equation.results), f"{where} defines a value again")
        found = [result.type for result in equation.results]
        require(found == list(op.infer(*types)), f"{where} has results of other types")
        require(op.accepts(*types), f"{where} has operands of other types")
        defined.update(equation.results)
        for body in op.bodies:
            verify(body)
    require(all(map(is_known, program.outputs)), "an output is undefined")
