"""The operators and methods of `Array`, which are the public functions under other names."""

# mypy: disable-error-code="no-any-return"

import importlib
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import SUPPORTED, Unsupported, as_dtype
from gradmesh.api.numpy import (
    bits,
    diagonals,
    numbers,
    orders,
    products as numpy_products,
    reductions,
    scalar_types,
    selection,
    shapes,
    sorting,
    universal,
)
from gradmesh.api.numpy.attributes import Flags, Flat
from gradmesh.api.numpy.outputs import require_cast
from gradmesh.api.numpy.ufuncs import array_ufunc
from gradmesh.api.operands import as_shape
from gradmesh.api.scope import keep_derivative
from gradmesh.api.standard import (
    creation,
    dlpack,
    elementwise,
    host_arithmetic,
    indexing,
    manipulation,
    products,
)
from gradmesh.api.standard.datatypes import API_VERSIONS
from gradmesh.api.standard.result_order import like_operands, order_of
from gradmesh.api.views.view import View
from gradmesh.layout import Layout, Mesh

Function = Callable[..., Array]
Operator = Callable[[Any, ArrayLike], Array]


_OPERANDS = (Array, int, float, complex, np.ndarray, np.generic, list, tuple, range, Flat)


def _in_place(function: Function) -> Callable[..., None]:
    def method(self: Array, *args: Any, **options: Any) -> None:
        self[...] = function(self, *args, **options)

    method.__doc__ = f"As `gm.{function.__name__}`, but in place."
    return method


def _on_host(name: str) -> Callable[..., Any]:
    def method(self: Array, *args: Any, **options: Any) -> Any:
        return getattr(np.asarray(self), name)(*args, **options)

    method.__doc__ = "As NumPy's, on the whole array."
    return method


def _of_number(name: str) -> Callable[..., Any]:
    def method(self: Array) -> Any:
        keep_derivative(self._read(), f"{name}()")
        return getattr(self._number(f"{name}()"), name)()

    method.__doc__ = "As that of a Python number."
    return method


def _equality(function: Function, otherwise: bool) -> Operator:
    compare = _binary(function)

    def method(self: Array, other: ArrayLike) -> Any:
        if other is None and self.ndim:
            return creation.full_like(self, otherwise, bool)
        return compare(self, other)

    return method


def _or_repetition(multiply: Operator) -> Operator:
    def method(self: Array, other: ArrayLike) -> Any:
        is_count = type(other) in (list, tuple) and self.dtype.kind in "iu" and self._is_scalar()
        return NotImplemented if is_count else multiply(self, other)

    return method


def _binary(function: Function, reflected: bool = False) -> Operator:
    is_elementwise = function is not products.matmul

    def method(self: Array, other: ArrayLike) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        result = function(other, self) if reflected else function(self, other)
        return like_operands(result, self, other) if is_elementwise else result

    return method


def _operators(function: Function) -> tuple[Operator, Operator, Operator]:
    def in_place(self: Array, other: ArrayLike) -> Array:
        result = function(self, other)
        return result if self._is_scalar() else indexing.overwrite(self, result)

    return _binary(function), _binary(function, reflected=True), in_place


def _arithmetic(function: Function, ufunc: np.ufunc) -> tuple[Operator, Operator, Operator]:
    plain, reflected, in_place = _operators(function)
    if ufunc is np.multiply:
        # `[0] * labels.max()` repeats the list.
        plain, reflected = _or_repetition(plain), _or_repetition(reflected)
    plain = host_arithmetic.binary(ufunc, plain)
    reflected = host_arithmetic.binary(ufunc, reflected, reflected=True)
    return plain, reflected, host_arithmetic.in_place(ufunc, plain, in_place)


