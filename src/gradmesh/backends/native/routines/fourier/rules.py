"""Choosing how to take a transform.

| Lines | Method |
| --- | --- |
| Enough to fill the vectors, and short enough for the cache | One `Transform` |
| Few or long | As a matrix: its columns, a twist, then its rows (Bailey's four steps, 1990) |
| Long, with a large prime factor | A convolution of an easier length (Bluestein, 1970) |

The choice goes by shapes alone, so that replicas get the same bits.
"""

import math
from functools import partial

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Index
from gradmesh.backends.native.ir.recipes import Strided
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.expansion import expand
from gradmesh.backends.native.routines.fourier.butterflies import convolved_length, radices
from gradmesh.backends.native.routines.fourier.lines import Transform
from gradmesh.backends.native.routines.lanes import Batch
from gradmesh.backends.native.target import current_target
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import FLOAT64, ArrayType, DType, Shape, Value, Var
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import Flip, Iota, move_axis
from gradmesh.primitives.arrays.window import concatenate, crop_axis, pad
from gradmesh.primitives.linalg.fourier import Fourier
from gradmesh.primitives.precision import complex_dtype, real_dtype

# The vectors of a longer line would not stay in the second cache.
LONGEST_LINE = 4096
# A shorter line is done sooner with empty lanes than as a matrix.
SHORTEST_MATRIX = 128


@rules.lower.register
def _fourier(op: Fourier, frame: Frame, result: Var, x: Tensor) -> Tensor:
    lines = x.size // x.shape[op.axis]
    is_halved = op.kind in ("rfft", "irfft") and op.length % 2 == 0
    is_long = op.length > LONGEST_LINE * (1 + is_halved)
    if radices(op.length) is None and (is_long or not _fills(lines, x.dtype)):
        return expand(frame, partial(_by_convolution, op), [x])
    target = frame.place_for(result)
    order = [*(axis for axis in range(result.ndim) if axis != op.axis), op.axis]
    views = (_as_view(tensors.transposed(own, order)) for own in (frame.view(x), target))
    _transform(frame, op.kind, op.length, op.scale, *views)
    return target


def _fills(lines: int, dtype: DType) -> bool:
    return lines >= current_target().lanes(real_dtype(dtype))


def _as_view(x: Tensor) -> View:
    assert isinstance(x, View)
    return x


def _add_lines(
    frame: Frame, kind: str, length: int, scale: float, x: View, target: View, twist: int = 0
) -> None:
    ndim = len(x.shape) - 1
    numbers = Strided(x.shape, (*[0] * (ndim - 1), int(twist > 0)), x.dtype)
    lanes = current_target().lanes(real_dtype(x.dtype))
    batch = Batch.of([Strided.of(x), Strided.of(target), numbers], ndim, lanes)
    dtypes, strides = (x.dtype, target.dtype), (x.strides[-1], target.strides[-1])
    add_routine(frame, Transform(kind, length, scale, dtypes, strides, batch, twist), [x], [target])


def _folded(x: Tensor, shape: Shape, steps: Shape, start: int = 0) -> Tensor:
    """The last axis as two, along which its positions grow by these steps."""

    def locate(index: Index) -> Index:
        return (*index[:-2], Affine.combine(start, zip(index[-2:], steps, strict=True)))

    return x.moved((*x.shape[:-1], *shape), locate)


def _swapped(x: View) -> View:
    *batch, row, column = range(len(x.shape))
    return _as_view(tensors.transposed(x, [*batch, column, row]))


def _mirrored(x: Tensor, count: int) -> Tensor:
    """The conjugates of the elements from `count` down to 1 of the last axis."""
    reverse = tensors.stepped(x, len(x.shape) - 1, count, -1, (*x.shape[:-1], count))
    return tensors.mapped("conj", reverse.type, [reverse])


