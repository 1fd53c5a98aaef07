"""Views, and moving elements about."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

import gradmesh as gm
from gradmesh import Array
from gradmesh.interop.aten.table import define, rule


def along(x: Array, axis: int, key: Any) -> tuple[Any, ...]:
    """The key that indexes one axis. With the ellipsis, even one element is a view."""
    return (*[slice(None)] * (axis % x.ndim), key, ...)


def _sliced(x: Array, axis: int, start: int | None, end: int | None, step: int) -> Array:
    # PyTorch writes the largest integer for a slice with no end.
    end = None if isinstance(end, int) and end == sys.maxsize else end
    return x[along(x, axis, slice(start, end, step))]


def _selected(x: Array, axis: int, index: int) -> Array:
    return x[along(x, axis, index)]


def _is(length: Any, number: int) -> bool:
    return isinstance(length, int) and length == number


@rule("squeeze", "view")
def _squeeze(x: Array, axes: Any = None) -> Array:
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return gm.squeeze(x, tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


@rule("expand", "view", is_writable=False)
def _expand(x: Array, shape: Sequence[int], _: bool) -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return gm.broadcast_to(x, [old if _is(n, -1) else n for old, n in zip(own, shape, strict=True)])


@rule("unfold", "view", is_writable=False)
def _unfold(x: Array, axis: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    starts = gm.arange(0, x.shape[axis] - size + 1, step)
    windows = gm.take(x, starts[:, None] + gm.arange(size), axis)
    return gm.moveaxis(windows, axis % x.ndim + 1, -1)


@rule("as_strided", "view", is_writable=False, of_storage=True)
def _as_strided(flat: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    positions = gm.asarray(offset)
    for length, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + gm.arange(length) * stride
    return flat[positions]


@rule("split_with_sizes unsafe_split_with_sizes", "rewrite")
def _split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    if sum(sizes) != x.shape[axis]:
        raise RuntimeError(f"split needs sizes that add up to {x.shape[axis]}, got {sizes}")
    parts, start = [], 0
    for size in sizes:
        parts.append(x.narrow(axis, start, size))
        start += size
    return parts


@rule("cat")
def _concatenate(parts: Sequence[Array], axis: int) -> Array:
    # An empty vector may join tensors of any shape.
    kept = [x for x in parts if x.ndim > 1 or not _is(x.size, 0)] or parts[:1]
    return gm.concat(kept, axis=axis)


@rule("constant_pad_nd")
def _pad(x: Array, margins: Sequence[int], value: Any) -> Array:
    pairs = [(0, 0)] * x.ndim + list(zip(margins[-2::-2], margins[::-2], strict=True))
    pairs = pairs[len(pairs) - x.ndim :]
    padded = gm.pad(x, [(max(0, a), max(0, b)) for a, b in pairs], constant_values=value)
    ends = zip(pairs, padded.shape, strict=True)
    return padded[tuple(slice(max(0, -a), n + min(0, b)) for (a, b), n in ends)]


@rule("resize")
def _resize(x: Array, shape: Sequence[int]) -> Array:
    count = torch.Size(shape).numel()
    return gm.pad(x.reshape(-1)[:count], (0, max(0, count - x.size))).reshape(shape)


def _as_real(x: Array) -> Array:
    return gm.stack([x.real, x.imag], -1)


def _as_complex(x: Array) -> Any:
    return x[..., 0] + x[..., 1] * 1j


def _scattered(view: Any) -> Any:
    def scatter(x: Array, source: Array, *where: Any) -> Array:
        result = x.copy()
        view(result, *where)[...] = source
        return result

    return scatter


define(
    {
        "alias": lambda x: x,
        "view.default _unsafe_view": lambda x, shape: x.reshape(shape),
        "_reshape_alias": lambda x, shape, _: x.reshape(shape),
        "permute": gm.permute_dims,
        "transpose.int": lambda x, a, b: gm.swapaxes(x, a, b) if x.ndim else x,
        "t": lambda x: x.T,
        "unsqueeze": gm.expand_dims,
        "slice.Tensor": _sliced,
        "select.int": _selected,
    },
    "view",
)
define({"detach": lambda x: x}, "view", detaches=True)
define({"view_as_real": _as_real}, "view", inverse=_as_complex)
define({"view_as_complex": _as_complex}, "view", inverse=_as_real)
define({"diagonal.default": gm.diagonal}, "view", is_writable=False)
define(
    {
        "flip": lambda x, axes: gm.flip(x, tuple(axes)) if x.ndim else x,
        "repeat": gm.tile,
        "stack": gm.stack,
        "tril": gm.tril,
        "triu": gm.triu,
        "roll": lambda x, shifts, axes: gm.roll(x, tuple(shifts), tuple(axes) or None),
        "slice_scatter": _scattered(_sliced),
        "select_scatter": _scattered(_selected),
    }
)
define(
    {
        "sym_size.int": lambda x, axis: x.shape[axis],
        "sym_stride.int": lambda x, axis: x.stride(axis),
        "sym_numel": lambda x: x.numel(),
        "sym_storage_offset": lambda x: x.storage_offset(),
    },
    "rewrite",
)
