"""What a view holds in place of a value.

Values are immutable, so a view keeps none: it follows its steps from the cell's present value. A
write makes the cell's next value, and the compiler, derivatives and partitioning never see a view.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, getweakrefcount

import numpy as np

from gradmesh.api.ownership import is_private, write_lock
from gradmesh.api.views.steps import Order, Regroup, Step, Strides, dense, merged, row_major
from gradmesh.backends.plan_cache import Cache
from gradmesh.ir import ArrayType, Builder, Constant, NDArray, Value, building, current_builder
from gradmesh.layout import Layout, Mesh
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.transforms.sharding.traced_layouts import layout_of


class Cell(Protocol):
    """The array that holds the elements."""

    _value: Value
    _scope: Any
    _order: Order | None

    def _is_own(self) -> bool: ...
    def _read(self) -> Value: ...
    def _write(self, value: Value) -> None: ...


# Eager views of views pile up this many steps before they are merged, which takes a while.
MOST_UNMERGED_STEPS = 4
# What eager views have read, where reading again would copy or communicate. An entry goes with
# the cell's value or with the view, so it never keeps old memory.
_results: WeakKeyDictionary[Value, WeakKeyDictionary[View, Value]] = WeakKeyDictionary()


class _Planned(NamedTuple):
    layout: Layout
    mesh: Mesh


# The layout of a view does not depend on where it starts, so a loop over rows plans once.
_planned: Cache[Hashable, _Planned] = Cache(limit=1024)


class View(Value):
    """Part of a cell.

    Attributes:
        cell_strides: The strides of the caller's view, for which a traced cell stands.
        runs_on_host: Whether NumPy can follow all the steps.
    """

    __slots__ = (
        "__weakref__",
        "_layouts",
        "_traced",
        "cell",
        "cell_strides",
        "runs_on_host",
        "steps",
    )

    def __init__(
        self,
        type: ArrayType,
        cell: Cell,
        steps: tuple[Step, ...],
        runs_on_host: bool,
        cell_strides: Strides | None = None,
    ) -> None:
        self.type = type
        self.cell = cell
        self.steps = steps
        self.runs_on_host = runs_on_host
        self.cell_strides = cell_strides
        # The builder in which it was made, and the cell's value and its own when last read there.
        self._traced: tuple[Builder, Value, Value] | None = None
        # The cell's layout and its own, when it was last read.
        self._layouts: tuple[Layout, Layout] | None = None

    @property
    def is_writable(self) -> bool:
        return all(step.is_writable for step in self.steps)

    @property
    def strides(self) -> Strides:
        strides = self.cell_strides or dense(self.cell._value.shape, self.cell._order)
        for step in self.steps:
            strides = step.plain().strides(strides)
        return strides

    @property
    def is_row_major(self) -> bool:
        """Whether NumPy would call it C-contiguous."""
        if self.cell_strides is None and self.cell._order is None:
            count = len(self.steps)
            while count and self.steps[count - 1].keeps_row_major:
                count -= 1
            if not count or self._is_row_major_on_host(self.steps[:count]):
                return True
        pairs = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(own == usual for length, own, usual in pairs if length != 1)

    def _is_row_major_on_host(self, steps: tuple[Step, ...]) -> bool:
        """NumPy finds that in a tenth of the time, if the cell's memory is row-major too."""
        source = self.cell._value
        part = source._whole if type(source) is Constant else None
        if type(part) is not np.ndarray or not part.flags.c_contiguous:
            return False
        for step in steps:
            if not step.runs_on_host:
                return False
            part = step.on_host(part)
        return bool(part.flags.c_contiguous)

    @property
    def may_be_permuted(self) -> bool:
        for step in self.steps:
            if step.may_permute:
                return True
        return self.cell._order is not None or self.cell_strides is not None

    def followed_by(self, step: Step, merges: bool = True) -> View:
        steps, on_host = (*self.steps, step), self.runs_on_host and step.runs_on_host
        if self.steps and (merges or len(steps) > MOST_UNMERGED_STEPS):
            steps = merged(steps)
        return View(step.infer(self.type), self.cell, steps, on_host, self.cell_strides)

    def on_host(self, whole: NDArray) -> NDArray:
        for step in self.steps:
            whole = step.on_host(whole)
        return whole

    def _replayed(self, source: Value) -> Value:
        for step in merged(self.steps):
            source = step.read(source)
        return source

    def _layout(self, source: Constant) -> Layout:
        if self._layouts is None or self._layouts[0] is not source.layout:
            # Equal layouts may differ in their timeouts.
            key = (source.type, source.layout.key, self.type, *[own.outline for own in self.steps])
            found = _planned.get(key) or _planned.put(key, _plan(self.steps, source))
            self._layouts = source.layout, found.layout
        return self._layouts[1]

    def begin(self) -> None:
        """Read it where it is made, if that may communicate: a loop then does not do so each trip,
        and one process of a job can print it."""
        source, builder = self.cell._read(), current_builder()
        if builder is not None:
            self._traced = builder, source, self.read()
        elif not isinstance(source, Constant) or not source.layout.mesh.is_local:
            self.read()

    def read(self) -> Value:
        source, builder = self.cell._read(), current_builder()
        if builder is None and self.runs_on_host and type(source) is Constant:
            layout = source.layout
            if is_in_memory(layout.mesh) and (
                Regroup not in map(type, self.steps) or has_its_order(self.cell)
            ):
                layout = self._layout(source) if layout.mesh.dims else layout
                return Constant(self.type, layout, self.on_host(source.whole()))
        if self._traced and self._traced[1] is source and _is_within(builder, self._traced[0]):
            return self._traced[2]
        if type(source) is Constant and (found := _results.get(source, _NONE).get(self)):
            return found
        value = self._replayed(source)
        if builder is None:
            self.remember(value)
        elif self._traced and self._traced[0] is builder:
            self._traced = builder, source, value
        return value

    def remember(self, value: Value) -> None:
        """Keep what it holds until the cell's next write."""
        source = self.cell._value
        if isinstance(source, Constant) and isinstance(value, Constant) and value is not source:
            _results.setdefault(source, WeakKeyDictionary())[self] = value

    def write(self, part: Value) -> None:
        require_writable(self)
        with write_lock(self.cell):
            self._write(part)

    def _write(self, part: Value) -> None:
        in_place = self.runs_on_host and can_write_in_place(self.cell)
        is_small = in_place and self.type.size < self.cell._value.type.size
        if is_small and write_in_place(self.cell, self.steps, part):
            return
        old, steps = self.cell._read(), merged(self.steps)

        def before(count: int) -> Value:
            return functools.reduce(lambda x, step: step.read(x), steps[:count], old)

        for count, step in reversed(list(enumerate(steps))):
            part = step.write(functools.partial(before, count), part)
        self.cell._write(LayoutLike(optional=True)(part, old))


