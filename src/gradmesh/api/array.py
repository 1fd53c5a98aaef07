"""The array type: a box around an immutable value, or a view of another such box."""

import dis
import gc
import math
import operator
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from gradmesh.api import display
from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import data_of
from gradmesh.api.lengths.integers import settled
from gradmesh.api.lengths.symbolic import Integer, Symbolic
from gradmesh.api.ownership import ONE_HOLDER
from gradmesh.api.scope import Cell, current_scope, demanded, is_eager, keep_derivative, known
from gradmesh.api.views.foreign_code import export_for, swaps
from gradmesh.api.views.steps import Step
from gradmesh.api.views.view import View, is_in_memory
from gradmesh.errors import TraceError
from gradmesh.ir import Constant, DType, NDArray, Shape, Value, Var, current_builder
from gradmesh.ir.builder import escaped_error
from gradmesh.layout import Layout, Mesh
from gradmesh.runtime.memory import copied
from gradmesh.transforms.sharding.traced_layouts import layout_of

# An Array, a NumPy array, a Python number, or nested sequences of numbers.
ArrayLike = Any

if TYPE_CHECKING:
    from gradmesh.api.methods import Methods
else:
    # They are the public functions, which need this class, so `methods.py` adds them to it.
    Methods = object


def _is_formatting(caller: FrameType) -> bool:
    """Whether `float` was called by the `%` of a string, which has no other way to a number."""
    steps = dis.get_instructions(caller.f_code)
    return any(step.offset == caller.f_lasti and step.argrepr in ("%", "%=") for step in steps)


def _as_number(length: Integer) -> int:
    if not isinstance(length, Symbolic):
        return length
    return cast(int, Array(symbolic.value(length), weak=True))


class Elements:
    """What `x.flat` is to the layers below it: indexing it reads and writes an array."""

    base: Array


