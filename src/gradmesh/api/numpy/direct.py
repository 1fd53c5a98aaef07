"""A shortcut for long compositions: on arrays with no layout, eager code calls NumPy's own.

Each eager operation costs microseconds and a pass over memory, which NumPy's routine pays once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED
from gradmesh.api.sharding.defaults import current_default
from gradmesh.backends.eager.execute import FUSED_SIZE, SILENT
from gradmesh.ir import Constant, NDArray, current_builder
from gradmesh.ir.types import HALVES

# NumPy rounds float16 at each step, where gradmesh rounds once.
_NUMPYS = SUPPORTED.difference(HALVES)
# Below this many elements, the cost of a short composition is that of its Python.
SMALL = 1 << 14
# Other objects might lend NumPy memory that then shows up in a result.
_PLAIN = (int, float, complex, str, slice, range, type, np.generic, np.dtype)


class _Unsuited(Exception):
    """The composition must run."""


def _host(x: Any, limit: float) -> Any:
    """What NumPy takes for an argument. Its arrays are read-only, which marks them in a result."""
    if type(x) is Array:
        value = x._read()
        if not isinstance(value, Constant) or value.layout.mesh.dims or value.type.size >= limit:
            raise _Unsuited
        if x.weak:
            return value.whole().item()
        x = value.whole()
    elif isinstance(x, list | tuple):
        are_numbers = set(map(type, x)) <= NUMBER_DTYPES.keys()
        return x if are_numbers else type(x)(_host(part, limit) for part in x)
    elif x is None or isinstance(x, _PLAIN):
        return x
    if type(x) is not np.ndarray or x.dtype not in _NUMPYS:
        raise _Unsuited
    view = x.view()
    view.flags.writeable = False
    return view


def _own(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(_own(part) for part in x)
    if not isinstance(x, np.ndarray | np.generic):
        return x
    if x.dtype not in _NUMPYS:
        raise _Unsuited
    return Array(Constant.of(np.array(x, order="C", copy=None if x.flags.writeable else True)))


def by_numpy(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any], limit: float
) -> Any:
    """NumPy's result as arrays, or `NotImplemented` if the call needs more than NumPy does."""
    if current_builder() is not None or current_default() is not None:
        return NotImplemented
    try:
        hosts = [_host(x, limit) for x in args]
        keywords = {name: _host(x, limit) for name, x in options.items()}
        found = SILENT.copy().run(function, *hosts, **keywords)
        # NumPy may return an argument itself, as `diff(x, 0)` does.
        return args[0] if hosts and found is hosts[0] and type(args[0]) is Array else _own(found)
    except _Unsuited, OverflowError, TypeError, ValueError:
        # The composition writes to out=, takes the array API's spellings, and words the errors.
        return NotImplemented


def _shortcut[F: Callable[..., Any]](function: F, limit: int) -> F:
    theirs = getattr(np, function.__name__)

    @functools.wraps(function)
    def shortcut(*args: Any, **options: Any) -> Any:
        # With `correction=`, the array API's corner cases hold.
        if "correction" not in options:
            found = by_numpy(theirs, args, options, limit)
            if found is not NotImplemented:
                return found
        return function(*args, **options)

    return cast(F, shortcut)


def direct[F: Callable[..., Any]](function: F) -> F:
    """For a function with the name of NumPy's that returns no view, and is compiled when large."""
    return _shortcut(function, FUSED_SIZE)


def direct_when_small[F: Callable[..., Any]](function: F) -> F:
    """The same for a short composition, which threads or pooled memory make faster than NumPy."""
    return _shortcut(function, SMALL)


def writes_directly[F: Callable[..., None]](function: F) -> F:
    """The same for a function that changes its first argument."""
    theirs = getattr(np, function.__name__)

    def changed(target: NDArray, *args: Any, **options: Any) -> NDArray:
        theirs(target := target.copy(), *args, **options)
        return target

    @functools.wraps(function)
    def shortcut(*args: Any, **options: Any) -> None:
        is_array = bool(args) and type(args[0]) is Array
        found = by_numpy(changed, args, options, SMALL) if is_array else NotImplemented
        if found is NotImplemented:
            function(*args, **options)
        else:
            args[0][...] = found

    return cast(F, shortcut)
