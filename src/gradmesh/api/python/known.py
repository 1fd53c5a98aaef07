"""Working out, while tracing, a value that Python needs: `np.arange(5)[2]`, or `n // 2`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.control.regions import Tracer
from gradmesh.ir import Constant, Equation, Literal, Program, Value, Var
from gradmesh.primitives.arrays import scalar
from gradmesh.transforms.simplify import is_open, prune

# What is worth computing only to see whether a branch is Python's own.
_FEW_OPERATIONS, _FEW_ELEMENTS = 64, 1 << 16
# Index arithmetic is a few operations.
_DEEPEST_SUM = 8


class Evaluator:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._values: dict[Value, Any] = {}
        # Values that depend on data, and those that are merely not worth computing unasked.
        self._unknown: set[Value] = set()
        self._costly: set[Value] = set()
        self._varying: set[Value] = set()

    def _source(self, var: Var) -> Value | Equation | None:
        if var.known is not None:
            return var.known
        if (equation := var.equation) is not None:
            if is_open(equation.op):
                # Of a loop's state, a counter may be known although the rest is not.
                equation = prune(Program([], [equation], [var])).equations[0]
            op = equation.op
            return None if op.has_effects or op.needs_devices else equation
        if var in self._tracer.entries:
            region, cell = self._tracer.entries[var]
            return region.inputs[id(cell)][2]
        return next((outer for outer, own in var.builder.captured.items() if own is var), None)

    def _plan(
        self, value: Value, is_wanted: bool, is_given: Callable[[Var], bool], hopeless: set[Value]
    ) -> dict[Var, Value | Equation | None] | None:
        """Where each variable behind a value comes from, each after those that it needs."""
        if not isinstance(value, Var | Constant):
            return None
        plan: dict[Var, Value | Equation | None] = {}
        path: dict[Var, Value | Equation | None] = {}
        pending: list[Value] = [value]
        while pending:
            var = pending[-1]
            if not isinstance(var, Var) or var in plan or (is_wanted and var in self._values):
                pending.pop()
            elif var in path:
                plan[var] = path.pop(var)
            else:
                source = path[var] = None if var in hopeless else self._source(var)
                is_costly = not is_wanted and (
                    var in self._tracer.entries
                    or var.type.size > _FEW_ELEMENTS
                    or len(path) + len(plan) > _FEW_OPERATIONS
                    or (isinstance(source, Equation) and bool(source.op.bodies))
                )
                if is_costly or (source is None and not is_given(var)):
                    hopeless.update(path)
                    return None
                if source is not None:
                    pending += source.operands if isinstance(source, Equation) else [source]
        return plan

    def is_found(self, value: Value, is_given: Callable[[Var], bool]) -> bool:
        return self._plan(value, True, is_given, self._unknown) is not None

    def follows_from(self, value: Value, is_given: Callable[[Var], bool]) -> bool:
        """The same, for inputs that are given this once."""
        return self._plan(value, True, is_given, set()) is not None

    def inputs_behind(self, value: Value, is_given: Callable[[Var], bool]) -> list[Var] | None:
        """The inputs that a value depends on, if all of them are given."""
        plan = self._plan(value, True, is_given, self._varying)
        return None if plan is None else [var for var, source in plan.items() if source is None]

    def difference(self, start: Value | None, stop: Value | None) -> list[Value]:
        """The variables that do not cancel in `stop - start`, through sums and multiples."""
        weights = Counter[Value]()
        pending = [(start, -1, _DEEPEST_SUM), (stop, 1, _DEEPEST_SUM)]
        while pending:
            value, weight, depth = pending.pop()
            if not isinstance(value, Var):
                continue
            equation = value.equation if depth else None
            op, operands = (equation.op, equation.operands) if equation else (None, ())
            scales = [x.whole().item() for x in operands if isinstance(x, Literal)]
            if op is scalar.add or op is scalar.subtract:
                signs = (1, 1 if op is scalar.add else -1)
                pending += [
                    (x, weight * s, depth - 1) for x, s in zip(operands, signs, strict=True)
                ]
            elif op is scalar.multiply and scales:
                pending += [(x, weight * scales[0], depth - 1) for x in operands]
            elif value.equation is None and isinstance(outer := self._source(value), Value):
                pending.append((outer, weight, depth))
            else:
                weights[value] += weight
        return [value for value, weight in weights.items() if weight]

    def evaluated(
        self,
        value: Value,
        is_wanted: bool,
        is_given: Callable[[Var], bool] = lambda _: False,
        given: Callable[[list[Var]], list[Any]] = lambda _: [],
    ) -> Constant | None:
        """The value, unless it depends on data. `given` has the values of the inputs it may use."""
        hopeless = self._unknown if is_wanted else self._costly
        if (plan := self._plan(value, is_wanted, is_given, hopeless)) is None:
            return None
        inputs = [var for var, source in plan.items() if source is None]
        self._values.update(zip(inputs, given(inputs), strict=True))
        for var, source in plan.items():
            if var in self._tracer.entries:
                region, cell = self._tracer.entries[var]
                region.assumed.add(id(cell))
            if isinstance(source, Value):
                self._values[var] = self._read(source)
            elif source is not None and var not in self._values:
                with np.errstate(all="ignore"):
                    results = source.op.evaluate(*map(self._read, source.operands))
                self._values.update(zip(source.results, results, strict=True))
        return Constant.of(self._read(value))

    def _read(self, value: Value) -> Any:
        return value.whole() if isinstance(value, Constant) else np.asarray(self._values[value])
