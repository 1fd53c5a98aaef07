"""What NumPy's universal functions have in common: their options, and their methods."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, cast as as_type

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported, as_dtype
from gradmesh.api.numpy import orders
from gradmesh.api.numpy.arguments import fresh
from gradmesh.api.numpy.direct import by_numpy
from gradmesh.api.numpy.folds import Folds
from gradmesh.api.numpy.outputs import require_cast, stored
from gradmesh.api.operands import cast, common_dtype, is_weak, shape_of
from gradmesh.api.standard import elementwise, manipulation
from gradmesh.api.standard.result_order import like_operands
from gradmesh.ir import BOOL, current_builder, is_inexact

Function = Callable[..., Any]
_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")


class Ufunc(Protocol):
    """An elementwise function with NumPy's options and methods."""

    nin: int
    nout: int
    identity: Any
    accumulate: Callable[..., Array]
    at: Callable[..., None]
    outer: Callable[..., Array]
    reduce: Callable[..., Array]
    reduceat: Callable[..., Array]

    def __call__(self, *arrays: ArrayLike, **options: Any) -> Any: ...


def with_options(
    function: Function,
    *inputs: ArrayLike,
    out: Any = None,
    where: ArrayLike = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    signature: Any = None,
) -> Any:
    """Call an elementwise function as NumPy calls a universal one."""
    if signature is not None:
        raise Unsupported("signature= is not supported; use dtype=")
    given = (*inputs, where)
    # A boolean dtype names the result of a test, and any other the type to compute in.
    if dtype is not None and (dtype := as_dtype(dtype)) != BOOL:
        for x in inputs:
            require_cast(x, dtype, casting)
        inputs = tuple(Array(cast(x, dtype)) for x in inputs)
    if where is not True and current_builder() is not None:
        inputs = tuple(_where_used(x, where) for x in inputs)
    found = function(*inputs)
    results = found if isinstance(found, tuple) else (found,)
    targets = out if isinstance(out, tuple) else (out,) + (None,) * (len(results) - 1)
    finished = []
    for result, target in zip(results, targets, strict=True):
        if dtype is not None and len(results) == 1 and result.dtype != dtype:
            raise Unsupported(f"{function.__name__} has no result of {dtype}")
        if target is None:
            zero = np.zeros((), result.dtype)
            new = fresh(result if where is True else elementwise.where(where, result, zero))
            new.weak = result.weak and where is True
            is_fixed = order in ("C", "F")
            finished.append(orders.laid_out(new, order) if is_fixed else like_operands(new, *given))
            continue
        if shape_of(result) != shape_of(target):
            result = manipulation.broadcast_to(result, shape_of(target))
        finished.append(stored(result, target, casting, where))
    return tuple(finished) if isinstance(found, tuple) else finished[0]


def _where_used(x: ArrayLike, where: ArrayLike) -> ArrayLike:
    """`where=` usually steps around a pole, whose infinite slope must not reach the gradient."""
    if not isinstance(x, Array) or not is_inexact(common_dtype(x)):
        return x
    masked = elementwise.where(where, x, 1)
    return Array(cast(masked, x.dtype), is_weak(x))


def _or_numpys(method: Function, name: str) -> Function:
    """Eager code leaves to NumPy what no composition does, as `divide.reduce`, or does slower."""
    theirs = getattr(getattr(np, name, None), method.__name__, None)
    if theirs is None:
        return method
    is_slow = method.__name__ not in ("at", "outer") and name not in ("add", "multiply")

    def either(*args: Any, **options: Any) -> Any:
        found = by_numpy(theirs, args, options, math.inf) if is_slow else NotImplemented
        return dispatch.call(theirs, method, args, options) if found is NotImplemented else found

    either.__name__, either.__doc__ = method.__name__, method.__doc__
    return either


def universal(function: Function, nin: int, nout: int = 1) -> Ufunc:
    """Give an elementwise function NumPy's options and methods."""

    def general(inputs: tuple[Any, ...], targets: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if targets:
            return with_options(
                function, *inputs, out=targets + (None,) * (nout - len(targets)), **options
            )
        return with_options(function, *inputs, **options)

    # Functions, since calling an object would add a tenth to a small operation.
    def unary(x: ArrayLike, /, *out: Any, **options: Any) -> Any:
        return general((x,), out, options) if out or options else like_operands(function(x), x)

    def binary(x1: ArrayLike, x2: ArrayLike, /, *out: Any, **options: Any) -> Any:
        if out or options:
            return general((x1, x2), out, options)
        return like_operands(function(x1, x2), x1, x2)

    ufunc: Any = unary if nin == 1 else binary
    ufunc.__name__ = ufunc.__qualname__ = function.__name__
    ufunc.__doc__, ufunc.__module__, ufunc.nin, ufunc.nout = function.__doc__, "gradmesh", nin, nout
    ufunc.identity = getattr(getattr(np, function.__name__, None), "identity", None)
    folds = Folds(ufunc)
    for method in _METHODS:
        setattr(ufunc, method, _or_numpys(getattr(folds, method), function.__name__))
    return as_type(Ufunc, ufunc)


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Mapping[str, Any]
) -> Any:
    """NumPy's protocol (NEP 13)."""
    own = dispatch.lookup(ufunc)
    if method != "__call__":
        return dispatch.call(getattr(ufunc, method), getattr(own, method, None), inputs, options)
    if own is not None and options and ufunc.signature is None:
        own = functools.partial(with_options, own)
    return dispatch.call(ufunc, own, inputs, options)
