"""A tree's containers and plain values as JSON. Reading one never imports or runs anything."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optree

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.sharding.sparse import SparseArray
from gradmesh.storage.errors import Unlike

ARRAYS = (Array, np.ndarray, np.generic)


class _UnreadSparse:
    """A sparse matrix's stored arrays, which become the matrix once they have been read."""

    def __init__(self, like: SparseArray, arrays: list[Any]) -> None:
        self.like, self.arrays = like, arrays

    @staticmethod
    def rebuilt(like: SparseArray, arrays: Any) -> Any:
        is_read = all(isinstance(x, ARRAYS) for x in arrays)
        return like._restored(*arrays) if is_read else _UnreadSparse(like, list(arrays))


tree.register(_UnreadSparse, lambda x: (x.arrays, x.like), _UnreadSparse.rebuilt)


def entries_of(node: Any) -> tuple[str, list[tuple[Any, Any]]] | None:
    """A container's kind and its (key, child) pairs."""
    if isinstance(node, dict):
        return "dict", list(node.items())
    if isinstance(node, SparseArray):
        return "list", list(enumerate(node._stored()))
    if optree.is_namedtuple(node):
        return "named", list(node._asdict().items())
    if isinstance(node, list | tuple):
        return "list" if isinstance(node, list) else "tuple", list(enumerate(node))
    if node is None or (structure := tree.flatten(node)[1]).is_leaf():
        return None
    children = structure.one_level().flatten_up_to(node)  # type: ignore[union-attr]
    return "dict" if dataclasses.is_dataclass(node) else "list", list(
        zip(structure.entries(), children, strict=True)
    )


def named_leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its keys joined by dots, as in `layers.0.weight`."""
    if (found := entries_of(node)) is None:
        yield name, node
        return
    for key, child in found[1]:
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def encode(node: Any, place: Callable[[Any, str], int], path: str = "tree") -> Any:
    """`place` takes each array and its path, and gives its number."""
    if isinstance(node, ARRAYS):
        return {"array": place(node, path)}
    if node is None or type(node) in (bool, int, str):
        return node
    if type(node) is float:
        return node if math.isfinite(node) else {"float": repr(node)}
    if (found := entries_of(node)) is None:
        raise TypeError(
            f"save needs arrays and JSON values, but {path} is a {type(node).__name__}; convert "
            "it, or make its class a container with gm.tree.register"
        )
    kind, entries = found
    children = [encode(child, place, f"{path}[{key!r}]") for key, child in entries]
    if kind in ("list", "tuple"):
        return {kind: children}
    keys = [encode(key, _refuse_key, f"a key of {path}") for key, _ in entries]
    return {kind: [list(pair) for pair in zip(keys, children, strict=True)]}


def _refuse_key(key: Any, path: str) -> int:
    raise TypeError(f"save needs JSON values or tuples as keys, but {path} is {key!r}")


def decode(outline: Any, array: Callable[[int], Any]) -> Any:
    """The tree. Named tuples get a class of their own, and dataclasses become dicts."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind in ("array", "float"):
        return array(content) if kind == "array" else float(content)
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](decode(x, array) for x in content)
    entries = {decode(key, array): decode(child, array) for key, child in content}
    if kind == "dict":
        return entries
    return collections.namedtuple("Saved", list(entries), rename=True)(*entries.values())


def shaped_like(
    saved: Any, like: Any, leaf: Callable[[Any, Any, str], Any], path: str = "tree"
) -> Any:
    """A saved tree in the containers of `like`. `leaf` joins what `like` has no container for."""
    if (found := entries_of(like)) is None:
        return leaf(saved, like, path)
    wanted, have = found[1], dict((entries_of(saved) or ("", []))[1])
    if not isinstance(saved, dict | list | tuple) or set(have) != {key for key, _ in wanted}:
        raise Unlike(
            f"load needs like= to match the checkpoint, but {path} has the entries "
            f"{[key for key, _ in wanted]} there, and {list(have) or type(saved).__name__} in the "
            "checkpoint"
        )
    children = {key: shaped_like(have[key], own, leaf, f"{path}[{key!r}]") for key, own in wanted}
    if type(like) is dict:
        return children
    if isinstance(like, SparseArray):
        return _UnreadSparse(like, list(children.values()))
    level = tree.flatten(like)[1].one_level()
    assert level is not None
    keys = list(children) if isinstance(like, tuple) else level.entries()
    return level.unflatten([children[key] for key in keys])
