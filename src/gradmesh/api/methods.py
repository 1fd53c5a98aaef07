"""The operators and methods of `Array`, which are the public functions under other names."""

# mypy: disable-error-code="no-any-return"

import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.standard import (
    creation,
    dlpack,
    elementwise,
    indexing,
    manipulation,
    products,
    searching,
    statistics,
)
from gradmesh.api.standard.datatypes import API_VERSIONS
from gradmesh.api.ufuncs import apply_ufunc
from gradmesh.layout import Layout, Mesh

Function = Callable[..., Array]
Operator = Callable[[Any, ArrayLike], Array]


_OPERANDS = (Array, int, float, complex, np.ndarray, np.generic, list, tuple)


def _method(function: Function) -> Function:
    """NumPy's functions call methods with `out` and `dtype` unset."""

    def method(self: Array, *args: Any, **options: Any) -> Array:
        given = {k: v for k, v in options.items() if v is not None or k not in ("out", "dtype")}
        return function(self, *args, **given)

    method.__doc__ = function.__doc__
    return method


def _binary(function: Function, reflected: bool = False) -> Operator:
    def method(self: Array, other: ArrayLike) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(function: Function) -> tuple[Operator, Operator, Operator]:
    def in_place(self: Array, other: ArrayLike) -> Array:
        result = function(self, other)
        return result if self._is_scalar() else indexing.overwrite(self, result)

    return _binary(function), _binary(function, reflected=True), in_place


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
        return manipulation.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Any) -> Array:
        return products.matrix_transpose(self)

    def __array_namespace__(self: Any, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(
                f"gradmesh has the array API versions {API_VERSIONS}, got {api_version!r}"
            )
        return importlib.import_module("gradmesh")

    def __array_ufunc__(
        self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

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
        return creation.rebuilt, (np.asarray(self), self.layout, self.weak)

    def __iter__(self: Any) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self: Any, value: ArrayLike) -> bool:
        return bool(elementwise.equal(self, value).any())

    if TYPE_CHECKING:

        def __getitem__(self, key: Any) -> Array: ...
        def __setitem__(self, key: Any, update: ArrayLike) -> None: ...

    else:
        __getitem__, __setitem__ = indexing.read, indexing.write

    __add__, __radd__, __iadd__ = _operators(elementwise.add)
    __sub__, __rsub__, __isub__ = _operators(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _operators(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(elementwise.pow)
    __and__, __rand__, __iand__ = _operators(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(elementwise.bitwise_right_shift)
    __eq__, __ne__ = _binary(elementwise.equal), _binary(elementwise.not_equal)  # type: ignore[assignment]
    __lt__, __le__ = _binary(elementwise.less), _binary(elementwise.less_equal)
    __gt__, __ge__ = _binary(elementwise.greater), _binary(elementwise.greater_equal)
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: ArrayLike) -> tuple[Array, Array]:
        return other // self, other % self

    def __neg__(self: Any) -> Array:
        return elementwise.negative(self)

    def __pos__(self: Any) -> Array:
        return self.copy()

    def __abs__(self: Any) -> Array:
        return elementwise.abs(self)

    def __invert__(self: Any) -> Array:
        return elementwise.bitwise_invert(self)

    def __matmul__(self: Any, other: ArrayLike) -> Array:
        return products.matmul(self, other)

    def __rmatmul__(self: Any, other: ArrayLike) -> Array:
        return products.matmul(other, self)

    def __imatmul__(self: Any, other: ArrayLike) -> Array:
        return indexing.overwrite(self, self @ other)

    def to_device(self: Any, device: Mesh | Layout, /, *, stream: None = None) -> Array:
        """The array replicated over a mesh, unless it is there already; or in a layout."""
        return creation.asarray(self, device=device)

    def reshape(self: Any, *shape: Any, order: str = "C") -> Array:
        if order != "C":
            raise ValueError(f"reshape goes in row-major order, got order={order!r}")
        return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self: Any, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return self.T if order is None else manipulation.permute_dims(self, order)

    def ravel(self: Any) -> Array:
        return manipulation.ravel(self)

    def flatten(self: Any) -> Array:
        return self.reshape(-1).copy()

    astype, squeeze = _method(creation.astype), _method(manipulation.squeeze)
    clip, conj, take = _method(elementwise.clip), _method(elementwise.conj), _method(indexing.take)
    sum, prod, mean = _method(statistics.sum), _method(statistics.prod), _method(statistics.mean)
    var, std, max = _method(statistics.var), _method(statistics.std), _method(statistics.max)
    min, any, all = _method(statistics.min), _method(statistics.any), _method(statistics.all)
    argmax, argmin = _method(searching.argmax), _method(searching.argmin)
    argsort = _method(searching.argsort)


for _name, _member in vars(Methods).items():
    if _name not in ("__dict__", "__doc__", "__module__", "__weakref__"):
        setattr(Array, _name, _member)
