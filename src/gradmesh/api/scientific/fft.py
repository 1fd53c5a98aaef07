"""Fourier transforms. A transform along an unsplit axis needs no communication."""

from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api import dispatch
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.operands import as_array, as_axes, as_axis, as_shape, shape_of, value_of
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.creation import Device, made_on
from gradmesh.api.standard.elementwise import conj
from gradmesh.api.standard.manipulation import roll
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import FLOAT64, Value, is_inexact
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.arrays.window import Span, window
from gradmesh.primitives.linalg.fourier import SWAPPED_NORMS, Fourier
from gradmesh.primitives.precision import complex_dtype, working

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Lengths = Sequence[int] | None
Norm = str | None
# A kind of transform, its length and its axis.
Step = tuple[str, int | None, int]


def _norm(norm: str | None) -> str:
    if norm is not None and norm not in SWAPPED_NORMS:
        raise ValueError(f"an FFT needs a norm among {list(SWAPPED_NORMS)}, got {norm!r}")
    return norm or "backward"


def _transform(kind: str, x: Value, n: int | None, axis: int, norm: str) -> Value:
    dtype = working(x.dtype) if is_inexact(x.dtype) else FLOAT64
    if kind == "rfft" and dtype.kind == "c":
        raise TypeError(f"rfft needs real numbers, got {dtype}; use fft")
    x, axis = convert(x, complex_dtype(dtype) if kind == "irfft" else dtype), as_axis(axis, x.ndim)
    have = x.shape[axis]
    length = as_shape(n)[0] if n is not None else 2 * (have - 1) if kind == "irfft" else have
    if length < 1:
        raise ValueError(f"{kind} needs a length of at least 1, got {length}")
    need, spans = length // 2 + 1 if kind == "irfft" else length, [Span.of(0, n) for n in x.shape]
    spans[axis] = Span(0, min(have, need), 0, need)
    return Fourier(kind, length, norm, axis)(window(x, spans))


def _transformed(a: ArrayLike, steps: Sequence[Step], norm: Norm, out: Any) -> Array:
    x = given = value_of(a)
    for kind, length, axis in steps:
        x = _transform(kind, x, length, axis, _norm(norm))
    return stored(Array(LayoutLike()(x, given)), out)


def _steps(kind: str, a: ArrayLike, s: Lengths, axes: Lengths) -> list[Step]:
    """The transforms along several axes, in order. Only the last axis is a real signal's."""
    shape = shape_of(a)
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    chosen = [as_axis(axis, len(shape)) for axis in as_shape(axes)]
    if s is not None and len(s) != len(chosen):
        raise ValueError(f"an FFT needs one length for each axis, got s={s} and axes={axes}")
    pairs = zip([None] * len(chosen) if s is None else s, chosen, strict=True)
    steps = [(kind.replace("r", ""), shape[axis] if n == -1 else n, axis) for n, axis in pairs]
    if "r" in kind:
        steps[-1] = (kind, *steps[-1][1:])
    return steps if kind == "irfft" else steps[::-1]


@follows_order
def fft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The discrete Fourier transform, of `n` points if the axis is to be cut or padded."""
    return _transformed(a, [("fft", n, axis)], norm, out)


@follows_order
def ifft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The inverse of `fft`."""
    return _transformed(a, [("ifft", n, axis)], norm, out)


@follows_order
def rfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The frequencies of a real signal that are not negative."""
    return _transformed(a, [("rfft", n, axis)], norm, out)


@follows_order
def irfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The inverse of `rfft`, for a signal of `n` points."""
    return _transformed(a, [("irfft", n, axis)], norm, out)


