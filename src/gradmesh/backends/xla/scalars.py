"""The scalar operations in XLA: `jax.numpy`'s function, unless that differs from NumPy's."""

# mypy: allow-untyped-calls

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.ir import DType
from gradmesh.primitives.arrays.elementwise import Elementwise
from gradmesh.primitives.arrays.threefry import UINT32, UINT64, threefry_words


def scalar_rule(op: Elementwise, dtype: DType) -> Callable[..., Array] | None:
    if dtype.kind == "f" and op.label in _REAL:
        return _REAL[op.label]
    if op.label in _OWN:
        return _OWN[op.label]
    name = getattr(op.function, "__name__", "")
    return getattr(jnp, name, None) if getattr(np, name, None) is op.function else None


def convert(x: Array, dtype: DType) -> Array:
    if dtype.kind == "b":
        return x.astype(dtype) if x.dtype.kind == "b" else x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    return lax.convert_element_type(x, dtype)


def _divide(x: Array, y: Array) -> Array:
    if y.size < x.size or not y.ndim:
        # XLA would multiply by the reciprocal of a repeated divisor, and 49 / 49 would not be 1.
        y = jnp.where(x == x, y, x)
    return jnp.divide(x, y)


def _floor_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind in "iu":
        return jnp.where(y == 0, 0, jnp.floor_divide(x, y))
    rest = jnp.fmod(x, y)
    quotient = _divide(x - rest, y) - ((rest != 0) & ((y < 0) != (rest < 0)))
    below = jnp.floor(quotient)
    plain = _divide(x, y)
    nearest = jnp.where(quotient == 0, jnp.copysign(0, plain), below + (quotient - below > 0.5))
    return jnp.where(y == 0, plain, nearest)


def _remainder(x: Array, y: Array) -> Array:
    rest = jnp.remainder(x, y)
    return rest if x.dtype.kind in "iu" else jnp.where(rest == 0, jnp.copysign(0, y), rest)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        # NumPy takes a square root where one exponent of a half serves all elements.
        is_root = y == 0.5 if y.size == 1 and x.dtype.kind == "f" else False
        return jnp.where(is_root, jnp.sqrt(x), jnp.power(x, y))
    # JAX looks at only six bits of an integer exponent.
    x, y = jnp.broadcast_arrays(x, y)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        result, square, bits = state
        return jnp.where(bits & 1, result * square, result), square * square, bits >> 1

    return lax.while_loop(lambda state: jnp.any(state[2] > 0), step, (jnp.ones_like(x), x, y))[0]


def _sigmoid(x: Array) -> Array:
    decay = jnp.exp(-jnp.abs(x))
    return jnp.where(x < 0, decay, 1) / (1 + decay)


def _sech_squared(x: Array) -> Array:
    decay = jnp.exp(-2 * jnp.abs(x))
    return 4 * decay / jnp.square(1 + decay)


def _log1p(x: Array) -> Array:
    # XLA's float64 approximation loses seven bits at the lower end of its interval.
    return jnp.where(x < -0.25, jnp.log(1 + x), jnp.log1p(x))


def _atanh(x: Array) -> Array:
    size = jnp.abs(x)
    return jnp.copysign(jnp.log1p(2 * size / (1 - size)) / 2, x)


def _half_exp(size: Array) -> Array:
    """`exp(size) / 2`, which overflows no sooner than it must. XLA's way loses up to nine bits."""
    root = jnp.exp(size / 2)
    return jnp.where(size < 80, jnp.exp(size) / 2, root * lax.optimization_barrier(root / 2))


def _cosh(x: Array) -> Array:
    half = _half_exp(jnp.abs(x))
    return half + 0.25 / half


def _sinh(x: Array) -> Array:
    half = _half_exp(jnp.abs(x))
    series = jnp.zeros_like(x)
    for n in range(19, 1, -2):
        series = (series + 1 / math.factorial(n)) * (x * x)
    return jnp.where(jnp.abs(x) < 1, x + x * series, jnp.copysign(half - 0.25 / half, x))


def _asin(x: Array) -> Array:
    # XLA halves the argument, which the least normal numbers do not survive.
    return jnp.where(jnp.abs(x) < 1e-10, x, jnp.arcsin(x))


def _threefry(key: Array, counter: Array) -> Array:
    words = [half.astype(UINT32) for x in (key, counter) for half in (x >> 32, x)]
    high, low = threefry_words(*words)
    return jnp.asarray(high.astype(UINT64) << 32 | low)


_REAL = {"asin": _asin, "atanh": _atanh, "cosh": _cosh, "log1p": _log1p, "sinh": _sinh}
_OWN: dict[str, Callable[..., Array]] = {
    "divide": _divide,
    "erf": lax.erf,
    "floor_divide": _floor_divide,
    "from_real_parts": lambda x, y: lax.complex(*jnp.broadcast_arrays(x.real, y.real)),
    "pow": _power,
    "remainder": _remainder,
    "sech_squared": _sech_squared,
    "sigmoid": _sigmoid,
    "sign": lambda x: jnp.where(x == 0, 0, jnp.sign(x)),
    "threefry": _threefry,
}
