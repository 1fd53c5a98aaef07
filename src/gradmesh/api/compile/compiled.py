"""`compile`: tracing a function once for each signature, and calling its machine code."""

import functools
import re
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.compile import aliases, growing
from gradmesh.api.compile.asynchronous import current_queue, synchronous
from gradmesh.api.compile.dynamic import DynamicAxes, from_padded
from gradmesh.api.compile.signature import (
    Static,
    difference,
    is_followed,
    is_static,
    leaf_names,
    static_positions,
    unwrapped,
)
from gradmesh.api.compile.specialization import Specialization
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED, host_array
from gradmesh.api.operands import as_array
from gradmesh.api.scope import concrete, invoke, is_eager
from gradmesh.api.sharding.defaults import current_default
from gradmesh.api.sharding.explain import Report
from gradmesh.api.sharding.relayout import relayout
from gradmesh.api.views.view import View
from gradmesh.backends.plan_cache import MOST_PROGRAMS, Cache
from gradmesh.backends.profile import Profile
from gradmesh.errors import brief_traceback
from gradmesh.ir import ArrayType, Constant, current_builder
from gradmesh.ir.source_lines import watching
from gradmesh.layout import UNPLACED
lazy from gradmesh.api.python import tracing
lazy from gradmesh.api.python.session import current_session

# A function that has been traced this often says why.
MANY_TRACES = 8
_NUMBER_TYPES = {
    cls: ArrayType((), dtype) for cls, dtype in NUMBER_DTYPES.items() if cls is not bool
}
_USUAL_LEAVES = frozenset([Array, np.ndarray, int, float])
# Programs of one signature, for other values from outside, are checked one after another.
_MOST_VARIANTS = 64
_LEAF = re.compile(r"leaves\[(\d+)](?:\.value)?")

type Prepared = tuple[Specialization, Sequence[Any], list[Constant], Sequence[Any]]


def _are_tangled(captured: Sequence[Any], shared: Sequence[Any]) -> bool:
    """Whether arrays from outside, which are inputs like any other, share what is written."""
    ids = set(map(id, shared))
    own = [x for x in captured if id(getattr(x, "_cell", x)) in ids]
    are_cells = all(isinstance(x, Array) and x._cell is x for x in own)
    return not are_cells or len(set(map(id, own))) < len(own)


def _is_object(x: Any) -> bool:
    """A dataclass with attributes beyond its fields is followed, as other objects are."""
    return tree.is_more_than_fields(x) and is_followed(x)


@functools.cache
def _flat_structure(count: int) -> tree.Structure:
    """The structure of a call with only leaves as arguments, which then needs no flattening."""
    return tree.flatten(((0,) * count, {}))[1]


