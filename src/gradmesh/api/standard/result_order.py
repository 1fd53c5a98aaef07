"""The order in which NumPy would store a result's axes.

    (x.T * 2).ravel()   ->   a copy, since NumPy's product is column-major, as `x.T` is

The order decides which reshapes are views, and says nothing of the real storage. NumPy itself is
asked for it, on small models of the operands.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import as_array, holds_arrays
from gradmesh.api.views.steps import Order, Strides, dense, outermost_first
from gradmesh.api.views.view import View
from gradmesh.ir import DType, NDArray, Shape, current_builder

# A model's axes are no longer than this, which leaves two elements after a difference.
_MODEL_LENGTH = 3
_MOST_REMEMBERED = 1024
_ARRAYS = (Array, np.ndarray)


def may_be_permuted(x: Any) -> bool:
    """A quick test, which is false for most arrays whose axes lie in their own order."""
    if isinstance(x, Array):
        view = x._value
        return view.may_be_permuted if type(view) is View else x._order is not None
    if type(x) is np.ndarray:
        return not x.flags.c_contiguous
    return type(x) in (list, tuple) and bool(x) and _are_permuted(x)


def _are_permuted(arrays: Sequence[Any]) -> bool:
    return not isinstance(arrays[0], int | float) and any(map(may_be_permuted, arrays))


def unusual_strides(x: Any) -> Strides | None:
    """The strides that NumPy has or would have for an array, unless it is row-major."""
    if isinstance(x, np.ndarray):
        return None if x.flags.c_contiguous else tuple(step // x.itemsize for step in x.strides)
    if not isinstance(x, Array) or (type(x._value) is not View and x._order is None):
        return None
    view = x._as_view()
    return None if view.is_row_major else view.strides


def _shape(x: Any) -> Shape:
    return x._value.type.shape if isinstance(x, Array) else x.shape


def _unless_usual(order: Order, shape: Shape) -> Order | None:
    long = [axis for axis in order if shape[axis] != 1]
    return None if long == sorted(long) else order


def order_of(x: Any) -> Order | None:
    """An array's axes from the outermost to the innermost, unless that is their own order."""
    strides = unusual_strides(x) if may_be_permuted(x) else None
    return None if strides is None else _unless_usual(outermost_first(strides), _shape(x))


def in_order(result: Array, order: Order | None) -> Array:
    """Give a new result an order."""
    result._order = order and _unless_usual(order, result._value.type.shape)
    return result


def with_strides_of(original: Any, cell: Array) -> Array:
    """A new cell that stands for an array, or a view of it that has the array's strides."""
    if (strides := unusual_strides(original)) is None:
        return cell
    order = outermost_first(strides)
    if strides == dense(cell._value.shape, order):
        return in_order(cell, order)
    view = Array(View(cell._value.type, cell, (), True, strides))
    view._scope = cell._scope
    return view


class _Model(NamedTuple):
    """What decides how NumPy walks through an array."""

    shape: Shape
    dtype: DType
    order: Order
    repeated: tuple[bool, ...]

    @staticmethod
    def of(x: Any) -> _Model:
        if type(x) is not Array or current_builder() is not None:
            return _Model._worked_out(x)
        # Working out a view's strides takes longer than a small operation.
        view = x._value
        key: tuple[Any, ...] = (view.type, x._cell._order)
        if type(view) is View:
            if not view.runs_on_host:
                return _Model._worked_out(x)
            key += (view.cell._value.type, *[step.outline for step in view.steps])
        if (found := _models.get(key)) is None:
            if len(_models) >= _MOST_REMEMBERED:
                _models.clear()
            found = _models[key] = _Model._worked_out(x)
        return found

    @staticmethod
    def _worked_out(x: Any) -> _Model:
        shape, dtype = _shape(x), x.dtype
        strides = unusual_strides(x) if may_be_permuted(x) else None
        return _Model(
            tuple([min(capacity(length), _MODEL_LENGTH) for length in shape]),
            dtype if dtype.kind in "biufc" else np.dtype(np.float32),
            outermost_first(strides) if strides else tuple(range(len(shape))),
            tuple([step == 0 for step in strides or ()]),
        )

    def array(self) -> NDArray:
        """It is a mask that selects everything, or holds a position that is never out of bounds."""
        stored = np.full(
            [self.shape[axis] for axis in self.order], self.dtype.kind not in "iu", self.dtype
        )
        distinct = tuple(slice(1 if same else None) for same in self.repeated)
        return np.broadcast_to(
            stored.transpose(np.argsort(self.order).tolist())[distinct], self.shape
        )


