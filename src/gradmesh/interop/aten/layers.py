"""Layers that stay whole, since `gm.nn` has faster forms of them than their parts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gradmesh as gm
from gradmesh import Array, nn
from gradmesh.api.python.session import current_session
from gradmesh.api.scope import demanded
from gradmesh.interop.aten.table import define, rule
from gradmesh.interop.stand_ins import is_traced
from gradmesh.primitives.precision import working

_REDUCTIONS: Any = ("none", "mean", "sum")


def _last(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _moments(x: Array, axes: tuple[int, ...], eps: float, keeps: bool) -> tuple[Any, Any]:
    """The mean, and the inverse of the standard deviation."""
    wide = x.astype(gm.promote_types(x.dtype, gm.float32))
    return gm.mean(wide, axes, keepdims=keeps), 1 / gm.sqrt(
        gm.var(wide, axes, keepdims=keeps) + eps
    )


@rule("linear")
def _linear(x: Array, weight: Array, bias: Array | None) -> Any:
    return nn.linear(x, weight, bias) if weight.ndim == 2 else NotImplemented


@rule("layer_norm")
def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float, *_: Any) -> Any:
    return nn.layer_norm(x, weight, bias, axis=_last(shape), eps=eps)


@rule("native_layer_norm")
def _native_layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    return _layer_norm(x, shape, weight, bias, eps), *_moments(x, _last(shape), eps, True)


@rule("native_group_norm")
def _native_group_norm(x: Array, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, _, _, groups, eps = sizes
    moments = _moments(x.reshape(batch, groups, -1), (2,), eps, False)
    return nn.group_norm(x, groups, weight, bias, eps), *moments


@rule("batch_norm", writes=(3, 4))
def _batch_norm(x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    is_training, momentum, eps = options[:3]
    return nn.batch_norm(x, mean, variance, weight, bias, is_training, momentum, eps)


@rule("native_batch_norm _native_batch_norm_legit.default", "unpredictable", writes=(3, 4))
def _native_batch_norm(x: Array, *arguments: Any) -> Any:
    *_, is_training, _, eps = arguments
    axes = (0, *range(2, x.ndim))
    moments = _moments(x, axes, eps, False) if is_training else [gm.zeros(0, x.dtype)] * 2
    return _batch_norm(x, *arguments).astype(x.dtype), *moments


def _fixed_mask(mask: Array) -> Any:
    """The values of a boolean mask, if the function that is being compiled fixes them."""
    session = current_session()
    if session is None or mask.dtype != gm.bool or not session.is_decided(mask):
        return None
    found = demanded(mask._read())
    return found and found.whole()


@rule("scaled_dot_product_attention", "random")
def _attention(keys: Callable[[], Array], q: Array, k: Array, v: Array, *options: Any) -> Any:
    mask, dropout, is_causal, scale, _ = options
    shape = q.shape[-2], k.shape[-2]
    # While they are traced, models spell out masks that the kernel does faster without.
    if mask is not None and not is_traced(shape) and (values := _fixed_mask(mask)) is not None:
        if values.all():
            mask = None
        elif (values == np.tri(*shape, dtype=bool)).all():
            mask, is_causal = None, True
    if min(q.ndim, k.ndim) > 2 and q.shape[-3] == 1:
        q = gm.broadcast_to(q, (*q.shape[:-3], k.shape[-3], *q.shape[-2:]))
    key = keys() if dropout else None
    return nn.attention(
        q, k, v, mask=mask, causal=is_causal, scale=scale, dropout_p=dropout, key=key
    )


@rule("cross_entropy_loss")
def _cross_entropy(
    logits: Array, labels: Array, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Array:
    return nn.cross_entropy(
        logits,
        labels,
        axis=min(1, logits.ndim - 1),
        weight=weight,
        ignore_index=ignored,
        label_smoothing=smoothing,
        reduction=_REDUCTIONS[reduction],
    )


@rule("ctc_loss", "unpredictable")
def _ctc_loss(scores: Array, targets: Array, frames: Any, lengths: Any, *options: Any) -> Any:
    """The forward recursion of Graves et al. (2006), over labels with blanks around each."""
    blank, reduction, zeroes_infinity = options
    dtype, lead = scores.dtype, scores.shape[1:-1]
    scores = scores.astype(working(dtype)).reshape(len(scores), -1, scores.shape[-1])
    frames, lengths = (gm.asarray(x).reshape(-1) for x in (frames, lengths))
    # More labels than frames cannot be aligned anyway.
    width = len(scores) if targets.ndim == 1 else min(len(scores), targets.shape[1])
    starts = gm.cumsum(lengths) - lengths
    starts = starts if targets.ndim == 1 else gm.arange(len(lengths)) * targets.shape[1]
    states = gm.arange(2 * width + 1)
    is_label = (states % 2 == 1) & (states < 2 * lengths[:, None])
    places = gm.where(is_label, starts[:, None] + states // 2 + 1, 0)
    labels = gm.concat([gm.full(1, blank, targets.dtype), targets.reshape(-1)])[places]
    may_skip = is_label & (labels != gm.roll(labels, 2, 1))
    # Infinity would make the derivative NaN.
    never = float(np.finfo(scores.dtype).min) / 4

    def shifted(x: Array, by: int) -> Array:
        return gm.pad(x, [(0, 0), (by, 0)], constant_values=never)[:, :-by]

    def step(paths: Array, frame: Any) -> tuple[Array, None]:
        number, own = frame
        ways = gm.logaddexp(paths, shifted(paths, 1))
        ways = gm.logaddexp(ways, gm.where(may_skip, shifted(paths, 2), never))
        ways = gm.maximum(ways + gm.take_along_axis(own, labels, 1), never)
        return gm.where(number < frames[:, None], ways, paths), None

    first = gm.where(states == 0, gm.zeros(labels.shape, scores.dtype), never)
    paths, _ = gm.scan(step, first, (gm.arange(len(scores)), scores))
    is_end = (states == 2 * lengths[:, None]) | (states == 2 * lengths[:, None] - 1)
    losses = -gm.logsumexp(gm.where(is_end & (lengths <= width)[:, None], paths, never), 1)
    losses = gm.where(losses > -never / 2, 0 if zeroes_infinity else gm.inf, losses)
    results = losses.reshape(lead), gm.mean(losses / gm.maximum(lengths, 1)), gm.sum(losses)
    return results[reduction].astype(dtype)


define(
    {
        "rms_norm": lambda x, shape, weight, eps: nn.rms_norm(
            x, weight, axis=_last(shape), eps=eps
        ),
        "group_norm": lambda x, groups, weight, bias, eps, _: nn.group_norm(
            x, groups, weight, bias, eps
        ),
    }
)
define(
    {
        "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *options: _native_batch_norm(
            x, weight, bias, None, None, *options
        ),
        "_native_batch_norm_legit_no_training": lambda *arguments: _native_batch_norm(
            *arguments[:5], False, *arguments[5:]
        ),
        "one_hot": lambda x, count: nn.one_hot(x, int(x.max()) + 1 if count < 0 else count, int),
    },
    "unpredictable",
)
