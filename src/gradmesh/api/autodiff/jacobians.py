"""Whole matrices of derivatives."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.autodiff.gradients import Traced, trace_arguments
from gradmesh.api.autodiff.vmap import vmap
from gradmesh.api.lengths.bounded import Axis, bounded, guarded
from gradmesh.api.operands import shape_of, value_of
from gradmesh.errors import TraceError
from gradmesh.ir import Value, Values, is_inexact
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import Iota, filled, move_axis, reshape
from gradmesh.primitives.arrays.window import crop_axis
from gradmesh.transforms.autodiff import forward
from gradmesh.transforms.autodiff.reverse import linearize


def _blocks(linear: Callable[[list[Value]], list[Value]], like: Values) -> list[list[Value]]:
    """For each array of `like`, the map's results for each of its unit vectors, stacked."""
    ends = list(itertools.accumulate((x.type.size for x in like), initial=0))

    def column(position: Array) -> list[Array]:
        hits = [
            scalar.equal(Iota(b - a, a)(), value_of(position)) for a, b in itertools.pairwise(ends)
        ]
        units = [reshape(convert(hit, x.dtype), x.shape) for hit, x in zip(hits, like, strict=True)]
        return list(map(Array, linear(units)))

    stacks = list(map(value_of, vmap(column)(Array(Iota(ends[-1])()))))
    return [[crop_axis(stack, 0, *span) for stack in stacks] for span in itertools.pairwise(ends)]


def _rows(traced: Traced, mode: str) -> list[list[Value]]:
    """For each output and input, the derivative with the input's elements along one last axis."""
    primals, outputs, count = traced.primals.values, traced.outputs.values, len(traced.inputs)
    if mode == "auto":
        is_tall = sum(x.type.size for x in primals) <= sum(y.type.size for y in outputs)
        mode = "forward" if is_tall else "reverse"
    if mode == "forward":

        def push(tangents: list[Value]) -> list[Value]:
            given = forward.spread(count, range(len(primals)), tangents)
            return filled(
                forward.jvp(traced.program, traced.inputs, given, traced.wanted)[1], outputs
            )

        columns = zip(*_blocks(push, primals), strict=True)
        return [[move_axis(block, 0, block.ndim - 1) for block in row] for row in columns]
    _, pull = linearize(traced.program, traced.inputs, range(len(primals)), traced.wanted)
    return _blocks(lambda given: filled(pull(given, [None] * len(primals)), primals), outputs)


def _block(values: Value, x: Array, y: Array) -> Array:
    axes = list(map(Axis, shape_of(y) + shape_of(x)))
    return Array(guarded(bounded(reshape(values, tuple(axis.room for axis in axes)), axes)))


def jacobian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, mode: str = "auto"
) -> Callable[..., Any]:
    """A function that gives the derivative of each element of `fn`'s result by each of an argument.

    Each block has the output's axes and then the input's. For trees, the result's structure is
    outside and the argument's inside.

    Args:
        fn: A function of trees of real arrays.
        argnums: The positional argument to differentiate, or a tuple of them.
        mode: `"forward"`, `"reverse"`, or `"auto"` for the one with fewer passes.
    """
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f"jacobian needs the mode 'auto', 'forward' or 'reverse', got {mode!r}")

    @functools.wraps(fn, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        traced = trace_arguments("jacobian", fn, argnums, args, kwargs, has_aux=False)
        if traced.updated:
            raise TraceError(
                "a function under jacobian cannot update a model's buffers or random key; "
                "call model.eval() first"
            )
        primals, outputs = traced.primals, traced.outputs
        for value in (*primals.values, *outputs.values):
            if not is_inexact(value.dtype) or value.dtype.kind == "c":
                raise TypeError(f"jacobian needs real floating-point arrays, got {value.type}")
        inner = []
        for y, row in zip(outputs.arrays(), _rows(traced, mode), strict=True):
            blocks = [_block(*pair, y) for pair in zip(row, primals.arrays(), strict=True)]
            chosen = tree.unflatten(primals.structure, blocks)
            inner.append(chosen[0] if isinstance(argnums, int) else chosen)
        return tree.unflatten(outputs.structure, inner)

    return derivative


def hessian(fn: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of `fn`, by forward over reverse mode."""
    return jacobian(jacobian(fn, argnums, mode="reverse"), argnums, mode="forward")
