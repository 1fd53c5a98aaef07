"""Fourier transforms, by SciPy. A transform along an unsplit axis needs no communication."""

from collections.abc import Sequence
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import as_axes, as_axis, as_shape, cast, common_dtype
from gradmesh.api.standard.creation import Device, made_on
from gradmesh.api.standard.elementwise import conj
from gradmesh.api.standard.manipulation import roll
from gradmesh.ir import FLOAT64, Value, is_inexact
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import Iota, move_axis
from gradmesh.primitives.arrays.window import Span, window
from gradmesh.primitives.linalg.fourier import SWAPPED_NORMS, Fourier
from gradmesh.primitives.precision import complex_dtype, working

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip

Lengths = Sequence[int] | None


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in SWAPPED_NORMS:
        raise ValueError(f"an FFT needs a norm among {list(SWAPPED_NORMS)}, got {norm!r}")
    return norm or "backward"


def _transform(kind: str, x: ArrayLike, n: int | None, axis: int, norm: str | None) -> Array:
    own = common_dtype(x)
    dtype = working(own) if is_inexact(own) else FLOAT64
    if kind == "rfft" and dtype.kind == "c":
        raise TypeError(f"rfft needs real numbers, got {dtype}; use fft")
    value = cast(x, complex_dtype(dtype) if kind == "irfft" else dtype)
    axis, last = as_axis(axis, value.ndim), value.ndim - 1
    have = value.shape[axis]
    length = as_shape(n)[0] if n is not None else 2 * (have - 1) if kind == "irfft" else have
    if length < 1:
        raise ValueError(f"{kind} needs a length of at least 1, got {length}")
    need, moved = length // 2 + 1 if kind == "irfft" else length, move_axis(value, axis, last)
    fitted = window(
        moved, [*(Span.of(0, n) for n in moved.shape[:-1]), Span(0, min(have, need), 0, need)]
    )
    return Array(
        LayoutLike()(move_axis(Fourier(kind, length, _norm(norm))(fitted), last, axis), value)
    )


def _steps(x: ArrayLike, s: Lengths, axes: Lengths) -> list[tuple[int | None, int]]:
    """The length and axis of each of several transforms."""
    shape = x.shape if isinstance(x, Array) else cast(x, common_dtype(x)).shape
    chosen = as_axes(range(-len(s), 0) if axes is None and s is not None else axes, len(shape))
    if s is not None and len(s) != len(chosen):
        raise ValueError(f"an FFT needs one length for each axis, got s={s} and axes={axes}")
    lengths = [None] * len(chosen) if s is None else s
    return [(shape[a] if n == -1 else n, a) for n, a in zip(lengths, chosen, strict=True)]


def _each(
    kind: str, x: ArrayLike, steps: Sequence[tuple[int | None, int]], norm: str | None
) -> Any:
    for length, axis in reversed(steps):
        x = _transform(kind, x, length, axis, norm)
    return x


def fft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The discrete Fourier transform, of `n` points if the axis is to be cut or padded."""
    return _transform("fft", x, n, axis, norm)


def ifft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", x, n, axis, norm)


def rfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The frequencies of a real signal that are not negative."""
    return _transform("rfft", x, n, axis, norm)


def irfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `rfft`, for a signal of `n` points."""
    return _transform("irfft", x, n, axis, norm)


def hfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The real spectrum, of `n` points, of a signal with Hermitian symmetry."""
    return irfft(conj(x), n, axis, SWAPPED_NORMS[_norm(norm)])


def ihfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `hfft`."""
    return conj(rfft(x, n, axis, SWAPPED_NORMS[_norm(norm)]))


def fftn(
    x: ArrayLike, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Array:
    """`fft` along several axes, by default all."""
    result: Array = _each("fft", x, _steps(x, s, axes), norm)
    return result


def ifftn(
    x: ArrayLike, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Array:
    """The inverse of `fftn`."""
    result: Array = _each("ifft", x, _steps(x, s, axes), norm)
    return result


def rfftn(
    x: ArrayLike, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    *others, last = _steps(x, s, axes)
    result: Array = _each("fft", rfft(x, *last, norm), others, norm)
    return result


def irfftn(
    x: ArrayLike, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Array:
    """The inverse of `rfftn`."""
    *others, last = _steps(x, s, axes)
    return irfft(_each("ifft", x, others, norm), *last, norm)


def _frequencies(
    n: int, count: int, first_negative: int, d: float, dtype: Any, device: Device
) -> Array:
    def make() -> Value:
        steps = Iota(count)()
        steps = scalar.where(scalar.less(steps, first_negative), steps, scalar.subtract(steps, n))
        values = scalar.multiply(convert(steps, FLOAT64), 1 / (n * d))
        return values if dtype is None else convert(values, as_dtype(dtype))

    return made_on(device, make, count)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device = None) -> Array:
    """The frequencies that `fft` gives for `n` points that are `d` apart."""
    return _frequencies(n, n, (n + 1) // 2, d, dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: Device = None) -> Array:
    """The frequencies that `rfft` gives for `n` points that are `d` apart."""
    return _frequencies(n, n // 2 + 1, n + 1, d, dtype, device)


def _shift(x: ArrayLike, axes: int | Lengths, direction: int) -> Array:
    array = Array(cast(x, common_dtype(x)))
    chosen = as_axes(axes, array.ndim)
    return roll(array, [direction * (array.shape[axis] // 2) for axis in chosen], chosen)


def fftshift(x: ArrayLike, /, axes: int | Lengths = None) -> Array:
    """Move the zero frequency to the centre."""
    return _shift(x, axes, 1)


def ifftshift(x: ArrayLike, /, axes: int | Lengths = None) -> Array:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)
