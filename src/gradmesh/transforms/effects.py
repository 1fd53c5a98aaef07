"""Keeping callbacks from running again when a program is recomputed.

y = sin(x); callback(print, y); z = y * 2   ->   y = sin(x); z = y * 2
"""

from dataclasses import replace

from gradmesh.ir import Equation, Primitive, Program
from gradmesh.primitives.control.callback import Callback
from gradmesh.primitives.control.calls import CompiledCall
from gradmesh.transforms.simplify import is_open, map_bodies


def has_callbacks(program: Program) -> bool:
    return program.has_effects and any(isinstance(e.op, Callback) for e in program.walk())


def can_recompute(program: Program) -> bool:
    """Whether the program gives the same results with all of its callbacks dropped."""
    return not has_callbacks(without_effects(program))


def without_effects(program: Program) -> Program:
    """The program without the callbacks that return nothing."""
    if not has_callbacks(program):
        return program
    kept = [
        Equation(silenced(e.op), e.operands, e.results, e.source)
        for e in program.equations
        if e.results or not isinstance(e.op, Callback)
    ]
    return replace(program, equations=kept)


def silenced(op: Primitive) -> Primitive:
    """A loop or branch without the callbacks that return nothing."""
    if not op.has_effects:
        return op
    if isinstance(op, CompiledCall):
        return CompiledCall((without_effects(op.branches[0]),))
    return map_bodies(op, without_effects) if is_open(op) else op
