"""Outside code that assumes NumPy's memory, and would get wrong values in silence.

It asks the array nothing by which it could be told apart, so it is known by its frame.
"""

import sys
import threading
import traceback
from types import FrameType
from typing import Any

import numpy as np

from gradmesh.api.ownership import ONE_HOLDER, write_lock
from gradmesh.api.views.view import View, in_its_order, is_in_memory, require_writable
from gradmesh.ir import Constant, NDArray, current_builder

_AS_STRIDED = np.lib.stride_tricks.as_strided.__code__


class _Swaps(threading.local):
    """NumPy's `shuffle` takes `len(x)`, and then runs `x[i], x[j] = x[j], x[i]` in compiled code.

    Rows are views, so the second write would read what the first has written. Python code that does
    this repeats a row, as it does in NumPy; but there, `len` and the write are two instructions.

    Attributes:
        site: The instruction that last took the length of an array with rows.
        displaced: The row that the first write has replaced, its old values, and its new ones' row.
    """

    site: tuple[Any, int] | None = None
    displaced: tuple[Any, Any, Any] | None = None

    def is_under_way(self, caller: FrameType) -> bool:
        site = self.site
        return site is not None and site[1] == caller.f_lasti and site[0] is caller.f_code

    def write(self, row: Any, update: Any) -> None:
        """`row[...] = update`, where the two are views of one array."""
        site, first = self.site, self.displaced
        if first and _are_one(first[0], update) and _are_one(first[2], row):
            update, displaced = first[1], None
        else:
            displaced = row, row.copy(), update
        row[...] = update
        self.site, self.displaced = site, displaced


def _are_one(x: Any, y: Any) -> bool:
    one, other = x._value, y._value
    return one.cell is other.cell and one.steps == other.steps


swaps = _Swaps()


def _is_ndimage(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("scipy.ndimage.")


class _Lent(Constant):
    """Memory to which routines may write, until the array is next used.

    Attributes:
        loans: What each routine was given, and its thread.
    """

    __slots__ = ("loans",)

    def __init__(self, like: Constant, whole: NDArray) -> None:
        super().__init__(like.type, like.layout, whole)
        self.loans: list[tuple[NDArray, int]] = []

    def whole(self) -> NDArray:
        for loan, thread in self.loans:
            frame = None if thread == threading.get_ident() else sys._current_frames().get(thread)
            if frame and any(_is_ndimage(own) for own, _ in traceback.walk_stack(frame)):
                raise ValueError("another thread may still be writing to this array, as output=")
            loan.setflags(write=False)
        self.loans = []
        return super().whole()

    def shards(self) -> Any:
        self.whole()
        return super().shards()


def export_for(x: Any, caller: FrameType) -> NDArray | None:
    """What a caller gets from `np.asarray(x)`, if the usual export would mislead it."""
    if caller.f_code is _AS_STRIDED:
        return _with_its_strides(x._as_view())
    # Given a read-only `output=`, `zoom` writes to a copy.
    is_output = _is_ndimage(caller) and caller.f_locals.get("output") is x
    return _lent(x._as_view()) if is_output else None


def _with_its_strides(view: View) -> NDArray | None:
    """`as_strided` is given steps that come from `x.strides`, where an export is row-major."""
    if view.is_row_major and view.type.size == view.cell._value.type.size:
        return None
    if not (view.runs_on_host and isinstance(view.cell._value, Constant) and view.cell._is_own()):
        raise ValueError("NumPy's as_strided cannot follow this view; pass a copy()")
    part = view.on_host(in_its_order(view.cell))
    part.setflags(write=False)
    return part


def _lent(view: View) -> NDArray:
    """Memory for a view's elements, to which writes pass until the array is next used."""
    require_writable(view)
    with write_lock(cell := view.cell):
        old = cell._read()
        is_eager = current_builder() is None and view.runs_on_host
        if not (is_eager and isinstance(old, Constant) and is_in_memory(old.layout.mesh)):
            raise ValueError(
                "SciPy cannot write to an array that is traced, on XLA or in several processes; "
                "leave out output=, and assign the result"
            )
        # Threads may fill different parts, unless a copy has come to share the memory.
        if not (
            type(old) is _Lent and old.loans and sys.getrefcount(cell._value) == ONE_HOLDER + 1
        ):
            cell._write(old := _Lent(old, in_its_order(cell)))
        old.loans.append((loan := view.on_host(old._whole).view(), threading.get_ident()))
    return loan