class Array(Cell, Methods):
    """An array on a mesh. Make one with `asarray`, `relayout` or a creation function."""

    __slots__ = ("__weakref__", "_is_boxed", "_lock", "weak")

    def __init__(self, value: Value, weak: bool = False) -> None:
        self._value = value
        self._scope = current_scope()
        self.weak = weak
        # With no axes, it is one of NumPy's immutable scalars unless it is boxed.
        self._is_boxed = False
        self._order = None

    def _boxed(self) -> Array:
        """Make a new result an array even if it has no axes, as `np.zeros(())` is."""
        self._is_boxed = True
        return self

    @property
    def _is_immutable(self) -> bool:
        value = self._value
        return self.weak or not (value.type.shape or self._is_boxed or type(value) is View)

    def _is_scalar(self) -> bool:
        """Whether it stands for a number, so that `+=` rebinds its name and nothing views it."""
        if self._scope is not None and not self._value.type.shape:
            self._scope.asked_if_scalar.add(id(self))
        return self._is_immutable

    def _as_view(self) -> View:
        value = self._value
        return value if type(value) is View else View(value.type, self, (), True)

    def _viewed(self, step: Step, begins: bool = True) -> Array:
        """The view that a step gives. Writes pass both ways."""
        if self._is_scalar():
            return Array(step.read(self._read()))
        view = self._as_view().followed_by(step, merges=current_builder() is not None)
        if begins:
            view.begin()
        return Array(view)

    def _take_cell(self) -> None:
        """If this eager view is all that is left of its cell, become a cell, which is faster."""
        view = self._value
        if type(view) is not View or type(view.cell) is not Array:
            return
        if sys.getrefcount(view.cell) != ONE_HOLDER:
            return
        is_all = view.type.size == view.cell._value.type.size
        if is_all and current_builder() is None and view.is_writable and view.is_row_major:
            self._value, self._scope, self._is_boxed = view.read(), view.cell._scope, True

    def _detached(self) -> Value:
        """The value, in memory of its own if it would else make the cell's next write copy all."""
        value, view = self._read(), self._value
        if type(view) is not View or type(value) is not Constant or not view.is_writable:
            return value
        if view.type.size < view.cell._value.type.size and is_in_memory(value.layout.mesh):
            return Constant(value.type, value.layout, copied(value.whole()))
        return value

    def _concrete(self, use: str, way_out: str) -> Constant:
        value = self._read()
        if (constant := known(value)) is not None:
            return constant
        if is_eager() and isinstance(value, Var):
            raise escaped_error(value)
        if (constant := settled(value) or demanded(value)) is not None:
            return constant
        raise TraceError(
            f"{use} needs the value of a traced {value.type} array, which exists only when the "
            f"compiled code runs; {way_out}"
        )

    def _number(self, use: str, way_out: str = "return it, or use gm.callback") -> Any:
        if self._value.type.size != 1 and isinstance(self.size, int):
            error = ValueError if use.startswith("a Python") else TypeError
            raise error(f"{use} needs an array of one element, got shape {self.shape}")
        return self._concrete(use, way_out).whole().item()

    @property
    def shape(self) -> Shape:
        """The length of each axis. One that only compiled code knows is a traced integer."""
        shape = self._value.type.shape
        return shape if current_builder() is None else tuple(map(_as_number, shape))

    @shape.setter
    def shape(self, shape: int | Shape) -> None:
        self._become(self.reshape(shape, copy=False))

    def _become(self, view: Array) -> None:
        """Turn into a view of itself. Its other views keep their shapes."""
        if self._is_scalar() or (
            current_builder() is not None and self._scope is not current_scope()
        ):
            raise TraceError(
                "the shape and flags of a number, or of an array from outside a traced function, "
                "loop or branch, cannot be set; write x = x.reshape(shape)"
            )
        if type(self._value) is not View:
            cell = Array(self._value)._boxed()
            cell._scope, cell._order, self._order = self._scope, self._order, None
            # This is rare, so no cell pays for a list of its views.
            for other in gc.get_referrers(self):
                if type(other) is View:
                    other.cell = cell
        self._value = view._value

    @property
    def dtype(self) -> DType:
        return self._value.type.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.type.shape)

    @property
    def size(self) -> int:
        return _as_number(self._value.type.size)

    @property
    def layout(self) -> Layout:
        """How the array is split over its mesh, or while it is traced, how it will be."""
        found = layout_of(data_of(self._read()))
        return found or self._concrete("layout", "see compiled.explain(*args)").layout

    @property
    def device(self) -> Mesh | None:
        """The array's mesh, or `None` where tracing cannot tell."""
        layout = layout_of(data_of(self._read() if type(self._value) is View else self._value))
        return layout.mesh if layout else None

    @property
    def nbytes(self) -> int:
        return _as_number(self._value.type.nbytes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is not True and (special := export_for(self, sys._getframe(1))) is not None:
            return special
        if type(value := self._read()) is not Constant:
            value = self._concrete("NumPy", "use gradmesh's functions, or gm.callback")
            keep_derivative(self._read(), "NumPy")
        whole, own = value.whole(), self._value
        # An export of a few rows must not make the next write copy all the others.
        is_part = type(own) is View and whole.size < own.cell._value.type.size
        if copy is not False and (is_part or not whole.flags.c_contiguous):
            whole = copied(whole)
        view = whole.view()
        view.setflags(write=False)
        return np.array(view, dtype, copy=copy)

    def __copy__(self) -> Array:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy("K")

    def __bool__(self) -> bool:
        way_out = (
            "gm.compile traces it in a function that has source, except in a generator or the "
            "filter of a comprehension; elsewhere use gm.cond, gm.where or gm.while_loop"
        )
        return bool(self._number("a Python if or while", way_out))

    def __int__(self) -> int:
        return int(self._number("int()"))

    def __float__(self) -> float:
        number = float(self._number("float()"))
        try:
            keep_derivative(self._read(), "float(), math or NumPy")
        except TraceError:
            if not _is_formatting(sys._getframe(1)):
                raise
        return number

    def __floor__(self) -> int:
        return math.floor(self._number("math.floor()", "use gm.floor"))  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self._number("math.ceil()", "use gm.ceil"))  # type: ignore[no-any-return]

    def __complex__(self) -> complex:
        keep_derivative(self._read(), "complex() or cmath")
        return complex(self._number("complex()"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"an index needs an integer scalar, got {self._value.type}")
        way_out = "name the parameter in gm.compile(..., static=), or slice a longer array"
        return operator.index(self._number("a shape, step or range", way_out))

    def __format__(self, spec: str) -> str:
        return format(self._number("formatting"), spec) if spec else str(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self._number("round()", "use gm.round"), ndigits)

    def __str__(self) -> str:
        constant = known(self._value)
        return display.as_values(constant) if constant else repr(self)

    def __repr__(self) -> str:
        constant = known(self._value)
        if constant is None:
            return f"Array(traced {self._value.type})"
        return display.as_text(constant)

    def _repr_html_(self) -> str | None:
        constant = known(self._value)
        return display.as_html(constant) if constant else None

    def __len__(self) -> int:
        if not (shape := self._value.type.shape):
            raise TypeError("a 0-dimensional array has no length")
        if len(shape) > 1:
            caller = sys._getframe(1)
            swaps.site = caller.f_code, caller.f_lasti
        return shape[0] if type(shape[0]) is int else operator.index(self.shape[0])

    def tolist(self) -> Any:
        return self._concrete("tolist()", "return it, or use gm.callback").whole().tolist()
