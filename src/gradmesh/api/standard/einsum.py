"""Einstein's summation notation."""

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import promoted
from gradmesh.api.standard.products import contract
from gradmesh.ir import Value
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import Iota, broadcast_to, reshape, transpose
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.precision import working

__all__ = ["einsum"]


class _Term(NamedTuple):
    """Letters are labelled by their codes, and the axes of `...` by negative numbers."""

    value: Value
    labels: list[int]

    def keeping(self, needed: set[int]) -> _Term:
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(reduce("add", self.value, summed), [x for x in self.labels if x in needed])


def _labels(text: str, ndim: int) -> list[int]:
    before, dots, after = text.partition("...")
    extra = ndim - len(before) - len(after)
    if not set(before + after) <= set(string.ascii_letters) or extra < 0 or (extra and not dots):
        raise ValueError(f"einsum needs a letter for each of {ndim} axes, or '...', got {text!r}")
    return [*map(ord, before), *range(-extra, 0), *map(ord, after)]


def _without_repeats(term: _Term) -> _Term:
    value, labels = term
    if len(set(labels)) == len(labels):
        return term
    for label, count in Counter(labels).items():
        if count > 1:
            order = sorted(range(len(labels)), key=lambda axis: labels[axis] != label)
            value = transpose(value, order)
            if len(set(value.shape[:count])) > 1:
                raise ValueError(
                    f"einsum needs one length for {chr(label)!r}, got {term.value.shape}"
                )
            value = Gather(0)(value, *[Iota(value.shape[0])()] * count)
            labels = [label, *(other for other in labels if other != label)]
    return _Term(value, labels)


def _broadcast(terms: Sequence[_Term]) -> list[_Term]:
    """The terms without the axes of length 1 that another term has at full length."""
    lengths: dict[int, int] = {}
    for value, labels in terms:
        for label, length in zip(labels, value.shape, strict=True):
            if lengths.setdefault(label, length) == length:
                continue
            try:
                (lengths[label],) = broadcast_shapes((lengths[label],), (length,))
            except ValueError:
                name = repr(chr(label)) if label > 0 else "'...'"
                raise ValueError(
                    f"einsum needs one length for {name}, got {lengths[label]} and {length}"
                ) from None

    def narrowed(value: Value, labels: list[int]) -> _Term:
        kept = {x: n for x, n in zip(labels, value.shape, strict=True) if n != 1 or lengths[x] == 1}
        value = reshape(value, tuple(kept.values()))
        return _Term(broadcast_to(value, tuple(lengths[x] for x in kept)), list(kept))

    return [narrowed(*term) for term in terms]


def _pairs(terms: Sequence[_Term], result: Sequence[int]) -> list[Any]:
    """The order in which to multiply, by NumPy's greedy search."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    numbers = {label: n for n, label in enumerate({x: 0 for term in terms for x in term.labels})}
    arguments: list[Any] = []
    for value, labels in terms:
        room = tuple(map(capacity, value.shape))
        arguments += [np.broadcast_to(0.0, room), [numbers[label] for label in labels]]
    path = np.einsum_path(*arguments, [numbers[x] for x in result], optimize=("greedy", 2**62))[0][
        1:
    ]
    return path if all(len(step) == 2 for step in path) else [(0, 1)] * (len(terms) - 1)


def einsum(subscripts: str, /, *operands: ArrayLike, optimize: Any = True) -> Array:
    """Products summed over the letters that the result lacks, as `np.einsum` defines them.

    The order of the products is always optimised.
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum needs a string such as 'ij,jk->ik' first, got {subscripts!r}")
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(operands):
        raise ValueError(f"einsum got {len(operands)} arrays for {subscripts!r}")
    values = promoted(*operands)
    dtype = values[0].dtype
    terms = [
        _Term(convert(x, working(dtype)), _labels(t, x.ndim))
        for x, t in zip(values, texts, strict=True)
    ]
    counts = Counter(label for term in terms for label in term.labels)
    result = sorted(label for label, count in counts.items() if label < 0 or count == 1)
    if arrow:
        spread = sum(label < 0 for label in counts)
        result = _labels(wanted, len(wanted.replace("...", "")) + spread)
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ValueError(
            f"einsum needs distinct letters of its inputs after '->', got {subscripts!r}"
        )
    terms = _broadcast(list(map(_without_repeats, terms)))
    for pair in _pairs(terms, result):
        y, x = (terms.pop(position) for position in sorted(pair, reverse=True))
        needed = {*result, *(label for term in terms for label in term.labels)}
        x, y = x.keeping(needed | set(y.labels)), y.keeping(needed | set(x.labels))
        labels = (
            [label for label in dict.fromkeys(x.labels + y.labels) if label in needed]
            if terms
            else result
        )
        terms.append(_Term(contract(*x, *y, labels), labels))
    value, labels = terms[0].keeping(set(result))
    return Array(convert(transpose(value, list(map(labels.index, result))), dtype))
