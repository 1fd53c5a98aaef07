"""Derivatives of functions of trees."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.autodiff import side_state
from gradmesh.api.control.state import State
from gradmesh.api.lengths import carrying
from gradmesh.api.operands import as_array, cast, value_of
from gradmesh.api.scope import invoke, is_eager
from gradmesh.api.standard.result_order import in_order, order_of
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Equation, Program, Tangent, Tangents, Values, building, is_inexact
from gradmesh.ir.builder import RunningBuilder
from gradmesh.ir.stages import after
from gradmesh.ir.types import kind
from gradmesh.primitives.arrays.elementwise import StopGradient
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.communication.group_collectives import Copies, GroupOp
from gradmesh.transforms.autodiff import forward
from gradmesh.transforms.autodiff.eager_recording import BuilderLifetime
from gradmesh.transforms.autodiff.reverse import linearize
from gradmesh.transforms.simplify import simplify


@contextmanager
def _differentiating(builder: Builder) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # NumPy words any failure of `buffer[i] = x` as a fault of its shape.
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
    finally:
        if isinstance(builder, RunningBuilder):
            builder.is_open = False


class Traced:
    """A function of a tuple of trees, recorded as a program. Outside `compile` it also runs."""

    def __init__(
        self, what: str, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
    ) -> None:
        self.primals = State.of(tuple(primals)).padded()
        eager = is_eager()
        builder = RunningBuilder() if eager else Builder()
        self._lifetime = BuilderLifetime(builder) if eager else None
        scope = side_state.DerivativeScope(f"a function under {what}")
        with building(builder), scope.entered(), _differentiating(builder):
            inputs = [builder.input(x.type, x if eager else None, x) for x in self.primals.values]
            copies = self.primals.holding(inputs).arrays()
            copies = list(map(in_order, copies, map(order_of, tree.leaves(tuple(primals)))))
            result = invoke(function, *tree.unflatten(self.primals.structure, copies))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"{what} with has_aux=True needs a function that returns a pair")
            output = result[0] if has_aux else result
            self.outputs = State.of(output).padded(f"a result under {what}")
            self._aux, self._aux_structure = tree.flatten(result[1] if has_aux else None)
            extras = [value_of(leaf) for leaf in self._aux if isinstance(leaf, Array)]
            self.updated = [x for x, _ in scope.updates.values()]
            extras += [value for _, value in scope.updates.values()]
            self._ports = [carrying.Port(carrying.seen_from_outside(x.shape)) for x in extras]
            extras = carrying.flattened(self._ports, extras)
            program, captured = builder.finish([*self.outputs.values, *extras])
        self.program = program if eager else after("primal", simplify(program, keep_calls=True))
        self.inputs = [*self.primals.values, *captured]
        self.wanted = range(len(self.outputs.values))

    def results(self, values: Values) -> tuple[Any, Any]:
        """The output and the auxiliary tree. This also makes the updates of side state."""
        extras = iter(carrying.rebuilt(self._ports, iter(values[len(self.wanted) :])))
        aux = [Array(next(extras), x.weak) if isinstance(x, Array) else x for x in self._aux]
        for x in self.updated:
            side_state.update(x, Array(next(extras)))
        output = self.outputs.holding(values[: len(self.wanted)]).tree()
        return output, tree.unflatten(self._aux_structure, aux)


def directions(what: str, given: Any, like: State) -> list[Tangent]:
    """The leaves of a tree of tangents or cotangents. Those of integers are ignored."""
    leaves, structure = tree.flatten(given)
    if structure != like.structure:
        raise TypeError(f"{what} must have the structure {like.structure}, got {structure}")
    directions: list[Tangent] = []
    for position, (leaf, primal) in enumerate(zip(leaves, like.values, strict=True)):
        direction = (
            like.fitted(position, cast(leaf, primal.dtype)) if is_inexact(primal.dtype) else None
        )
        if direction and direction.shape != primal.shape:
            name = tree.paths(structure, what)[position]
            raise ValueError(f"{name} must have shape {primal.shape}, got {direction.shape}")
        directions.append(direction)
    return directions


def _derivatives(found: Tangents, primals: State) -> Any:
    """A tree of derivatives, with zeros for unused ones, each in its primal's layout."""
    values = list(map(LayoutLike(optional=True), filled(found, primals.values), primals.values))
    return primals.holding(values).tree()


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`."""
    traced = Traced("jvp", fn, primals, has_aux=False)
    given = directions("tangents", tuple(tangents), traced.primals)
    given += [None] * (len(traced.inputs) - len(given))
    outputs, derivatives = forward.jvp(traced.program, traced.inputs, given, traced.wanted)
    like = traced.outputs.holding(outputs[: len(traced.wanted)])
    return traced.results(outputs)[0], _derivatives(derivatives[: len(traced.wanted)], like)


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fn(*primals)`, and a function from its cotangent to a tuple of the primals' cotangents.

    With `has_aux`, `fn` returns a pair, whose second item comes third in the result.
    """
    return _vjp(Traced("vjp", fn, primals, has_aux))[: 2 + has_aux]


def _vjp(traced: Traced) -> tuple[Any, Callable[[Any], Any], Any]:
    primals = traced.primals
    active = [position for position, x in enumerate(primals.values) if is_inexact(x.dtype)]
    outputs, pullback = linearize(traced.program, traced.inputs, active, traced.wanted)
    talks = any(isinstance(equation.op, GroupOp) for equation in _own_equations(traced.program))

    def pull(cotangent: Any) -> Any:
        seeds, nothing = directions("cotangent", cotangent, traced.outputs), [None] * len(active)
        if talks:
            # Under per_device, a replicated result counts once, as does a replicated input.
            ends = [*outputs[: len(seeds)], *filter(None, seeds)]
            terms = pullback([seed and Copies(False)(seed, *ends) for seed in seeds], nothing)
            pairs = zip(terms, active, strict=True)
            found: Tangents = [t and Copies(True)(t, primals.values[p], *ends) for t, p in pairs]
        else:
            found = pullback(seeds, nothing)
        return _derivatives(forward.spread(len(primals.values), active, found), primals)

    output, aux = traced.results(outputs)
    return output, pull, aux


def _own_equations(program: Program) -> Iterator[Equation]:
    for equation in program.equations:
        yield equation
        for body in () if equation.op.needs_devices else equation.op.bodies:
            yield from _own_equations(body)


def trace_arguments(
    what: str,
    fn: Callable[..., Any],
    argnums: int | Sequence[int],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    has_aux: bool,
) -> Traced:
    """Record a call as a function of some of its positional arguments."""
    chosen = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= position < len(args) for position in chosen):
        raise TypeError(f"{what} has argnums={argnums}, but got {len(args)} positional arguments")
    if len({position % len(args) for position in chosen}) < len(chosen):
        raise ValueError(f"{what} needs distinct argnums, got {argnums}")

    def partial(*primals: Any) -> Any:
        replaced = {p % len(args): x for p, x in zip(chosen, primals, strict=True)}
        return invoke(fn, *(replaced.get(p, x) for p, x in enumerate(args)), **kwargs)

    return Traced(what, partial, [args[position] for position in chosen], has_aux)


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(fn's result, gradient)`."""

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced = trace_arguments("grad", fn, argnums, args, kwargs, has_aux)
        _check_gradient(traced)
        value, pull, aux = _vjp(traced)
        gradients = pull(1)
        result = (value, aux) if has_aux else value
        return result, gradients[0] if isinstance(argnums, int) else gradients

    return differentiated


def _check_gradient(traced: Traced) -> None:
    for position, primal in enumerate(traced.primals.values):
        if not is_inexact(primal.dtype):
            name = tree.paths(traced.primals.structure, "arguments")[position]
            raise TypeError(f"grad needs floating-point inputs, but {name} is {primal.dtype}")
    types = [value.type for value in traced.outputs.values]
    if not traced.outputs.structure.is_leaf() or types[0].shape or kind(types[0].dtype) != "f":
        raise TypeError(
            f"grad needs a function that returns one real scalar, got {types}; "
            "reduce the result, or use has_aux=True or gm.vjp"
        )


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar function `fn`.

    Args:
        fn: Returns one real scalar, or with `has_aux` a pair of that and anything else.
        argnums: The positional argument to differentiate, or a tuple of them.
        has_aux: Whether to return `(gradient, the second item of fn's result)`.
    """
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def stop_gradient(x: Any) -> Any:
    """The same tree of values, which derivatives treat as constants."""
    return tree.map(lambda leaf: Array(StopGradient()(value_of(leaf)), as_array(leaf).weak), x)
