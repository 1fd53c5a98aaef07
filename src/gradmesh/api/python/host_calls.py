"""Calls that Python makes while the compiled code runs: SciPy's, and those for random numbers.

    d = cdist(x, centres)   ->   d: float64[60, 3] = callback(x, centres)

A trial on made-up values shows the types of the results, and each call checks them.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.regions import Region
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED
from gradmesh.api.python.deferred import Held, maker
from gradmesh.api.python.outside import is_value
from gradmesh.api.python.session import Session
from gradmesh.api.python.values import Exposure
from gradmesh.api.scope import untraced
from gradmesh.errors import TraceError
from gradmesh.ir import ArrayType, NDArray, Value, bind
from gradmesh.primitives.control.callback import Callback

type Function = Callable[..., Any]
# A longer list of results is no record of a few fields, and its length may well vary.
_MOST_RESULTS = 64


def _example(type: ArrayType, number: int, is_random: bool) -> NDArray:
    """Values that suit most functions: positive, rising, summing to one, or positive definite."""
    shape, rng = type.shape, np.random.default_rng(number)
    if type.dtype.kind in "biu":
        return np.full(shape, 0 if shape else 1 + number + is_random, type.dtype)
    values = rng.uniform(0.1, 0.9, shape)
    if len(shape) == 1 and not is_random:
        values = np.cumsum(values) / np.cumsum(values).sum()
    elif len(shape) > 1 and shape[-1] == shape[-2]:
        values = (values + values.mT) / (4 * shape[-1] or 1) + np.eye(shape[-1])
    return np.asarray(values if shape else (number + 1) / (number + 3), type.dtype)


def _parts(x: Any) -> list[Any] | None:
    """A short sequence's items, and the attributes that some of SciPy's tuples have too."""
    is_sequence = isinstance(x, tuple | list) and len(x) <= _MOST_RESULTS
    return [*x, *getattr(x, "__dict__", {}).values()] if is_sequence else None


def _flattened(x: Any) -> list[Any]:
    parts = _parts(x)
    return [x] if parts is None else [leaf for part in parts for leaf in _flattened(part)]


def _like(x: Any, leaves: Iterator[Any]) -> Any:
    if (parts := _parts(x)) is None:
        return next(leaves)
    parts = [_like(part, leaves) for part in parts]
    if isinstance(x, list):
        return parts[: len(x)]
    made = tuple.__new__(type(x), parts[: len(x)])
    if hasattr(x, "__dict__"):
        vars(made).update(zip(vars(x), parts[len(x) :], strict=True))
    return made


def _type_of(x: Any) -> ArrayType | None:
    if type(x) in NUMBER_DTYPES:
        return ArrayType((), NUMBER_DTYPES[type(x)])
    is_array = type(x) is np.ndarray or isinstance(x, np.generic)
    return ArrayType(x.shape, x.dtype) if is_array and x.dtype in SUPPORTED else None


def _fits(x: Any, example: Any) -> bool:
    found, expected = _type_of(x), _type_of(example)
    if found is None or expected is None:
        return found is expected and (not is_value(example) or x == example)
    return found.shape == expected.shape and np.can_cast(found.dtype, expected.dtype)


def _suits(result: Any, examples: list[Any]) -> bool:
    leaves = _flattened(result)
    return len(leaves) == len(examples) and all(map(_fits, leaves, examples))


def _varies(name: str) -> TraceError:
    return TraceError(
        f"the shape or dtype of what {name} returns depends on the data; call it outside compile, "
        "or through gm.callback with a result of one shape"
    )


def _standing_for(session: Session, name: str, example: Any, values: Iterator[Value]) -> Any:
    if _type_of(example) is not None:
        array = Array(next(values), type(example) in NUMBER_DTYPES)
        return array._boxed() if isinstance(example, np.ndarray) else array
    if is_value(example):
        return example
    # Under `vmap`, each lane would need an object of its own.
    if not all(isinstance(own, Region) or own is session.root for own in sharing.scopes()):
        raise TraceError(f"{name} returns an object, which grad and vmap cannot follow")
    return Held(example)


def call(
    session: Session, name: str, function: Function, trial: Function, args: Any, options: Any
) -> Any:
    """`function(*args, **options)` each time that the code gets here. `trial` has no effect."""
    operands: list[Value] = []
    make = maker((args, options), operands)
    known = [session.known(Array(x)) for x in operands]

    def tried(is_random: bool) -> Any:
        made_up = (_example(x.type, n, is_random) for n, x in enumerate(operands))
        given = [x if own is None else np.array(own) for x, own in zip(made_up, known, strict=True)]
        before = [x.copy() for x in given]
        with untraced(), warnings.catch_warnings(action="ignore"), Held.examples():
            own_args, own_options = make(iter(given))
            result = trial(*own_args, **own_options)
        pairs = zip(given, before, strict=True)
        may_overwrite = any(key.startswith("overwrite") for key in options)
        if not may_overwrite and any(x.tobytes() != y.tobytes() for x, y in pairs):
            raise TraceError(f"{name} writes to an argument; assign its result instead")
        return result

    try:
        example = tried(False)
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(
            f"{name} fails on made-up values of its traced arguments, so the shape of its result "
            f"is not known ({error}); call it through gm.callback"
        ) from None
    examples, other = _flattened(example), example
    with suppress(Exception):
        other = tried(True) if operands else example
    if not _suits(other, examples):
        raise _varies(name)
    types = tuple(filter(None, map(_type_of, examples)))

    def run(*values: NDArray) -> list[NDArray]:
        own_args, own_options = make(iter(values))
        result = function(*own_args, **own_options)
        if not _suits(result, examples):
            raise _varies(name)
        leaves = _flattened(result)
        for position, held in holders:
            held.value = leaves[position]
        return list(map(np.asarray, itertools.compress(leaves, are_arrays)))

    values = iter(bind(Callback(run, types), *operands))
    results = [_standing_for(session, name, x, values) for x in examples]
    holders = [(position, x) for position, x in enumerate(results) if isinstance(x, Held)]
    are_arrays = [isinstance(x, Array) for x in results]
    return _like(example, iter(results))


def of_held(session: Session, x: Held, function: Function, *args: Any, **options: Any) -> Any:
    """`function(x, ...)`, for an object that such a call has returned."""
    name = f"a {type(x.example).__name__}"
    return call(session, name, function, function, (x, *args), options)


def attribute(session: Session, x: Held, name: str) -> Any:
    if not callable(getattr(x.example, name)):
        return of_held(session, x, getattr, name)
    return _Method(session, x, name)


class _Method:
    is_traced_inline = True

    def __init__(self, session: Session, x: Held, name: str) -> None:
        self._session, self._x, self._name = session, x, name

    def __call__(self, *args: Any, **options: Any) -> Any:
        def function(x: Any, *args: Any, **options: Any) -> Any:
            return getattr(x, self._name)(*args, **options)

        args, options = Exposure(self._session, sees_objects=True, stacks=True)((args, options))
        return of_held(self._session, self._x, function, *args, **options)
