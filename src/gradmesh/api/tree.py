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


def _register_dataclass(cls: Any) -> None:
    names = tuple(field.name for field in dataclasses.fields(cls))

    def rebuild(_: object, children: Iterable[Any]) -> Any:
        # Leaves may be anything, so the class's own checks must not run.
        instance = object.__new__(cls)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(instance, name, child)
        return instance

    optree.register_pytree_node(
        cls,
        lambda instance: ([getattr(instance, name) for name in names], None, names),
        rebuild,
        path_entry_type=optree.GetAttrEntry,
        namespace=_NAMESPACE,
    )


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


def flatten_ordered(tree: Any) -> tuple[list[Any], Structure, Hashable]:
    """Also the order of each dict's keys, which a structure keeps but does not compare."""
    nodes: list[Any] = []
    # optree shows every node to its test for leaves, and None means no.
    visit: Any = nodes.append
    found, structure = optree.tree_flatten(tree, visit, namespace=_NAMESPACE)
    if not _leaf_types.issuperset(builtins.map(type, found)):
        flatten(tree)
        return flatten_ordered(tree)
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
