"""Keeping floats of 16 bits narrow until the moment that they are read.

    w = Convert(float32, h)
    Loop(x, w): x = Dot(x, w) + w      ->   Loop(x, h): x = Dot(x, h) + Widen(h)

Tracing shares one conversion among all readers, and `simplify` takes it out of loops. Either would
keep a copy of twice the size alive, and send that copy between devices.
"""

from collections.abc import Sequence
from dataclasses import replace

from gradmesh.ir import FLOAT32, Equation, Program, Value, Values, bind, evaluate, trace
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays.elementwise import Convert
from gradmesh.primitives.arrays.lifetimes import Widen
from gradmesh.primitives.base import Rearrangement, defined_by
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.simplify import is_open, prune


def widen_late(program: Program) -> Program:
    """The same function. It must not be differentiated afterwards."""
    if not any(x.dtype in HALVES for equation in program.walk() for x in equation.operands):
        return program
    return _rewritten(program, [None] * len(program.inputs))


def _rewritten(program: Program, sources: Sequence[Value | None]) -> Program:
    """Where an input has a source, the program takes that narrow value in its place."""

    def run(*inputs: Value) -> Values:
        pairs = zip(inputs, sources, strict=True)
        return evaluate(program, [Convert(FLOAT32)(x) if own else x for x, own in pairs], _step)

    types = [(own or x).type for x, own in zip(program.inputs, sources, strict=True)]
    return prune(trace(run, types)[0])


def _source(x: Value) -> Value | None:
    """The narrow value of which `x` is the widened form."""
    found = defined_by(x, Convert) if x.dtype == FLOAT32 else None
    return found[1] if found and found[1].dtype in HALVES and x.shape else None


def _step(equation: Equation, operands: list[Value]) -> Values:
    op, sources = equation.op, list(map(_source, operands))
    if isinstance(op, Loop):
        sources[: op.carried] = [None] * op.carried
        op = replace(op, body=_rewritten(op.body, sources))
    elif isinstance(op, Switch) and is_open(op):
        op = replace(op, branches=tuple(_rewritten(own, sources[1:]) for own in op.branches))
    elif isinstance(op, Rearrangement) and sources[0]:
        return [Convert(FLOAT32)(op(sources[0]))]
    elif not op.reads_halves:
        widened = {own: Widen(FLOAT32)(own) for own in dict.fromkeys(sources) if own}
        sources = [own and widened[own] for own in sources]
    return bind(op, *(own or x for x, own in zip(operands, sources, strict=True)))
