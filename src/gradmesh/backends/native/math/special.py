"""Special functions: their formulas on registers, or else SciPy's code for each lane."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradmesh.backends.native.llvm import libraries
from gradmesh.backends.native.llvm.writer import INT32, POINTER, Function, Register, Variable
from gradmesh.backends.native.math import exponentials, floats, powers, trigonometry
from gradmesh.ir import FLOAT64
from gradmesh.primitives.special.arithmetic import Step
from gradmesh.primitives.special.functions import SPECIAL_OPS, Special


class _VectorMath:
    """`Math` for registers like this one."""

    def __init__(self, model: Register) -> None:
        self._model, self._code = model, model.code
        self.equal, self.copysign, self.sqrt = Register.equals, floats.copysign, floats.sqrt
        self.exp, self.log, self.log1p = exponentials.exp, exponentials.log, exponentials.log1p
        self.sin, self.cos, self.tan = trigonometry.sin, trigonometry.cos, trigonometry.tan
        self.power, self.fma, self.full_like = powers.power, floats.fma, Register.like

    def where(self, condition: Register, chosen: Any, other: Any) -> Register:
        return condition.select(self._model.like(chosen), other)

    def floor(self, x: Register) -> Register:
        return x.intrinsic("floor")

    def rint(self, x: Register) -> Register:
        return x.intrinsic("rint")

    def square_error(self, x: Register) -> Register:
        return floats.exact_product(x, x)[1]

    def from_bits(self, words: Register) -> Register:
        return words.cast("bitcast", FLOAT64)

    def constant(self, x: Register) -> float | None:
        return None if x.number is None else float(x.number)

    def _variable(self, x: Register) -> Variable:
        variable = Variable(self._code, x.dtype, x.lanes)
        variable.set(x)
        return variable

    def choose(self, condition: Register, *sides: Callable[[], Register]) -> Register:
        found = [self._variable(self._model.like(0)) for _ in sides]
        for variable, side, taken in zip(found, sides, (condition, ~condition), strict=True):
            with self._code.when(taken.any()):
                variable.set(side())
        return condition.select(found[0].get(), found[1].get())

    def repeat(
        self, step: Step, active: Register, state: Sequence[Register], constants: Sequence[Register]
    ) -> list[Register]:
        code, going, variables = (
            self._code,
            self._variable(active),
            list(map(self._variable, state)),
        )
        with code.forever() as leave:
            active, before = going.get(), [variable.get() for variable in variables]
            with code.when(~active.any()):
                code.leave(leave)
            is_last, *after = step(*before, *constants)
            for variable, new, old in zip(variables, after, before, strict=True):
                variable.set(active.select(new, old))
            going.set(active & ~is_last)
        return [variable.get() for variable in variables]


def _as_function(formula: Callable[..., Register], *operands: Register) -> Register:
    """A formula is hundreds of instructions, so all the copies of a loop share one function."""
    caller, model = operands[-1].code, operands[-1]
    code, places = Function(caller.module), [caller.stack(model.type)]
    target, given = code.parameter(POINTER), []
    for x in operands:
        if x.number is None:
            places.append(caller.stack(x.type))
            places[-1].store(x)
            given.append(code.parameter(POINTER).load(x.dtype, x.lanes))
        else:
            given.append(code.constant(x.number, x.dtype, x.lanes))
    target.store(formula(_VectorMath(given[-1]), *given))
    caller.run(code.finish(), *places)
    return places[0].load(model.dtype, model.lanes)


def _special(op: Special, *operands: Register) -> Register:
    if op.formula:
        return _as_function(op.formula, *operands)

    def call(*own: Register) -> Register:
        # Cython adds an argument, which matters only for methods.
        arguments = [*(x.cast("fpext", FLOAT64) for x in own), own[0].code.constant(0, INT32)]
        found = own[0].code.call(libraries.symbol("special", op.label), arguments, FLOAT64)
        return found.cast("fptrunc", own[0].dtype)

    return floats.by_lane(lambda *own: [call(*own)], *operands)[0]


FUNCTIONS = {label: partial(_special, op) for label, op in SPECIAL_OPS.items()}
