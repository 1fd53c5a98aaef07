"""Functions that choose how they are differentiated."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.autodiff.gradients import directions
from gradmesh.api.control.loops import checkpoint_count
from gradmesh.api.control.state import Arguments, State
from gradmesh.api.operands import cast
from gradmesh.api.scope import Scope, concrete, invoke, is_eager
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Value, Values, Var, bind, building, current_builder
from gradmesh.ir.builder import RunningBuilder
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.control.calls import ONLY_BRANCH, Checkpoint
from gradmesh.primitives.control.loop_switch import Body
from gradmesh.transforms.autodiff.custom_rules import Pull, custom_call, push_from_pull
from gradmesh.transforms.autodiff.eager_recording import bind_known, run_isolated
lazy from gradmesh.api.python.loops import checkpointing


def _called_on_copies(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """As in a trace, neither writes to the arguments nor to the results reach other arrays."""
    own_args, own_kwargs = Arguments((args, kwargs)).copied()
    return Arguments(fn(*own_args, **own_kwargs)).copied()


def _carries_derivative(x: Value) -> bool:
    return isinstance(x, Var) and x.builder.carries_derivative(x)


def checkpoint(fn: Callable[..., Any], *, checkpoints: int | None = None) -> Callable[..., Any]:
    """`fn`, except that reverse mode keeps only its inputs, and runs it again when going back.

    Args:
        fn: A function of trees of arrays.
        checkpoints: Under `compile`, instead, each outermost `for` or `while` in `fn` keeps at
            most this many states for a first derivative, and recomputes the rest.
    """
    slots = checkpoint_count("checkpoint", checkpoints)

    @functools.wraps(fn, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if current_builder() is None:
            return _called_on_copies(fn, args, kwargs)
        given, results = Arguments((args, kwargs)), []

        def run(*values: Value) -> Values:
            with Scope("a function under checkpoint").entered(), checkpointing(slots):
                own_args, own_kwargs = given.holding(values)
                found = State.of(invoke(fn, *own_args, **own_kwargs))
                results.append(found.padded("a result of checkpoint"))
            return results[0].values

        outputs: Values
        if is_eager():
            program, captured, known = run_isolated(run, given.values)
            operands = [ONLY_BRANCH, *given.values, *captured]
            outputs = bind_known(Checkpoint((program,)), operands, known)
        elif slots:
            # Its loops recompute by themselves.
            outputs = run(*given.values)
        else:
            builder = Builder()
            with building(builder):
                inputs = [builder.input(x.type, like=x) for x in given.values]
                program, captured = builder.finish(run(*inputs))
            outputs = bind(Checkpoint((program,)), ONLY_BRANCH, *given.values, *captured)
        return results[0].holding(outputs).tree()

    return checkpointed


class _Invocation:
    """One call of a function with a custom derivative, in terms of values."""

    def __init__(self, owner: _CustomFunction, args: Sequence[Any]) -> None:
        self.owner = owner
        chosen = sorted(position % len(args) for position in owner.nondiff_argnums)
        self.fixed = {p: Arguments(args[p]).copied() for p in chosen}
        self.given = Arguments(tuple(x for p, x in enumerate(args) if p not in chosen), True)
        self.scope = Scope(owner.what)
        self.result: State

    def arguments(self, values: Values) -> list[Any]:
        merged = list(self.given.holding(values))
        for position, x in self.fixed.items():
            merged.insert(position, x)
        return merged

    def primal(self, *values: Value) -> Values:
        with self.scope.entered():
            found = State.of(invoke(self.owner.function, *self.arguments(values)))
            self.result = found.padded(f"a result of {self.owner.what}")
        return self.result.values

    def like_result(self, found: Any, name: str) -> Values:
        """The values of what a rule gave in place of the function's result."""
        state = State.of(found)
        if state.structure == self.result.structure:
            state = state.holding(
                list(itertools.starmap(self.result.fitted, enumerate(state.values)))
            )
        shapes = [[value.shape for value in own.values] for own in (self.result, state)]
        if state.structure != self.result.structure or shapes[0] != shapes[1]:
            raise TypeError(
                f"the rule of {self.owner.what} must give a {name} like the function's result, "
                f"{self.result.structure} of shapes {shapes[0]}, got {state.structure} of "
                f"shapes {shapes[1]}"
            )
        pairs = zip(state.arrays(), self.result.values, strict=True)
        return [cast(x, like.dtype) for x, like in pairs]

    def pair(self, found: Any, names: str) -> tuple[Any, Any]:
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise TypeError(f"the rule of {self.owner.what} must return {names}, got {found!r}")
        return found[0], found[1]


