"""The errors of compiled elementary functions, against `long double`.

Run as a script, this prints the table of docs/accuracy.md.
"""

import sys

import numpy as np

import gradmesh as gm
from gradmesh.api.operands import value_of
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS

LONG = np.longdouble
UNARY = [
    *["exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "sigmoid", "erf"],
    *["sin", "cos", "tan", "asin", "acos", "atan"],
    *["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"],
]
BINARY = ["pow", "atan2", "hypot", "logaddexp"]


def long_erf(x):
    """A series of positive terms, since NumPy and SciPy have no `erf` of `long double`."""
    size = np.minimum(np.abs(x), 7)
    total, term = np.zeros_like(size), size
    for k in range(1, 170):
        total, term = total + term, term * 2 * size * size / (2 * k + 1)
    return np.copysign(total * np.exp(-size * size) / np.sqrt(np.arctan(LONG(1))), x)


def native(name):
    return gm.compile(lambda *x: gm.Array(SCALAR_OPS[name](*map(value_of, x))))


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 10, np.pi / 2, np.pi, 2.0**info.nmant + 1, np.inf, np.nan]
    sizes += [info.smallest_subnormal, info.tiny, info.eps, info.max, 1 - info.epsneg, 1 + info.eps]
    return np.array([sign * size for size in sizes for sign in (1, -1)], dtype)


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def arguments(rng, dtype, count):
    """All bit patterns alike, and more where functions turn, vanish, overflow or change method."""
    info, signs = np.finfo(dtype), rng.choice([-1, 1], count)
    nearly_one = 1 + signs * 2 ** rng.uniform(-info.nmant, 0, count)
    edges = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)])
    groups = [
        *(rng.uniform(-width, width, count) for width in (1, 2, 8, 1.1 * edges[0])),
        signs * 2 ** rng.uniform(-info.nmant - 4, 64, count),
        rng.permutation(signs) * nearly_one,
        np.rint(2 ** rng.uniform(0, info.nmant, count)) * np.arctan(LONG(1)) * 2,
        signs * rng.choice(edges, count) + rng.uniform(-2, 2, count),
    ]
    return np.concatenate([any_bits(rng, dtype, count), *(x.astype(dtype) for x in groups)])


def operands(name, dtype, count, seed=0):
    rng, special = np.random.default_rng(seed), specials(dtype)
    x = arguments(rng, dtype, count)
    if name in UNARY:
        return [np.concatenate([special, x])]
    if name == "pow":
        # Results that cover the whole range, half of them with whole exponents.
        y = rng.uniform(-1.2, 1.1, x.size) * np.finfo(dtype).maxexp / np.log2(np.abs(x))
        y = np.where(rng.random(x.size) < 0.5, np.rint(y), y).astype(dtype)
    else:
        y = (x * rng.uniform(-3, 3, x.size)).astype(dtype)
    y = np.where(rng.random(x.size) < 0.3, rng.permutation(x), y)
    pairs = np.meshgrid(special, special)
    return [np.concatenate([own.ravel(), rest]) for own, rest in zip(pairs, (x, y), strict=True)]


def ulps(got, exact, scale=0):
    """The error in units of the last place of `exact`, or of `scale` if that is larger.

    A wrong NaN, infinity or sign of zero is an infinite error.
    """
    info = np.finfo(got.dtype)
    rounded, size = exact.astype(got.dtype), np.maximum(np.abs(exact), scale)
    exponent = np.frexp(np.clip(size, info.tiny, info.max))[1]
    error = np.abs(got - exact) / np.ldexp(LONG(1), exponent - 1 - info.nmant)
    same = (got == rounded) | (np.isnan(got) & np.isnan(exact))
    error = np.where(np.isfinite(error), error, np.where(same, 0, np.inf))
    return np.where((exact == 0) & (got == 0) & (np.signbit(got) != np.signbit(exact)), 9e9, error)


@np.errstate(all="ignore")
def worst(name, dtype, count, function=None, seed=0):
    """The largest error in ulps, and the arguments that give it."""
    given = operands(name, dtype, count, seed)
    reference = long_erf if name == "erf" else SCALAR_OPS[name].function
    exact = reference(*(x.astype(LONG) for x in given))
    # Where its two terms cancel, logaddexp is as good as they are, here as in NumPy.
    scale = np.abs(np.maximum(*given)) if name == "logaddexp" else 0
    errors = ulps(np.asarray((function or native(name))(*given)), exact, scale)
    return float(errors.max()), [x[errors.argmax()] for x in given]


if __name__ == "__main__":
    print("| Function | float32 | float64 |\n| --- | --- | --- |")
    for name in sys.argv[2:] or UNARY + BINARY:
        found = [worst(name, dtype, int(sys.argv[1]) // 9) for dtype in (np.float32, np.float64)]
        cells = [f"{error:.2f}" + f" at {where}" * (error > 4) for error, where in found]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