_models: dict[Hashable, _Model] = {}


class _List(tuple[Any, ...]):
    """A list that can be hashed."""


def _modelled(x: Any) -> Any:
    if isinstance(x, _ARRAYS):
        return _Model.of(x)
    if isinstance(x, (list, tuple)):
        return (_List if isinstance(x, list) else tuple)(map(_modelled, x))
    return x


def _built(x: Any) -> Any:
    if type(x) is _Model:
        return x.array()
    if isinstance(x, tuple):
        return (list if type(x) is _List else tuple)(map(_built, x))
    return x


@functools.lru_cache(_MOST_REMEMBERED)
def _orders(function: Any, args: tuple[Any, ...], options: tuple[Any, ...]) -> list[Order | None]:
    """The order of each of a function's results."""
    with np.errstate(all="ignore"):
        found = function(*_built(args), **dict(_built(options)))
    return list(map(order_of, found if isinstance(found, tuple) else [found]))


@functools.lru_cache(_MOST_REMEMBERED)
def _elementwise_order(*models: _Model) -> Order | None:
    try:
        return order_of(np.nditer([*map(_Model.array, models), None], ["zerosize_ok"]).operands[-1])
    except ValueError:
        # Lengths that are found at run time may have different bounds.
        return None


def like_operands[T](result: T, *operands: Any) -> T:
    """Give the result of an elementwise function, or each of several, NumPy's order."""
    new: Any = result
    if type(new) is not Array:
        for part in new if isinstance(new, tuple) else ():
            like_operands(part, *operands)
    elif (ndim := len(new._value.type.shape)) > 1:
        for x in operands:
            if may_be_permuted(x):
                models = [_Model.of(own) for own in operands if isinstance(own, _ARRAYS)]
                if ndim in [len(own.shape) for own in models]:
                    new._order = _elementwise_order(*models)
                break
    return result


def as_from[T](
    function: Any, result: T, args: Sequence[Any], options: Iterable[tuple[str, Any]] = ()
) -> T:
    """Give each new array among some results the order that it has from NumPy's function."""
    results: Any = result if isinstance(result, tuple) else (result,)
    options = tuple(options)
    given = {*map(id, args), *[id(x) for _, x in options]}
    are_new = [
        type(x) is Array and x.ndim > 1 and x._cell is x and id(x) not in given for x in results
    ]
    if not any(are_new):
        return result
    try:
        orders = _orders(function, _modelled(tuple(args)), _modelled(options))
    except ArithmeticError, IndexError, TypeError, ValueError:
        # Other arguments, such as a list of weights, do not fit the models.
        return result
    for x, is_new, order in zip(results, are_new, orders, strict=False):
        if is_new and (order is None or len(order) == x.ndim):
            in_order(x, order)
    return result


def as_indexed(result: Array, x: Array, entries: Sequence[Any]) -> Array:
    """For a key with an index array. In NumPy, `x[:, positions]` is column-major."""
    is_usual = len(entries) == 1 and not (may_be_permuted(x) or may_be_permuted(entries[0]))
    if is_usual or len(result._value.type.shape) < 2:
        return result
    return as_from(operator.getitem, result, (x, tuple(map(_harmless, entries))))


def _harmless(entry: Any) -> Any:
    if isinstance(entry, slice):
        return slice(None)
    if isinstance(entry, list | tuple):
        return np.asarray(entry) if not holds_arrays(entry) else as_array(entry)
    return 0 if isinstance(entry, int | np.integer) and type(entry) is not bool else entry


def follows_order[F: Callable[..., Any]](function: F) -> F:
    """For a function with the name of NumPy's, whose results' order follows its operands'."""
    theirs = getattr(np.fft if "fft" in function.__name__ else np, function.__name__)

    @functools.wraps(function)
    def ordered(*args: Any, **options: Any) -> Any:
        result = function(*args, **options)
        if type(result) is Array and len(result._value.type.shape) < 2:
            return result
        if any(map(may_be_permuted, (*args, *options.values()) if options else args)):
            return as_from(theirs, result, args, options.items())
        return result

    return cast(F, ordered)
