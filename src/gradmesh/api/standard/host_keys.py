"""Eager indexing by integers and slices, which NumPy does itself on an array with no mesh.

These shortcuts give what `indexing` would, in a microsecond or two.
"""

from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard.index_keys import entries_of, pick
from gradmesh.api.views.steps import Step
from gradmesh.api.views.view import View
from gradmesh.ir import ArrayType, Constant, NDArray, Shape, current_builder

# Views of views pile up this many steps before they are merged, which takes longer than one.
MOST_UNMERGED_STEPS = 4
_BOUNDS = frozenset([int, type(None), np.int64])
_OTHERS = frozenset([*_BOUNDS, type(...)])


def is_plain(key: Any) -> bool:
    """Whether a key is made of fixed integers, slices of them, `...` and `None`."""
    if type(key) is int:
        return True
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if not {type(entry.start), type(entry.stop), type(entry.step)} <= _BOUNDS:
                return False
        elif type(entry) not in _OTHERS:
            return False
    return True


def has_ellipsis(key: Any) -> bool:
    return key is ... or (type(key) is tuple and any(entry is ... for entry in key))


class Key(Step):
    """A plain key that is not yet worked out."""

    __slots__ = ("key", "source")

    def __init__(self, key: Any, source: Shape) -> None:
        self.key = key
        self.source = source

    def plain(self) -> Step:
        return pick(entries_of(self.key, self.source))

    def on_host(self, x: NDArray) -> NDArray:
        part: NDArray = x[self.key]
        return part


def read_on_host(x: Array, key: Any) -> Array | None:
    """`x[key]` for a plain key, or None where the general way is needed."""
    own = x._value
    if current_builder() is not None or x.weak or not own.type.shape:
        return None
    cell, steps = (own.cell, own.steps) if type(own) is View else (x, ())
    source = cell._value
    if type(source) is not Constant or source.layout.mesh.dims or len(steps) >= MOST_UNMERGED_STEPS:
        return None
    whole = source.whole()
    if type(own) is View:
        if not own.runs_on_host or not whole.flags.c_contiguous:
            return None
        whole = own.on_host(whole)
    try:
        part = whole[key]
    except IndexError:
        return None
    if type(part) is not np.ndarray:
        return Array(Constant(ArrayType((), part.dtype), source.layout, np.asarray(part)))
    step = Key(key, whole.shape)
    return Array(View(ArrayType(part.shape, part.dtype), cell, (*steps, step), True))


def is_read_by(view: View, x: Array, key: Any) -> bool:
    """Whether `view` is what `read_on_host(x, key)` gave."""
    own, last = x._value, view.steps[-1] if view.steps else None
    if type(last) is not Key or last.key != key:
        return False
    return view.steps[:-1] == (own.steps if type(own) is View else ())
