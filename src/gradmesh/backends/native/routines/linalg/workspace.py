"""The matrices that one task works on. All arithmetic is in double precision, as NumPy's is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gradmesh.backends.native.llvm.writer import Function, Register, Variable
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.math.operations import convert
from gradmesh.backends.native.routines.lanes import (
    load_lanes,
    load_pairs,
    span,
    store_lanes,
    store_pairs,
)
from gradmesh.ir import BOOL, FLOAT64, DType, Shape
from gradmesh.primitives.precision import real_dtype

# A copy that transposes takes this many rows at a time, which stay in the first cache.
_STRIP = 16
_LINE_BYTES = 64


@dataclass(frozen=True)
class Stored:
    """A matrix in memory for each lane. Strides count elements.

    Attributes:
        step: The elements between lanes. With None, an element is a vector for each part.
    """

    pointer: Register
    shape: Shape
    strides: Shape
    dtype: DType
    lanes: int
    step: int | None = None

    @property
    def T(self) -> Stored:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def _address(self, index: tuple[Any, Any]) -> Register:
        pointer, width = self.pointer, self.lanes if self.step is None else 1
        for position, stride in zip(index, self.strides, strict=True):
            pointer = pointer.at(position * (stride * width), self.dtype) if stride else pointer
        return pointer

    def __getitem__(self, index: tuple[Any, Any]) -> Number:
        pointer, real, lanes = self._address(index), real_dtype(self.dtype), self.lanes
        if self.step is None:
            parts = range(1 + (self.dtype.kind == "c"))
            found = Number(*(pointer.at(n * lanes, real).load(real, lanes) for n in parts))
        elif self.dtype.kind == "c":
            found = load_pairs(pointer, real, lanes, 2 * self.step)
        else:
            found = Number(load_lanes(pointer, real, lanes, self.step))
        return found.map(lambda part: convert(part, FLOAT64))

    def __setitem__(self, index: tuple[Any, Any], value: Number) -> None:
        pointer, real = self._address(index), real_dtype(self.dtype)
        value = value.map(lambda part: convert(part, real))
        if self.step is None:
            for number, part in enumerate(value.parts):
                pointer.at(number * self.lanes, real).store(part)
        elif self.dtype.kind == "c":
            store_pairs(pointer, value, 2 * self.step)
        else:
            store_lanes(pointer, value.real, self.step)


class Held(dict[tuple[int, int], Number]):
    """A matrix in registers, for code with no loops."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape


Grid = Stored | Held


