"""The tensors inside arguments and results, such as transformers' outputs and caches."""

import copy
import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch

import gradmesh as gm
from gradmesh.interop.traced_numbers import SYMBOLS

_TENSORS = (torch.Tensor, gm.Array, np.ndarray, np.generic, *SYMBOLS)
_registered: set[type] = set()


def _has_fields(x: Any) -> bool:
    return hasattr(x, "__dict__") and not callable(x) and not isinstance(x, ModuleType)


def _items(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict):
        return dict(x.items())
    if isinstance(x, list | tuple):
        return dict(enumerate(x))
    return vars(x) if _has_fields(x) else {}


def replaced(function: Callable[[Any], Any], x: Any, seen: set[int] | None = None) -> Any:
    """`x` with a function applied to each tensor or array in it.

    Lists, tuples and dicts are copied. Other objects are changed, since a module may update them.
    """
    if isinstance(x, _TENSORS):
        return function(x)
    seen = set() if seen is None else seen
    if id(x) in seen or not (old := _items(x)):
        return x
    seen.add(id(x))
    new = {key: replaced(function, item, seen) for key, item in old.items()}
    if isinstance(x, dict | list | tuple):
        seen.remove(id(x))
    if all(map(operator.is_, old.values(), new.values())):
        return x
    if isinstance(x, tuple):
        return getattr(x, "_make", type(x))(new.values())
    if not isinstance(x, dict | list):
        old.update(new)
        return x
    x = copy.copy(x)
    for key, item in new.items():
        x[key] = item
    return x


def _holds_arrays(x: Any, seen: set[int]) -> bool:
    if isinstance(x, _TENSORS) or id(x) in seen:
        return isinstance(x, _TENSORS)
    seen.add(id(x))
    return any(_holds_arrays(item, seen) for item in _items(x).values())


def _register(cls: Any) -> None:
    def flatten(x: Any) -> tuple[list[Any], Hashable]:
        items = _items(x)
        fixed = {
            key: item
            for key, item in items.items()
            if not isinstance(x, dict) and isinstance(item, Hashable) and not holds(item)
        }
        moving = tuple(key for key in items if key not in fixed)
        return [items[key] for key in moving], (moving, tuple(fixed.items()))

    def holds(x: Any) -> bool:
        return _holds_arrays(x, set())

    def unflatten(static: Any, children: Any) -> Any:
        x = cls.__new__(cls)
        target = x if isinstance(x, dict) else vars(x)
        for key, item in (*zip(static[0], children, strict=True), *static[1]):
            target[key] = item
        return x

    # The user may have registered it.
    with suppress(ValueError):
        gm.tree.register(cls, flatten, unflatten)


def register_classes(x: Any, seen: set[int] | None = None) -> None:
    """Let the objects in a result pass in and out of `compile`, `grad` and loops."""
    seen = set() if seen is None else seen
    if isinstance(x, _TENSORS) or id(x) in seen or not _holds_arrays(x, set()):
        return
    seen.add(id(x))
    if (cls := type(x)) not in _registered:
        _registered.add(cls)
        # A dict that is also a dataclass needs its items, and not only its fields.
        is_own_dict = isinstance(x, dict) and cls.__module__ not in ("builtins", "collections")
        if is_own_dict or not gm.tree.is_container(x):
            _register(cls)
    for item in _items(x).values():
        register_classes(item, seen)
