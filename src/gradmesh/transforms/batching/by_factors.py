"""Giving a batch axis to an operation that has no `vmap` rule of its own, by its factors.

    Sort(x: [5, 7], axis=1)  ->  Sort(x: [B, 5, 7], axis=2)

That is right if the new axis is split like any untouched one, and the others as they were before.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gradmesh.ir import ArrayType, Batched, Factors, Lane, Primitive, bind
from gradmesh.primitives.arrays.movement import spread_over


def batch_by_factors(op: Any, size: int, operands: Sequence[Lane]) -> Batched:
    moved = {
        name: value + 1 if name == "axis" else tuple(axis + 1 for axis in value)
        for name, value in vars(op).items()
        if name in ("axis", "axes")
    }
    shifted: Primitive = dataclasses.replace(op, **moved) if moved else op
    types = [ArrayType(x.value.shape[x.batched :], x.value.dtype) for x in operands]
    try:
        batched = shifted.factors(*(type.with_shape((size, *type.shape)) for type in types))
    except TypeError, ValueError:
        return None
    if _pattern(batched, []) != _pattern(op.factors(*types), [-1]):
        return None
    return bind(shifted, *(spread_over(x, size) for x in operands))


def _pattern(factors: Factors, lead: list[int]) -> list[list[object]]:
    """The factors of each array after `lead`, numbered by first use."""
    numbers: dict[int | None, int] = {None: 0}
    return [
        [(numbers.setdefault(x, len(numbers)), x in factors.shifted) for x in (*lead, *labels)]
        for labels in (*factors.operands, *factors.results)
    ]
