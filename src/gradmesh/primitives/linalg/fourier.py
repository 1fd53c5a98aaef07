"""The fast Fourier transform."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
lazy import scipy.fft

from gradmesh.ir import ArrayType, Example, Factors, NDArray, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import iota
from gradmesh.primitives.base import Linear, sample
from gradmesh.primitives.precision import complex_dtype, real_dtype

# The scaling of a transform, as the transform in the other direction names it.
SWAPPED_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


@dataclass(frozen=True)
class Fourier(Linear):
    """SciPy's `fft`, `ifft`, `rfft` or `irfft` along an axis, of a signal of `length`."""

    kind: str
    length: int
    norm: str
    axis: int
    # It does at least eight times the work of an addition on each byte.
    cheap, eager_work = False, 8

    @property
    def is_inverse(self) -> bool:
        return self.kind in ("ifft", "irfft")

    @property
    def scale(self) -> float:
        """The factor by which the plain sums are multiplied."""
        if self.norm == "ortho":
            return float(self.length**-0.5)
        return 1 / self.length if self.is_inverse == (self.norm == "backward") else 1.0

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        length = self.length // 2 + 1 if self.kind == "rfft" else self.length
        dtype = real_dtype(x.dtype) if self.kind == "irfft" else complex_dtype(x.dtype)
        return [ArrayType((*x.shape[: self.axis], length, *x.shape[self.axis + 1 :]), dtype)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [getattr(scipy.fft, self.kind)(x, self.length, self.axis, self.norm)]

    def factors(self, x: ArrayType) -> Factors:
        labels = [None if axis == self.axis else axis for axis in range(x.ndim)]
        return Factors([labels], [labels])

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        return x.size

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        if self.kind in ("fft", "ifft"):
            return convert(self(cotangent), x.dtype)
        norm = SWAPPED_NORMS[self.norm]
        # All but the constant and the highest frequency stand for two terms.
        twice = scalar.multiply(iota((cotangent if self.kind == "rfft" else x).shape, self.axis), 2)
        is_single = scalar.bitwise_or(scalar.equal(twice, 0), scalar.equal(twice, self.length))
        if self.kind == "rfft":
            spectrum = scalar.conj(cotangent)
            halved = scalar.where(is_single, spectrum, scalar.multiply(spectrum, 0.5))
            return replace(self, kind="irfft", norm=norm)(halved)
        spectrum = scalar.conj(replace(self, kind="rfft", norm=norm)(cotangent))
        return scalar.where(is_single, spectrum, scalar.multiply(spectrum, 2))

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls("fft", 6, "ortho", 1), [sample(rng, 5, 6) + 1j * sample(rng, 5, 6)]
        yield cls("rfft", 7, "backward", 1), [sample(rng, 2, 7, 3, dtype=np.float32)]
        yield cls("irfft", 8, "forward", 0), [sample(rng, 5, 4) + 1j * sample(rng, 5, 4)]
