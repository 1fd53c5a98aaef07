"""Which function of gradmesh stands for each of NumPy's and SciPy's.

`np.cumsum(x)` on an `Array` calls what is registered for `numpy.cumsum`, with the same arguments.
A function that is not registered, or that raises `Unsupported`, runs in NumPy on whole arrays.
"""

import sys
from collections.abc import Callable, Collection, Mapping
from types import BuiltinMethodType
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.dtypes import Unsupported as Unsupported
from gradmesh.errors import TraceError

_tables: dict[str, dict[str, Any]] = {}
# Tables are resolved once their module is imported, since importing SciPy takes a while.
_unresolved: set[str] = set()
# By identity, as not all objects hash. Holding the object keeps its identity from being reused.
_own: dict[int, tuple[object, Any]] = {}


def register(module: str, functions: Mapping[str, Any]) -> None:
    """Name gradmesh's counterparts of a module's functions, which take the same arguments."""
    _tables.setdefault(module, {}).update(functions)
    _unresolved.add(module)


def registered(module: str) -> Mapping[str, Any]:
    return _tables.get(module, {})


def lookup(theirs: object) -> Any:
    """The counterpart of a function, such as `np.zeros` or `np.add.outer`, or `None`."""
    for module in _unresolved & sys.modules.keys() if _unresolved else ():
        _resolve(module)
    if found := _own.get(id(theirs)):
        return found[1]
    if isinstance(theirs, BuiltinMethodType) and isinstance(ufunc := theirs.__self__, np.ufunc):
        return getattr(lookup(ufunc), theirs.__name__, None)
    if type(theirs) is np.vectorize and callable(theirs.pyfunc):
        options = {name: getattr(theirs, name) for name in ("otypes", "excluded", "signature")}
        return lookup(np.vectorize)(theirs.pyfunc, **options)
    return None


def _resolve(module: str) -> None:
    members = vars(sys.modules[module])
    for name, own in _tables[module].items():
        if name in members:
            _own[id(members[name])] = members[name], own
    # A module that is still being imported may define more.
    if not getattr(members.get("__spec__"), "_initializing", False):
        _unresolved.discard(module)


def call(
    theirs: Callable[..., Any],
    own: Callable[..., Any] | None,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
) -> Any:
    """The result of gradmesh's function if it takes the arguments, and otherwise NumPy's."""
    reason = "gradmesh does not have it"
    if own is not None:
        try:
            result = own(*args, **options)
            # NumPy's result for Python numbers has a dtype of its own.
            return Array(result._read()) if type(result) is Array and result.weak else result
        except Unsupported as error:
            reason = str(error)
    return _in_numpy(theirs, args, options, reason)


def array_function(
    function: Callable[..., Any],
    types: Collection[type],
    args: tuple[Any, ...],
    options: Mapping[str, Any],
) -> Any:
    """NumPy's protocol (NEP 18)."""
    if not all(issubclass(kind, Array | np.ndarray) for kind in types):
        return NotImplemented
    return call(function, lookup(function), args, options)


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{owner.__name__}.{function.__name__}"
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else str(function.__name__)


def _exported(x: Any, export: Any) -> Any:
    if isinstance(x, Array):
        return export(x)
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(_exported(part, export) for part in x)
    return x


def _in_numpy(
    function: Callable[..., Any], args: tuple[Any, ...], options: Mapping[str, Any], reason: str
) -> Any:
    written: dict[int, tuple[Array, Any]] = {}

    def writable(x: Array) -> Any:
        host = np.array(x)
        written[id(host)] = x, host
        return host

    owner = getattr(function, "__self__", None)
    writes_first = isinstance(owner, np.ufunc) and function.__name__ == "at"
    try:
        hosts = [
            _exported(x, writable if writes_first and not n else np.asarray)
            for n, x in enumerate(args)
        ]
        keywords = {
            name: _exported(x, writable if name == "out" else np.asarray)
            for name, x in options.items()
        }
    except TraceError:
        raise TraceError(
            f"{_name(function)} cannot be compiled or differentiated: {reason}; write it with "
            "other functions, or call it through gm.callback"
        ) from None
    result = function(*hosts, **keywords)
    for array, host in written.values():
        array[...] = host
    if type(result) is tuple:
        return tuple(written.get(id(x), [x])[0] for x in result)
    return written.get(id(result), [result])[0]
