"""`vmap`: a function of one example as a function of many."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.control.state import State
from gradmesh.api.lengths.bounded import (
    Axis,
    axes_of,
    bounded,
    data_of,
    guarded,
    packed,
    repeating_first,
    with_length,
)
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import as_array, as_axis, is_weak, value_of
from gradmesh.api.scope import Scope, invoke, is_eager
from gradmesh.api.standard.result_order import in_order, order_of
from gradmesh.api.views.steps import Order
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Lane, Primitive, Value, Values, building
from gradmesh.ir.builder import PartialBuilder
from gradmesh.primitives.arrays.movement import move_axis
from gradmesh.transforms.autodiff.eager_recording import BuilderLifetime
from gradmesh.transforms.batching.batch import batch
from gradmesh.transforms.dependence import output_sources
from gradmesh.transforms.effects import has_callbacks
from gradmesh.transforms.simplify import prune


class _MappedOnly(PartialBuilder):
    """In eager code, what does not depend on a mapped value runs at once, for Python to read."""

    def apply(self, op: Primitive, operands: Values) -> Values:
        if op.is_unique or op.has_effects or op.needs_devices:
            return self.apply_dependent(op, operands)
        return super().apply(op, operands)


def _placed(x: Value, axis: int | None) -> Array:
    return Array(x)[0, ...] if axis is None else Array(move_axis(x, 0, as_axis(axis, x.ndim)))


def _order_within(x: Any, mapped: int) -> Order | None:
    order = order_of(x)
    return order and tuple(axis - (axis > mapped) for axis in order if axis != mapped)


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `fn` to each slice along an axis, all at once.

    Each slice makes only its own trips through a loop, and takes only its own branch.

    Args:
        fn: A function of trees of arrays. Keyword arguments are mapped along their first axis.
        in_axes: The axis to map, or `None` for none; one for all arguments, or a tree of them.
        out_axes: Where the mapped axis goes in the results; one for all, or a tree of them.
            `None` suits a result that depends on no mapped argument.
    """

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree.flatten((args, kwargs))
        given = tree.spread(in_axes, tree.flatten(args)[1], "in_axes")
        axes = {
            p: a for p, a in enumerate([*given, *[0] * (len(leaves) - len(given))]) if a is not None
        }
        values = {position: value_of(leaves[position]) for position in axes}
        if not all(value.ndim for value in values.values()):
            raise ValueError("vmap cannot map a scalar; give it None in in_axes")
        values = {p: move_axis(x, as_axis(axes[p], x.ndim), 0) for p, x in values.items()}
        sizes = {value.shape[0] for value in values.values()}
        if len(sizes) != 1 and not has_symbols(tuple(sizes)):
            raise ValueError(f"vmap needs mapped axes of one length, got {sorted(sizes) or 'none'}")
        size = next(iter(values.values())).shape[0]
        values = {p: packed(with_length(x, 0, size)) for p, x in values.items()}
        lifetime = BuilderLifetime(_MappedOnly() if is_eager() else Builder())
        builder = lifetime.builder
        with building(builder), Scope("a function under vmap").entered():
            for position, x in values.items():
                data = data_of(x)
                example = bounded(
                    builder.input(data.type.with_shape(data.shape[1:])), axes_of(x)[1:]
                )
                order = _order_within(leaves[position], as_axis(axes[position], x.ndim))
                leaves[position] = in_order(Array(example, is_weak(leaves[position])), order)
            # As under compile, so that a mapped value can index them.
            own = [as_array(x) if isinstance(x, np.ndarray) else x for x in leaves]
            own_args, own_kwargs = tree.unflatten(structure, own)
            result = State.of(invoke(fn, *own_args, **own_kwargs)).padded("a result of vmap")
        program, captured = builder.finish(result.values)
        if has_callbacks(program) and has_symbols(size):
            raise TraceError(
                "vmap cannot make callbacks along an axis whose length is known only when the "
                "compiled code runs; use a for loop"
            )
        # Lanes beyond a run-time length repeat the first, so that none can fail.
        lanes = [Lane(repeating_first(x, [0]), True) for x in values.values()]
        batched = batch(
            prune(program), [*lanes, *(Lane(x, False) for x in captured)], capacity(size)
        )
        shapes = result.shapes or [x.shape for x in result.values]
        outputs = [
            guarded(bounded(x, list(map(Axis, (size, *shape)))), [0])
            for x, shape in zip(batched, shapes, strict=True)
        ]
        places = tree.spread(out_axes, result.structure, "out_axes")
        for position in (p for p, axis in enumerate(places) if axis is None):
            if output_sources(program, derivative=False)[position] % (1 << len(values)):
                name = tree.paths(result.structure, "result")[position]
                raise ValueError(f"vmap has None in out_axes for {name}, which is mapped")
        return result.structure.unflatten(map(_placed, outputs, places))

    return mapped