class Compiled:
    """A function that runs as machine code. See `compile`."""

    is_traced_inline = True

    def __init__(
        self,
        function: Callable[..., Any],
        static: Sequence[str],
        outputs: Any,
        axes: Mapping[str, Any] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name: str = getattr(function, "__name__", "a compiled function")
        self._function = function
        self._outputs = outputs
        self._dynamic = DynamicAxes(function, axes) if axes else None
        # Until a program needs views of its dynamic arguments, copies do, which take less time.
        self._needs_views = False
        self._static = frozenset(static)
        self._static_positions = static_positions(function, self._static) if static else frozenset()
        self._is_usual = not static and not axes
        self._cache: Cache[Hashable, Specialization] = Cache(MOST_PROGRAMS)
        self._last_traced: Sequence[Any] = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the Python function, and give its results their layouts."""
        result = invoke(self._function, *args, **kwargs)
        if self._outputs is None:
            return result
        leaves, structure = tree.flatten(result)
        pairs = zip(leaves, tree.spread(self._outputs, structure, "outputs="), strict=True)
        return structure.unflatten([x if own is None else relayout(x, own) for x, own in pairs])

    def _run_outermost(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        session = current_session()
        assert session is not None
        return session.changes.traced(session, lambda: self._run(args, kwargs), (args, kwargs))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            builder = current_builder()
            if builder is not None and not is_eager():
                return tracing.inlined(lambda: self._inlined(args, kwargs))
            found, leaves, inputs, objects = self._prepared(args, kwargs)
            if builder is not None and not found.can_differentiate(leaves):
                return self._inlined(args, kwargs)
            if found.journal is not None:
                found, result, objects = self._with_enough_room(args, kwargs)
            else:
                result = found.under_derivative(leaves) if builder else found(leaves, inputs)
            if found.changes is None:
                return result
            waits = builder is None and current_queue() is None
            return found.changes.apply(result, objects, (args, kwargs), waits)
        except Exception as error:
            error.__traceback__ = brief_traceback(error)
            raise

    def _prepared(self, args: Sequence[Any], kwargs: dict[str, Any], room: int = 1) -> Prepared:
        if (
            self._is_usual
            and room == 1
            and not kwargs
            and _USUAL_LEAVES.issuperset(map(type, args))
        ):
            return self._specialize(args, _flat_structure(len(args)), None)
        leaves, structure, orders = self._flatten(args, kwargs)
        orders = orders if room == 1 else (orders, room)
        if self._dynamic is None:
            return self._specialize(
                leaves, structure, orders, self._run_outermost if room > 1 else None
            )
        run = from_padded(self._run_outermost)
        # A derivative must see the caller's own arrays.
        as_views = self._needs_views or current_builder() is not None
        prepared = self._specialize(*self._dynamic.padded(leaves, structure, as_views), orders, run)
        if as_views or prepared[0].only_reads:
            return prepared
        self._needs_views = True
        return self._specialize(*self._dynamic.padded(leaves, structure, True), orders, run)

    def _with_enough_room(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def attempt(room: int, entries: list[growing.Results]) -> Any:
            with growing.room.set(room):
                found, leaves, inputs, objects = self._prepared(args, kwargs, room)
            with (found.journal or growing.Journal()).replaying(entries), synchronous():
                is_plain = current_builder() is None
                result = found(leaves, inputs) if is_plain else found.under_derivative(leaves)
            return found, result, objects

        return growing.with_enough_room(attempt)

    def _inlined(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the Python function within another trace, on the caller's containers if it can."""
        session = current_session()
        if session is not None and session.outside is not None:
            return self._run(args, kwargs)
        leaves, structure, _ = self._flatten(args, kwargs)
        if all(isinstance(x, Array | int | float) or is_static(x) for x in leaves):
            return self._run(args, kwargs)
        own = [
            unwrapped(x) if isinstance(x, Array) or is_static(x) else as_array(x) for x in leaves
        ]
        return self._run(*structure.unflatten(own))

    def explain(self, *args: Any, **kwargs: Any) -> Report:
        """The layouts, communication and memory of such a call, without running it."""
        return Report(self._prepared(args, kwargs)[0].lowered)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Run such a call with timers. Its results and writes are dropped."""
        specialization, _, inputs, _ = self._prepared(args, kwargs)
        return Profile(specialization.lowered, specialization.inputs(inputs))

    def _flatten(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], tree.Structure, Hashable]:
        if self._static:
            args = [Static(x) if p in self._static_positions else x for p, x in enumerate(args)]
            kwargs = {name: Static(x) if name in self._static else x for name, x in kwargs.items()}
        return tree.flatten_ordered((args, kwargs), _is_object)

    def _specialize(
        self,
        leaves: Sequence[Any],
        structure: tree.Structure,
        orders: Hashable,
        function: Callable[..., Any] | None = None,
        pinned: Hashable = None,
    ) -> Prepared:
        """The program for a call, the leaves to call it with, their values, and the caller's
        objects that it changes. With `pinned`, arrays from outside count by their identity."""
        inputs: list[Constant] = []
        # No orders stand for a call with only leaves, whose structure need not be hashed.
        outline = None if orders is None and function is None else structure
        signature: list[object] = [outline, orders, (current_default(), watching.get())]
        strides: list[Hashable] = []
        for leaf in leaves:
            if type(leaf) is Array:
                value, weak = leaf._value, leaf.weak
                if type(value) is not Constant:
                    if type(value) is View:
                        leaf._take_cell()
                        strides.append(aliases.strides_of(leaf, len(inputs)))
                    value = concrete(leaf._value)
                if leaf._order is not None:
                    strides.append(aliases.strides_of(leaf, len(inputs)))
            elif type(leaf) is np.ndarray and leaf.dtype in SUPPORTED:
                value, weak = Constant(ArrayType(leaf.shape, leaf.dtype), UNPLACED, leaf), False
                if not leaf.flags.c_contiguous:
                    strides.append(aliases.strides_of(leaf, len(inputs)))
            elif number := _NUMBER_TYPES.get(type(leaf)):
                try:
                    value, weak = Constant(number, UNPLACED, np.array(leaf, number.dtype)), True
                except OverflowError:
                    # An integer beyond 64 bits, such as a seed.
                    fixed = [Static(x) if x is leaf else x for x in leaves]
                    return self._specialize(fixed, structure, orders, function, pinned)
            elif type(leaf) is Static:
                signature.append((Static, leaf))
                continue
            elif is_static(leaf):
                signature.append((type(leaf), None if is_followed(leaf) else leaf))
                continue
            else:
                value, weak = self._host_input(leaf), False
                strides.append(aliases.strides_of(leaf, len(inputs)))
            inputs.append(value)
            signature.append((value.type, value.layout.key, weak))
        if pinned or any(strides):
            signature[1] = (orders, pinned, *filter(None, strides))
        key = tuple(signature)
        found = self._cache.get(key)
        if found is not None and found.scalars and (others := found.other_scalars(leaves)):
            key = (structure, (key[1], others), *key[2:])
            found = self._cache.get(key)
        latest = found
        while found is not None and (outer := found.check(leaves)) is None:
            found = found.previous
        if found is None:
            run = function or self._run_outermost
            found = Specialization(self._name, run, leaves, structure, inputs, bool(pinned))
            self._keep(key, found, latest)
            if function is None and not pinned:
                changed = latest.guard.change(leaves) if latest else None
                self._note_trace((structure, *key[1:]), changed)
            outer = found.check(leaves) or found.guard.unchecked(leaves)
        assert outer is not None
        captured, values, objects = outer
        given = [*leaves, *captured] if captured else leaves
        if found.writes and (shared := found.overlapping(given)):
            if not pinned and _are_tangled(captured, shared):
                ids = set(map(id, captured))
                pinned = ("pinned", *(p for p, x in enumerate(leaves) if id(x) in ids))
                return self._specialize(leaves, structure, orders, function, pinned)
            given, with_cells = aliases.with_cells(leaves, structure, shared, captured)
            run = aliases.from_cells(function or self._run_outermost)
            return self._specialize(given, with_cells, orders, run, pinned)
        return found, given, inputs + values if values else inputs, objects

    def _keep(self, key: Hashable, new: Specialization, latest: Specialization | None) -> None:
        self._cache.put(key, new)
        new.previous = oldest = latest
        for _ in range(_MOST_VARIANTS - 2):
            oldest = oldest and oldest.previous
        if oldest is not None:
            oldest.previous = None

    def _note_trace(self, signature: Sequence[Any], changed: str | None) -> None:
        if self._cache.misses == MANY_TRACES:
            if changed is None:
                reason = difference(self._function, self._last_traced, signature)
            else:
                names = leaf_names(self._function, signature[0])
                reason = _LEAF.sub(lambda found: names[int(found[1])], changed) + " changed"
            warnings.warn(
                f"{self._name} has been compiled {MANY_TRACES} times, now because {reason}; name "
                "axes that change in dynamic=, and keep values that change out of static=",
                RuntimeWarning,
                stacklevel=5,
            )
        self._last_traced = signature

    def _host_input(self, leaf: Any) -> Constant:
        """Not a copy: the call only reads it, and ends before the caller can write to it."""
        if not isinstance(leaf, int | float | complex) and not hasattr(leaf, "__array__"):
            raise TypeError(
                f"{self._name} takes arrays, numbers and trees of them, got a "
                f"{type(leaf).__name__}; name its parameter in static=, or use gm.tree.register"
            )
        return Constant.of(host_array(leaf))


def compile(
    fn: Callable[..., Any],
    *,
    static: str | Sequence[str] = (),
    dynamic: Mapping[str, int | Sequence[int]] | None = None,
    outputs: Any = None,
) -> Compiled:
    """Trace `fn` once for each signature, and run it as machine code.

    Args:
        fn: A function of trees of arrays and numbers. Bools, strings and `None` are static.
        static: The names of parameters whose values are fixed when tracing.
        dynamic: For a parameter's name, the axis or axes of its arrays whose lengths may change
            between calls. It compiles once for each power of two.
        outputs: A layout, or a tree of them, for the results.
    """
    if not callable(fn):
        raise TypeError(f"compile needs a function, got {fn!r}")
    return Compiled(fn, [static] if isinstance(static, str) else static, outputs, dynamic)
