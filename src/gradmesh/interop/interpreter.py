"""Running PyTorch code on stand-ins: each ATen operation that it reaches calls gradmesh.

    y = F.gelu(x).mul_(2)   ->   aten.gelu(x), aten.mul_(y, 2)   ->   nn.gelu(x), gm.multiply(y, 2)

An operation that the table lacks is decomposed by PyTorch's own rules, as `torch.export` does.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

import gradmesh as gm
from gradmesh.api.operands import value_of
from gradmesh.interop import assumptions, mutation
from gradmesh.interop.aten import Rule, rule_for
from gradmesh.interop.conversion import own_dtype, to_array
from gradmesh.interop.stand_ins import (
    Contents,
    Spec,
    StandIn,
    Step,
    common_dtype,
    each,
    is_traced,
    outline,
    predicted,
    record,
    unrecorded,
)
from gradmesh.interop.traced_numbers import SYMBOLS, unwrapped
from gradmesh.primitives.precision import working

aten = torch.ops.aten
_PLACEMENT = frozenset(["layout", "device", "pin_memory", "memory_format", "non_blocking"])
# PyTorch's rules nest a few deep. Deeper than this, two of them only call each other.
_DEEPEST_DECOMPOSITION = 24
_core_decompositions = functools.cache(lambda: core_aten_decompositions())


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if op._can_decompose():
        return op.decompose  # type: ignore[no-any-return]
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    return _core_decompositions().get(op) or decomposition_table.get(op)  # type: ignore[no-any-return]


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any]]:
    return [(x.name, x.default_value) for x in op._schema.arguments]


def _bound(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument in the schema's order, apart from those that say where tensors are."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default) in enumerate(_parameters(op))
        if name not in _PLACEMENT
    }


def _read(x: Any) -> Any:
    return x.contents.read() if isinstance(x, StandIn) else unwrapped(x)


def _standing_in(x: Any) -> Any:
    is_real = isinstance(x, torch.Tensor) and not isinstance(x, StandIn)
    return StandIn.of(to_array(x)) if is_real else x


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) if isinstance(x, gm.Array) and x.dtype != dtype else x


def _traced_shapes(operands: Sequence[Any]) -> list[Any]:
    """The shapes that are given, and then those of the arrays, that hold run-time lengths."""
    lists = [x for x in operands if isinstance(x, list)]
    given = [x for x in lists if all(getattr(n, "shape", ()) == () for n in x)]
    arrays = [x for x in itertools.chain(operands, *lists) if isinstance(x, gm.Array)]
    return [shape for shape in (*given, *(x.shape for x in arrays)) if is_traced(shape)]


def _settled(x: Any, spec: Spec, operands: Sequence[Any]) -> gm.Array:
    """A rule's result, with the dtype and shape that PyTorch gives it."""
    dtype = own_dtype(spec.dtype)
    array: gm.Array = _cast(x, dtype) if isinstance(x, gm.Array) else gm.asarray(x, dtype)
    if not is_traced(array.shape) and array.shape != spec.shape:
        traced = _traced_shapes(operands)
        alike = [shape for shape in traced if outline(shape) == spec.shape]
        if alike or not (traced and array.ndim):
            array = gm.broadcast_to(array, (*alike, spec.shape)[0])
    return array if torch.is_grad_enabled() else gm.stop_gradient(array)


