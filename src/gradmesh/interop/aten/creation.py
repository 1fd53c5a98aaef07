"""New tensors, conversions, random draws, and numbers for Python."""

from collections.abc import Callable
from typing import Any

import gradmesh as gm
from gradmesh import Array, nn, random
from gradmesh.api.scope import is_eager
from gradmesh.interop.aten.table import define, rule
from gradmesh.interop.traced_numbers import number_of, truth
from gradmesh.primitives.control.calls import require

type Keys = Callable[[], Array]


def _filled(value: Any, dtype: Any) -> Array:
    """One element, which is then broadcast."""
    return gm.asarray(value).astype(dtype)


@rule("arange")
def _arange(*arguments: Any) -> Array:
    *bounds, _ = arguments
    return gm.arange(*bounds)


@rule("native_dropout", "random")
def _native_dropout(keys: Keys, x: Array, p: float, is_training: bool | None) -> Any:
    if is_training is False or p == 0:
        return x, True
    key = keys()
    return nn.dropout(key, x, p), nn.dropout(key, gm.ones_like(x), p) != 0


@rule("multinomial", "random")
def _multinomial(keys: Keys, weights: Array, count: int, replaces: bool, _: Any) -> Any:
    scores = gm.log(weights.astype(gm.float32))
    if replaces:
        noise = random.gumbel(keys(), (*scores.shape[:-1], count, scores.shape[-1]))
        return gm.argmax(scores[..., None, :] + noise, -1)
    return gm.top_k(scores + random.gumbel(keys(), scores.shape), count)[1]


def _assert(condition: Array, message: str = "an assertion of the module failed", *_: Any) -> None:
    holds = (condition != 0).reshape(())
    if not is_eager():
        require(holds._read(), holds._read(), message)
    elif not holds:
        raise RuntimeError(message)


def _uniform(keys: Keys, shape: Any, dtype: Any, low: Any = 0.0, high: Any = 1.0) -> Array:
    return random.uniform(keys(), tuple(shape), low, high, dtype=dtype)


def _integers(keys: Keys, shape: Any, *bounds: int) -> Array:
    low, high = (0, *bounds)[-2:]
    return random.integers(keys(), tuple(shape), low, high)


define(
    {
        "empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided "
        "zeros.default zeros_like new_zeros zero": lambda *_: 0,
        "ones.default ones_like new_ones": lambda *_: 1,
        "full.default full_like new_full": lambda *arguments: _filled(*arguments[-2:]),
        "scalar_tensor": _filled,
        "fill": lambda x, value: _filled(value, x.dtype),
        "clone lift_fresh lift_fresh_copy": lambda x: x,
        "_to_copy": lambda x, dtype: x,
        "copy.default": lambda _, source: source,
        "eye": lambda *arguments: gm.eye(*arguments[:-1]),
        "linspace.default": lambda start, end, steps, _: gm.linspace(start, end, steps),
    }
)
define(
    {
        "_local_scalar_dense": number_of,
        "is_nonzero": lambda x: truth(x) if x.size == 1 else NotImplemented,
        "equal": lambda x, y: x.shape == y.shape and bool(gm.all(x == y)),
        "allclose": lambda *arguments: bool(gm.allclose(*arguments)),
        "_is_all_true": gm.all,
        "_is_any_true": gm.any,
        "_assert_async": _assert,
        "_assert_tensor_metadata": lambda *_: None,
    },
    "unpredictable",
)
define(
    {
        "rand.default": _uniform,
        "rand_like.default": lambda keys, x, dtype: _uniform(keys, x.shape, dtype),
        "uniform": lambda keys, x, low, high, _: _uniform(keys, x.shape, x.dtype, low, high),
        "randn.default": lambda keys, shape, dtype: random.normal(keys(), tuple(shape), dtype),
        "randn_like.default": lambda keys, x, dtype: random.normal(keys(), x.shape, dtype),
        "normal_functional": lambda keys, x, mean, deviation, _: (
            random.normal(keys(), x.shape, x.dtype) * deviation + mean
        ),
        "exponential": lambda keys, x, rate, _: random.exponential(keys(), x.shape) / rate,
        "randint.default": lambda keys, high, shape, _: _integers(keys, shape, high),
        "randint.low": lambda keys, low, high, shape, _: _integers(keys, shape, low, high),
        "randint_like.default randint_like.low_dtype": lambda keys, x, *rest: _integers(
            keys, x.shape, *rest[:-1]
        ),
        "randperm.default": lambda keys, count, _: random.permutation(keys(), count),
        "bernoulli.default": lambda keys, p, _: random.bernoulli(keys(), p),
        "bernoulli.p bernoulli.Tensor": lambda keys, x, p, _: random.bernoulli(keys(), p, x.shape),
        # Where it does nothing, the decomposition returns the tensor itself.
        "dropout": lambda keys, x, p, is_training: (
            nn.dropout(keys(), x, p) if is_training and p else NotImplemented
        ),
    },
    "random",
)
