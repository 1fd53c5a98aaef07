"""Tensors that hold gradmesh arrays, which a module gets in place of its own.

PyTorch's kernels for the `meta` device work out each result's shape, strides and dtype, so the
module sees what it would see on real tensors. The arrays themselves are never changed: a write
replaces the value of the tensor that owns the storage, and views of it are read again.

A length that only compiled code knows is a `SymInt` to the module, and `ANY_LENGTH` to the kernels.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

import gradmesh as gm
from gradmesh.api.operands import as_array
from gradmesh.backends.plan_cache import Cache
from gradmesh.interop.conversion import TORCH_DTYPES
from gradmesh.interop.traced_numbers import SYMBOLS, known_number, symbol_of
from gradmesh.ir import Builder, current_builder
from gradmesh.ir.types import is_inexact

# Long enough for any window or slice, and prime, so that it is seldom a product of other lengths.
ANY_LENGTH = 1009
# A model has a few hundred different operations, and is called with a few shapes.
_predictions: Cache[Hashable, Any] = Cache(8192)


def is_traced(shape: Any) -> bool:
    return any(type(length) is not int for length in shape)


def outline(shape: Any, traced: int = ANY_LENGTH) -> tuple[int, ...]:
    return tuple(length if type(length) is int else traced for length in shape)


class Spec(NamedTuple):
    """All that PyTorch knows of a tensor apart from its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> Spec:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: Any) -> Spec:
        strides = [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = strides[axis] * max(1, shape[axis])
        return cls(tuple(shape), tuple(strides), 0, dtype)

    def as_meta(self) -> Any:
        # It has no memory, and `as_strided` may reach anywhere in it.
        storage = torch.empty(1 << 48, dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)


class Step(NamedTuple):
    """How a view comes from its parent, and how the parent comes from it after a write."""

    parent: Contents
    read: Callable[[gm.Array], gm.Array]
    write: Callable[[gm.Array, gm.Array], gm.Array]


class Contents:
    """The values of a tensor."""

    # False for a view that is detached from its storage's derivative.
    has_derivative = True
    # Whether PyTorch's autograd would have recorded where it comes from.
    is_recorded = False
    is_uniform_draw = False
    # For a test of whether values are finite, what all its elements are if they are.
    if_finite: bool | None = None
    # If it is the copy of a broadcast along the third of five axes, that broadcast.
    repeated: gm.Array | None = None

    def __init__(self, array: gm.Array, spec: Spec, step: Step | None = None) -> None:
        self.hold(array)
        self.step = step
        shape = outline(self.held.shape)
        self.spec = spec if spec.shape == shape else Spec.dense(shape, spec.dtype)
        # None, and not itself, so that arrays are freed without the cycle collector.
        self.owner: Contents | None = None if step is None else step.parent.root
        # How many writes to the storage the array reflects.
        self.writes: int = 0 if self.owner is None else self.owner.writes

    @property
    def root(self) -> Contents:
        return self.owner or self

    def hold(self, array: gm.Array) -> None:
        self.held = as_array(array)
        if (changed := _changed.get(current_builder())) is not None:
            changed[id(self)] = self

    def read(self) -> gm.Array:
        if self.step is not None and self.writes != self.root.writes:
            self.hold(self.step.read(self.step.parent.read()))
            self.writes = self.root.writes
        return self.held

    def write(self, new: gm.Array) -> None:
        if self.step is None:
            self.writes += 1
        else:
            self.step.parent.write(self.step.write(self.step.parent.read(), new))
        self.hold(new)
        self.writes = self.root.writes
        self.is_uniform_draw, self.if_finite = False, None


_changed: dict[Builder | None, WeakValueDictionary[int, Contents]] = {}


@contextmanager
def changed_contents() -> Iterator[WeakValueDictionary[int, Contents]]:
    """Those that get values of the present trace meanwhile, and are still in use."""
    changed = _changed[builder := current_builder()] = WeakValueDictionary[int, Contents]()
    try:
        yield changed
    finally:
        del _changed[builder]


class StandIn(torch.Tensor):  # type: ignore[misc]
    contents: Contents
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents: Contents, requires_grad: bool = False) -> Any:
        shape, strides, offset, dtype = contents.spec
        if ANY_LENGTH in shape and is_traced(lengths := contents.read().shape):
            if strides == Spec.dense(shape, dtype).strides:
                steps = itertools.accumulate(lengths[:0:-1], operator.mul, initial=1)
                strides = tuple(map(symbol_of, steps))[::-1]
            shape = tuple(map(symbol_of, lengths))
        self = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device="cpu", requires_grad=requires_grad
        )
        self.contents = contents
        return self

    @classmethod
    def of(cls, x: gm.Array, requires_grad: bool = False) -> Any:
        spec = Spec.dense(outline(x.shape), TORCH_DTYPES[x.dtype])
        return cls(Contents(x, spec), requires_grad and spec.dtype.is_floating_point)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise gm.TraceError(
            f"{op} got a tensor that was made during a call of a model from gm.from_torch, and "
            "kept after it; return the tensor, or write it to a buffer"
        )

    @property
    def requires_grad(self) -> bool:
        return bool(self.contents.is_recorded or super().requires_grad)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        old, keeps_derivative = self.contents.read(), self.requires_grad
        self.become(new.detach())
        if keeps_derivative:
            self.contents = Contents(unrecorded(old, self.contents.read()), self.contents.spec)

    def become(self, other: StandIn) -> None:
        torch.Tensor.data.__set__(self, other)
        self.contents = other.contents

    # `torch.tensor([x, y])` asks for these while no operation can be dispatched.
    def __float__(self) -> float:
        return float(known_number(self.contents.read()))

    def __int__(self) -> int:
        return int(known_number(self.contents.read()))

    def __index__(self) -> int:
        return operator.index(known_number(self.contents.read()))

    def __format__(self, spec: str) -> str:
        return format(self.item() if not self.ndim else self.contents.read(), spec)

    def tolist(self) -> Any:
        return self.contents.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.contents.read().__array__()

    def __repr__(self) -> str:
        return f"StandIn({self.contents.read()!r})"


