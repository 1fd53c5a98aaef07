"""What a compiled function reads from outside, and the check that runs before each call.

    self.w * RATE   ->   def check(leaves):
                             v0 = leaves[0]; v1 = v0.w; v2 = globals_['RATE']
                             if v2 is not c0 and not same(v2, c0): return None
                             ... v1 has the same type and layout ...
                             return [v1], [its value]

Objects are found again by the way that led to them, so they may be replaced by others like them.
"""

import keyword
import operator
from array import ArrayType as PackedArray
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.control.places import (
    CONTAINERS,
    UNBOUND,
    Attribute,
    Item,
    Place,
    are_same,
    attribute_names,
    is_record,
    keys_of,
)
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED, host_array
from gradmesh.api.python.functions import is_users
from gradmesh.api.scope import concrete, untraced
from gradmesh.api.sharding.sparse import SparseArray, is_sparse
from gradmesh.api.standard.result_order import unusual_strides, with_strides_of
from gradmesh.api.views.view import View
from gradmesh.ir import Constant

# The arrays that the program reads, their values, and the objects that its results refer to.
type Found = tuple[list[Any], list[Constant], list[Any]]
type Check = Callable[[Sequence[Any]], Found | None]
_ATOMS = frozenset([int, float, complex, bool, str, bytes, type(None)])
# Libraries' classes whose attributes are all of their state.
_RECORDS = (SimpleNamespace, SparseArray, ChainMap, UserDict, UserList)


def is_plain_object(x: Any) -> bool:
    """Whether it is followed by its attributes, and not by its identity."""
    cls = type(x)
    if cls in _RECORDS or cls.__module__.startswith("numpy.polynomial."):
        return True
    return (is_users(cls) or cls.__name__ == "Namespace") and is_record(x)


def is_tree_object(x: Any) -> bool:
    """Whether it is a dataclass or of a registered class, which gradmesh's functions look into."""
    return is_plain_object(x) and tree.is_container(x)


def is_number(x: Any) -> bool:
    return type(x) in (int, float, complex) or (isinstance(x, np.number) and x.dtype in SUPPORTED)


def _is_array(x: Any) -> bool:
    return type(x) is Array or (type(x) in (np.ndarray, np.memmap) and x.dtype in SUPPORTED)


def _strides(x: Any) -> str | None:
    return repr(strides) if (strides := unusual_strides(x)) else None


def _value(x: Any, strides: str | None) -> Constant:
    if type(x) is Array:
        x._take_cell()
    if _strides(x) != strides or not (_is_array(x) or is_number(x)):
        raise TypeError
    return concrete(x._value) if type(x) is Array else Constant.of(host_array(x))


def _scalar_kind(x: Any) -> tuple[bool, bool]:
    """Whether it is weak, and whether it is immutable."""
    if type(x) is Array:
        return x.weak, x._is_immutable
    return type(x) in NUMBER_DTYPES, not isinstance(x, np.ndarray)


def plain_number(x: Any) -> Any:
    """A number among the arguments, as Python needs it."""
    if not isinstance(x, Array):
        return x
    values = concrete(x._value).whole()
    return values.item() if x.weak else values[()]


def holds_data(x: Any) -> bool:
    """Whether it is another library's array, which can be changed in place."""
    is_array = (
        hasattr(type(x), "__array__") or is_sparse(x) or isinstance(x, PackedArray | memoryview)
    )
    return is_array and not isinstance(x, Array | SparseArray | np.generic)


def _bits(x: Any) -> list[Any]:
    if is_sparse(x):
        matrix = x.tocsr()
        parts = [matrix.shape, matrix.data, matrix.indices, matrix.indptr]
    else:
        parts = [x]
    return [(own.shape, own.dtype, own.tobytes()) for own in map(np.asarray, parts)]


def _are_atoms(x: Any, old: list[Any]) -> bool:
    """For a container whose keys have been checked."""
    items = x.values() if isinstance(x, dict) else x
    return all(map(operator.is_, items, old)) or all(map(are_same, items, old))