class Interpreter(TorchDispatchMode):  # type: ignore[misc]
    """While it is active, ATen operations compute with gradmesh.

    Args:
        names: Each module's name by its identity, for errors.
        next_key: Gives a new random key each time.
    """

    def __init__(self, names: Mapping[int, str], next_key: Callable[[], gm.Array]) -> None:
        super().__init__()
        self._names, self._next_key = names, next_key
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextmanager
    def running(self) -> Iterator[None]:
        # Below autograd, linear, attention and the like arrive whole.
        with torch._C._AutoDispatchBelowADInplaceOrView(), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            # PyTorch turns that off within a Function that `custom_functions` has not caught.
            raise NotImplementedError(
                "gm.from_torch would miss the backward pass of a torch.autograd.Function whose "
                "`apply` was stored beforehand; call it as TheFunction.apply(...)"
            )
        if (rule := rule_for(op)) is not None:
            args, kwargs = each(_standing_in, args), {k: _standing_in(x) for k, x in kwargs.items()}
            if (result := self._by_rule(op, rule, args, kwargs)) is not NotImplemented:
                record(result, () if rule.detaches else args)
                return result
        elif (functional := mutation.functional_form(op)) is not None:
            with self:
                return mutation.through(functional, op, args, kwargs)
        return self._decomposed(op, args, kwargs)

    def _decomposed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        decomposition = _decomposition(op)
        self._decomposing.append(op)
        try:
            if decomposition is not None and len(self._decomposing) <= _DEEPEST_DECOMPOSITION:
                with self:
                    result = decomposition(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            raise NotImplementedError(self._missing())
        finally:
            self._decomposing.pop()

    def _missing(self) -> str:
        called, *others = dict.fromkeys(self._decomposing)
        reason = f", which needs {others[-1]}," if others else ""
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        where = "a backward pass"
        if frame is not None:
            module = frame.f_locals["self"]
            name = self._names[id(module)]
            where = f"the module {f'{name!r} ' if name else ''}({type(module).__name__})"
        return (
            f"gm.from_torch lacks the operation {called}{reason} in {where}; write that part with "
            "other operations, or compute it outside the module"
        )

    def _by_rule(self, op: Any, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
        if rule.kind == "rewrite":
            with self:
                return rule.function(*_bound(op, args, kwargs).values())
        if (assumed := assumptions.result_of(op, args)) is not None:
            return assumed
        bound = _bound(op, args, kwargs)
        is_predictable = rule.is_predictable and rule.kind != "unpredictable"
        specs = self._specs(op, args, kwargs) if is_predictable else None
        if specs is not None and "dtype" in bound:
            bound["dtype"] = own_dtype(specs.dtype)
        given = list(bound.values())
        if rule.kind == "view":
            return self._view(rule, given, specs)  # type: ignore[arg-type]
        operands = each(_read, given)
        if op is aten.scaled_dot_product_attention.default:
            operands[1:3] = _without_repeated_heads(*given[1:3]) or operands[1:3]
        if rule.kind == "promoting":
            dtype = working(own_dtype(specs.dtype))  # type: ignore[union-attr]
            operands = each(lambda x: _cast(x, dtype), operands)
        elif rule.kind == "comparing":
            dtype = own_dtype(common_dtype(*given))
            operands = [
                _cast(x if isinstance(x, gm.Array) else gm.array(x), dtype) for x in operands
            ]
        elif rule.kind == "random":
            operands.insert(0, self._next_key)
        written = [position for position in rule.writes if operands[position] is not None]
        for position in written:
            operands[position] = operands[position].copy()
        before = [value_of(operands[position]) for position in written]
        result = rule.function(*operands)
        for position, old in zip(written, before, strict=True):
            if value_of(operands[position]) is not old:
                given[position].contents.write(operands[position])
        if result is NotImplemented:
            return result
        wrapped = _wrapped(result, specs, operands)
        assumptions.note(op, args, wrapped)
        if op is aten.clone.default and given[0].ndim == 5 and given[0].stride(2) == 0:
            wrapped.contents.repeated = operands[0] if torch.is_grad_enabled() else None
        return wrapped

    def _specs(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return predicted(op, args, kwargs)
        except RuntimeError, ValueError, IndexError:
            is_view = op in (aten.view.default, aten._unsafe_view.default)
            if _traced_shapes(each(_read, args)) or any(isinstance(x, SYMBOLS) for x in args):
                # Whether lengths fit is then for the compiled code to say. Those of 1 broadcast.
                return Spec.dense((), args[0].dtype) if is_view else predicted(op, args, kwargs, 1)
            if not is_view:
                raise
        # A real kernel's result may have other strides than predicted, which allow this view.
        return predicted(aten.reshape.default, args, kwargs)

    def _view(self, rule: Rule, given: list[Any], spec: Spec) -> Any:
        parent, options = given[0], each(unwrapped, given[1:])
        if rule.of_storage:
            owner, options[-1] = StandIn(parent.contents.root), spec.offset
            with self:
                order = sorted(range(owner.ndim), key=lambda axis: -owner.stride(axis))
                parent = owner.permute(order).view(-1)
        has_derivative = torch.is_grad_enabled() and not rule.detaches

        def view(x: gm.Array) -> gm.Array:
            return rule.function(x, *options)  # type: ignore[no-any-return]

        def read(x: gm.Array) -> gm.Array:
            own: gm.Array = _cast(view(x), own_dtype(spec.dtype))
            return own if has_derivative else gm.stop_gradient(own)

        def write(old: gm.Array, new: gm.Array) -> gm.Array:
            if rule.inverse is not None:
                return rule.inverse(new)  # type: ignore[no-any-return]
            merged = mutation.merged(view, old, new, rule.is_writable)
            return merged if has_derivative else unrecorded(old, merged)

        step = Step(parent.contents, read, write)
        contents = Contents(read(parent.contents.read()), spec, step)
        contents.has_derivative = has_derivative and parent.contents.has_derivative
        return StandIn(contents)


def _without_repeated_heads(*tensors: Any) -> list[gm.Array] | None:
    """Keys and values as they were before `x[:, :, None].expand(...).reshape(...)`.

    Models repeat grouped heads in that way, and gradmesh's attention is faster without.
    """
    owners = [x.contents.root for x in tensors]
    for x, owner in zip(tensors, owners, strict=True):
        if owner.repeated is None or owner.writes or owner.spec != owners[0].spec:
            return None
        batch, groups, count, *rest = owner.spec.shape
        merged = Spec.dense((batch, groups * count, *rest), x.dtype)
        if x.contents.spec != merged or owner.spec != Spec.dense(owner.spec.shape, x.dtype):
            return None
        if not x.contents.has_derivative:
            return None
    return [owner.repeated[:, :, 0] for owner in owners]


def _wrapped(result: Any, specs: Any, operands: Sequence[Any]) -> Any:
    if isinstance(result, list | tuple):
        specs = [None] * len(result) if specs is None else specs
        pairs = zip(result, specs, strict=True)
        return type(result)(_wrapped(x, spec, operands) for x, spec in pairs)
    if result is None or (specs is None and not isinstance(result, gm.Array)):
        return result
    if specs is None:
        return StandIn.of(result if torch.is_grad_enabled() else gm.stop_gradient(result))
    # It owns new storage, even where PyTorch would have returned an operand.
    if specs.offset or 0 in specs.strides:
        specs = Spec.dense(specs.shape, specs.dtype)
    return StandIn(Contents(_settled(result, specs, operands), specs))
