"""Update rules, with PyTorch's formulas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_array, cast, common_dtype, value_of
from gradmesh.api.scope import invoke
from gradmesh.api.sharding.relayout import relayout
from gradmesh.api.standard.creation import zeros_like
from gradmesh.api.standard.elementary import sqrt
from gradmesh.api.standard.elementwise import pow
from gradmesh.ir import FLOAT64, INDEX, DType
from gradmesh.ir.types import HALVES, kind
from gradmesh.layout import Layout
from gradmesh.nn.operands import rounded, widened
from gradmesh.nn.parameters import matching, names_of
from gradmesh.optimizers.clipping import shrinkage
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.precision import working

# A number, or a function of the number of steps already taken.
type Rate = ArrayLike | Callable[[Array], ArrayLike]
# One number, or patterns on the parameters' names, each with a number.
type Decay = ArrayLike | Mapping[str, float]
# `(parameter, gradient, weight decay, *its moments)` to its change, and then its new moments.
type Change = Callable[..., Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Optimizer:
    """An update rule. Make one with `sgd` or `adamw`.

    Attributes:
        moments: The names of the trees that its state holds.
        rule: Given the rate and the number of this step, from 1, how each parameter changes.
    """

    learning_rate: Rate
    weight_decay: Decay
    max_norm: float | None
    moments: Sequence[str]
    rule: Callable[[Array, Array], Change]

    def init(self, parameters: Any) -> dict[str, Any]:
        """The state before the first step: a count, and trees in the parameters' layouts.

        Moments have at least 32 bits. A parameter of 16 bits also keeps what rounding it lost,
        so that small updates add up.
        """
        leaves, structure = tree.flatten(parameters)
        dtypes = list(map(common_dtype, leaves))
        for dtype, name in zip(dtypes, names_of(structure), strict=True):
            if kind(dtype) != "f":
                raise TypeError(f"an optimiser needs real floats, but {name!r} is {dtype}")
        pairs = list(zip(leaves, dtypes, strict=True))
        step = Array(cast(0, INDEX))
        # A step leaves the count on the parameters' mesh, and should not then compile again.
        meshes = [x.device for x in leaves if isinstance(x, Array) and x.device and x.device.dims]
        state: dict[str, Any] = {"step": relayout(step, Layout([], meshes[0])) if meshes else step}
        for name in self.moments:
            state[name] = structure.unflatten([_zeros(x, working(own)) for x, own in pairs])
        if any(dtype in HALVES for dtype in dtypes):
            lost = [_zeros(x, own) if own in HALVES else None for x, own in pairs]
            state["remainder"] = structure.unflatten(lost)
        return state

    def update(self, parameters: Any, gradients: Any, state: dict[str, Any]) -> None:
        """Take one step: write to the parameters and to the state."""
        leaves, structure = tree.flatten(parameters)
        names, slopes = names_of(structure), _like(structure, gradients, "gradients")
        moments = [_like(structure, state[name], "state") for name in self.moments]
        lost = [None] * len(leaves)
        lost = _like(structure, state["remainder"], "state") if "remainder" in state else lost
        for x, slope, name in zip(leaves, slopes, names, strict=True):
            if not isinstance(x, Array | np.ndarray) or (isinstance(x, Array) and x.weak):
                raise TypeError(f"an optimiser cannot write to the number {name!r}; use gm.asarray")
            if slope is not None and np.shape(slope) != x.shape:
                raise ValueError(f"{name!r} has shape {x.shape}, its gradient {np.shape(slope)}")
        step, rate = as_array(state["step"]), self.learning_rate
        rate = invoke(rate, Array(value_of(step))) if callable(rate) else rate
        rate = Array(cast(rate, FLOAT64))
        change = self.rule(rate, Array(cast(step + 1, FLOAT64)))
        if moments:
            # The state may be split more finely than the parameters, and so then is the work.
            slopes = list(map(_beside, slopes, moments[0]))
        factor = 1 if self.max_norm is None else shrinkage(slopes, self.max_norm)
        rows = zip(leaves, slopes, self._decays(names), lost, *moments, strict=True)
        for x, slope, decay, remainder, *own in rows:
            if slope is None:
                continue
            old, slope = widened(x, x.dtype), widened(slope, x.dtype) * widened(factor, x.dtype)
            delta, *new = change(old, slope, decay, *map(as_array, own))
            for moment, value in zip(own, new, strict=True):
                moment[...] = value
            delta = delta if remainder is None else delta + widened(remainder, x.dtype)
            x[...] = updated = rounded(old + delta, x.dtype)
            if remainder is not None:
                remainder[...] = delta - (widened(updated, x.dtype) - old)
        state["step"][...] = step + 1

    def _decays(self, names: Sequence[str]) -> list[ArrayLike]:
        if not isinstance(decay := self.weight_decay, Mapping):
            return [decay] * len(names)
        patterns = matching("weight_decay", list(decay), names)
        return [0 if pattern is None else decay[pattern] for pattern in patterns]


def _zeros(x: ArrayLike, dtype: DType) -> Array:
    """Zeros in memory of their own, which the first step would otherwise have to make."""
    return zeros_like(x, dtype) + 0


def _beside(slope: ArrayLike, moment: ArrayLike) -> Array | None:
    if slope is None:
        return None
    return Array(LayoutLike(optional=True)(value_of(slope), value_of(moment)))


def _like(structure: tree.Structure, given: Any, what: str) -> list[Any]:
    try:
        return structure.flatten_up_to(given)
    except ValueError as error:
        raise ValueError(f"the {what} must match the parameters: {error}") from None


def _is_zero(x: ArrayLike) -> bool:
    return isinstance(x, int | float) and x == 0


def _require_fraction(what: str, name: str, x: ArrayLike) -> None:
    if isinstance(x, int | float) and not 0 <= x < 1:
        raise ValueError(f"{what} needs {name} from 0 up to 1, got {x}")


def sgd(
    learning_rate: Rate,
    momentum: float = 0.0,
    *,
    nesterov: bool = False,
    weight_decay: Decay = 0.0,
    max_norm: float | None = None,
) -> Optimizer:
    """Gradient descent, with momentum if that is not 0. Weight decay is added to the gradient.

    Its other arguments are those of `adamw`.
    """
    _require_fraction("sgd", "a momentum", momentum)

    def rule(rate: Array, _: Array) -> Change:
        def change(x: Array, slope: Array, decay: ArrayLike, *velocity: Array) -> list[Array]:
            slope = slope if _is_zero(decay) else slope + widened(decay, x.dtype) * x
            new = [momentum * own + slope for own in velocity]
            for own in new:
                slope = slope + momentum * own if nesterov else own
            return [widened(-rate, x.dtype) * slope, *new]

        return change

    moments = [] if _is_zero(momentum) else ["velocity"]
    return Optimizer(learning_rate, weight_decay, max_norm, moments, rule)


def adamw(
    learning_rate: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Decay = 0.01,
    *,
    max_norm: float | None = None,
) -> Optimizer:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    Args:
        learning_rate: A number, or a function of the number of steps already taken.
        betas: How much of the gradient's mean, and of its mean square, each step keeps.
        eps: What is added to the root of the mean square.
        weight_decay: A number, or a dict of patterns on the parameters' names, each with a
            number. The first match decides, and a parameter with none does not decay.
        max_norm: A global norm to which the gradients are clipped first.
    """
    first, second = betas
    for beta in betas:
        _require_fraction("adamw", "betas", beta)

    def rule(rate: Array, step: Array) -> Change:
        stride, gain = -rate / (1 - pow(first, step)), 1 / sqrt(1 - pow(second, step))

        def change(
            x: Array, slope: Array, decay: ArrayLike, mean: Array, square: Array
        ) -> list[Array]:
            mean = mean + (1 - first) * (slope - mean)
            square = second * square + (1 - second) * slope * slope
            delta = widened(stride, x.dtype) * mean / (sqrt(square) * widened(gain, x.dtype) + eps)
            delta = delta if _is_zero(decay) else delta - widened(rate * decay, x.dtype) * x
            return [delta, mean, square]

        return change

    return Optimizer(learning_rate, weight_decay, max_norm, ["mean", "square"], rule)