class Workspace(ABC):
    """Scratch memory, loops, and the steps of which the routines consist.

    Attributes:
        dtype: That of the matrices, in double precision.
        nbytes: How much of the scratch memory is taken.
    """

    def __init__(
        self, code: Function, scratch: Register, dtype: DType, lanes: int, gives_nan: bool
    ) -> None:
        self.code, self.dtype, self.lanes, self.gives_nan = code, dtype, lanes, gives_nan
        self._scratch, self.nbytes = scratch, 0
        self._failed = Variable(code, BOOL, lanes)
        self._failed.set(False)

    @property
    def failed(self) -> Register:
        return self._failed.get()

    def fail_if(self, condition: Register) -> None:
        """Leave these lanes to NumPy, which may raise; or give NaN for them."""
        self._failed.set(self.failed | condition)

    def constant(self, number: Any) -> Register:
        """A number or an index, in every lane."""
        if isinstance(number, Register):
            return convert(number, FLOAT64).splat(self.lanes)
        return self.code.constant(number, FLOAT64, self.lanes)

    def number(self, real: Register | float) -> Number:
        own = real if isinstance(real, Register) else self.constant(real)
        return Number(own, own.like(0)) if self.dtype.kind == "c" else Number(own)

    def variable(self, value: Register) -> Variable:
        variable = Variable(self.code, value.dtype, self.lanes)
        variable.set(value)
        return variable

    def span(self, start: Any, stop: Any) -> Iterator[Any]:
        return span(self.code, start, stop)

    def each(self, shape: Shape, *grids: Any) -> Iterator[tuple[Any, Any]]:
        """A loop over the elements of a matrix, in an order that suits the memory of some."""
        rows, columns = shape
        by_rows = {
            abs(x.strides[0]) > abs(x.strides[1]) > 0 for x in grids if isinstance(x, Stored)
        }
        if by_rows == {True}:
            yield from ((i, j) for i in self.span(0, rows) for j in self.span(0, columns))
        elif True not in by_rows or rows <= 4 * _STRIP:
            yield from ((i, j) for j in self.span(0, columns) for i in self.span(0, rows))
        else:
            for top in span(self.code, 0, rows, _STRIP):
                bottom = (top + _STRIP).intrinsic("smin", rows)
                yield from ((i, j) for j in self.span(0, columns) for i in self.span(top, bottom))

    def reserve(self, rows: int, columns: int = 1, dtype: DType | None = None) -> Stored:
        """Memory for a matrix, column after column."""
        dtype, pointer = dtype or self.dtype, self._scratch.at(self.nbytes)
        self.nbytes += -(-rows * columns * self.lanes * dtype.itemsize // _LINE_BYTES) * _LINE_BYTES
        return Stored(pointer, (rows, columns), (1, rows), dtype, self.lanes)

    def matrix(self, rows: int, columns: int = 1, dtype: DType | None = None) -> Any:
        return self.reserve(rows, columns, dtype)

    def copy(self, source: Grid, shape: Shape | None = None, dtype: DType | None = None) -> Any:
        """A copy that may be overwritten, in the corner of a matrix of this shape."""
        rows, columns = shape or source.shape
        target = self.matrix(rows, columns, dtype)
        for index in self.each(source.shape, source, target):
            target[index] = source[index]
        return target

    def identity(self, rows: int, columns: int) -> Any:
        target = self.matrix(rows, columns)
        for i, j in self.each((rows, columns)):
            target[i, j] = self.number(self.constant(j - i).equals(0).select(self.constant(1), 0))
        return target

    def give(
        self, target: Stored, source: Grid | Callable[[Any, Any], Number], *read: Grid
    ) -> None:
        """Write a result. A function comes with the matrices that it reads."""
        failed = self.failed
        for index in self.each(target.shape, target, source, *read):
            value = source(*index) if callable(source) else source[index]
            target[index] = value.unless(failed, math.nan) if self.gives_nan else value

    def give_triangle(self, target: Stored, source: Grid, lower: bool) -> None:
        def element(i: Any, j: Any) -> Number:
            return source[i, j].unless(self.constant(j - i if lower else i - j) > 0, 0)

        self.give(target, element, source)

    @abstractmethod
    def cholesky(self, given: Stored) -> Any:
        """A matrix whose lower triangle is the factor."""

    @abstractmethod
    def lu(self, a: Any) -> Any:
        """Replace the matrix by its factors, and return the pivots, which count from 1."""

    @abstractmethod
    def is_singular(self, factors: Any, exactly: bool) -> Register:
        """Whether NumPy might find a pivot of zero; or with `exactly`, whether there is one."""

    @abstractmethod
    def substitute(self, factors: Any, pivots: Any, b: Any, transposed: bool = False) -> None:
        """Replace `b` by the solution, given what `lu` made."""

    @abstractmethod
    def triangular(self, a: Any, b: Any, lower: bool, unit: bool, transposed: bool = False) -> None:
        """Replace `b` by the solution for a triangle of `a`, or for that triangle's transpose."""

    @abstractmethod
    def qr(self, a: Stored, q: Stored, r: Stored) -> None:
        """Write both results."""

    def has_zero_diagonal(self, a: Grid) -> Register:
        found = self.variable(self.code.constant(False, BOOL, self.lanes))
        for k in self.span(0, a.shape[0]):
            found.set(found.get() | a[k, k].size().equals(0))
        return found.get()
