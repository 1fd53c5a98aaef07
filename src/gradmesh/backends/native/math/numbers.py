"""Real or complex numbers in registers, so that a routine is written once for both."""

from collections.abc import Callable, Sequence

from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.math import complex_functions
from gradmesh.backends.native.math.floats import fma
from gradmesh.backends.native.math.trigonometry import hypot


class Number:
    """A vector of real parts, and maybe one of imaginary parts. Operands are alike in that."""

    def __init__(self, *parts: Register) -> None:
        self.parts: Sequence[Register] = parts

    @property
    def real(self) -> Register:
        return self.parts[0]

    @property
    def imag(self) -> Register:
        return self.parts[1] if self.is_complex else self.real.like(0)

    @property
    def is_complex(self) -> bool:
        return len(self.parts) == 2

    def like(self, real: Register | float) -> Number:
        return Number(*[self.real.like(real), self.real.like(0)][: len(self.parts)])

    def map(self, function: Callable[..., Register], *others: Number) -> Number:
        return Number(*map(function, self.parts, *(other.parts for other in others)))

    def __add__(self, other: Number) -> Number:
        return self.map(Register.__add__, other)

    def __sub__(self, other: Number) -> Number:
        return self.map(Register.__sub__, other)

    def __neg__(self) -> Number:
        return self.map(Register.__neg__)

    def __mul__(self, other: Number | Register | float) -> Number:
        if not isinstance(other, Number):
            return self.map(lambda x: x * other)
        if not self.is_complex:
            return self * other.real
        (a, b), (c, d) = self.parts, other.parts
        return Number(fma(a, c, -(b * d)), fma(a, d, b * c))

    def __truediv__(self, other: Number | Register) -> Number:
        if isinstance(other, Number) and other.is_complex:
            return Number(*complex_functions.divide(*self.parts, *other.parts))
        divisor = other.real if isinstance(other, Number) else other
        return self.map(lambda x: x / divisor)

    def __abs__(self) -> Register:
        return hypot(*self.parts) if self.is_complex else abs(self.real)

    def plus_product(self, x: Number, y: Number | Register | float) -> Number:
        if isinstance(y, Number) and y.is_complex:
            return self.plus_product(x, y.real).plus_product(x.turned(), y.imag)
        factor = y.real if isinstance(y, Number) else y
        return self.map(lambda total, part: fma(part, factor, total), x)

    def turned(self) -> Number:
        """Times the imaginary unit."""
        return Number(-self.imag, self.real)

    def conj(self) -> Number:
        return Number(self.real, -self.imag) if self.is_complex else self

    def size(self) -> Register:
        """The sum of the parts' sizes, by which LAPACK chooses pivots."""
        return abs(self.real) + abs(self.imag) if self.is_complex else abs(self.real)

    def square(self) -> Register:
        """The square of the absolute value."""
        total = self.real * self.real
        return fma(self.imag, self.imag, total) if self.is_complex else total

    def unless(self, condition: Register, other: Number | float) -> Number:
        return self.map(
            lambda own, given: condition.select(given, own),
            other if isinstance(other, Number) else self.like(other),
        )
