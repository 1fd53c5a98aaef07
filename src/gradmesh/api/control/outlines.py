"""What several Python values have in common, so that a branch or loop can hold any of them.

    (0, "a", x) and (y, "a", x)   ->   Node(tuple, [Leaf(float64[]), Same("a"), Same(x)])

The leaves are what the compiled code carries.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.places import UNBOUND, UNUSED, Missing, are_same, is_record
from gradmesh.api.control.regions import ALL_INTEGERS, Tracer
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED, promote
from gradmesh.api.lengths import carrying
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.operands import cast
from gradmesh.api.standard.result_order import in_order, order_of
from gradmesh.api.views.steps import Order
from gradmesh.ir import INDEX, ArrayType, Shape, Value
from gradmesh.primitives.arrays.movement import full

# Small steps from below this cannot overflow in any time that a program runs.
_FAR = 2**62
# Deeper objects most likely refer to themselves.
DEEPEST = 32


class Jump(enum.IntEnum):
    """How a block of statements ends."""

    NEXT = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    # A loop has run out, or has been left, and its `else` is still to be decided.
    DONE = 4
    LEFT = 5


class Jumps(frozenset[Jump]):
    """The ways in which a block may have ended."""


@dataclass
class Exit:
    """`jump` is the one that happened. It is traced if there are several."""

    jumps: Jumps
    jump: Any
    result: Any = UNUSED

    @staticmethod
    def by(jump: Jump, result: Any = UNUSED) -> Exit:
        return Exit(Jumps([jump]), int(jump), result)


@dataclass(eq=False)
class Perhaps:
    """A value that only some paths give. The others give `absent`."""

    absent: ClassVar[Any]
    is_bound: Any
    value: Any


class PerhapsBound(Perhaps):
    absent = UNBOUND


class PerhapsNone(Perhaps):
    absent = None


@dataclass(eq=False)
class OneOf:
    """The string or member of an enum that a path has chosen, by its number among the options."""

    number: Any
    options: list[Any]

    @staticmethod
    def of(tracer: Tracer, x: Any) -> OneOf:
        if not any(are_same(x, own) for own in tracer.options):
            tracer.options.append(x)
        return OneOf([are_same(x, own) for own in tracer.options].index(True), tracer.options)


@dataclass(eq=False)
class Listed:
    """A list whose items lie in arrays. Its tracer converts it, and makes its outline."""

    form: Any
    count: Any
    columns: tuple[Array, ...]


@dataclass(eq=False)
class Unusable:
    """Stands in a variable whose possible values have nothing in common. Reading it raises."""

    reason: str
    objection: Callable[[str], NoReturn]


@dataclass(eq=False)
class Same:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and are_same(self.value, other.value)


@dataclass(frozen=True)
class Leaf:
    type: ArrayType
    is_weak: bool
    is_mutable: bool
    may_overflow: bool = False
    order: Order | None = None


@dataclass
class Node:
    cls: type
    children: dict[Any, Outline]


@dataclass
class Conflict:
    reason: str = field(compare=False)


# Nothing changes these, so a copy is as good as the original.
FIXED = (tuple, Exit, Perhaps, OneOf)
type Outline = Same | Leaf | Node | Conflict


def _leaf(tracer: Tracer, x: Any) -> Leaf | None:
    if type(x) is int and not ALL_INTEGERS[0] <= x <= ALL_INTEGERS[1]:
        return None
    if type(x) in NUMBER_DTYPES:
        is_far = type(x) is int and abs(x) > _FAR
        return Leaf(ArrayType((), NUMBER_DTYPES[type(x)]), True, False, is_far)
    if isinstance(x, Array):
        bounds = tracer.bounds_of(x._value) if x.weak and x.dtype == INDEX else None
        is_far = bounds is not None and max(map(abs, bounds)) > _FAR
        own = x._value.type
        return Leaf(
            own.with_shape(carrying.seen_from_outside(own.shape)),
            x.weak,
            not x._is_immutable,
            is_far,
            order_of(x),
        )
    if isinstance(x, np.ndarray | np.generic) and x.dtype in SUPPORTED:
        return Leaf(
            ArrayType(x.shape, x.dtype), False, isinstance(x, np.ndarray), order=order_of(x)
        )
    return None


def _is_node(x: Any) -> bool:
    return type(x) in (list, dict) or isinstance(x, tuple) or is_record(x)


def outline_of(tracer: Tracer, x: Any, is_inner: Callable[[Any], bool], depth: int = 0) -> Outline:
    """The outline of one value, in which whatever is inner to a region must be carried out."""
    if isinstance(x, Unusable):
        return Conflict(x.reason)
    if isinstance(x, Array):
        return _leaf(tracer, x) or Same(x) if is_inner(x) else Same(x)
    if not isinstance(x, FIXED) and not (_is_node(x) and is_inner(x)):
        return Same(x)
    if depth > DEEPEST:
        return Conflict("an object that refers to itself")
    if type(x) is list and (listed := tracer.list_outline(x)) is not None:
        return listed  # type: ignore[no-any-return]
    fields = tracer.fields(x).items()
    children = {key: outline_of(tracer, part, is_inner, depth + 1) for key, part in fields}
    is_constant = isinstance(x, tuple) and all(type(own) is Same for own in children.values())
    return Same(x) if is_constant else Node(type(x), children)


def opened(tracer: Tracer, outline: Outline) -> Outline:
    if not isinstance(outline, Same):
        return outline
    if (leaf := _leaf(tracer, x := outline.value)) is not None:
        return leaf
    if isinstance(x, Unusable):
        return Conflict(x.reason)
    if type(x) is list and (listed := tracer.list_outline(x)) is not None:
        return listed  # type: ignore[no-any-return]
    if _is_node(x):
        return Node(type(x), {key: Same(part) for key, part in tracer.fields(x).items()})
    return outline


def _described(outline: Outline) -> str:
    match outline:
        case Leaf(type, is_weak):
            return f"a Python number ({type.dtype})" if is_weak else str(type)
        case Node(cls) if cls is Listed:
            return "a list"
        case Node(cls) if cls is OneOf:
            return "a string or a member of an enum"
        case Node(cls, children):
            return f"a {cls.__name__} with {list(children) if cls is dict else len(children)} parts"
        case Same(value):
            return repr(value)[:60]
    return outline.reason


def _is_perhaps(outline: Outline, cls: type[Perhaps]) -> bool:
    if isinstance(outline, Same):
        return isinstance(outline.value, cls)
    return isinstance(outline, Node) and outline.cls is cls


def _as_perhaps(outline: Outline, cls: type[Perhaps]) -> Outline:
    if _is_perhaps(outline, cls):
        return outline
    is_bound = outline != Same(cls.absent)
    return Node(cls, {"is_bound": Same(is_bound), "value": outline if is_bound else Same(UNUSED)})


def _as_choice(tracer: Tracer, outline: Outline) -> Outline:
    is_option = isinstance(outline, Same) and isinstance(outline.value, str | enum.Enum)
    if not is_option or isinstance(outline.value, Missing):  # type: ignore[union-attr]
        return outline
    return Same(OneOf.of(tracer, outline.value))  # type: ignore[union-attr]


def _joined_leaves(x: Leaf, y: Leaf, widens: bool) -> Leaf | None:
    dtype = promote((x.type.dtype, x.is_weak), (y.type.dtype, y.is_weak))
    changes = any(not own.is_weak and own.type.dtype != dtype for own in (x, y))
    if x.type.ndim != y.type.ndim or (changes and (x.type.shape or not widens)):
        return None
    is_weak = x.is_weak and y.is_weak
    may_overflow = is_weak and dtype == INDEX and (x.may_overflow or y.may_overflow)
    is_mutable = x.is_mutable and y.is_mutable
    return Leaf(
        ArrayType(carrying.joined(x.type.shape, y.type.shape), dtype),
        is_weak,
        is_mutable,
        may_overflow,
        x.order if x.order == y.order else None,
    )


def _fits(outline: Outline, leaf: Leaf) -> bool:
    if not isinstance(outline, Same) or type(outline.value) is not int:
        return True
    limits = np.iinfo(leaf.type.dtype if leaf.type.dtype.kind in "iu" else INDEX)
    return bool(limits.min <= outline.value <= limits.max)


def joined(tracer: Tracer, x: Outline, y: Outline, widens: bool, depth: int = 0) -> Outline:
    """An outline that suits both. With `widens`, as for a branch, it is more lenient."""
    if x == Same(UNUSED) or (isinstance(x, Same) and x == y):
        return y
    if y == Same(UNUSED):
        return x
    if isinstance(x, Same) and isinstance(y, Same) and isinstance(x.value, Jumps):
        return Same(Jumps(x.value | y.value))
    # A loop whose first trip surely replaces None is better off with that trip peeled.
    for kind, may_begin in ((PerhapsBound, True), (PerhapsNone, widens)):
        begins = may_begin and Same(kind.absent) in (x, y)
        if begins or _is_perhaps(x, kind) or _is_perhaps(y, kind):
            x, y = _as_perhaps(x, kind), _as_perhaps(y, kind)
            break
    first, second = (opened(tracer, _as_choice(tracer, own)) for own in (x, y))
    match first, second:
        case (Conflict() as found, _) | (_, Conflict() as found):
            return found
        case Leaf() as one, Leaf() as other:
            if (leaf := _joined_leaves(one, other, widens)) and _fits(x, leaf) and _fits(y, leaf):
                return leaf
        case Node(cls), Node(other_cls) if Listed in {cls, other_cls} <= {Listed, list}:
            return tracer.joined_lists(first, second, widens)  # type: ignore[no-any-return]
        case Node(cls, parts), Node(other_cls, others) if depth < DEEPEST:
            if cls is other_cls and list(parts) == list(others):
                children = {
                    key: joined(tracer, part, others[key], widens, depth + 1)
                    for key, part in parts.items()
                }
                conflicts = (own for own in children.values() if isinstance(own, Conflict))
                # How a block ends is known even if what it returns is of no use.
                return (cls is not Exit and next(conflicts, None)) or Node(cls, children)
    return Conflict(f"{_described(first)} or {_described(second)}")


def regrown(
    tracer: Tracer, old: Outline, new: Outline, rule: Callable[[Shape, Shape], Shape | None]
) -> Outline:
    """`new`, which is `old` joined with another, with the shapes that a rule gives, if it does."""
    if not isinstance(new, Leaf | Node) or new == old:
        return new
    match opened(tracer, old), new:
        case Leaf() as before, Leaf() as after:
            if (shape := rule(before.type.shape, after.type.shape)) is None:
                return Conflict(f"{before.type} or another shape")
            return replace(after, type=after.type.with_shape(shape))
        case Node(_, earlier), Node(cls, later) if list(earlier) == list(later):
            children = {key: regrown(tracer, earlier[key], x, rule) for key, x in later.items()}
            conflicts = (own for own in children.values() if isinstance(own, Conflict))
            return (cls is not Exit and next(conflicts, None)) or Node(cls, children)
    return new


def parts(tracer: Tracer, outline: Outline, x: Any) -> Iterator[tuple[Leaf | Node, Any]]:
    """What a value has at each leaf and node of an outline that suits it, children first."""
    if isinstance(outline, Node):
        if issubclass(cls := outline.cls, Perhaps) and x is not UNUSED and type(x) is not cls:
            x = cls(x is not cls.absent, UNUSED if x is cls.absent else x)
        if cls is OneOf and x is not UNUSED and type(x) is not cls:
            x = OneOf.of(tracer, x)
        is_listed = cls is Listed and x is not UNUSED
        fields = {} if x is UNUSED else tracer.fields(tracer.listed(x, outline) if is_listed else x)
        for key, child in outline.children.items():
            yield from parts(tracer, child, fields.get(key, UNUSED))
    if isinstance(outline, Leaf | Node):
        yield outline, x


def value_for(leaf: Leaf, x: Any) -> Value:
    if x is UNUSED:
        return full(leaf.type.with_shape(carrying.empty(leaf.type.shape)), 0)
    return cast(x, leaf.type.dtype)


def array_for(tracer: Tracer, leaf: Leaf, value: Value) -> Array:
    if leaf.may_overflow:
        tracer.bounds[value] = ALL_INTEGERS
    array = in_order(Array(value, leaf.is_weak), leaf.order)
    return array._boxed() if leaf.is_mutable else array


def rebuilt(
    tracer: Tracer,
    outline: Outline,
    arrays: Iterator[Array],
    objection: Callable[[str], NoReturn],
    made: list[Any],
) -> Any:
    """A value with these arrays as its leaves. `made` gets its parts, in the order of `parts`."""
    match outline:
        case Same(value):
            return value
        case Conflict(reason):
            return Unusable(reason, objection)
        case Leaf():
            made.append(next(arrays))
        case Node(cls, children):
            fields = {
                key: rebuilt(tracer, child, arrays, objection, made)
                for key, child in children.items()
            }
            x = built(cls, fields)
            made.append(tracer.born(tracer.unlisted(x) if cls is Listed else x))
    return made[-1]


def built(cls: Any, fields: dict[Any, Any]) -> Any:
    if cls is dict:
        return fields
    if cls is list:
        return list(fields.values())
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    instance = cls.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def is_changeable(node: Leaf | Node) -> bool:
    if isinstance(node, Leaf):
        return node.is_mutable
    return not issubclass(node.cls, FIXED)


def pair_twins(tracer: Tracer, copies: list[tuple[Any, list[Any]]]) -> None:
    """Note that each container is a copy of one of its sources, as other copies may be."""
    by_source: dict[int, list[Any]] = {}
    for copy, sources in copies:
        for source in {id(x): x for own in sources for x in _with_twins(tracer, own)}.values():
            for twin in (source, *by_source.setdefault(id(source), [])):
                tracer.twins.setdefault(id(copy), []).append(twin)
                tracer.twins.setdefault(id(twin), []).append(copy)
            by_source[id(source)].append(copy)


def _with_twins(tracer: Tracer, x: Any) -> list[Any]:
    return [] if x is UNUSED else [x, *tracer.twins.get(id(x), ())]


def is_portable(outline: Outline) -> bool:
    """Whether it names no object, and so still holds when the code around it is traced again."""
    if isinstance(outline, Node):
        return all(map(is_portable, outline.children.values()))
    if isinstance(outline, Same):
        x = outline.value
        return x is None or isinstance(x, int | float | str | enum.Enum | Jumps)
    return isinstance(outline, Leaf) and not has_symbols(outline.type.shape)