_NONE: WeakKeyDictionary[View, Value] = WeakKeyDictionary()


def is_in_memory(mesh: Mesh) -> bool:
    """Whether this process holds each array of a mesh whole, so that NumPy can index it."""
    return not mesh.dims or (mesh.is_local and mesh.backend == "native")


def has_its_order(cell: Any) -> bool:
    """Whether an eager cell's memory lies as NumPy's would, so that reshapes of it are views."""
    whole = cell._value.whole()
    return bool((whole if cell._order is None else whole.transpose(cell._order)).flags.c_contiguous)


def in_its_order(cell: Any) -> NDArray:
    """A copy of such memory that does lie so."""
    old = cell._value.whole()
    strides = [int(step) * old.itemsize for step in dense(old.shape, cell._order)]
    new: NDArray = np.ndarray(old.shape, old.dtype, strides=strides)
    new[...] = old
    return new


def _plan(steps: tuple[Step, ...], source: Constant) -> _Planned:
    with building(builder := Builder()):
        part: Value = builder.input(source.type, like=source.layout)
        for step in merged(steps):
            part = step.at_origin().read(part)
        own = layout_of(part)
    assert own is not None
    return _Planned(own, source.layout.mesh)


def _is_within(builder: Builder | None, outer: Builder) -> bool:
    while builder is not None and builder is not outer:
        builder = builder.parent
    return builder is outer


def require_writable(view: View) -> None:
    if not view.is_writable:
        raise ValueError(
            "assignment destination is read-only: it is a broadcast, a diagonal or a sliding "
            "window, or its flags say so; write to a copy()"
        )


def forget_reads(cell: Cell) -> None:
    """Before a write, so that what views have read does not hold on to the cell's memory."""
    if type(cell._value) is Constant:
        _results.pop(cell._value, None)


def can_write_in_place(cell: Cell) -> bool:
    """Whether the write is eager, and nothing else can see the cell's memory."""
    if current_builder() is not None or not cell._is_own():
        return False
    if getweakrefcount(cell._value):
        forget_reads(cell)
    return is_private(cell, 0, True)


def write_in_place(cell: Cell, steps: tuple[Step, ...], part: Value) -> bool:
    """Write at the cost of what changes, if both arrays are in this process's memory."""
    old = cell._value
    if not isinstance(old, Constant) or not isinstance(part, Constant):
        return False
    mesh, other = old.layout.mesh, part.layout.mesh
    if not is_in_memory(mesh) or (other.dims and other != mesh):
        return False
    is_misplaced = Regroup in map(type, steps) and not has_its_order(cell)
    place = whole = in_its_order(cell) if is_misplaced else old.whole()
    for step in steps:
        place = step.on_host(place)
    new = part.whole()
    # NumPy misses an overlap of vectors whose strides differ.
    place[...] = new.copy() if np.may_share_memory(place, new) else new
    cell._value = Constant(old.type, old.layout, whole)
    return True
