"""Where Python keeps a value: a variable, an attribute or an item."""

import enum
import sys
from collections import deque
from contextlib import suppress
from types import CellType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from gradmesh.layout import Layout, Mesh

CONTAINERS = (list, dict, set, deque, bytearray)
_CONSTANTS = (int, str, bytes, range, frozenset, enum.Enum, np.dtype, Layout, Mesh)


class Missing(enum.Enum):
    # Nothing is there, so reading it raises.
    UNBOUND = enum.auto()
    # Nothing will read it, so any value will do.
    UNUSED = enum.auto()


UNBOUND, UNUSED = Missing.UNBOUND, Missing.UNUSED


def are_same(x: Any, y: Any) -> bool:
    """Whether no program can tell two values apart. 1, True and 1.0 differ, as do 0.0 and -0.0."""
    if x is y or type(x) is not type(y):
        return x is y
    if isinstance(x, float | complex | np.generic):
        return repr(x) == repr(y)
    return isinstance(x, _CONSTANTS) and bool(x == y)


def is_record(x: Any) -> bool:
    """Whether an object is no more than its class and its attributes."""
    cls: Any = type(x)
    is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
    return cls is SimpleNamespace or (cls.__new__ is object.__new__ and not is_standard)


def attribute_names(x: Any) -> list[str]:
    slots = [
        name
        for cls in type(x).__mro__
        for name, member in vars(cls).items()
        if type(member) is MemberDescriptorType and "__slots__" in vars(cls) and hasattr(x, name)
    ]
    return [*getattr(x, "__dict__", ()), *slots]


def contents(container: Any) -> Any:
    """A shallow copy, as a plain list, dict or set."""
    if isinstance(container, dict):
        return dict(container)
    return set(container) if isinstance(container, set) else list(container)


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def keys_of(container: Any) -> Any:
    """What stays as it is when only items are replaced."""
    if isinstance(container, dict):
        return list(container)
    return set(container) if isinstance(container, set) else range(len(container))


class Place:
    """Part of an object, whose identity counts and not its value."""

    __slots__ = ("holder", "key")

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self.holder is other.holder and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def get(self) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        raise NotImplementedError


class Variable(Place):
    """A closure cell. The key is its name."""

    holder: CellType

    def __repr__(self) -> str:
        return str(self.key)

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def set(self, value: Any) -> None:
        self.holder.cell_contents = value
        if value is UNBOUND:
            del self.holder.cell_contents


class Item(Place):
    """An entry of a list or dict. A global variable is one too."""

    def __repr__(self) -> str:
        return f"the item [{self.key!r}]"

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, UNBOUND)
        return self.holder[self.key] if self.key < len(self.holder) else UNBOUND

    def set(self, value: Any) -> None:
        if value is not UNBOUND:
            self.holder[self.key] = value
        elif isinstance(self.holder, dict):
            self.holder.pop(self.key, None)


class Attribute(Place):
    """An attribute that the object holds itself, as opposed to its class or a property."""

    def __repr__(self) -> str:
        return f"the attribute .{self.key}"

    def get(self) -> Any:
        if type(slot := getattr(type(self.holder), self.key, None)) is MemberDescriptorType:
            with suppress(AttributeError):
                return slot.__get__(self.holder)
        return getattr(self.holder, "__dict__", {}).get(self.key, UNBOUND)

    def set(self, value: Any) -> None:
        owner: Any = type if isinstance(self.holder, type) else object
        if value is not UNBOUND:
            owner.__setattr__(self.holder, self.key, value)
        elif self.get() is not UNBOUND:
            owner.__delattr__(self.holder, self.key)


class Result(Place):
    """What a branch gives, or how a loop's body ends. The holder is a list of that one value."""

    def __init__(self, value: Any = UNUSED) -> None:
        super().__init__([value], None)

    def __repr__(self) -> str:
        return "the result"

    def get(self) -> Any:
        return self.holder[0]

    def set(self, value: Any) -> None:
        self.holder[0] = value