class _CustomFunction:
    def __init__(self, fn: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.function = fn
        self.nondiff_argnums = nondiff_argnums
        self.what = f"{type(self).__name__} function {getattr(fn, '__name__', fn)}"
        self._rules: Sequence[Callable[..., Any]] = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_builder() is None:
            return _called_on_copies(self.function, args, kwargs)
        bound = inspect.signature(self.function).bind(*args, **kwargs)
        bound.apply_defaults()
        if kwargs.keys() & bound.kwargs.keys():
            raise TypeError(
                f"{self.what} needs arguments that its rule can take by position, got "
                f"{list(bound.kwargs)}; make them positional parameters"
            )
        call = _Invocation(self, bound.args)
        results = self._emitted(call)
        return call.result.holding(results).tree()

    def _emitted(self, call: _Invocation) -> Values:
        return custom_call(self.what, call.primal, call.given.values, *self._derivatives(call))

    def _derivatives(self, call: _Invocation) -> tuple[Body, Pull | None]:
        raise TypeError(f"{self.what} has no rule")

    def _rule(self, position: int, method: str) -> Callable[..., Any]:
        if not self._rules:
            raise TraceError(f"{self.what} has no derivative yet; give it one with .{method}")
        return self._rules[position]


class custom_jvp(_CustomFunction):
    """A function whose derivative, in both modes, comes from the rule given to `defjvp`.

    Args:
        fn: A function of trees of arrays.
        nondiff_argnums: The positions of arguments that are not differentiated, such as
            functions. The rule gets them first.
    """

    def defjvp(self, rule: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
        """`rule(primals, tangents)` returns `(result, its tangent)`, linear in the tangents."""
        self._rules = [rule]
        return rule

    def _derivatives(self, call: _Invocation) -> tuple[Body, Pull | None]:
        def push(*values: Value) -> list[Value]:
            count = len(values) // 2
            with call.scope.entered():
                primals, tangents = map(call.given.holding, (values[:count], values[count:]))
                found = invoke(self._rule(0, "defjvp"), *call.fixed.values(), primals, tangents)
                result, tangent = call.pair(found, "(result, tangent)")
                return [*call.like_result(result, "result"), *call.like_result(tangent, "tangent")]

        return push, None


class custom_vjp(_CustomFunction):
    """A function whose derivative comes from the rules given to `defvjp`.

    Forward mode works too, by transposing the backward rule.

    Args:
        fn: A function of trees of arrays.
        nondiff_argnums: The positions of arguments that are not differentiated, such as
            functions. The backward rule gets them first.
    """

    def defvjp(self, forward: Callable[..., tuple[Any, Any]], backward: Callable[..., Any]) -> None:
        """`forward(*args)` returns `(result, residuals)`. `backward(residuals, cotangent)` returns
        a tuple with each argument's cotangent, or None for zeros."""
        self._rules = [forward, backward]

    def _emitted(self, call: _Invocation) -> Values:
        """Under one eager derivative, the forward rule runs now, and its result is the one used.

        Later it would draw other random numbers, and see what its variables have become.
        """
        builder, arguments = current_builder(), call.given.values
        is_first = type(builder) is RunningBuilder and builder.parent is None
        if not (is_first and self._rules and any(map(_carries_derivative, arguments))):
            return super()._emitted(call)

        @functools.cache
        def forward() -> tuple[Values, Body]:
            with building(None):
                return self._derivatives(call)[1](*map(concrete, arguments))

        def primal(*values: Value) -> Values:
            # The rule's result is checked against the function's.
            call.primal(*values)
            return forward()[0]

        def pull(*_: Value) -> tuple[Values, Body]:
            return forward()

        return custom_call(self.what, primal, arguments, push_from_pull(pull), pull)

    def _derivatives(self, call: _Invocation) -> tuple[Body, Pull]:
        def pull(*values: Value) -> tuple[Values, Body]:
            with call.scope.entered():
                found = invoke(self._rule(0, "defvjp"), *call.arguments(values))
                result, residuals = call.pair(found, "(result, residuals)")
                results, saved = call.like_result(result, "result"), Arguments(residuals)

            def backward(*cotangents: Value) -> Values:
                with call.scope.entered():
                    cotangent = call.result.holding(cotangents).tree()
                    found = invoke(self._rules[1], *call.fixed.values(), saved.copied(), cotangent)
                    return self._cotangents(found, call.given.holding(values))

            return results, backward

        return push_from_pull(pull), pull

    def _cotangents(self, found: Any, arguments: Sequence[Any]) -> Values:
        if not isinstance(found, tuple | list) or len(found) != len(arguments):
            raise TypeError(
                f"the backward rule of {self.what} must return a tuple of {len(arguments)} "
                f"cotangents, one for each argument, got {found!r}"
            )
        leaves, structure = tree.flatten(arguments)
        pairs = zip(leaves, tree.spread(tuple(found), structure, "the cotangents"), strict=True)
        arrays = [(x, cotangent) for x, cotangent in pairs if isinstance(x, Array)]
        like = State.of([x for x, _ in arrays]).padded()
        given = [x if cotangent is None else cotangent for x, cotangent in arrays]
        values = directions(f"the cotangents from {self.what}", given, like)
        kept = [None if own is None else v for v, (_, own) in zip(values, arrays, strict=True)]
        return filled(kept, like.values)