@follows_order
def hfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The real spectrum, of `n` points, of a signal with Hermitian symmetry."""
    return irfft(conj(a), n, axis, SWAPPED_NORMS[_norm(norm)], out)


@follows_order
def ihfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: Norm = "backward", out: Any = None
) -> Array:
    """The inverse of `hfft`."""
    return stored(conj(rfft(a, n, axis, SWAPPED_NORMS[_norm(norm)])), out)


@follows_order
def fftn(
    a: ArrayLike, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward", out: Any = None
) -> Array:
    """`fft` along several axes, by default all."""
    return _transformed(a, _steps("fft", a, s, axes), norm, out)


@follows_order
def ifftn(
    a: ArrayLike, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward", out: Any = None
) -> Array:
    """The inverse of `fftn`."""
    return _transformed(a, _steps("ifft", a, s, axes), norm, out)


@follows_order
def rfftn(
    a: ArrayLike, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward", out: Any = None
) -> Array:
    """`rfft` along the last of the axes, and `fft` along the others."""
    return _transformed(a, _steps("rfft", a, s, axes), norm, out)


@follows_order
def irfftn(
    a: ArrayLike, s: Lengths = None, axes: Lengths = None, norm: Norm = "backward", out: Any = None
) -> Array:
    """The inverse of `rfftn`."""
    return _transformed(a, _steps("irfft", a, s, axes), norm, out)


@follows_order
def fft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = (-2, -1),
    norm: Norm = "backward",
    out: Any = None,
) -> Array:
    """`fftn` along the last two axes."""
    return fftn(a, s, axes, norm, out)


@follows_order
def ifft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = (-2, -1),
    norm: Norm = "backward",
    out: Any = None,
) -> Array:
    """`ifftn` along the last two axes."""
    return ifftn(a, s, axes, norm, out)


@follows_order
def rfft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = (-2, -1),
    norm: Norm = "backward",
    out: Any = None,
) -> Array:
    """`rfftn` along the last two axes."""
    return rfftn(a, s, axes, norm, out)


@follows_order
def irfft2(
    a: ArrayLike,
    s: Lengths = None,
    axes: Lengths = (-2, -1),
    norm: Norm = "backward",
    out: Any = None,
) -> Array:
    """`irfftn` along the last two axes."""
    return irfftn(a, s, axes, norm, out)


def _frequencies(
    n: int, count: int, first_negative: int, d: float, dtype: Any, device: Device
) -> Array:
    def make() -> Value:
        steps = Iota(count)()
        steps = scalar.where(scalar.less(steps, first_negative), steps, scalar.subtract(steps, n))
        values = scalar.multiply(convert(steps, FLOAT64), 1 / (n * d))
        return values if dtype is None else convert(values, as_dtype(dtype))

    return made_on(device, make, count)


def fftfreq(n: int, d: float = 1.0, device: Device = None, *, dtype: Any = None) -> Array:
    """The frequencies that `fft` gives for `n` points that are `d` apart."""
    return _frequencies(n, n, (n + 1) // 2, d, dtype, device)


def rfftfreq(n: int, d: float = 1.0, device: Device = None, *, dtype: Any = None) -> Array:
    """The frequencies that `rfft` gives for `n` points that are `d` apart."""
    return _frequencies(n, n // 2 + 1, n + 1, d, dtype, device)


@fused
def _shift(x: ArrayLike, axes: int | Lengths, direction: int) -> Array:
    array = as_array(x)
    chosen = as_axes(axes, array.ndim)
    return roll(array, [direction * (array.shape[axis] // 2) for axis in chosen], chosen)


@follows_order
def fftshift(x: ArrayLike, axes: int | Lengths = None) -> Array:
    """Move the zero frequency to the centre."""
    return _shift(x, axes, 1)


@follows_order
def ifftshift(x: ArrayLike, axes: int | Lengths = None) -> Array:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)


def _as_scipy(function: Callable[..., Array]) -> Callable[..., Array]:
    def call(
        x: ArrayLike, *args: Any, overwrite_x: bool = False, workers: Any = None, **options: Any
    ) -> Array:
        return function(x, *args[:3], **options)

    return call


dispatch.register("numpy.fft", {name: globals()[name] for name in __all__})
dispatch.register(
    "scipy.fft",
    {name: globals()[name] if "freq" in name else _as_scipy(globals()[name]) for name in __all__},
)
