"""Applying a user's function to each element or row."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.autodiff.vmap import vmap
from gradmesh.api.dtypes import host_array
from gradmesh.api.numpy.arguments import arrayed, fresh, typed
from gradmesh.api.numpy.orders import laid_out
from gradmesh.api.operands import as_axis, as_shape
from gradmesh.api.scope import invoke
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import manipulation
from gradmesh.ir import Constant, current_builder

__all__ = ["apply_along_axis", "apply_over_axes", "vectorize"]


def _over_leading(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    for _ in range(count):
        function = vmap(function)
    return function


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    """The function of each vector along an axis, whose place the result's axes take.

    Eager code calls it for each vector in turn, as NumPy does. Traced code uses `vmap`.
    """
    x = arrayed(arr)
    axis = as_axis(axis, x.ndim)
    if current_builder() is None:
        host = on_host("apply_along_axis", x).view()
        host.flags.writeable = False
        results = np.apply_along_axis(func1d, axis, host, *args, **kwargs)
        return laid_out(Array(Constant.of(host_array(results))), "K", results)
    mapped = _over_leading(lambda row: arrayed(invoke(func1d, row, *args, **kwargs)), x.ndim - 1)
    found = mapped(manipulation.moveaxis(x, axis, -1))
    own = range(x.ndim - 1, found.ndim)
    found = manipulation.moveaxis(found, own, range(axis, axis + len(own)))
    return laid_out(fresh(found), "K", found)


def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Any) -> Array:
    """`func(a, axis)` for each axis in turn, which stays with length 1 if it is reduced."""
    x = arrayed(a)
    for axis in [as_axis(own, x.ndim) for own in as_shape(axes)]:
        found = arrayed(invoke(func, x, axis))
        if found.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError("apply_over_axes needs a function that removes at most one axis")
        x = found if found.ndim == x.ndim else manipulation.expand_dims(found, axis)
    return x


def vectorize(
    pyfunc: Callable[..., Any] | None = None,
    otypes: Any = None,
    doc: str | None = None,
    excluded: Any = None,
    cache: bool = False,
    signature: str | None = None,
) -> Any:
    """A function of scalars, or of the axes that `signature` names, broadcast over arrays.

    Eager code calls it for each element in turn, as NumPy does. Traced code uses `vmap`.
    """
    options: Any = otypes, doc, excluded, cache, signature
    if pyfunc is None:
        return lambda function: vectorize(function, *options)
    in_numpy = np.vectorize(pyfunc, *options)

    @functools.wraps(pyfunc)
    def broadcast(*args: Any, **kwargs: Any) -> Any:
        if current_builder() is None:
            return tree.map(arrayed, in_numpy(*args, **kwargs))
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        varied = [name for name in given if name not in (excluded or ())]

        def call(*elements: Array) -> Any:
            own = given | dict(zip(varied, elements, strict=True))
            return invoke(
                pyfunc, *(own[n] for n in range(len(args))), **{name: own[name] for name in kwargs}
            )

        arrays, count = _broadcast([arrayed(given[name]) for name in varied], signature)
        found = _over_leading(call, count)(*arrays)
        results = found if isinstance(found, tuple) else (found,)
        results = tuple(map(fresh, results) if otypes is None else map(typed, results, otypes))
        return results if isinstance(found, tuple) else results[0]

    return broadcast


def _broadcast(arrays: Sequence[Array], signature: str | None) -> tuple[list[Array], int]:
    """The arrays with the same leading axes, and how many those are."""
    cores = (
        re.findall(r"\((.*?)\)", signature.partition("->")[0]) if signature else [""] * len(arrays)
    )
    leading = [
        x.ndim - len(re.findall(r"\w+", core)) for x, core in zip(arrays, cores, strict=True)
    ]
    pairs = list(zip(arrays, leading, strict=True))
    shape = np.broadcast_shapes(*(x.shape[:count] for x, count in pairs))
    return [manipulation.broadcast_to(x, shape + x.shape[count:]) for x, count in pairs], len(shape)