class Outside:
    """The lines of a check, which grow as the function is traced.

    Args:
        as_inputs: Places whose numbers are inputs of the program, as the function changes them.
        pins_arrays: Whether each array must stay the same object, since some of them overlap.
    """

    def __init__(self, as_inputs: set[Place], pins_arrays: bool) -> None:
        self._as_inputs, self.pins_arrays = as_inputs, pins_arrays
        self._lines: list[str] = []
        # What each line is about, for the warning that a function keeps compiling.
        self._subjects: list[str] = []
        self._paths: dict[str, str] = {}
        self._constants: dict[str, Any] = {}
        # By identity: each object's variable in the check, the object, and what stands for it.
        self._known: dict[int, tuple[str, Any, Any]] = {}
        # By the identity of each array that stands for one from outside, its variable and original.
        self.originals: dict[int, tuple[str, Any, Array]] = {}
        self.read: dict[Place, Any] = {}
        self._raw: dict[Place, Any] = {}
        self._required: set[str] = set()

    def _constant(self, x: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = x
        return name

    def _add(self, line: str, name: str) -> None:
        self._lines.append(line)
        self._subjects.append(self._paths.get(name, name))

    def require(self, name: str, condition: str, *constants: Any) -> None:
        """Check a condition on a variable, which is `{0}` in it; the constants follow."""
        key = condition.format(name, *map(id, constants))
        if key not in self._required:
            self._required.add(key)
            text = condition.format(name, *map(self._constant, constants))
            self._add(f"if not ({text}): return None", name)

    def name_of(self, x: Any) -> str | None:
        return self._known[id(x)][0] if id(x) in self._known else None

    def objects(self) -> list[Any]:
        """Those that were reached by a path, which namespaces are not."""
        return [x for name, x, _ in self._known.values() if name not in self._constants]

    def __contains__(self, x: Any) -> bool:
        return id(x) in self._known

    def root(self, x: Any, path: str = "") -> Any:
        """Take in an object that stays the same from call to call."""
        if id(x) in self._known:
            self.pin(x)
            return self._known[id(x)][2]
        return x if type(x) in _ATOMS else self.adopt(x, self._constant(x), path)

    def holder(self, x: Any, path: str = "") -> None:
        """Take in a namespace, a class or a closure cell, for its places."""
        if id(x) not in self._known:
            self._known[id(x)] = (name := self._constant(x)), x, x
            self._paths[name] = path

    def asked(self, ask: Callable[[], Any], x: Any, path: str) -> Any:
        """Take in `x`, which a function with no effects has given, and is to give at each call."""
        return self.adopt(x, f"{self._constant(ask)}()", path)

    def stands_for(self, x: Any, expression: str, array: Array) -> None:
        self._known.setdefault(id(x), (expression, x, array))

    def fixed_number(self, x: Any, expression: str) -> Any:
        self.require(expression, "same(plain_number({0}), {1})", number := plain_number(x))
        return number

    def pin(self, x: Any) -> None:
        if (name := self.name_of(x)) and name not in self._constants:
            self.require(name, "{0} is {1}", x)

    def load(self, place: Place) -> Any:
        """What the function sees at a place of an outside object, which it has not assigned."""
        x = place.get()
        if place not in self.read:
            self._raw[place], self.read[place] = x, self._loaded(place)
        elif (
            x is not self._raw[place]
            and x is not self.read[place]
            and not are_same(x, self._raw[place])
        ):
            # Code that is not rewritten has changed it, and so must run at every call.
            self._add("if True: return None", self._known[id(place.holder)][0])
            self._raw[place], self.read[place] = x, self.root(x)
        return self.read[place]

    def _loaded(self, place: Place) -> Any:
        holder, x = self._known[id(place.holder)][0], place.get()
        key, path = self._constant(place.key), self._paths.get(holder, "")
        if isinstance(place, Item):
            path = f"{path}[{place.key!r}]" if path else str(place.key)
            expression = f"{holder}[{key}]"
            if isinstance(place.holder, dict) and (x is UNBOUND or type(place.holder) is not dict):
                expression = f"dict.get({holder}, {key}, UNBOUND)"
            elif x is UNBOUND:
                self.require(holder, "len({0}) <= {1}", place.key)
                return x
        elif isinstance(place, Attribute):
            path = f"{path}.{place.key}"
            cls: Any = type(place.holder)
            is_direct = x is not UNBOUND and place.key.isidentifier() and place.key.isascii()
            is_direct &= not isinstance(place.holder, type) and not hasattr(cls, place.key)
            is_direct &= cls.__getattribute__ is object.__getattribute__ or cls is SimpleNamespace
            is_direct &= not keyword.iskeyword(place.key)
            expression = (
                f"{holder}.{place.key}" if is_direct else f"Attribute({holder}, {key}).get()"
            )
        else:
            path, expression = str(place.key), f"{holder}.cell_contents"
            if x is UNBOUND:
                expression = f"{self._constant(place)}.get()"
        return self.adopt(x, expression, path, place in self._as_inputs)

    def adopt(self, x: Any, expression: str, path: str, is_input: bool = False) -> Any:
        """Check what an expression gives, and return what stands for it while tracing."""
        if isinstance(x, frozendict | MappingProxyType):
            x, expression = dict(x), f"dict({expression})"
        name = f"v{len(self._lines)}"
        self._paths[name] = path
        self._add(f"{name} = {expression}", name)
        if id(x) in self._known:
            first, _, own = self._known[id(x)]
            self._add(f"if {name} is not {first}: return None", name)
            return own
        if _is_array(x) or (is_input and is_number(x)):
            return self._adopted_array(x, name)
        if isinstance(x, tuple) and type(x) is tuple and _ATOMS.issuperset(map(type, x)):
            self.require(
                name, "{0} is {1} or (type({0}) is tuple and repr({0}) == {2})", x, repr(x)
            )
            return x
        if isinstance(x, (tuple, *CONTAINERS)) or is_plain_object(x):
            self.require(name, "type({0}) is {1}", type(x))
        else:
            self.require(name, "{0} is {1} or same({0}, {1})", x)
            if isinstance(x, np.ndarray):
                self.freeze(name, x)
            if not hasattr(x, "__dict__") and not hasattr(x, "__next__") and is_value(x):
                return x
        self._known[id(x)] = name, x, x
        return x

    def _adopted_array(self, x: Any, name: str) -> Array:
        with untraced():
            if type(x) is Array:
                x._take_cell()
            strides, array = _strides(x), x
            value = _value(x, strides)
        if self.pins_arrays and not is_number(x):
            self.require(name, "{0} is {1}", x)
        if type(x) is not Array or (type(x._value) is View and not self.pins_arrays):
            array = cell = Array(value, _scalar_kind(x)[0])
            cell._is_boxed, cell._scope = not _scalar_kind(x)[1], None
            array = with_strides_of(x, cell)
        if not is_number(x):
            self._known[id(x)] = name, x, array
        if array is not x or type(x._value) is not View:
            self.originals[id(array._cell)] = name, x, array
        slow = f"value({name}, {self._constant(strides)})"
        if strides:
            self._add(f"x{name} = {slow}", name)
        else:
            is_usual = f"type({name}) is Array and {name}._order is None"
            self._add(f"x{name} = {name}._value if {is_usual} else None", name)
            self._add(f"if type(x{name}) is not Constant: x{name} = {slow}", name)
        self._require_like(name, value)
        if not value.ndim:
            self.require(name, "scalar_kind({0}) == {1}", _scalar_kind(x))
        return array  # type: ignore[no-any-return]

    def _require_like(self, name: str, value: Constant) -> None:
        condition = "x{0}.type == {1} and x{0}.layout.key == {2}"
        self.require(name, condition, value.type, value.layout.key)

    def freeze(self, name: str, x: Any) -> None:
        """Check an array's values, since tracing has used them."""
        if (key := f"{name} is frozen") not in self._required:
            self._required.add(key)
            with untraced():
                self.require(name, "bits({0}) == {1}", _bits(x))

    def require_member(self, cls: type, name: str, member: Any) -> None:
        self.require(self._known[id(cls)][0], "getattr({0}, {1}) is {2}", name, member)

    def require_inherited(self, x: Any, name: str) -> None:
        """Check that an object has no attribute of its own that hides its class's method."""
        if hasattr(x, "__dict__"):
            self.require(self._known[id(x)][0], "{1} not in {0}.__dict__", name)

    def has_keys(self, x: Any) -> bool:
        return f"{self._known[id(x)][0]} has keys" in self._required

    def require_keys(self, x: Any) -> None:
        """Check a container's length, keys or members, or which attributes an object has."""
        name = self._known[id(x)][0]
        if (key := f"{name} has keys") in self._required:
            return
        self._required.add(key)
        if isinstance(x, dict | set):
            self.require(name, "keys_of({0}) == {1}", keys_of(x))
        elif isinstance(x, (tuple, *CONTAINERS)):
            self.require(name, "len({0}) == {1}", len(x))
        else:
            self.require(name, "attribute_names({0}) == {1}", attribute_names(x))

    def require_atoms(self, x: Any) -> bool:
        """Check a long container of plain values at once, if it is one."""
        items = list(x.values() if isinstance(x, dict) else x)
        if len(items) < _FEW or not _ATOMS.issuperset(map(type, items)):
            return False
        self.require_keys(x)
        name = self._known[id(x)][0]
        if (key := f"{name} has atoms") not in self._required:
            self._required.add(key)
            self.require(name, "are_atoms({0}, {1})", items)
        return True

    def require_distinct(self, changed: Sequence[Any]) -> None:
        """Check that no object that the function changes has become another that it uses."""
        for cls in {type(x) for x in changed}:
            names = [name for name, x, _ in self._known.values() if type(x) is cls]
            if len(names) > 1 and not set(names) <= self._constants.keys():
                ids = ", ".join(f"id({name})" for name in names)
                self._add(f"if len({{{ids}}}) < {len(names)}: return None", "an object's identity")

    def finished(self, captured: Sequence[Any], wanted: Sequence[str]) -> Guard:
        """The check for a program that reads these cells, and whose results name these objects."""
        names = []
        for cell in captured:
            if id(cell) in self.originals:
                names.append(self.originals[id(cell)][0])
            else:
                names.append(name := self._constant(cell))
                self._add(f"x{name} = concrete({name}._value)", "a captured array")
                self._require_like(name, concrete(cell._value))
        values = ", ".join(f"x{name}" for name in names)
        ending = f"return [{', '.join(names)}], [{values}], [{', '.join(wanted)}]"
        return Guard([*self._lines, ending], self._subjects, self._constants)


def is_value(x: Any) -> bool:
    """Whether nothing can change it, so that it needs no following."""
    return type(x) in _ATOMS or isinstance(x, np.generic | range | frozenset | slice)


# Shorter containers are checked item by item, so that their numbers can become inputs.
_FEW = 32
_HELPERS = {
    "Array": Array, "Attribute": Attribute, "Constant": Constant, "UNBOUND": UNBOUND,
    "are_atoms": _are_atoms, "attribute_names": attribute_names, "concrete": concrete,
    "bits": _bits, "keys_of": keys_of, "same": are_same, "scalar_kind": _scalar_kind,
    "plain_number": plain_number, "value": _value,
}  # fmt: skip


class Guard:
    """`check(leaves)` gives what a program needs from outside, or None if it no longer fits."""

    def __init__(self, lines: list[str], subjects: list[str], constants: dict[str, Any]) -> None:
        self._lines, self._subjects = lines, subjects
        self._namespace = _HELPERS | constants
        self.check: Check = self._compiled(lines, "None")

    def _compiled(self, lines: Sequence[str], otherwise: str) -> Any:
        body = "".join(f"  {line}\n" for line in lines)
        errors = "AttributeError, LookupError, TypeError, ValueError"
        text = f"def check(leaves):\n try:\n{body} except ({errors}):\n  return {otherwise}"
        made: dict[str, Any] = {}
        exec(text, self._namespace, made)
        return made["check"]

    def unchecked(self, leaves: Sequence[Any]) -> Found | None:
        """For the call that was traced, even if code with no source has changed something."""
        lines = [line for line in self._lines if not line.endswith("return None")]
        return self._compiled(lines, "None")(leaves)  # type: ignore[no-any-return]

    def change(self, leaves: Sequence[Any]) -> str | None:
        """The first thing that has changed, in the user's terms."""
        lines = [
            step
            for number, line in enumerate(self._lines[:-1])
            for step in (f"step = {number}", line.replace("return None", "return step"))
        ]
        step = self._compiled([*lines, "pass"], "step")(leaves)
        return None if step is None else self._subjects[step] or "something that it reads"
