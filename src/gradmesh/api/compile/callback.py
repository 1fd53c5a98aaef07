"""`callback`: Python code that a compiled program calls as it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.dtypes import as_dtype, unmasked
from gradmesh.api.operands import value_of
from gradmesh.api.scope import is_eager, known, untraced
from gradmesh.ir import ArrayType, Constant, NDArray, Var, bind
from gradmesh.ir.builder import escaped_error
from gradmesh.ir.types import kind
from gradmesh.primitives.control.callback import Callback

_ARRAYS = (Array, np.ndarray, np.generic, int, float, complex)


def callback(fn: Callable[..., Any], *args: Any, result: Any = None) -> Any:
    """Call `fn(*args)` when the program gets here, with each array as a whole NumPy array.

    Calls happen in program order, once in each process, and not again when a gradient recomputes
    a value. An exception in `fn` ends the compiled call, which raises it.

    Args:
        fn: Any Python function.
        args: Trees of arrays and numbers. Other leaves, such as strings, are passed as they are.
        result: A tree of arrays with the shapes and dtypes of those that `fn` returns. Without it,
            what `fn` returns is ignored.
    """
    if not callable(fn):
        raise TypeError(f"callback needs a function as its first argument, got {fn!r}")
    leaves, structure = tree.flatten(args)
    values = {p: value_of(leaf) for p, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}
    fixed = {p: leaf for p, leaf in enumerate(leaves) if p not in values}
    examples, outline = tree.flatten(result)
    types = tuple(map(_type_of, examples))
    positions = list(values)

    def call(*arrays: NDArray) -> Sequence[NDArray]:
        given = fixed | dict(zip(positions, arrays, strict=True))
        with untraced():
            returned = fn(*structure.unflatten([given[p] for p in range(len(given))]))
            return _checked(returned, outline, types) if types else ()

    op, operands = Callback(call, types), list(values.values())
    if not is_eager() or (types and any(isinstance(x, Var) for x in operands)):
        return outline.unflatten(map(Array, bind(op, *operands)))
    # A trace that also runs the code must not record the call, or it would happen again.
    constants = []
    for operand in operands:
        if (constant := known(operand)) is None:
            raise escaped_error(operand)  # type: ignore[arg-type]
        constants.append(constant)
    with untraced():
        if all(x.layout.mesh.is_local for x in constants):
            results = list(map(Constant.of, op.evaluate(*[x.whole() for x in constants])))
        else:
            results = list(bind(op, *constants))  # type: ignore[arg-type]
    return outline.unflatten(map(Array, results))


def _type_of(example: Any) -> ArrayType:
    if not hasattr(example, "shape") or not hasattr(example, "dtype"):
        example = np.asarray(example)
    return ArrayType(tuple(example.shape), as_dtype(example.dtype))


def _checked(returned: Any, outline: tree.Structure, types: Sequence[ArrayType]) -> list[NDArray]:
    try:
        leaves = outline.flatten_up_to(returned)
    except ValueError as error:
        raise TypeError(
            f"callback's function must return the structure of result=, {outline}: {error}"
        ) from None
    arrays = []
    for position, (leaf, type) in enumerate(zip(leaves, types, strict=True)):
        array = unmasked(leaf)
        # Precision may be lost, but not a fraction or an imaginary part.
        fits = kind(array.dtype) in {"b": "b", "f": "biuf", "c": "biufc"}.get(
            kind(type.dtype), "biu"
        )
        if array.shape != type.shape or not fits:
            raise TypeError(
                f"callback's function must return {type} for "
                f"{tree.paths(outline, 'result')[position]}, got "
                f"{ArrayType(array.shape, array.dtype)}; make result= match what it returns"
            )
        arrays.append(array.astype(type.dtype))
    return arrays
