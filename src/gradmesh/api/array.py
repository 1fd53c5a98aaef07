"""The array type: a box around an immutable value. Its methods are the chapters' functions."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np

import gradmesh.api as api
from gradmesh.api import ownership
from gradmesh.api.scope import current_scope, is_eager, keep_derivative, known
from gradmesh.api.sharding import display
from gradmesh.errors import TraceError
from gradmesh.ir import Constant, DType, NDArray, Shape, Value, Var
from gradmesh.ir.builder import escaped_error
from gradmesh.layout import Layout, Mesh
from gradmesh.transforms.foresight import layout_of

# An Array, a NumPy array, a Python number, or nested sequences of numbers.
ArrayLike = Any
Operator = Callable[[Any, ArrayLike], "Array"]
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _method(name: str) -> Callable[..., Array]:
    """A public function as a method. NumPy's functions call these with `out` and `dtype` unset."""

    def method(self: Array, *args: Any, **options: Any) -> Any:
        given = {k: v for k, v in options.items() if v is not None or k not in ("out", "dtype")}
        return getattr(sys.modules["gradmesh"], name)(self, *args, **given)

    method.__doc__ = f"See `gm.{name}`."
    return method


def _binary(name: str, reflected: bool = False) -> Operator:
    def method(self: Array, other: ArrayLike) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        function = getattr(api.standard.elementwise, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _in_place(name: str) -> Operator:
    def method(self: Array, other: ArrayLike) -> Any:
        result = getattr(api.standard.elementwise, name)(self, other)
        # A weak array stands for a Python number, and those are immutable.
        return result if self.weak else api.standard.indexing.overwrite(self, result)

    return method


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    return _binary(name), _binary(name, reflected=True), _in_place(name)


def _is_formatting(caller: FrameType) -> bool:
    """Whether `float` was called by the `%` of a string, which has no other way to a number."""
    steps = dis.get_instructions(caller.f_code)
    return any(step.offset == caller.f_lasti and step.argrepr in ("%", "%=") for step in steps)


class Array:
    """An array on a mesh. Make one with `asarray`, `relayout` or a creation function."""

    __slots__ = ("__weakref__", "_scope", "_value", "weak")

    def __init__(self, value: Value, weak: bool = False) -> None:
        self._value = value
        self._scope = current_scope()
        self.weak = weak

    def _read(self) -> Value:
        scope = current_scope()
        return self._value if scope is None or scope is self._scope else scope.read(self)

    def _write(self, value: Value) -> None:
        scope = current_scope()
        if scope is None or scope is self._scope:
            self._value = value
        else:
            scope.write(self, value)

    def _concrete(self, use: str, way_out: str) -> Constant:
        value = self._read()
        if (constant := known(value)) is not None:
            return constant
        if is_eager() and isinstance(value, Var):
            raise escaped_error(value)
        raise TraceError(
            f"{use} needs the value of a traced {value.type} array, which exists only when the "
            f"compiled code runs; {way_out}"
        )

    def _number(self, use: str, way_out: str = "return it, or use gm.callback") -> Any:
        if self.size != 1:
            error = ValueError if use.startswith("a Python") else TypeError
            raise error(f"{use} needs an array of one element, got shape {self.shape}")
        return self._concrete(use, way_out).whole().item()

    @property
    def shape(self) -> Shape:
        return self._value.type.shape

    @property
    def dtype(self) -> DType:
        return self._value.type.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.type.shape)

    @property
    def size(self) -> int:
        return self._value.type.size

    @property
    def layout(self) -> Layout:
        """How the array is split over its mesh, or while it is traced, how it will be."""
        found = layout_of(self._read())
        return found or self._concrete("layout", "see compiled.explain(*args)").layout

    @property
    def device(self) -> Mesh | None:
        """The array's mesh, or `None` where tracing cannot tell."""
        layout = layout_of(self._value)
        return layout.mesh if layout else None

    @property
    def nbytes(self) -> int:
        return self._value.type.nbytes

    @property
    def real(self) -> Array:
        return api.standard.elementwise.real(self)

    @property
    def imag(self) -> Array:
        return api.standard.elementwise.imag(self)

    @property
    def T(self) -> Array:
        return api.standard.manipulation.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> Array:
        return api.standard.products.matrix_transpose(self)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(
                f"gradmesh has the array API versions {API_VERSIONS}, got {api_version!r}"
            )
        return sys.modules["gradmesh"]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        view = self._concrete("NumPy", "use gradmesh's functions, or gm.callback").whole().view()
        keep_derivative(self._read(), "NumPy")
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return api.standard.exchange.apply_ufunc(ufunc, method, inputs, options)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return api.standard.exchange.to_dlpack(
            self, copy=copy, stream=stream, max_version=max_version, dl_device=dl_device
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return api.standard.exchange.HOST

    def __reduce__(self) -> tuple[Any, ...]:
        return api.standard.creation.rebuilt, (np.asarray(self), self.layout, self.weak)

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def __bool__(self) -> bool:
        return bool(self._number("a Python if or while", "use gm.cond, gm.where or gm.while_loop"))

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

    def __complex__(self) -> complex:
        keep_derivative(self._read(), "complex() or cmath")
        return complex(self._number("complex()"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise TypeError(f"an index needs an integer scalar, got {self._value.type}")
        way_out = "name the parameter in gm.compile(..., static=), or use gm.dynamic_slice"
        return operator.index(self._number("a shape, slice bound or range", way_out))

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
        if not self.ndim:
            raise TypeError("a 0-dimensional array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: ArrayLike) -> bool:
        return bool(api.standard.elementwise.equal(self, value).any())

    def __getitem__(self, key: Any) -> Array:
        return api.standard.indexing.read(self, key)

    def __setitem__(self, key: Any, update: ArrayLike) -> None:
        if sys.getrefcount(self) <= ownership.TEMPORARY and not ownership.is_named_by_caller(self):
            raise TypeError(
                "this writes to a temporary copy, as u[i][j] = v and u.T[i] = v do, and would be "
                "lost; index the array once, as in u[i, j] = v"
            )
        api.standard.indexing.write(self, key, update)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __neg__(self) -> Array:
        return api.standard.elementwise.negative(self)

    def __pos__(self) -> Array:
        return self.copy()

    def __abs__(self) -> Array:
        return api.standard.elementwise.abs(self)

    def __invert__(self) -> Array:
        return api.standard.elementwise.bitwise_invert(self)

    def __matmul__(self, other: ArrayLike) -> Array:
        return api.standard.products.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return api.standard.products.matmul(other, self)

    def __imatmul__(self, other: ArrayLike) -> Array:
        return api.standard.indexing.overwrite(self, self @ other)

    def copy(self) -> Array:
        return Array(self._read(), self.weak)

    def item(self) -> Any:
        return self._number("item()")

    def tolist(self) -> Any:
        return self._concrete("tolist()", "return it, or use gm.callback").whole().tolist()

    def to_device(self, device: Mesh | Layout, /, *, stream: None = None) -> Array:
        """The array replicated over a mesh, unless it is there already; or in a layout."""
        return api.standard.creation.asarray(self, device=device)

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        if order != "C":
            raise ValueError(f"reshape goes in row-major order, got order={order!r}")
        return api.standard.manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return self.T if order is None else api.standard.manipulation.permute_dims(self, order)

    def ravel(self) -> Array:
        return self.reshape(-1)

    flatten = ravel
    astype, squeeze, clip, conj = map(_method, ("astype", "squeeze", "clip", "conj"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, argsort, take = map(_method, ("any", "all", "argsort", "take"))


_OPERANDS = (Array, int, float, complex, np.ndarray, np.generic, list, tuple)
