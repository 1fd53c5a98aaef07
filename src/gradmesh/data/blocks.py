"""Runs of consecutive elements. Held by column, they move without Python work for each row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.dtypes import unmasked
from gradmesh.ir import NDArray

Positions = range | NDArray
_NUMBERS = (int, float, complex)
_TEXT = (str, bytes)


class Columns:
    """Elements as a tree of arrays, whose first axis counts them."""

    __slots__ = ("leaves", "structure")

    def __init__(self, leaves: Sequence[NDArray], structure: tree.Structure) -> None:
        self.leaves = leaves
        self.structure = structure

    @staticmethod
    def of(arrays: Any) -> Columns:
        return Columns(*tree.flatten(arrays))

    def __len__(self) -> int:
        return len(self.leaves[0])

    def __getitem__(self, rows: slice) -> Columns:
        return Columns([leaf[rows] for leaf in self.leaves], self.structure)

    def __iter__(self) -> Any:
        return map(self.structure.unflatten, zip(*self.leaves, strict=True))

    def copied(self, rows: Positions) -> Columns:
        if isinstance(rows, range):
            leaves = [np.array(leaf[rows.start : rows.stop], order="C") for leaf in self.leaves]
        else:
            # `take` is faster than indexing, but first copies all of a strided array.
            leaves = [x.take(rows, 0) if x.flags.c_contiguous else x[rows] for x in self.leaves]
        return Columns(leaves, self.structure)


Block = Columns | list[Any]


def as_indices(positions: Positions) -> NDArray:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def joined(blocks: Sequence[Block]) -> Block:
    """The elements of one or more blocks, in order."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, Columns):
        columns = zip(*(block.leaves for block in blocks), strict=True)  # type: ignore[union-attr]
        return Columns([np.concatenate(parts) for parts in columns], first.structure)
    return [element for block in blocks for element in block]


def picked(block: Block, rows: NDArray) -> Block:
    return block.copied(rows) if isinstance(block, Columns) else [block[row] for row in rows]


def objects(values: Sequence[Any]) -> NDArray:
    """A vector of exactly these objects. NumPy's own strings would lose trailing zero bytes."""
    return np.fromiter(values, object, len(values))


def stacked(block: Block) -> Any:
    """One batch: the elements' tree, with a new first axis on each leaf."""
    if not isinstance(block, Columns):
        return stack_rows(block, "row", stack_leaves)
    leaves = block.leaves
    if any(leaf.dtype.hasobject for leaf in leaves) and len(block):
        fields = zip(leaves, tree.paths(block.structure, "row"), strict=True)
        leaves = [
            leaf if leaf.dtype != object or _is_text(leaf) else stack_leaves(list(leaf), field)
            for leaf, field in fields
        ]
    return block.structure.unflatten(leaves)


def _is_text(leaf: NDArray) -> bool:
    return set(map(type, leaf.tolist())) == {str}


def _is_array_list(value: Any) -> bool:
    """Whether a list spells an array, as a list of token ids does, and is no container."""
    if type(value) is not list:
        return False
    kinds = set(map(type, value))
    if kinds == {list}:
        return all(map(_is_array_list, value))
    numbers = (*_NUMBERS, np.number, np.bool_)
    return any(all(issubclass(kind, group) for kind in kinds) for group in (numbers, _TEXT))


def as_arrays(element: Any, field: str) -> Any:
    """A tree with a private NumPy array for each leaf, and for each list of numbers or text."""
    if isinstance(element, Mapping):
        return {key: as_arrays(value, f"{field}[{key!r}]") for key, value in element.items()}
    if type(element) in (list, tuple) and not _is_array_list(element):
        return type(element)(as_arrays(x, f"{field}[{i}]") for i, x in enumerate(element))
    if isinstance(element, list) and element:
        return stack_leaves(element, field)
    if isinstance(element, list | np.ndarray):
        return _private(element)
    return tree.map(_private, element)


