"""Products of vectors, matrices and tensors."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported, as_dtype
from gradmesh.api.numpy.arguments import arrayed, flat, fresh, typed
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.outputs import require_cast, stored
from gradmesh.api.operands import shape_of, value_of, viewed
from gradmesh.api.standard import einsum as summation, elementwise, linalg, manipulation, products
from gradmesh.api.standard.creation import arange
from gradmesh.api.standard.result_order import as_from
from gradmesh.api.views.steps import Invertible
from gradmesh.ir import Value

__all__ = [
    "cross", "dot", "einsum", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot",
    "vecdot", "vecmat",
]  # fmt: skip


def _with_options(
    product: Callable[..., Array],
    operands: Sequence[ArrayLike],
    out: Any,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **others: Any,
) -> Array:
    if others:
        raise Unsupported(f"a product does not take {', '.join(others)}")
    if dtype is not None:
        for x in operands:
            require_cast(x, as_dtype(dtype), casting)
        operands = [typed(x, dtype) for x in operands]
    return stored(product(*operands), out, casting)


def matmul(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, **options: Any) -> Array:
    """`x1 @ x2`, broadcast over the leading axes."""
    return _with_options(products.matmul, (x1, x2), out, **options)


@direct_when_small
def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, axis: int = -1, *, out: Any = None, **options: Any
) -> Array:
    """`sum(conj(x1) * x2)` along an axis, broadcast over the others."""
    return _with_options(lambda x, y: products.vecdot(x, y, axis), (x1, x2), out, **options)


@direct_when_small
def matvec(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, **options: Any) -> Array:
    """Matrices times vectors, broadcast over the leading axes."""

    def product(matrix: ArrayLike, vector: ArrayLike) -> Array:
        return products.matmul(arrayed(matrix)[..., :, :], arrayed(vector)[..., None])[..., 0]

    return _with_options(product, (x1, x2), out, **options)


@direct_when_small
def vecmat(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, **options: Any) -> Array:
    """Conjugated vectors times matrices, broadcast over the leading axes."""
    return matvec(products.matrix_transpose(x2), elementwise.conj(x1), out, **options)


def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Array:
    """Sum products over pairs of axes: the last `axes` of `a` and first of `b`, or two lists."""
    return products.tensordot(a, b, axes)


def dot(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """Sum products over the last axis of `a` and the last but one of `b`."""
    x, y = arrayed(a), arrayed(b)
    if not x.ndim or not y.ndim:
        return stored(x * y, out, "no")
    return stored(x @ y if y.ndim <= 2 else tensordot(x, y, (-1, -2)), out, "no")


@direct_when_small
def inner(a: ArrayLike, b: ArrayLike, /) -> Array:
    """Sum products over the last axis of each."""
    x, y = arrayed(a), arrayed(b)
    return tensordot(x, y, (-1, -1)) if x.ndim and y.ndim else x * y


@direct_when_small
def vdot(a: ArrayLike, b: ArrayLike, /) -> Array:
    """`sum(conj(a) * b)` over all elements."""
    x, y = arrayed(a), arrayed(b)
    x, y = (x, y) if shape_of(x) == shape_of(y) else (flat(x), flat(y))
    return tensordot(elementwise.conj(x), y, x.ndim)


@direct_when_small
def outer(a: ArrayLike, b: ArrayLike, out: Any = None) -> Array:
    """Each element of `a` times each of `b`, as a matrix."""
    return stored(flat(a)[:, None] * flat(b), out)


@direct
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block of `b` for each element of `a`."""
    x, y = arrayed(a), arrayed(b)
    ndim = max(x.ndim, y.ndim)
    pairs = list(zip(*((1,) * (ndim - own.ndim) + own.shape for own in (x, y)), strict=True))
    x = x.reshape([length for m, _ in pairs for length in (m, 1)])
    y = y.reshape([length for _, n in pairs for length in (1, n)])
    return fresh((x * y).reshape([m * n for m, n in pairs]))


@direct
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross product of the vectors of length 3 along an axis."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = manipulation.moveaxis(a, axisa, -1), manipulation.moveaxis(b, axisb, -1)
    return fresh(manipulation.moveaxis(linalg.cross(x, y), -1, axisc))


def _as_text(operands: Sequence[Any]) -> tuple[str, Sequence[ArrayLike]]:
    """From arrays that are each followed by a list of numbers, and perhaps the result's list."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def spelled(labels: Sequence[Any]) -> str:
        return "".join("..." if label is ... else letters[label] for label in labels)

    arrow = f"->{spelled(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(spelled, operands[1::2])) + arrow, operands[:-1:2]


def _rearranged(subscripts: str, x: Array) -> Array | None:
    """NumPy gives a view of a single operand if it sums nothing."""
    given, arrow, wanted = subscripts.replace(".", "").replace(" ", "").partition("->")
    is_distinct = len(set(given)) == len(given)
    if not (set(given) == set(wanted) if arrow else is_distinct) or not x.ndim:
        return None
    if is_distinct:
        # Each axis is as long as its own number, and so shows where it goes.
        order = np.einsum(subscripts, np.empty(range(x.ndim))).shape
        return manipulation.permute_dims(x, order)
    shape = np.einsum(subscripts, np.broadcast_to(0, x.shape)).shape

    def read(own: Value) -> Value:
        return value_of(summation.einsum(subscripts, Array(own)))

    def write(old: Value, part: Value) -> Value:
        whole = Array(old)
        places = read(value_of(arange(whole.size).reshape(whole.shape)))
        whole.reshape(-1)[Array(places)] = Array(part)
        return value_of(whole)

    return viewed(x, Invertible(read, shape, inverse=write))


def einsum(*operands: Any, out: Any = None, optimize: Any = True, **kwargs: Any) -> Array:
    """Products summed over the letters that the result lacks. Their order is always optimised."""
    is_text = not operands or isinstance(operands[0], str)
    subscripts, arrays = (operands[0], operands[1:]) if is_text else _as_text(operands)
    is_plain = len(arrays) == 1 and out is None and not kwargs
    if is_plain and (view := _rearranged(subscripts, arrayed(arrays[0]))) is not None:
        return view
    result = _with_options(
        lambda *arrays: summation.einsum(subscripts, *arrays),
        arrays,
        out,
        **{"casting": "safe", **kwargs},
    )
    # With more operands, NumPy's search over the models would take long.
    is_asked = out is None and len(arrays) < 3
    return as_from(np.einsum, result, (subscripts, *arrays)) if is_asked else result