def _transform(frame: Frame, kind: str, length: int, scale: float, x: View, target: View) -> None:
    """Along the last axis."""
    batch, dtype = x.shape[:-1], complex_dtype(x.dtype)
    is_real = kind in ("rfft", "irfft")
    fills = _fills(math.prod(batch), dtype)
    if length <= (LONGEST_LINE * (1 + is_real) if fills else SHORTEST_MATRIX):
        return _add_lines(frame, kind, length, scale, x, target)
    # A real signal's columns cost half as much if their length is even.
    most = min(LONGEST_LINE, math.isqrt(length * (1 + is_real)))
    rows = max(
        (n for n in range(2, most + 1) if length % n == 0),
        key=lambda n: n * (2 - n % 2) ** is_real,
    )
    columns, kept = length // rows, rows // 2 + 1 if is_real else rows

    def matrix() -> View:
        shape = (*batch, kept, columns)
        return frame.allocate(ArrayType(shape, dtype), row_major(shape))

    def signal(own: View) -> View:
        return _as_view(_folded(own, (columns, rows), (1, columns)))

    middle, last = matrix(), len(batch)
    if kind == "irfft":
        whole = tensors.joined([x, _mirrored(x, length - x.shape[-1])], last, (*batch, length))
        spectrum = _folded(whole, (kept, columns), (1, rows))
        order = tensors.ordered_strides(spectrum.shape, [*range(last), last + 1, last])
        _add_lines(frame, "ifft", columns, 1, frame.copy(spectrum, order), middle, length)
        return _add_lines(frame, kind, rows, scale, _swapped(middle), signal(target))
    _add_lines(frame, kind, rows, scale, signal(x), _swapped(middle), length)
    if not is_real:
        spectrum = _folded(target, (rows, columns), (1, rows))
        return _transform(frame, kind, columns, 1, middle, _as_view(spectrum))
    shape = (*batch, columns, kept)
    half = frame.allocate(ArrayType(shape, dtype), row_major(shape))
    _transform(frame, "fft", columns, 1, middle, _swapped(half))
    mirror = _mirrored(tensors.stepped(half, last, columns - 1, -1, shape), rows - kept)
    whole = tensors.joined([half, mirror], last + 1, (*batch, columns, rows))
    count, rest = divmod(target.shape[-1], rows)
    for first, size in [(0, (count, rows)), (count, (1, rest))]:
        part = tensors.cropped(whole, [*[0] * last, first, 0], (*batch, *size))
        frame.store(part, _as_view(_folded(target, size, (rows, 1), first * rows)))
    return None


def _by_convolution(op: Fourier, given: Value) -> Value:
    """As a `Transform` does it, but on whole arrays."""
    length, last, dtype = op.length, given.ndim - 1, complex_dtype(given.dtype)
    padded = convolved_length(length)
    x = convert(move_axis(given, op.axis, last), dtype)
    if op.kind == "irfft":
        mirror = Flip(last)(crop_axis(x, last, 1, length - x.shape[last] + 1))
        x = concatenate([x, scalar.conj(mirror)], last)
    places = Iota(length)()
    turns = scalar.remainder(scalar.multiply(places, places), 2 * length)
    angles = scalar.multiply(convert(turns, FLOAT64), (-1, 1)[op.is_inverse] * math.pi / length)
    chirp = convert(scalar.make_complex(scalar.cos(angles), scalar.sin(angles)), dtype)
    ends = [pad(chirp, [(0, padded - 2 * length + 1)]), Flip(0)(crop_axis(chirp, 0, 1, length))]
    weights = scalar.multiply(scalar.conj(concatenate(ends, 0)), op.scale)
    terms = pad(scalar.multiply(x, chirp), [*[(0, 0)] * last, (0, padded - length)])
    spectra = [Fourier("fft", padded, "backward", own.ndim - 1)(own) for own in (terms, weights)]
    sums = Fourier("ifft", padded, "backward", last)(scalar.multiply(*spectra))
    (type,) = op.infer(given.type)
    count = type.shape[op.axis]
    found = scalar.multiply(crop_axis(sums, last, 0, count), crop_axis(chirp, 0, 0, count))
    return move_axis(convert(found, type.dtype), last, op.axis)