def _private(leaf: Any) -> NDArray:
    # A mapped file may be larger than memory.
    return leaf if isinstance(leaf, np.memmap) else unmasked(leaf).copy()


def detached(element: Any) -> Any:
    """The element with its own arrays and containers, since a source may fill them again."""
    if isinstance(element, _NUMBERS + _TEXT):
        return element
    if isinstance(element, np.ndarray):
        return element.copy()
    if type(element) is dict:
        return {key: detached(value) for key, value in element.items()}
    if type(element) in (list, tuple):
        return type(element)(map(detached, element))
    return tree.map(_detached_leaf, element)


def _detached_leaf(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.generic)
    return np.asarray(leaf).copy() if is_array else leaf


def stack_rows(rows: Sequence[Any], field: str, leaf: Callable[[Sequence[Any], str], Any]) -> Any:
    """The tree of the rows, with `leaf(values, field)` for each of its fields."""
    first = rows[0]
    if isinstance(first, (np.ndarray, np.generic, *_NUMBERS, *_TEXT)) or _is_array_list(first):
        return leaf(rows, field)
    if isinstance(first, Mapping):
        for row in rows:
            if not isinstance(row, Mapping) or row.keys() != first.keys():
                raise _unlike(field, first, row)
        return {
            key: stack_rows([row[key] for row in rows], f"{field}[{key!r}]", leaf) for key in first
        }
    if type(first) in (list, tuple):
        for row in rows:
            if not isinstance(row, list | tuple) or len(row) != len(first):
                raise _unlike(field, first, row)
        parts = enumerate(zip(*rows, strict=True))
        return type(first)(stack_rows(part, f"{field}[{i}]", leaf) for i, part in parts)
    structure = tree.flatten(first)[1]
    if structure.is_leaf() or (first is None and any(row is not None for row in rows)):
        return leaf(rows, field)
    for row in rows:
        if type(row) is not type(first):
            raise _unlike(field, first, row)
    columns = zip(*map(structure.flatten_up_to, rows), strict=True)
    return structure.unflatten(map(leaf, columns, tree.paths(structure, field)))


def _unlike(field: str, first: Any, other: Any) -> ValueError:
    def outline(row: Any) -> str:
        if isinstance(row, Mapping):
            return f"the keys {list(row)}"
        kind = type(row).__name__
        return f"a {kind} of {len(row)}" if isinstance(row, list | tuple) else f"a {kind}"

    return ValueError(
        f"batch needs rows of one structure, but {field} has {outline(first)} in one and "
        f"{outline(other)} in another; make them alike with map() before batch()"
    )


def unequal_shapes(field: str, first: Any, other: Any) -> ValueError:
    return ValueError(
        f"batch needs rows of one shape, but {field} has the shapes {first} and {other}; "
        "pass batch(n, pad=0), or crop it with map()"
    )


def stack_leaves(values: Sequence[Any], field: str) -> NDArray:
    kinds = set(map(type, values))
    if all(kind is type(None) or issubclass(kind, _TEXT) for kind in kinds):
        return objects(values)
    if kinds == {list} and all(map(_is_array_list, values)):
        # An empty list says nothing about the dtype, but its length must still agree.
        values = [stack_leaves(row, field) if row else np.empty(0) for row in values]
    elif not all(issubclass(kind, (np.ndarray, np.generic, *_NUMBERS)) for kind in kinds):
        if type(None) in kinds or any(issubclass(kind, _TEXT) for kind in kinds):
            raise ValueError(
                f"batch needs values of one kind, but {field} mixes "
                f"{' and '.join(sorted(kind.__name__ for kind in kinds))}; replace some with "
                "map(), or drop them with filter()"
            )
        values = list(map(unmasked, values))
    try:
        return np.array(values)
    except ValueError:
        shapes = list(dict.fromkeys(map(np.shape, values)))
        if len(shapes) > 1:
            raise unequal_shapes(field, *shapes[:2]) from None
        raise
