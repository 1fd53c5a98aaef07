"""Computing only a part of each result, where replicas divide the writing of it among them.

An optimiser's update of replicated weights then costs each device only its share.
"""

from collections.abc import Sequence

from gradmesh.ir import Program, Value, bind, trace
from gradmesh.ir.program import Environment
from gradmesh.ir.stages import after
from gradmesh.layout import Box
from gradmesh.primitives.elementwise import CheckIndex, Pointwise
from gradmesh.primitives.window import crop
from gradmesh.transforms.simplify import prune


def _whole(x: Value) -> Box:
    return tuple((0, length) for length in x.shape)


def _as_broadcast(box: Box, x: Value) -> Box:
    """The part of an operand that a box of an elementwise result reads."""
    pairs = zip(box[len(box) - x.ndim :], x.shape, strict=True)
    return tuple((0, 1) if length == 1 else span for span, length in pairs)


def narrowed(program: Program, parts: Sequence[Box | None]) -> Program:
    """The program that returns these parts of its outputs, and leaves out those with None."""
    wanted = [(x, box) for x, box in zip(program.outputs, parts, strict=True) if box is not None]
    program = prune(program, [x for x, _ in wanted])
    if all(box == _whole(x) for x, box in wanted):
        return program
    needs: dict[Value, Box] = {}

    def need(x: Value, box: Box) -> None:
        needs[x] = box if needs.get(x, box) == box else _whole(x)

    for x, box in wanted:
        need(x, box)
    partial: dict[Value, Box] = {}
    for equation in reversed(program.equations):
        op, results = equation.op, equation.results
        if isinstance(op, Pointwise) and not isinstance(op, CheckIndex):
            partial[results[0]] = needs[results[0]]
        for x in equation.operands:
            is_partial = results and results[0] in partial
            need(x, _as_broadcast(partial[results[0]], x) if is_partial else _whole(x))

    def run(*inputs: Value) -> list[Value]:
        values = Environment(zip(program.inputs, inputs, strict=True))

        def part(x: Value, box: Box) -> Value:
            return values[x] if partial.get(x) == box else crop(values[x], box)

        for equation in program.replay():
            operands = values.read(equation.operands)
            if equation.results and (box := partial.get(equation.results[0])) is not None:
                operands = [part(x, _as_broadcast(box, x)) for x in equation.operands]
            values.write(equation.results, bind(equation.op, *operands))
        return [part(x, box) for x, box in wanted]

    return after("narrow", prune(trace(run, program.input_types)[0]))
