"""Functions that are several primitives each, and so are compiled for large eager arrays."""

import functools
from collections.abc import Callable

from gradmesh.api.array import Array
from gradmesh.api.operands import value_of
from gradmesh.backends.eager.execute import FUSED_SIZE, execute_together
from gradmesh.ir import current_builder


def _is_large(x: object) -> bool:
    if type(x) is Array:
        return x._value.type.size >= FUSED_SIZE
    return type(x) in (list, tuple) and bool(x) and _is_large(x[0])  # type: ignore[index]


def fused[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """For a function that can be traced. A sum in it may change its order."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Array:
        if current_builder() is not None or not any(map(_is_large, args)):
            return function(*args, **kwargs)
        return Array(
            execute_together(lambda: value_of(function(*args, **kwargs)), function.__name__, True)
        )

    return wrapper


def made_together(size: int, make: Callable[[], Array]) -> Array:
    """The same for a result of so many elements, whatever the size of its operands."""
    if current_builder() is not None or size < FUSED_SIZE:
        return make()
    return Array(execute_together(lambda: value_of(make()), "making an array", True))
