"""What decides whether a call can use a program that is already compiled."""

import enum
import inspect
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import EllipsisType
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.sharding.sparse import is_sparse
from gradmesh.layout import Layout, Mesh
lazy from gradmesh.api.python.impure import is_generator
lazy from gradmesh.api.python.outside import is_plain_object

_STATIC_LEAVES = (
    bool, str, bytes, enum.Enum, np.dtype, Layout, Mesh,
    range, frozenset, slice, EllipsisType, PurePath,
)  # fmt: skip


class Static:
    """A static argument. 1, True and 1.0 differ, as do 0.0 and -0.0."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        leaves, structure, orders = tree.flatten_ordered(value)
        keys = [
            (type(x), repr(x) if isinstance(x, float | complex | np.number) else x) for x in leaves
        ]
        self._key = (structure, orders, *keys)
        try:
            self._hash = hash(self._key)
        except TypeError as error:
            raise TypeError(
                f"a static argument must be hashable, or a tree of such values ({error}); leave "
                "arrays out of static="
            ) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return repr(self.value)


def is_static(leaf: Any) -> bool:
    return isinstance(leaf, (Static, *_STATIC_LEAVES)) or (
        not isinstance(leaf, Array | np.ndarray)
        and (callable(leaf) or is_followed(leaf) or is_generator(leaf))
    )


def is_followed(leaf: Any) -> bool:
    """Whether it is an object of which the class counts, and the attributes that are read."""
    return (is_plain_object(leaf) and not hasattr(leaf, "__array__")) or is_sparse(leaf)


def unwrapped(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Static) else leaf


def static_positions(function: Callable[..., Any], names: frozenset[str]) -> frozenset[int]:
    parameters = inspect.signature(function).parameters.values()
    unknown = names.difference(parameter.name for parameter in parameters)
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise ValueError(
            f"static= names {sorted(unknown, key=str)}, but the function's parameters are "
            f"{[parameter.name for parameter in parameters]}"
        )
    return frozenset(
        position
        for position, parameter in enumerate(parameters)
        if parameter.name in names and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )


def leaf_names(function: Callable[..., Any], structure: tree.Structure) -> dict[int, str]:
    """Each leaf of the arguments in the user's terms, by its position."""
    numbered: Any = structure.unflatten(range(structure.num_leaves))
    args, kwargs = numbered
    found: dict[int, str] = {}
    for name, argument in inspect.signature(function).bind(*args, **kwargs).arguments.items():
        positions, outline = tree.flatten(argument)
        found.update(zip(positions, tree.paths(outline, name), strict=True))
    return found


def _described(function: Callable[..., Any], signature: Sequence[Any]) -> dict[str, str]:
    structure, _, _, *entries = signature
    found = {}
    for position, name in leaf_names(function, structure).items():
        if len(entry := entries[position]) == 2:
            found[name] = repr(entry[1])
        else:
            type, layout, weak = entry
            where = "" if layout == "Layout([], Mesh({}))" else f" in {layout}"
            found[name] = f"{'a number of ' * weak}{type}{where}"
    return found


def difference(function: Callable[..., Any], old: Sequence[Any], new: Sequence[Any]) -> str:
    """How the signatures of two calls differ."""
    before, after = _described(function, old), _described(function, new)
    for name in (*after, *before):
        if before.get(name) != after.get(name):
            return (
                f"{name} changed from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
            )
    if (old[1] or ()) != (new[1] or ()):
        return "the order of a dict's keys changed"
    return "the default layout or a static object's identity changed"
