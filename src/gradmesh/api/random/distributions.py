"""The other distributions. All are drawn in double precision, and then rounded to their dtype."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import as_array, as_axis, cast, shape_of, value_of
from gradmesh.api.random import basic
from gradmesh.api.random.basic import ShapeLike, as_key, check_broadcast, draw, float_dtype
from gradmesh.api.scope import known
from gradmesh.api.standard import elementary, elementwise, indexing, linalg, searching, statistics
from gradmesh.api.standard.compile_when_large import made_together
from gradmesh.api.standard.elementary import exp, log
from gradmesh.api.standard.elementwise import where
from gradmesh.ir import FLOAT64, INDEX, DType, Literal, Value, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.threefry import UINT64, threefry
from gradmesh.primitives.control.calls import require
from gradmesh.primitives.special import functions

# Counts stay well inside int64.
_MOST_MEAN = 2.0**62


def _open(words: Value) -> Array:
    """Values strictly between 0 and 1, which lie alike near both ends."""
    whole = convert(convert(scalar.right_shift(words, 12), INDEX), FLOAT64)
    return (Array(whole) + 0.5) * 2.0**-52


def _stream(words: Value, number: int) -> Value:
    """Other words for the same elements."""
    return threefry(words, literal(number, UINT64))


def _checked(holds: Array, x: Array, needs: str) -> Array:
    condition = value_of(holds)
    if isinstance(condition, Literal) and condition.whole():
        return x
    return Array(require(condition, value_of(x), f"random.{needs}"))


def _parameter(what: str, name: str, x: ArrayLike) -> Array:
    if isinstance(x, tuple):
        raise TypeError(f"random.{what} takes {name} before the shape, got the tuple {x} for it")
    return Array(cast(x, FLOAT64))


def _positive(what: str, name: str, x: ArrayLike) -> Array:
    own = _parameter(what, name, x)
    return _checked(~(own <= 0), own, f"{what} needs {name} > 0")


def _sample(
    what: str,
    key: ArrayLike,
    shape: ShapeLike | None,
    dtype: DType,
    make: Callable[[Value], Array],
    *parameters: Array,
) -> Array:
    """The shape defaults to that of the parameters."""

    def finish(words: Value) -> Value:
        check_broadcast(what, words.shape, *map(value_of, parameters))
        return cast(make(words), dtype)

    lengths = broadcast_shapes(*map(shape_of, parameters)) if shape is None else shape
    size = math.prod(map(capacity, basic.as_shape(what, lengths)))
    return made_together(size, lambda: draw(what, key, lengths, finish))


def _by_inversion(
    what: str, key: ArrayLike, shape: ShapeLike, dtype: Any, quantile: Callable[[Array], Array]
) -> Array:
    return _sample(what, key, shape, float_dtype(what, dtype), lambda x: quantile(_open(x)))


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Waiting times with a mean of 1."""
    return _by_inversion("exponential", key, shape, dtype, lambda u: -log(u))


