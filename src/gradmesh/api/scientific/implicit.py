"""A linear solve by any method, whose derivative comes from the equation and not from the steps.

    A(p) x = b   ->   A(p) dx = db - dA(p) x

So a derivative is one more solve, with the same operator or with its transpose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api.control.state import State
from gradmesh.api.scope import Scope, concrete, invoke, is_eager
from gradmesh.errors import TraceError
from gradmesh.ir import (
    Builder,
    Primitive,
    Value,
    Values,
    bind,
    building,
    current_builder,
    evaluate,
    is_inexact,
    trace,
)
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import StopGradient
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.control.loop_switch import Body
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.autodiff import forward
from gradmesh.transforms.autodiff.custom_rules import custom_call
from gradmesh.transforms.autodiff.reverse import linearize

Operator = Callable[[Any], Any]
Method = Callable[[Operator, Any], Any]


class _System:
    """An operator as a program of `x` and of `parameters`, and the methods that invert it.

    With one method, the operator is symmetric; a second is for the transpose. A traced method's
    own arrays, such as a preconditioner, come after the operator's parameters.
    """

    def __init__(self, matvec: Operator, like: State, methods: Sequence[Method]) -> None:
        self._like, self._count = like, len(like.values)
        with Scope("the operator of a linear solve").entered():
            self._program, self.parameters = trace(
                lambda *x: self._as_values(invoke(matvec, like.holding(x).tree()), "operator"),
                [x.type for x in like.values],
            )
        self._own = len(self.parameters)
        self._solvers = [self._prepared(method, bool(n)) for n, method in enumerate(methods)]

    def _as_values(self, found: Any, what: str) -> Values:
        state = State.of(found)
        types = [[x.type for x in own.values] for own in (state, self._like)]
        if state.structure != self._like.structure or types[0] != types[1]:
            raise TypeError(
                f"a linear solve needs its {what} to give arrays like the right-hand side's, "
                f"{', '.join(map(str, types[1]))}, got {', '.join(map(str, types[0]))}"
            )
        return state.values

    def _applied(self, transposed: bool, *values: Value) -> Values:
        x, parameters = values[: self._count], values[self._count :][: self._own]
        if not transposed:
            return evaluate(self._program, [*x, *parameters])
        places, origin = range(self._count), [zeros(own.type) for own in x]
        _, pullback = linearize(self._program, [*origin, *parameters], places, places)
        return filled(pullback(x, [None] * self._count), x)

    def run(self, method: Method, transposed: bool, *values: Value) -> tuple[Values, State]:
        """The solution and the other arrays that a method gives for `(*b, *parameters)`."""
        b, parameters = values[: self._count], values[self._count :]

        def matvec(x: Any) -> Any:
            given = self._as_values(x, "method")
            return self._like.holding(self._applied(transposed, *given, *parameters)).tree()

        with Scope("the method of a linear solve").entered():
            x, extra = method(matvec, self._like.holding(b).tree())
            return self._as_values(x, "method"), State.of(extra)

    def _prepared(self, method: Method, transposed: bool) -> Body:
        """From `(*b, *parameters)` to a solution that has no derivative."""

        def solver(*values: Value) -> Values:
            return self.run(lambda *args: (method(*args), None), transposed, *values)[0]

        if is_eager():
            return functools.partial(isolated, solver)
        types = [x.type for x in (*self._like.values, *self.parameters)]
        try:
            program, captured = trace(solver, types)
        except TraceError as error:
            # It is an error only once a derivative needs this method.
            return functools.partial(_raise, error)
        self.parameters += map(StopGradient(), captured)
        return lambda *values: isolated(
            lambda *own: evaluate(program, own), *values[: len(types) + len(captured)]
        )

    def solve(self, transposed: bool, b: Values, parameters: Values) -> Values:
        transposed &= len(self._solvers) > 1
        return self.attach(transposed, self._solvers[transposed](*b, *parameters), b, parameters)

    def attach(self, transposed: bool, x: Values, b: Values, parameters: Values) -> Values:
        """A solution, with its derivatives."""
        count, total = self._count, 2 * self._count + len(parameters)
        types = [value.type for value in (*x, *parameters)]
        varied = [p for p in range(count, count + self._own) if is_inexact(types[p].dtype)]
        program = functools.cache(
            lambda: trace(functools.partial(self._applied, transposed), types)[0]
        )

        def again(values: Values) -> tuple[Values, Values]:
            own = values[2 * count : total]
            return self.attach(transposed, values[:count], values[count : 2 * count], own), own

        def push(*values: Value) -> list[Value]:
            (found, own), tangents = again(values), values[total + count :]
            given = forward.spread(len(types), varied, [tangents[p] for p in varied])
            moved = forward.jvp(program(), [*found, *own], given, range(count))[1]
            sides = list(map(scalar.subtract, tangents, filled(moved, found)))
            return [*found, *self.solve(transposed, sides, own)]

        def pull(*values: Value) -> tuple[Values, Body]:
            found, own = again(values)

            def backward(*cotangents: Value) -> Values:
                weights = self.solve(not transposed, cotangents, own)
                _, pullback = linearize(program(), [*found, *own], varied, range(count))
                terms = pullback(list(map(scalar.negative, weights)), [None] * len(varied))
                spread = forward.spread(len(types), varied, terms)[count:]
                return filled([*[None] * count, *weights, *spread], values)

            return found, backward

        arguments = [*x, *b, *parameters]
        return custom_call("linear_solve", lambda *values: values[:count], arguments, push, pull)


def _raise(error: Exception, *_: Value) -> Values:
    raise error


class _Forgetful(Builder):
    """Runs operations under an eager derivative, and records none of them."""

    runs_code = True

    def apply(self, op: Primitive, operands: Values) -> Values:
        with building(None):
            return bind(op, *map(concrete, operands))


def isolated(function: Body, *values: Value) -> Values:
    """The results of a function, whose steps no derivative sees."""
    if not is_eager():
        return list(map(StopGradient(), function(*map(StopGradient(), values))))
    with building(_Forgetful()):
        return list(map(concrete, function(*map(concrete, values))))


def solve_implicitly(
    matvec: Operator, b: Any, first: Method, methods: Sequence[Method]
) -> tuple[Any, Any]:
    """`first` gives the solution and other arrays; the other methods serve derivatives."""
    like = State.of(b)
    if not like.values or not all(is_inexact(x.dtype) for x in like.values):
        types = ", ".join(str(x.type) for x in like.values)
        raise TypeError(f"a linear solve needs floating-point arrays on the right, got {types}")
    if current_builder() is None:
        x, extra = first(matvec, like.tree())
        return x, extra
    system, found = _System(matvec, like, methods), []

    def solver(*values: Value) -> Values:
        x, extra = system.run(first, False, *values)
        found.append(extra)
        return [*x, *extra.values]

    results, count = isolated(solver, *like.values, *system.parameters), len(like.values)
    x = system.attach(False, results[:count], like.values, system.parameters)
    return like.holding(x).tree(), found[0].holding(results[count:]).tree()


def linear_solve(
    matvec: Operator,
    b: Any,
    solve: Method,
    transpose_solve: Method | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """The `x` with `matvec(x) == b`, as `solve(matvec, b)` finds it.

    Derivatives, to any order, cost one more solve each and keep no steps. They reach `b` and
    whatever `matvec` uses from outside, and never pass through `solve`.

    Args:
        matvec: A linear function of a tree like `b`. Under a derivative it is traced.
        b: A tree of floating-point arrays.
        solve: Any method, from an operator and a right-hand side to the solution.
        transpose_solve: The method for the transposed operator, which reverse mode needs. By
            default it is `solve`, which must then work for the operator that it is given.
        symmetric: Whether the operator is its own transpose.
        has_aux: Whether the methods return `(x, other arrays)`, which is then the result.
    """

    def plain(method: Method) -> Method:
        return lambda *args: invoke(method, *args)[0] if has_aux else invoke(method, *args)

    def transposed(operator: Operator, sides: Any) -> Any:
        calls = []

        def counted(x: Any) -> Any:
            calls.append(True)
            return operator(x)

        x = plain(transpose_solve or solve)(counted, sides)
        if not calls and not transpose_solve:
            raise TraceError(
                "the method of linear_solve never applies the operator that it is given, so it "
                "cannot solve with its transpose; pass transpose_solve= or symmetric=True"
            )
        return x

    def first(*args: Any) -> Any:
        return invoke(solve, *args) if has_aux else (invoke(solve, *args), None)

    x, extra = solve_implicitly(matvec, b, first, [plain(solve), transposed][: 2 - symmetric])
    return (x, extra) if has_aux else x
