"""Nested tuples, lists, dicts, named tuples, dataclasses and registered classes."""

import builtins
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import optree

__all__ = ["flatten", "leaves", "map", "paths", "register", "unflatten"]

Structure = optree.PyTreeSpec
_NAMESPACE = "gradmesh"
_leaf_types: set[type] = set()
_dataclasses: dict[type, tuple[str, ...]] = {}
_registering = threading.Lock()


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
) -> type:
    """Make a class a container.

    `flatten(obj)` returns `(children, static)`, and `unflatten(static, children)` rebuilds it.
    """
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_NAMESPACE)
    return cls


@dataclasses.dataclass(frozen=True)
class _Fields:
    """The fields that a dataclass has set, and other attributes, which are no part of its tree."""

    names: tuple[str, ...]
    settings: dict[str, Any] = dataclasses.field(compare=False, repr=False)


def _other_attributes(x: Any) -> set[str]:
    """Those of a dataclass that are no fields, such as what `__post_init__` sets."""
    return getattr(x, "__dict__", {}).keys() - _dataclasses[type(x)]


def _is_setting(x: Any, name: str) -> bool:
    """Whether a copy must keep it. A float or array may come from the fields, and so go stale."""
    hides_default = hasattr(type(x), name) and not hasattr(getattr(type(x), name), "__get__")
    return hides_default or isinstance(vars(x)[name], int | str | None)


def _register_dataclass(cls: Any) -> None:
    names = _dataclasses[cls] = tuple(field.name for field in dataclasses.fields(cls))
    usual = _Fields(names, {})

    def take_apart(x: Any) -> tuple[list[Any], _Fields, tuple[str, ...]]:
        own = usual
        if getattr(x, "__dict__", {}).keys() ^ names:
            settings = {n: vars(x)[n] for n in _other_attributes(x) if _is_setting(x, n)}
            own = _Fields(tuple(name for name in names if hasattr(x, name)), settings)
        return [getattr(x, name) for name in own.names], own, own.names

    def rebuild(own: Any, children: Iterable[Any]) -> Any:
        # Leaves may be anything, so the class's own checks must not run.
        instance = object.__new__(cls)
        for name, child in (*zip(own.names, children, strict=True), *own.settings.items()):
            object.__setattr__(instance, name, child)
        return instance

    optree.register_pytree_node(
        cls, take_apart, rebuild, path_entry_type=optree.GetAttrEntry, namespace=_NAMESPACE
    )


def is_more_than_fields(x: Any) -> bool:
    """Whether it is a dataclass that its tree does not describe in full."""
    return type(x) in _dataclasses and bool(_other_attributes(x))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """A tree's leaves, and the structure that `unflatten` needs. `None` holds no leaf."""
    found, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
    if _leaf_types.issuperset(builtins.map(type, found)):
        return found, structure
    with _registering:
        for cls in {type(leaf) for leaf in optree.tree_leaves(tree, namespace=_NAMESPACE)}:
            if dataclasses.is_dataclass(cls):
                _register_dataclass(cls)
            else:
                _leaf_types.add(cls)
    return flatten(tree)


def flatten_ordered(
    tree: Any, is_whole: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Structure, Hashable]:
    """Also the order of each dict's keys, which a structure keeps but does not compare.

    A dataclass that `is_whole` is a leaf.
    """
    nodes: list[Any] = []
    # optree shows every node to its test for leaves, and None means no.
    visit: Any = nodes.append
    found, structure = optree.tree_flatten(tree, visit, namespace=_NAMESPACE)
    if not _leaf_types.issuperset(builtins.map(type, found)):
        flatten(tree)
        return flatten_ordered(tree, is_whole)
    has_dataclass = _dataclasses and not _dataclasses.keys().isdisjoint(builtins.map(type, nodes))
    if has_dataclass and is_whole and any(builtins.map(is_whole, nodes)):
        found, structure = optree.tree_flatten(tree, is_whole, namespace=_NAMESPACE)
    return found, structure, tuple([tuple(x) for x in nodes if isinstance(x, dict) and x])


def is_container(x: Any) -> bool:
    return dataclasses.is_dataclass(x) or not optree.tree_is_leaf(x, namespace=_NAMESPACE)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of this structure with these leaves."""
    return structure.unflatten(leaves)


def leaves(tree: Any) -> list[Any]:
    """The leaves, with a dict's in the order of its sorted keys."""
    return flatten(tree)[0]


def nodes_of_type(tree: Any, cls: type) -> list[Any]:
    """The outermost containers of one class."""
    found = optree.tree_leaves(tree, lambda node: isinstance(node, cls), namespace=_NAMESPACE)
    return [node for node in found if isinstance(node, cls)]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to each leaf, and to the matching leaves of the other trees."""
    found, structure = flatten(tree)
    rows = zip(found, *(structure.flatten_up_to(other) for other in others), strict=True)
    return structure.unflatten([function(*row) for row in rows])


def paths(structure: Structure, root: str) -> list[str]:
    """Each leaf as code that reaches it from `root`, such as `state[0]['w']`."""
    return [accessor.codify(root) for accessor in structure.accessors()]


def spread(prefix: Any, structure: Structure, what: str) -> Sequence[Any]:
    """One entry of `prefix` for each leaf: an entry, `None` included, covers a whole subtree."""
    flatten(prefix)
    entries, outline = optree.tree_flatten(prefix, none_is_leaf=True, namespace=_NAMESPACE)
    whole = structure.unflatten(range(structure.num_leaves))
    try:
        # A list of entries may stand for a tuple of arguments or results, and the reverse.
        is_row = type(whole) in (list, tuple) and type(prefix) in (list, tuple)
        subtrees = outline.flatten_up_to(type(prefix)(whole) if is_row else whole)
    except ValueError as error:
        raise ValueError(f"{what} must match the structure {structure}: {error}") from None
    return [entry for entry, part in zip(entries, subtrees, strict=True) for _ in leaves(part)]