def gumbel(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Standard Gumbel values."""
    return _by_inversion("gumbel", key, shape, dtype, lambda u: -log(-log(u)))


def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Standard logistic values."""
    return _by_inversion("logistic", key, shape, dtype, lambda u: log(u / (1 - u)))


def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Standard Cauchy values."""
    return _by_inversion("cauchy", key, shape, dtype, lambda u: elementary.tan((u - 0.5) * math.pi))


def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Standard Laplace values."""

    def quantile(u: Array) -> Array:
        return elementary.copysign(log(2 * elementwise.minimum(u, 1 - u)), u - 0.5)

    return _by_inversion("laplace", key, shape, dtype, quantile)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Standard normal values, given that they lie between two bounds."""
    what = "truncated_normal"
    low, high = _parameter(what, "lower", lower), _parameter(what, "upper", upper)
    # The distribution function keeps its digits only in the lower tail.
    flips = low > -high
    start, stop = (
        Array(functions.ndtr(value_of(where(flips, -x, y)))) for x, y in ((high, low), (low, high))
    )
    stop = _checked(~(stop <= start), stop, f"{what} needs lower < upper, and a bound within 37")

    def make(words: Value) -> Array:
        x = Array(functions.ndtri(value_of(start + (stop - start) * _open(words))))
        return elementwise.clip(where(flips, -x, x), low, high)

    return _sample(what, key, shape, float_dtype(what, dtype), make, low, high)


def _gamma_factors(words: Value, a: Array) -> tuple[Array, Array | None]:
    """A draw for a shape of at least 1, and the logarithm of the factor that a smaller one adds."""
    value = value_of(a)
    if (number := known(value)) is not None and not a.ndim and number.whole() >= 1:
        return Array(functions.gamma_draw(words, value)), None
    boosted = Array(functions.gamma_draw(words, value_of(where(a < 1, a + 1, a))))
    return boosted, where(a < 1, log(_open(_stream(words, 0))) / a, 0)


def _gamma(words: Value, a: Array) -> Array:
    x, shrink = _gamma_factors(words, a)
    return x if shrink is None else x * exp(shrink)


def _log_gamma(words: Value, a: Array) -> Array:
    x, shrink = _gamma_factors(words, a)
    return log(x) if shrink is None else log(x) + shrink


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Gamma values with the shape parameter `a` and a scale of 1. They have a derivative by `a`."""
    a, result = _positive("gamma", "a", a), float_dtype("gamma", dtype)
    return _sample("gamma", key, shape, result, lambda words: _gamma(words, a), a)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The logarithm of `gamma`'s values, which does not underflow for a small `a`."""
    a, result = _positive("loggamma", "a", a), float_dtype("loggamma", dtype)
    return _sample("loggamma", key, shape, result, lambda words: _log_gamma(words, a), a)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Chi-squared values with `df` degrees of freedom."""
    df, result = _positive("chisquare", "df", df), float_dtype("chisquare", dtype)
    return _sample("chisquare", key, shape, result, lambda words: 2 * _gamma(words, df / 2), df)


def t(key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Student's t values with `df` degrees of freedom."""
    df = _positive("t", "df", df)

    def make(words: Value) -> Array:
        normal = Array(functions.ndtri(value_of(_open(_stream(words, 1)))))
        return normal * exp((log(df / 2) - _log_gamma(words, df / 2)) / 2)

    return _sample("t", key, shape, float_dtype("t", dtype), make, df)


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Beta values, with derivatives by `a` and `b`."""
    a, b = _positive("beta", "a", a), _positive("beta", "b", b)

    def make(words: Value) -> Array:
        return elementary.sigmoid(_log_gamma(words, a) - _log_gamma(_stream(words, 1), b))

    return _sample("beta", key, shape, float_dtype("beta", dtype), make, a, b)


def _with_event(what: str, shape: ShapeLike | None, x: Array) -> Any:
    """A shape that leaves out the last axis of a parameter, with that axis."""
    if not x.ndim:
        raise ValueError(f"random.{what} needs parameters with at least one axis")
    return None if shape is None else (*basic.as_shape(what, shape), x.shape[-1])


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Vectors that sum to 1 along the last axis of `alpha`. The shape leaves out that axis."""
    alpha = _positive("dirichlet", "alpha", as_array(alpha))
    lengths, result = _with_event("dirichlet", shape, alpha), float_dtype("dirichlet", dtype)
    return _sample(
        "dirichlet", key, lengths, result, lambda x: statistics.softmax(_log_gamma(x, alpha)), alpha
    )


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Normal vectors, for a positive definite `cov`. The shape leaves out their axis."""
    what = "multivariate_normal"
    centre, root = Array(cast(mean, FLOAT64)), linalg.cholesky(Array(cast(cov, FLOAT64)))

    def make(words: Value) -> Array:
        normal = Array(functions.ndtri(value_of(_open(words))))
        return centre + (normal[..., None, :] @ root.mT)[..., 0, :]

    lengths = _with_event(what, shape, centre)
    return _sample(what, key, lengths, float_dtype(what, dtype), make, centre, root[..., 0])


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Counts with the mean `lam`."""
    result = INDEX if dtype is None else as_dtype(dtype)
    if result.kind not in "iu":
        raise TypeError(f"random.poisson needs an integer dtype, got {result}")
    # No count with a chance of 1e-20 lies ten deviations out.
    room = min(_MOST_MEAN, float(np.iinfo(result).max))
    most = room - 10 * math.sqrt(room)
    mean = _parameter("poisson", "lam", lam)
    mean = _checked((mean >= 0) & (mean <= most), mean, f"poisson needs 0 <= lam <= {most:.3g}")
    return _sample(
        "poisson",
        key,
        shape,
        result,
        lambda x: Array(functions.poisson_draw(x, value_of(mean))),
        mean,
    )


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike = None,
    axis: int = 0,
) -> Array:
    """Elements of `a` along `axis`, or for an integer, of `arange(a)`.

    Their chances are equal, or in proportion to `p`. Without `replace`, each is drawn at most once.
    """
    as_key("choice", key)
    is_count, lengths = not np.ndim(a), basic.as_shape("choice", shape)
    axis = 0 if is_count else as_axis(axis, np.ndim(a))
    size, count = operator.index(a) if is_count else np.shape(a)[axis], math.prod(lengths)
    if size < (count if not replace else min(count, 1)):
        raise ValueError(f"random.choice cannot draw {count} elements from {size}")
    if p is not None:
        places = _weighted(key, size, lengths, replace, p)
    elif replace:
        places = basic.integers(key, lengths, max(size, 1))
    else:
        places = basic.permutation(key, size)[:count].reshape(lengths)
    return as_array(places) if is_count else indexing.take(a, places, axis=axis)


def _weighted(key: ArrayLike, size: int, shape: Any, replace: bool, p: ArrayLike) -> Array:
    weights = Array(StopGradient()(cast(p, FLOAT64)))
    if weights.shape != (size,):
        raise ValueError(f"random.choice needs {size} chances in p, got shape {weights.shape}")
    least = 1 if replace else math.prod(shape)
    is_valid = (weights >= 0) & (weights < math.inf) & (statistics.count_nonzero(weights) >= least)
    needs = f"choice needs a finite p >= 0, of which at least {least} are not 0"
    weights = _checked(is_valid, weights, needs)
    if not replace:
        # Each element waits at its own rate, and they come in the order of their times.
        times = log(exponential(key, size)) - log(weights)
        return searching.argsort(times)[:least].reshape(shape)
    ends = statistics.cumulative_sum(weights)
    return _sample(
        "choice", key, shape, INDEX, lambda x: searching.searchsorted(ends, _open(x) * ends[-1])
    )