def record(results: Any, operands: Sequence[Any]) -> None:
    """Give results the `requires_grad` that PyTorch would."""
    given = itertools.chain(operands, *(x for x in operands if isinstance(x, list)))
    if torch.is_grad_enabled() and any(isinstance(x, StandIn) and x.requires_grad for x in given):
        for x in results if isinstance(results, list | tuple) else [results]:
            if isinstance(x, StandIn) and (x.dtype.is_floating_point or x.dtype.is_complex):
                x.contents.is_recorded = True


def unrecorded(old: gm.Array, new: gm.Array) -> gm.Array:
    """The new values with the old derivative, as after a write that autograd does not see."""
    if not is_inexact(old.dtype):
        return new
    nothing = gm.where(gm.isfinite(old), old - gm.stop_gradient(old), 0)
    return gm.add(gm.stop_gradient(new), nothing)  # type: ignore[no-any-return]


def each(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply a function to an operation's argument or result, or to each item if it is a list."""
    if isinstance(x, list | tuple) and not isinstance(x, Spec):
        return [each(function, item) for item in x]
    return function(x)


def _spec(x: Any, traced: int = ANY_LENGTH) -> Any:
    if isinstance(x, StandIn):
        if traced == ANY_LENGTH:
            return x.contents.spec
        return Spec.dense(outline(x.contents.read().shape, traced), x.dtype)
    if isinstance(x, SYMBOLS):
        return traced if isinstance(x, torch.SymInt) else x.node.example
    return Spec.of(x) if isinstance(x, torch.Tensor) else x


def _meta(x: Any) -> Any:
    return x.as_meta() if isinstance(x, Spec) else x


def common_dtype(x: Any, y: Any) -> Any:
    return torch.result_type(_meta(_spec(x)), _meta(_spec(y)))


def predicted(op: Any, args: Any, kwargs: dict[str, Any], traced: int = ANY_LENGTH) -> Any:
    """The spec of each of an operation's results. Wrong arguments raise PyTorch's own error."""
    spec = functools.partial(_spec, traced=traced)
    specs, named = each(spec, args), {name: each(spec, x) for name, x in kwargs.items()}
    # As text, 1, 1.0 and True differ.
    key = op, repr((specs, named)), torch.get_default_dtype()
    if (found := _predictions.get(key)) is None:
        named = {name: each(_meta, x) for name, x in named.items()}
        if any(x.name == "device" and x.kwarg_only for x in op._schema.arguments):
            named["device"] = torch.device("meta")
        found = each(_spec, op(*each(_meta, specs), **named))
        _predictions.put(key, found)
    return found
