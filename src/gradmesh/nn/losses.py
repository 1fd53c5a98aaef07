"""Class labels, and the loss of predicting them."""

import operator
from typing import Any, Literal

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import as_array, as_axis, cast, value_of
from gradmesh.api.standard.elementary import exp, log
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.manipulation import expand_dims
from gradmesh.api.standard.statistics import mean, sum as total
from gradmesh.ir import FLOAT32, INDEX
from gradmesh.ir.types import kind
from gradmesh.nn.activations import centred_on_peak
from gradmesh.nn.operands import float_dtype, rounded, widened
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import iota
from gradmesh.primitives.control.calls import require


def _matches(what: str, labels: Array, classes: int, axis: int, skipped: Any = False) -> Array:
    """Whether each class, along a new axis, is the label. A label that is no class raises."""
    if labels.dtype.kind not in "iu":
        raise TypeError(f"{what} needs integer labels, got {labels.dtype}")
    labels = where(skipped, 0, Array(cast(labels, INDEX)))
    is_class = value_of((labels >= 0) & (labels < classes))
    message = f"{what} needs labels from 0 to {classes - 1}, got one outside"
    checked = Array(require(is_class, value_of(labels), message))
    # Narrow labels fit twice as many lanes in a vector.
    narrow = np.dtype(np.int32) if classes < 2**31 else INDEX
    column = expand_dims(Array(cast(checked, narrow)), axis)
    return column == Array(convert(iota((classes, *[1] * (labels.ndim - axis)), 0), narrow))


def one_hot(labels: ArrayLike, num_classes: int, dtype: Any = FLOAT32) -> Array:
    """A new last axis that is 1 at each label, and 0 elsewhere."""
    labels = as_array(labels)
    matches = _matches("one_hot", labels, operator.index(num_classes), labels.ndim)
    return Array(cast(matches, as_dtype(dtype)))


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    weight: ArrayLike = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Array:
    """The negative log-likelihood of the labels under `softmax(logits)`.

    Args:
        logits: Scores, with the classes along `axis`.
        labels: Integers of that shape without `axis`, or probabilities of the same shape.
        axis: The axis of the classes. PyTorch's is 1.
        weight: A weight for each class.
        ignore_index: A label whose examples count neither in the sum nor in the mean's divisor.
        label_smoothing: The share of each label that is spread over all classes.
        reduction: Whether to give the mean over all devices' examples, their sum, or each loss.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"cross_entropy needs 'mean', 'sum' or 'none', got {reduction!r}")
    logits, labels = (
        widened(logits, dtype := float_dtype("cross_entropy", logits)),
        as_array(labels),
    )
    axis = as_axis(axis, logits.ndim)
    classes, is_soft = logits.shape[axis], kind(labels.dtype) == "f"
    expected = logits.shape if is_soft else logits.shape[:axis] + logits.shape[axis + 1 :]
    pairs = zip(labels.shape, expected, strict=False)
    # Lengths that are found at run time are compared then.
    if labels.ndim != len(expected) or any(a != b for a, b in pairs if type(a) is type(b) is int):
        raise ValueError(
            f"cross_entropy of logits {logits.shape} with classes along axis {axis} needs "
            f"{labels.dtype} labels of shape {expected}, got {labels.shape}"
        )
    if weight is not None and np.shape(weight) != (classes,):
        raise ValueError(f"cross_entropy needs {classes} weights, got shape {np.shape(weight)}")
    spread = (classes, *[1] * (logits.ndim - axis - 1))
    weights = widened(1, dtype) if weight is None else widened(weight, dtype).reshape(spread)
    centred = centred_on_peak(logits, axis)
    normalizer = log(total(exp(centred), axis))
    surprise = expand_dims(normalizer, axis) - centred
    if is_soft:
        shares = widened(labels, dtype) * (1 - label_smoothing) + label_smoothing / classes
        # A class that is ruled out costs nothing where it has no share.
        is_moot = (shares == 0) & (surprise == np.inf)
        losses = total(where(is_moot, 0, surprise) * shares * weights, axis)
        divisor: ArrayLike = losses.size
    else:
        skipped = labels == ignore_index
        matches = _matches("cross_entropy", labels, classes, axis, skipped)
        own = weights if weight is None else total(where(matches, weights, 0), axis)
        losses = (normalizer - total(where(matches, centred, 0), axis)) * own
        if label_smoothing:
            losses = (
                losses * (1 - label_smoothing) + mean(surprise * weights, axis) * label_smoothing
            )
        losses = where(skipped, 0, losses)
        divisor = total(where(skipped, 0, own))
    if reduction != "none":
        losses = total(losses) / (divisor if reduction == "mean" else 1)
    return rounded(losses, dtype)
