"""Functions of each element."""

import operator
from typing import Any

import gradmesh as gm
from gradmesh import Array, nn, special
from gradmesh.interop.aten.table import define, rule

_SAME_NAMES = """acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
bitwise_or bitwise_right_shift bitwise_xor copysign cos cosh digamma erf erfc erfinv exp exp2 expm1
floor_divide fmax fmin fmod gcd hypot i0 lcm lgamma log log10 log1p log2 logaddexp logaddexp2
maximum minimum nextafter reciprocal remainder sigmoid sin sinc sinh sqrt tan tanh"""


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _rounding(function: Any) -> Any:
    return lambda x: x if x.dtype.kind in "biu" else function(x)


@rule("div", "promoting")
def _divide(x: Array, y: Any, rounding: str | None = None) -> Any:
    if rounding != "trunc":
        return x // y if rounding else x / y
    x = gm.asarray(x)
    return (x - gm.fmod(x, y)) // y if x.dtype.kind in "iu" else gm.trunc(x / y)


@rule("clamp", "promoting")
def _clamp(x: Array, low: Any, high: Any) -> Array:
    # At a bound, x shares the derivative with a tensor, and loses it to a number. NaN wins.
    for bound, extreme, passes in (low, gm.maximum, operator.le), (high, gm.minimum, operator.ge):
        if isinstance(bound, Array):
            x = extreme(x, bound)
        elif bound is not None:
            x = gm.where(passes(x, bound) | (bound != bound), bound, x)
    return x


@rule("elu", "promoting")
def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Any:
    negative = gm.expm1(_scaled(gm.where(x > 0, 0, x), input_scale)) * (alpha * scale)
    return gm.where(x > 0, _scaled(x, scale), negative)


@rule("pow", "promoting")
def _power(x: Any, y: Any) -> Any:
    if isinstance(y, int | float) and y in (2, 3):
        return x * x if y == 2 else x * x * x
    if isinstance(y, Array) and y.dtype.kind == "i":
        # A negative power of an integer is truncated, where NumPy raises.
        return gm.where((y < 0) & (abs(x) != 1), 0, gm.pow(x, abs(y)))
    return gm.pow(x, y)


define({name: getattr(gm, name) for name in _SAME_NAMES.split()}, "promoting")
define(
    {
        "add": lambda x, y, alpha: x + _scaled(y, alpha),
        "sub": lambda x, y, alpha: x - _scaled(y, alpha),
        "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
        "__lshift__": gm.left_shift,
        "__rshift__": gm.right_shift,
        "mul": gm.multiply,
        "neg": gm.negative,
        "rsqrt": lambda x: 1 / gm.sqrt(x),
        "ceil": _rounding(gm.ceil),
        "floor": _rounding(gm.floor),
        "trunc": _rounding(gm.trunc),
        "round.default": _rounding(gm.rint),
        "sign": lambda x: (x > 0).astype("i1") - (x < 0).astype("i1"),
        "clamp_min": lambda x, low: _clamp(x, low, None),
        "clamp_max": lambda x, high: _clamp(x, None, high),
        "hardtanh": lambda x, low, high: gm.where(x <= low, low, gm.where(x >= high, high, x)),
        "leaky_relu": lambda x, slope: gm.where(x > 0, x, x * slope),
        "softplus": lambda x, beta, limit: gm.where(x * beta > limit, x, nn.softplus(x, beta)),
        "log_sigmoid": special.log_expit,
        "polygamma": special.polygamma,
        "special_erfcx": special.erfcx,
        "special_i0e": special.i0e,
        "special_i1": special.i1,
        "special_i1e": special.i1e,
        "special_log_ndtr": special.log_ndtr,
        "special_ndtri": special.ndtri,
        "complex": lambda real, imaginary: real + imaginary * 1j,
        "polar": lambda radius, angle: radius * gm.exp(angle * 1j),
    },
    "promoting",
)
define(
    {
        "eq": gm.equal,
        "ne": gm.not_equal,
        "lt": gm.less,
        "le": gm.less_equal,
        "gt": gm.greater,
        "ge": gm.greater_equal,
    },
    "comparing",
)
define(
    {
        "abs": gm.abs,
        "angle": gm.angle,
        "frexp": gm.frexp,
        "_conj _conj_physical": gm.conj,
        "isinf": gm.isinf,
        "isnan": gm.isnan,
        "isfinite": gm.isfinite,
        "signbit": gm.signbit,
        "logical_and": gm.logical_and,
        "logical_not": gm.logical_not,
        "logical_or": gm.logical_or,
        "logical_xor": gm.logical_xor,
        "where.self": gm.where,
        "masked_fill": lambda x, mask, value: gm.where(mask, gm.asarray(value).astype(x.dtype), x),
        "relu": nn.relu,
        "gelu": nn.gelu,
        "silu": nn.silu,
    }
)
