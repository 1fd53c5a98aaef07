"""NumPy's `order=`. It follows the strides that NumPy would have, never the real storage."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.numpy.arguments import one_of
from gradmesh.api.standard.result_order import in_order, may_be_permuted, order_of


def is_row_major(x: Array) -> bool:
    return 0 in x._value.shape or x._as_view().is_row_major


def is_column_major(x: Array) -> bool:
    return is_row_major(x.T)


def resolved(x: Array, order: str | None) -> str:
    """`"C"` or `"F"`; where `order` leaves it to the array, the one that it has."""
    order = (order or "C").upper()
    one_of("order=", order, "C", "F", "A", "K")
    if order in "CF":
        return order
    return "F" if not is_row_major(x) and is_column_major(x) else "C"


def _is_only_column_major(x: Any) -> bool:
    return (
        resolved(x, "A") == "F"
        if isinstance(x, Array)
        else isinstance(x, np.ndarray) and np.isfortran(x)
    )


def laid_out(new: Array, order: str | None, model: Any = None) -> Array:
    """Give a new array an order. `"K"` and `"A"` take it from the array that it was made from."""
    if order is None or order in ("K", "k"):
        is_alike = isinstance(model, Array | np.ndarray) and model.ndim == new.ndim
        return in_order(new, order_of(model) if is_alike else None)
    if order in ("A", "a"):
        order = "F" if _is_only_column_major(model) else "C"
    is_reversed = order != "C" and resolved(new, order) == "F"
    return in_order(new, tuple(range(new.ndim))[::-1] if is_reversed else None)


def keeps_column_major[F: Callable[..., Array]](function: F) -> F:
    """For a function whose result is column-major if its first argument is, and else row-major."""
    name = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def ordered(*args: Any, **options: Any) -> Array:
        result, x = function(*args, **options), args[0] if args else options[name]
        return laid_out(result, "A", x) if may_be_permuted(x) else result

    return cast(F, ordered)


def with_order(x: Array, order: str | None) -> Array:
    """`x`, or if it lacks this order a copy, whose `reshape` gives views where NumPy's would."""
    if order is None or order.upper() in ("K", "A"):
        return x
    has_it = is_row_major(x) if resolved(x, order) == "C" else is_column_major(x)
    return x if has_it else laid_out(x.copy(), order)
