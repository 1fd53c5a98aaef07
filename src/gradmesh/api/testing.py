"""Checking derivatives against finite differences, and NumPy's assertions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.autodiff.gradients import jvp, vjp
from gradmesh.api.operands import as_array
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard.creation import asarray
from gradmesh.api.standard.statistics import sum
from gradmesh.ir import is_inexact

__all__ = [
    "assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal",
    "assert_array_less", "assert_equal", "check_gradients",
]  # fmt: skip


def _numpys(name: str) -> Callable[..., None]:
    def check(*args: Any, **options: Any) -> None:
        hosts = tree.map(lambda x: on_host(name, x)[()] if isinstance(x, Array) else x, args)
        getattr(np.testing, name)(*hosts, **options)

    check.__name__, check.__doc__ = name, "NumPy's, on the whole arrays."
    return check


assert_allclose, assert_equal = _numpys("assert_allclose"), _numpys("assert_equal")
assert_almost_equal = _numpys("assert_almost_equal")
assert_array_almost_equal = _numpys("assert_array_almost_equal")
assert_array_equal, assert_array_less = _numpys("assert_array_equal"), _numpys("assert_array_less")


def _random_like(nested: Any, rng: np.random.Generator) -> Any:
    def draw(leaf: Any) -> Array:
        x = as_array(leaf)
        values = rng.normal(size=x.shape) * is_inexact(x.dtype)
        return asarray(
            values + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else values, dtype=x.dtype
        )

    return tree.map(draw, nested)


def _inner(first: Any, second: Any) -> tuple[float, float]:
    """The real inner product of two trees, and the size of its terms."""
    pairs = zip(*(map(as_array, tree.leaves(x)) for x in (first, second)), strict=True)
    products = [x * y for x, y in pairs if is_inexact(x.dtype)]
    totals = [(complex(sum(x)).real, float(sum(abs(x)))) for x in products]
    total, size = np.sum([(0.0, 0.0), *totals], axis=0)
    return total, size


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    order: int = 2,
    modes: Sequence[str] = ("forward", "reverse"),
    step: float | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the derivatives of `fn` at `args` match finite differences.

    Each derivative is checked in a random direction, and then differentiated again in each mode.

    Args:
        fn: A function of trees of arrays. Integer arguments are held fixed.
        args: Its arguments, or one tuple of them.
        order: How many derivatives deep to go.
        modes: Any of `"forward"` and `"reverse"`.
        step: The step of the differences: by default 1e-6 in float64, and else 1e-2.
        tolerance: The relative error to accept: by default 1e-5 in float64, and else 1e-2.
        seed: Chooses the directions.
    """
    if order < 1 or not modes or not set(modes) <= {"forward", "reverse"}:
        raise ValueError(f"check_gradients needs an order from 1 and modes, got {order}, {modes}")
    if len(args) == 1 and type(args[0]) is tuple:
        args = args[0]
    dtypes = [as_array(leaf).dtype for leaf in tree.leaves(args)]
    precise = all(d in (np.float64, np.complex128) for d in dtypes if is_inexact(d))
    size, bound = step or (1e-6 if precise else 1e-2), tolerance or (1e-5 if precise else 1e-2)
    rng = np.random.default_rng(seed)

    def moved(direction: Any, distance: float) -> Any:
        return tree.map(
            lambda x, d: x + distance * d if is_inexact(d.dtype) else x, args, direction
        )

    def check(function: Callable[..., Any], path: tuple[str, ...]) -> None:
        direction = _random_like(args, rng)
        ahead, behind = function(*moved(direction, size)), function(*moved(direction, -size))
        weights = _random_like(ahead, rng)
        (high, scale), (low, _) = _inner(weights, ahead), _inner(weights, behind)
        expected, noise = (high - low) / (2 * size), scale / size * (2e-15 if precise else 1e-6)
        derivatives: dict[str, Callable[..., Any]] = {
            "forward": lambda *x: jvp(function, x, direction)[1],
            "reverse": lambda *x: vjp(function, *x)[1](weights),
        }
        for mode in modes:
            found, terms = _inner(
                weights if mode == "forward" else direction, derivatives[mode](*args)
            )
            if not abs(found - expected) <= bound * max(terms, abs(expected)) + noise:
                raise AssertionError(
                    f"the derivative of order {len(path) + 1} by {' over '.join([mode, *path])} "
                    f"mode gives {found} in a random direction, but differences give {expected}"
                )
            if len(path) + 1 < order:
                check(derivatives[mode], (mode, *path))

    check(fn, ())
