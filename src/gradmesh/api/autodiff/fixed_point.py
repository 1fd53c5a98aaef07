"""`fixed_point`: an iteration whose derivative comes from where it ends, not from its steps."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api.control.loops import LoopBody
from gradmesh.api.scope import invoke
from gradmesh.api.standard.datatypes import finfo
from gradmesh.ir import FLOAT64, INDEX, Program, Value, Values, evaluate, is_inexact, literal, trace
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.control.calls import require
from gradmesh.primitives.control.loop_switch import Body, repeat_while
from gradmesh.primitives.control.tape import zeros
from gradmesh.primitives.precision import working
from gradmesh.transforms.autodiff import forward
from gradmesh.transforms.autodiff.custom_rules import custom_call
from gradmesh.transforms.autodiff.reverse import linearize


def _largest(values: Values) -> Value:
    zero: Value = literal(0, FLOAT64)
    sizes = [reduce("maximum", scalar.absolute(x), range(x.ndim)) for x in values if x.type.size]
    return functools.reduce(scalar.maximum, [convert(x, FLOAT64) for x in sizes], zero)


class _Solver:
    def __init__(self, tolerance: float, limit: int) -> None:
        self._tolerance, self._limit = tolerance, limit

    def solve(self, step: Body, init: Values) -> Values:
        """The fixed point of `step`, differentiable in whatever that captures."""
        program, captured = trace(step, [x.type for x in init])
        count, start = len(init), list(map(StopGradient(), init))
        varied = [p for p, x in enumerate(captured, count) if is_inexact(x.dtype)]

        def found(parameters: Values) -> Values:
            return self.solve(
                lambda *x: evaluate(program, [*x, *parameters[count:]]), parameters[:count]
            )

        def push(*values: Value) -> list[Value]:
            half = len(values) // 2
            x = found(values[:half])
            given = forward.spread(half, varied, [values[half + p] for p in varied])[count:]

            def advance(*tangents: Value) -> list[Value]:
                inputs = [*x, *values[count:half]]
                return filled(forward.jvp(program, inputs, [*tangents, *given], range(count))[1], x)

            return [*x, *self.solve(advance, [zeros(own.type) for own in x])]

        def pull(*values: Value) -> tuple[Values, Body]:
            x = found(values)

            def pulled(positions: Sequence[int], cotangents: Values) -> list[Value]:
                _, pullback = linearize(program, [*x, *values[count:]], positions, range(count))
                terms = pullback(cotangents, [None] * len(positions))
                return filled(forward.spread(len(values), positions, terms), values)

            def backward(*given: Value) -> list[Value]:
                total = self.solve(
                    lambda *w: list(map(scalar.add, given, pulled(range(count), w)[:count])), given
                )
                return pulled(varied, total)

            return x, backward

        iterate = functools.partial(self._iterate, program)
        return custom_call("fixed_point", iterate, [*start, *captured], push, pull)

    def _iterate(self, program: Program, *inputs: Value) -> Values:
        count = len(program.outputs)

        def advance(trips: Value, _: Value, first: Value, *x: Value) -> list[Value]:
            after = evaluate(program, [*x, *inputs[count:]])
            wide = [[convert(v, working(v.dtype)) for v in side] for side in (after, x)]
            change = _largest(list(map(scalar.subtract, *wide)))
            # The first change gives a scale even where the fixed point is zero.
            first = scalar.where(scalar.equal(trips, 0), change, first)
            bound = scalar.multiply(scalar.maximum(_largest(wide[0]), first), self._tolerance)
            return [scalar.add(trips, 1), scalar.subtract(change, bound), first, *after]

        def goes_on(trips: Value, excess: Value, *_: Value) -> Value:
            return scalar.bitwise_and(scalar.less(0, excess), scalar.less(trips, self._limit))

        start = [literal(0, INDEX), literal(1, FLOAT64), literal(0, FLOAT64), *inputs[:count]]
        _, excess, _, *x = repeat_while(goes_on, advance, start)
        message = (
            f"fixed_point, or its derivative, did not converge within {self._limit} iterations; "
            "the function must contract near its fixed point, or raise maximum_iterations= or "
            "tolerance="
        )
        return [require(scalar.less_equal(excess, 0), own, message) for own in x]


def fixed_point(
    fn: Callable[..., Any],
    init: Any,
    *args: Any,
    tolerance: float | None = None,
    maximum_iterations: int = 10_000,
) -> Any:
    """Repeat `x = fn(x, *args)` until it settles, and return `x`.

    Derivatives, to any order, come from the implicit function theorem and keep no steps. They
    reach `args` and whatever `fn` uses from outside, but not `init`. `fn` is always traced.

    Args:
        fn: Gives the next iterate, a tree of floating-point arrays.
        init: The first iterate.
        args: Passed on to `fn`.
        tolerance: It ends once no element changes by more than this times the largest one. By
            default that is 2e-12 for float64 and 6e-6 for float32.
        maximum_iterations: If it has not settled by then, it raises `ValueError`.
    """
    body = LoopBody("fixed_point", lambda x: (invoke(fn, x, *args), None), init, [])
    values = body.init.values
    if not values or not all(is_inexact(x.dtype) for x in values):
        raise TypeError(f"fixed_point needs floating-point arrays, got {[x.type for x in values]}")
    if tolerance is None:
        tolerance = max(finfo(x.dtype).eps for x in values) ** 0.75
    solver = _Solver(float(tolerance), operator.index(maximum_iterations))
    return body.init.holding(solver.solve(body, values)).tree()