class Methods:
    @property
    def real(self: Any) -> Array:
        return elementwise.real(self)

    @real.setter
    def real(self: Any, update: ArrayLike) -> None:
        elementwise.real(self)[...] = update

    @property
    def imag(self: Any) -> Array:
        return elementwise.imag(self)

    @imag.setter
    def imag(self: Any, update: ArrayLike) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"an array of {self.dtype} has no imaginary part to set")
        elementwise.imag(self)[...] = update

    @property
    def T(self: Any) -> Array:
        return manipulation.reversed_axes(self)

    @property
    def mT(self: Any) -> Array:
        return products.matrix_transpose(self)

    @property
    def itemsize(self: Any) -> int:
        return self.dtype.itemsize

    @property
    def strides(self: Any) -> tuple[int, ...]:
        """The steps in bytes that NumPy's array would have. They say nothing of the storage."""
        steps = self._as_view().strides
        if any(map(math.isnan, steps)):
            raise AttributeError("this view has no strides")
        return tuple(int(step) * self.itemsize for step in steps)

    @property
    def base(self: Any) -> Array | None:
        """The array of which this one is a view."""
        return None if self._cell is self else self._cell

    @property
    def flags(self: Any) -> Flags:
        return Flags(self)

    @property
    def flat(self: Any) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self: Any, values: ArrayLike) -> None:
        Flat(self)[:] = values

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(
                f"gradmesh has the array API versions {API_VERSIONS}, got {api_version!r}"
            )
        return importlib.import_module("gradmesh")

    def __array_ufunc__(
        self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        return array_ufunc(ufunc, method, inputs, options)

    def __array_function__(self: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
        return dispatch.array_function(function, types, args, options)

    def __dlpack__(
        self: Any,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.to_dlpack(
            self, copy=copy, stream=stream, max_version=max_version, dl_device=dl_device
        )

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return dlpack.HOST

    def __reduce__(self: Any) -> tuple[Any, ...]:
        kind = self.weak, not self._is_immutable, order_of(self)
        return creation.rebuilt, (np.asarray(self), self.layout, *kind)

    def __iter__(self: Any) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self: Any, value: ArrayLike) -> bool:
        return bool(elementwise.equal(self, value).any())

    if TYPE_CHECKING:

        def __getitem__(self, key: Any) -> Array: ...
        def __setitem__(self, key: Any, update: ArrayLike) -> None: ...

    else:
        __getitem__, __setitem__ = indexing.read, indexing.write

    __add__, __radd__, __iadd__ = _arithmetic(elementwise.add, np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(elementwise.subtract, np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(elementwise.multiply, np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(elementwise.divide, np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.pow)
    __and__, __rand__, __iand__ = _operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.bitwise_right_shift)
    __eq__, __ne__ = _equality(elementwise.equal, False), _equality(elementwise.not_equal, True)  # type: ignore[assignment]
    __lt__, __le__ = _binary(elementwise.less), _binary(elementwise.less_equal)
    __gt__, __ge__ = _binary(elementwise.greater), _binary(elementwise.greater_equal)

    def __hash__(self: Any) -> int:
        """An element or a reduction can be a key, as NumPy's scalars can."""
        if not self._is_scalar():
            raise TypeError("unhashable type: 'Array'")
        keep_derivative(self._read(), "a hash")
        return hash(self._number("a hash"))

    def __trunc__(self: Any) -> int:
        return int(self)

    def is_integer(self: Any) -> Array:
        return elementwise.equal(self % 1, 0)

    def __divmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __neg__(self: Any) -> Array:
        return like_operands(elementwise.negative(self), self)

    def __pos__(self: Any) -> Array:
        return like_operands(elementwise.positive(self), self)

    def __abs__(self: Any) -> Array:
        return like_operands(elementwise.abs(self), self)

    def __invert__(self: Any) -> Array:
        return like_operands(elementwise.bitwise_invert(self), self)

    __matmul__, __rmatmul__ = _binary(products.matmul), _binary(products.matmul, reflected=True)

    def __imatmul__(self: Any, other: ArrayLike) -> Array:
        return indexing.overwrite(self, self @ other)

    def to_device(self: Any, device: Mesh | Layout, /, *, stream: None = None) -> Array:
        """The array replicated over a mesh, unless it is there already; or in a layout."""
        return creation.asarray(self, device=device)

    def reshape(self: Any, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self: Any, *axes: Any) -> Array:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self: Any, order: str = "C") -> Array:
        value = self._detached() if type(self._value) is View else self._read()
        result = Array(value, self.weak)
        result._is_boxed = bool(value.type.shape) or not self._is_immutable
        return result if order == "C" else orders.laid_out(result, order, self)

    def flatten(self: Any, order: str = "C") -> Array:
        return shapes.ravel(self, order).copy()

    def astype(
        self: Any,
        dtype: Any,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
        *,
        device: creation.Device = None,
    ) -> Array:
        """The array in another dtype. Text, objects and other byte orders give NumPy's arrays."""
        if np.dtype(dtype) not in SUPPORTED:
            options: Any = {"order": order, "casting": casting}
            return dispatch.call(np.ndarray.astype, None, (self, dtype), options)
        if casting != "unsafe":
            require_cast(self, as_dtype(dtype), casting)
        new = creation.astype(self, dtype, copy=copy, device=device)
        return orders.with_order(new, order) if new is self else orders.laid_out(new, order, self)

    def view(self: Any, dtype: Any = None, type: Any = None) -> Array:
        """A view of the same bytes."""
        classes = (None, np.ndarray, scalar_types.ndarray)
        if type not in classes:
            raise Unsupported(f"an array cannot be viewed as a {type.__name__}")
        return bits.view_as(self, self.dtype if any(dtype is own for own in classes) else dtype)

    def setflags(self: Any, write: bool | None = None) -> None:
        if write is not None:
            self.flags.writeable = write

    def resize(self: Any, *shape: Any, refcheck: bool = True) -> None:
        """Take another shape, in the order of storage, cut short or padded with zeros."""
        lengths = as_shape(shape[0] if len(shape) == 1 else shape)
        order, size = orders.resolved(self, "A"), math.prod(lengths)
        elements = shapes.ravel(self, order)
        if size != self.size:
            elements = manipulation.pad(elements[:size], (0, max(0, size - self.size)))
        self._become(shapes.reshape(elements, lengths, order))

    def item(self: Any, *index: Any) -> Any:
        if not index:
            return self._number("item()")
        key = index[0] if len(index) == 1 else index
        return (self if isinstance(key, tuple) else self.flat)[key].item()

    def conj(self: Any) -> Array:
        """The complex conjugate. That of a real array is the array itself."""
        return universal.conj(self) if self.dtype.kind == "c" or self._is_scalar() else self

    def fill(self: Any, value: ArrayLike) -> None:
        self[...] = value

    def compress(
        self: Any, condition: ArrayLike, axis: int | None = None, out: Any = None
    ) -> Array:
        return selection.compress(condition, self, axis, out)

    def put(self: Any, indices: ArrayLike, values: ArrayLike, mode: str = "raise") -> None:
        selection.put(self, indices, values, mode)

    sort, partition = _in_place(sorting.sort), _in_place(sorting.partition)
    tobytes, tofile = _on_host("tobytes"), _on_host("tofile")
    byteswap = _on_host("byteswap")
    as_integer_ratio, bit_count = _of_number("as_integer_ratio"), _of_number("bit_count")
    conjugate = conj
    ravel, repeat, squeeze, swapaxes = shapes.ravel, shapes.repeat, shapes.squeeze, shapes.swapaxes
    clip, round, dot = numbers.clip, numbers.round, numpy_products.dot
    choose, nonzero, take = selection.choose, selection.nonzero, selection.take
    diagonal, trace = diagonals.diagonal, diagonals.trace
    argpartition, argsort, searchsorted = (
        sorting.argpartition,
        sorting.argsort,
        sorting.searchsorted,
    )
    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    var, std, max, min = reductions.var, reductions.std, reductions.max, reductions.min
    any, all, argmax, argmin = reductions.any, reductions.all, reductions.argmax, reductions.argmin
    cumsum, cumprod = reductions.cumsum, reductions.cumprod


for _name, _member in vars(Methods).items():
    if _name not in ("__dict__", "__doc__", "__module__", "__weakref__"):
        setattr(Array, _name, _member)
