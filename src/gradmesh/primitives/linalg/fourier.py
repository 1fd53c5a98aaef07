"""The fast Fourier transform."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
lazy import scipy.fft

from gradmesh.ir import ArrayType, Example, NDArray, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.arrays.window import pad
from gradmesh.primitives.base import Linear, sample
from gradmesh.primitives.linalg.library import Library
from gradmesh.primitives.precision import complex_dtype, real_dtype

# The scaling of a transform, as the transform in the other direction names it.
SWAPPED_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


@dataclass(frozen=True)
class Fourier(Library, Linear):
    """SciPy's `fft`, `ifft`, `rfft` or `irfft` along the last axis, of a signal of `length`."""

    kind: str
    length: int
    norm: str
    core = 1

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        length = self.length // 2 + 1 if self.kind == "rfft" else self.length
        dtype = real_dtype(x.dtype) if self.kind == "irfft" else complex_dtype(x.dtype)
        return [ArrayType((*x.shape[:-1], length), dtype)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [getattr(scipy.fft, self.kind)(x, self.length, norm=self.norm)]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        if self.kind == "rfft":
            widths = [*[(0, 0)] * (x.ndim - 1), (0, self.length - cotangent.shape[-1])]
            return scalar.real(replace(self, kind="fft")(pad(cotangent, widths)))
        if self.kind != "irfft":
            return convert(self(cotangent), x.dtype)
        # All but the constant and the highest frequency stand for two terms.
        twice = scalar.multiply(Iota(x.shape[-1])(), 2)
        is_single = scalar.bitwise_or(scalar.equal(twice, 0), scalar.equal(twice, self.length))
        spectrum = scalar.conj(Fourier("rfft", self.length, SWAPPED_NORMS[self.norm])(cotangent))
        return scalar.where(is_single, spectrum, scalar.multiply(spectrum, 2))

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls("fft", 6, "ortho"), [sample(rng, 5, 6) + 1j * sample(rng, 5, 6)]
        yield cls("rfft", 7, "backward"), [sample(rng, 2, 3, 7, dtype=np.float32)]
        yield cls("irfft", 8, "forward"), [sample(rng, 4, 5) + 1j * sample(rng, 4, 5)]
