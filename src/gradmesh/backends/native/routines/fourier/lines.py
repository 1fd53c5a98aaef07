"""Transforming a line of an array in each lane of the vectors.

A task copies its lines to scratch memory in digit-reversed order, with real and imaginary parts in
vectors of their own, runs the passes of Cooley and Tukey there in place, and copies them out. A
real signal of even length is transformed as a complex one of half that length. A length with a
large prime factor becomes a convolution, which runs the passes twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import scipy.fft

from gradmesh.backends.native.ir.recipes import Recipe
from gradmesh.backends.native.llvm.writer import INT32, Function, Register
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.fourier.butterflies import (
    butterfly,
    chirp,
    convolved_length,
    radices,
    roots,
)
from gradmesh.backends.native.routines.lanes import (
    Batch,
    load_lanes,
    load_pairs,
    span,
    store_lanes,
    store_pairs,
)
from gradmesh.ir import INDEX, DType, NDArray
from gradmesh.primitives.precision import complex_dtype, real_dtype


@dataclass(frozen=True)
class Transform(Recipe):
    """`kind` is one of `Fourier`'s. Pairs are for the operand and the result.

    Attributes:
        batch: The other axes. Its third array is only a number `j` for each line.
        twist: If not 0, element `k` of a result is multiplied by this root of unity to the `j * k`.
    """

    kind: str
    length: int
    scale: float
    dtypes: tuple[DType, DType]
    strides: tuple[int, int]
    batch: Batch
    twist: int

    @property
    def is_halved(self) -> bool:
        return self.kind in ("rfft", "irfft") and self.length % 2 == 0

    @property
    def points(self) -> int:
        return self.length // 2 if self.is_halved else self.length

    @property
    def padded(self) -> int:
        """The length that the passes transform."""
        return convolved_length(self.points) if radices(self.points) is None else self.points

    @property
    def rounds(self) -> int:
        return 1 if self.padded == self.points else 2

    @property
    def tasks(self) -> int:
        return self.batch.tasks

    @property
    def work(self) -> int:
        return self.tasks * self.rounds * self.padded * (16 + 2 * sum(radices(self.padded) or ()))

    @property
    def scratch_bytes(self) -> int:
        return self.rounds * self.padded * self.batch.lanes * complex_dtype(self.dtypes[0]).itemsize

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        *offsets, number = self.batch.offsets(task)
        source, target = (
            _Line(pointer.at(offset, dtype), dtype, stride, self.batch.lanes, step)
            for pointer, offset, dtype, stride, step in zip(
                arrays, offsets, self.dtypes, self.strides, self.batch.steps, strict=False
            )
        )
        writer = (_Writer if self.rounds == 1 else _Convolver)(self, scratch)
        writer.read(source)
        writer.run_passes()
        writer.deliver(target, writer.twister(number))


@dataclass(frozen=True)
class _Line:
    """Lines of an operand or a result, which lie `step` elements apart."""

    pointer: Register
    dtype: DType
    stride: int
    lanes: int
    step: int

    def _at(self, position: Any) -> Register:
        return self.pointer.at(position * self.stride, self.dtype)

    def __getitem__(self, position: Any) -> Number:
        if self.dtype.kind == "c":
            return load_pairs(self._at(position), real_dtype(self.dtype), self.lanes, 2 * self.step)
        real = load_lanes(self._at(position), self.dtype, self.lanes, self.step)
        return Number(real, real.like(0))

    def __setitem__(self, position: Any, z: Number) -> None:
        if self.dtype.kind == "c":
            store_pairs(self._at(position), z, 2 * self.step)
        else:
            store_lanes(self._at(position), z.real, self.step)

    def pair(self, number: Any) -> Number:
        """Two real neighbours, as a complex number."""
        if self.stride == 1:
            return load_pairs(self._at(number * 2), self.dtype, self.lanes, self.step)
        return Number(self[number * 2].real, self[number * 2 + 1].real)

    def set_pair(self, number: Any, z: Number) -> None:
        if self.stride == 1:
            store_pairs(self._at(number * 2), z, self.step)
        else:
            self[number * 2], self[number * 2 + 1] = Number(z.real), Number(z.imag)


class _Writer:
    def __init__(self, recipe: Transform, scratch: Register) -> None:
        self.recipe, self.scratch, self.code = recipe, scratch, scratch.code
        self.dtype, self.lanes = real_dtype(recipe.dtypes[0]), recipe.batch.lanes
        self.sign = 1 if recipe.kind in ("ifft", "irfft") else -1
        self.radices = radices(recipe.padded) or [1]
        places = np.arange(recipe.padded, dtype=INT32).reshape(self.radices[::-1]).T
        self.places = self.code.table(np.ascontiguousarray(places))

    def __getitem__(self, position: Any) -> Number:
        return self._load(self._at(self.scratch, position))

    def _at(self, pointer: Register, position: Any) -> Register:
        return pointer.at(position * (2 * self.lanes), self.dtype)

    def _load(self, pointer: Register) -> Number:
        places = pointer, pointer.at(self.lanes, self.dtype)
        return Number(*(place.load(self.dtype, self.lanes) for place in places))

    def _store(self, pointer: Register, z: Number) -> None:
        pointer.store(z.real)
        pointer.at(self.lanes, self.dtype).store(z.imag)

    def _enter(self, position: Any, z: Number) -> None:
        """Give the passes one point of their input."""
        place = self.places.at(position, INT32).load(INT32).cast("zext", INDEX)
        self._store(self._at(self.scratch, place), z)

    def _table(self, values: NDArray) -> Register:
        return self.code.table(values.astype(complex_dtype(self.dtype)))

    def _entry(self, table: Register, position: Any, lanes: int = 0) -> Number:
        return load_pairs(table.at(position * 2, self.dtype), self.dtype, lanes or self.lanes, 0)

    def _untangle(self, given: Any, give: Callable[[Any, Number], None], scale: float) -> None:
        """From the spectrum of a real signal to that of its pairs, or back; all but the ends."""
        half = self.recipe.points
        turns = roots(np.arange(half // 2 + 1), 2 * half, self.sign) * (self.sign * 1j * scale)
        table = self._table(turns)
        for k in span(self.code, 1, half // 2 + 1):
            low, high = given[k], given[half - k].conj()
            even, odd = low + high, (low - high) * self._entry(table, k)
            give(k, odd.plus_product(even, scale))
            give(half - k, (-odd).plus_product(even, scale).conj())

    def read(self, source: _Line) -> None:
        recipe, points = self.recipe, self.recipe.points
        if recipe.kind != "irfft":
            for j in span(self.code, 0, points):
                self._enter(j, source.pair(j) if recipe.is_halved else source[j])
        elif recipe.is_halved:
            first, last = source[0].real, source[points].real
            self._enter(0, Number(first + last, first - last))
            self._untangle(source, self._enter, 1)
        else:
            self._enter(0, source[0].like(source[0].real))
            for k in span(self.code, 1, points // 2 + 1):
                self._enter(k, z := source[k])
                self._enter(points - k, z.conj())

    def run_passes(self) -> None:
        done = 1
        for radix in self.radices:
            exponents = np.outer(np.arange(done), np.arange(1, radix))
            table = self._table(roots(exponents, done * radix, self.sign)) if done > 1 else None
            for block in span(self.code, 0, self.recipe.padded, done * radix):
                for j in span(self.code, 0, done):
                    first = self._at(self._at(self.scratch, block), j)
                    places = [self._at(first, t * done) for t in range(radix)]
                    x = list(map(self._load, places))
                    if table is not None:
                        own = table.at(j * (2 * (radix - 1)), self.dtype)
                        x[1:] = [z * self._entry(own, t) for t, z in enumerate(x[1:])]
                    for place, z in zip(places, butterfly(x, self.sign), strict=True):
                        self._store(place, z)
            done *= radix

    def twister(self, number: Register) -> Callable[[Any, Number], Number]:
        """The function that applies the twist to an element, in the lines from this number on."""
        recipe, whole = self.recipe, self.recipe.twist
        if not whole:
            return lambda k, z: z
        # A table of all the roots would be as large as the array, so each is a product of three.
        bits = math.isqrt(whole).bit_length()
        low = self._table(roots(np.arange(1 << bits), whole, self.sign))
        high = self._table(roots(np.arange(0, whole, 1 << bits), whole, self.sign))
        steps = np.arange(self.lanes) * recipe.batch.steps[2]
        turns = roots(np.outer(np.arange(recipe.length), steps), whole, self.sign)
        by_lane = self.code.table(np.stack([turns.real, turns.imag], 1).astype(self.dtype))

        def twisted(k: Any, z: Number) -> Number:
            exponent = number * k
            root = self._entry(high, exponent >> bits) * self._entry(low, exponent & (2**bits - 1))
            return z * (root * self._load(self._at(by_lane, k)))

        return twisted

    def deliver(self, target: _Line, twisted: Callable[[Any, Number], Number]) -> None:
        recipe, points = self.recipe, self.recipe.points

        def give(k: Any, z: Number) -> None:
            target[k] = twisted(k, z)

        def scaled(z: Number) -> Number:
            return z if recipe.scale == 1 else z * recipe.scale

        if recipe.kind == "rfft" and recipe.is_halved:
            first = scaled(self[0])
            give(0, first.like(first.real + first.imag))
            give(points, first.like(first.real - first.imag))
            self._untangle(self, give, recipe.scale / 2)
            return
        for k in span(self.code, 0, points // 2 + 1 if recipe.kind == "rfft" else points):
            (target.set_pair if recipe.is_halved else give)(k, scaled(self[k]))


class _Convolver(_Writer):
    """`j * k` is `(j**2 + k**2 - (k - j)**2) / 2`, whose last term makes a convolution."""

    def __init__(self, recipe: Transform, scratch: Register) -> None:
        super().__init__(recipe, scratch)
        points, padded = recipe.points, recipe.padded
        turns = chirp(points, self.sign)
        weights = np.concatenate([turns, np.zeros(padded - 2 * points + 1), turns[:0:-1]]).conj()
        spectrum = (scipy.fft.ifft if self.sign > 0 else scipy.fft.fft)(weights)
        self._chirp = self._table(turns)
        self._spectrum = self._table(spectrum if self.sign > 0 else spectrum / padded)

    def _enter(self, position: Any, z: Number) -> None:
        super()._enter(position, z * self._entry(self._chirp, position))

    def __getitem__(self, position: Any) -> Number:
        return super().__getitem__(position).conj() * self._entry(self._chirp, position)

    def run_passes(self) -> None:
        padded, zero = self.recipe.padded, self.code.constant(0, self.dtype, self.lanes)
        for j in span(self.code, self.recipe.points, padded):
            super()._enter(j, Number(zero, zero))
        super().run_passes()
        # The inverse transform is the same one between two conjugations.
        first, self.scratch = self.scratch, self._at(self.scratch, padded)
        for k in span(self.code, 0, padded):
            product = self._load(self._at(first, k)) * self._entry(self._spectrum, k)
            super()._enter(k, product.conj())
        super().run_passes()
