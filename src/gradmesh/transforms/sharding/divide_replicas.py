"""Computing only a part of each result, where replicas divide the writing of it among them.

    return w - 0.1 * g, on each of 2 replicas   ->   the first: return w[:50] - 0.1 * g[:50]

An optimiser's update of replicated weights then costs each device only its share.
"""

from collections.abc import Sequence
from typing import Self

from gradmesh.ir import Equation, Program, Value, Values, bind, evaluate, trace
from gradmesh.ir.stages import after
from gradmesh.layout import Box
from gradmesh.primitives.arrays.boxes import DynamicSlice
from gradmesh.primitives.arrays.window import crop
from gradmesh.primitives.communication.pooled import OwnNumber
from gradmesh.transforms.simplify import prune


class OwnInterval(tuple[int, int]):
    """An interval that each device moves by its entry of a table."""

    starts: tuple[int, ...]

    def __new__(cls, start: int, stop: int, starts: tuple[int, ...]) -> Self:
        interval = super().__new__(cls, (start, stop))
        interval.starts = starts
        return interval

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, OwnInterval) and self.starts == other.starts
        return is_alike and super().__eq__(other)


def _cropped(x: Value, box: Box) -> Value:
    for axis, span in enumerate(box):
        if isinstance(span, OwnInterval):
            return DynamicSlice((axis,), (span[1],))(x, OwnNumber(span.starts)())
    return crop(x, box)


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
        if op.is_elementwise and not op.checks_values:
            partial[results[0]] = needs[results[0]]
        for x in equation.operands:
            is_partial = results and results[0] in partial
            need(x, _as_broadcast(partial[results[0]], x) if is_partial else _whole(x))

    def part(x: Value, new: Value, box: Box) -> Value:
        return new if partial.get(x) == box else _cropped(new, box)

    def narrow(equation: Equation, operands: list[Value]) -> Values:
        if equation.results and (box := partial.get(equation.results[0])) is not None:
            pairs = zip(equation.operands, operands, strict=True)
            operands = [part(x, new, _as_broadcast(box, x)) for x, new in pairs]
        return bind(equation.op, *operands)

    def run(*inputs: Value) -> list[Value]:
        outputs = evaluate(program, inputs, narrow)
        return [part(x, new, box) for (x, box), new in zip(wanted, outputs, strict=True)]

    return after("narrow", prune(trace(run, program.input_types)[0]))
