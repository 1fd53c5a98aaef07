"""`compile`: tracing a function once for each signature, and calling its machine code."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradmesh import backends
from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.dtypes import NUMBER_DTYPES, as_dtype
from gradmesh.api.operands import as_array, value_of
from gradmesh.api.scope import CompileScope
from gradmesh.api.sharding.explain import Report
from gradmesh.api.sharding.placement import relayout
from gradmesh.backends.cache import Cache
from gradmesh.backends.lowering import Executable, Lowered
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Constant, Value, Var, current_builder
from gradmesh.ir.builder import building, escaped_error
from gradmesh.layout import Layout, Mesh
from gradmesh.transforms.simplify import simplify

_STATIC_LEAVES = (bool, str, bytes, enum.Enum, np.dtype, Layout, Mesh)


class _Static:
    """A static argument. 1, True and 1.0 differ, as do 0.0 and -0.0."""

    __slots__ = ("_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        leaves, structure = tree.flatten(value)
        self._key = (structure, *[(type(x), x.hex() if type(x) is float else x) for x in leaves])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _is_static(leaf: Any) -> bool:
    return isinstance(leaf, (_Static, *_STATIC_LEAVES)) or callable(leaf)


def _unwrapped(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, _Static) else leaf


def _constant(array: Array) -> Constant:
    value = array._value
    if not isinstance(value, Constant):
        raise escaped_error(value)  # type: ignore[arg-type]
    return value


class _Specialization:
    """A function traced for one signature.

    The program takes the arguments, then the captured arrays, then fixed values. It returns the
    results, then the new values of the arrays that the function wrote to.
    """

    def __init__(
        self,
        owner: Compiled,
        leaves: Sequence[Any],
        structure: tree.Structure,
        inputs: Sequence[Constant],
    ) -> None:
        builder = Builder()
        scope = CompileScope(builder)
        with building(builder), scope.entered():
            given = iter(inputs)
            boxes = {
                position: Array(builder.input(next(given).type), _is_weak(leaf))
                for position, leaf in enumerate(leaves)
                if not _is_static(leaf)
            }
            traced = [boxes[p] if p in boxes else _unwrapped(x) for p, x in enumerate(leaves)]
            self._results, self._structure = tree.flatten(owner.run(*structure.unflatten(traced)))
            self._results = [as_array(x) if isinstance(x, np.ndarray) else x for x in self._results]
            outputs = [value_of(x) for x in self._results if isinstance(x, Array)]
        self._captured = scope.captured
        final = [*(box._value for box in boxes.values()), *scope.latest.values()]
        places = [*boxes, *range(len(leaves), len(leaves) + len(self._captured))]
        writes = {
            p: x for p, x, var in zip(places, final, builder.inputs, strict=True) if x is not var
        }
        self._written = list(writes)
        program, fixed = builder.finish([*outputs, *writes.values()])
        self._fixed = [_fixed(value) for value in fixed]
        self._results = [_Slot(x.weak) if isinstance(x, Array) else x for x in self._results]
        self._captured_layouts = [_constant(array).layout for array in self._captured]
        layouts = [x.layout for x in self._inputs(inputs)]
        self.lowered = Lowered(simplify(program), layouts, owner.name)

    @functools.cached_property
    def _executable(self) -> Executable:
        return backends.build(self.lowered)

    def is_stale(self) -> bool:
        """Whether a captured array has changed its layout since tracing."""
        return self._captured_layouts != [_constant(array).layout for array in self._captured]

    def _inputs(self, arguments: Sequence[Constant]) -> list[Constant]:
        return [*arguments, *map(_constant, self._captured), *self._fixed]

    def __call__(self, leaves: Sequence[Any], arguments: Sequence[Constant]) -> Any:
        targets = self._write_targets(leaves) if self._written else ()
        outputs = iter(self._executable(self._inputs(arguments)))
        results = [Array(next(outputs), x.weak) if type(x) is _Slot else x for x in self._results]
        for target, value in zip(targets, outputs, strict=True):
            if isinstance(target, Array):
                target._write(value)
        return self._structure.unflatten(results)

    def _write_targets(self, leaves: Sequence[Any]) -> list[Any]:
        arrays = [*leaves, *self._captured]
        targets = [arrays[position] for position in self._written]
        written = {id(target) for target in targets if isinstance(target, Array)}
        if sum(id(array) in written for array in arrays) > len(written):
            raise TraceError(
                f"{self.lowered.what} writes to an array that it gets twice, as arguments or by "
                "capture; pass a copy() for one of them"
            )
        return targets


class _Slot:
    """The place of an array among the results."""

    def __init__(self, weak: bool) -> None:
        self.weak = weak


def _fixed(value: Value) -> Constant:
    if isinstance(value, Var):
        raise escaped_error(value)
    assert isinstance(value, Constant)
    return value


def _is_weak(leaf: Any) -> bool:
    return leaf.weak if isinstance(leaf, Array) else type(leaf) in NUMBER_DTYPES


class Compiled:
    """A function that runs as machine code. See `compile`."""

    def __init__(self, function: Callable[..., Any], static: Sequence[str], outputs: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name: str = getattr(function, "__name__", "a compiled function")
        self._function = function
        self._outputs = outputs
        self._static = frozenset(static)
        self._static_positions = _positions(function, self._static) if static else frozenset()
        self._cache: Cache[Hashable, _Specialization] = Cache(limit=256)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the Python function, and give its results their layouts."""
        result = self._function(*args, **kwargs)
        if self._outputs is None:
            return result
        leaves, structure = tree.flatten(result)
        pairs = zip(leaves, tree.spread(self._outputs, structure), strict=True)
        return structure.unflatten(
            [x if layout is None else relayout(x, layout) for x, layout in pairs]
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = self._flatten(args, kwargs)
        if current_builder() is not None:
            inlined = [
                _unwrapped(x) if isinstance(x, Array) or _is_static(x) else as_array(x)
                for x in leaves
            ]
            return self.run(*structure.unflatten(inlined))
        specialization, inputs = self._specialize(leaves, structure)
        return specialization(leaves, inputs)

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """The layouts, communication and memory of such a call, without running it."""
        return Report(self._specialize(*self._flatten(args, kwargs))[0].lowered)

    def _flatten(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tree.Structure]:
        if self._static:
            args = [_Static(x) if p in self._static_positions else x for p, x in enumerate(args)]
            kwargs = {name: _Static(x) if name in self._static else x for name, x in kwargs.items()}
        return tree.flatten((args, kwargs))

    def _specialize(
        self, leaves: Sequence[Any], structure: tree.Structure
    ) -> tuple[_Specialization, list[Constant]]:
        inputs: list[Constant] = []
        signature: list[object] = [structure]
        for leaf in leaves:
            if isinstance(leaf, Array):
                value, weak = _constant(leaf), leaf.weak
            elif _is_static(leaf):
                signature.append((type(leaf), leaf))
                continue
            else:
                value, weak = self._host_input(leaf), type(leaf) in NUMBER_DTYPES
            inputs.append(value)
            signature.append((value.type, value.layout, weak))
        key = tuple(signature)
        found = self._cache.get(key)
        if found is None or found.is_stale():
            found = self._cache.put(key, _Specialization(self, leaves, structure, inputs))
        return found, inputs

    def _host_input(self, leaf: Any) -> Constant:
        """Not a copy: the call only reads it, and ends before the caller can write to it."""
        if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
            raise TypeError(
                f"{self.name} takes arrays, numbers and trees of them, got a "
                f"{type(leaf).__name__}; name its parameter in static=, or use gm.tree.register"
            )
        host = np.asarray(leaf)
        return Constant.of(host.astype(as_dtype(host.dtype), copy=False))


def _positions(function: Callable[..., Any], names: frozenset[str]) -> frozenset[int]:
    parameters = inspect.signature(function).parameters.values()
    unknown = names.difference(parameter.name for parameter in parameters)
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(
            f"static= names {sorted(unknown)}, but the function's parameters are "
            f"{[parameter.name for parameter in parameters]}"
        )
    return frozenset(
        position
        for position, parameter in enumerate(parameters)
        if parameter.name in names and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )


def compile(
    fn: Callable[..., Any], *, static: str | Sequence[str] = (), outputs: Any = None
) -> Compiled:
    """Trace `fn` once for each signature, and run it as machine code.

    Args:
        fn: A function of trees of arrays and numbers. Bools, strings and `None` are static.
        static: The names of parameters whose values are fixed when tracing.
        outputs: A layout, or a tree of them, for the results.
    """
    return Compiled(fn, [static] if isinstance(static, str) else static, outputs)
