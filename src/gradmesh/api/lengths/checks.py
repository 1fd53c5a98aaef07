"""Raising when compiled code finds that lengths do not fit. It calls Python only then."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

from gradmesh.ir import BOOL, INDEX, ArrayType, NDArray, Value, Values, bind, literal
from gradmesh.ir.builder import trace
from gradmesh.ir.source_lines import source_line
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.control.callback import Callback
from gradmesh.primitives.control.calls import Reject
from gradmesh.primitives.control.loop_switch import Switch, switch

# The numbers for the gaps in a message.
type Numbers = Callable[[], Values]


def checked(
    x: Value, holds: Value, error: type[Exception], message: str, numbers: Numbers
) -> Value:
    """`x`, once a condition is known to hold. If nothing reads it, nothing is checked."""
    small = literal(True, BOOL) if x.shape else x
    if numbers is list:
        check = _fixed_check(error, message, small.type)  # type: ignore[arg-type]
        (result,) = bind(check, convert(holds, INDEX), small)
    else:
        (result,) = switch(convert(holds, INDEX), _sides(error, message, numbers, small))
    return scalar.where(result, x, 0) if x.shape else result


def _sides(error: type[Exception], message: str, numbers: Numbers, x: Value) -> Sequence[Numbers]:
    return [lambda: [Reject(error, message, x.dtype)(*numbers())], lambda: [x]]


@functools.lru_cache(maxsize=256)
def _fixed_check(error: type[Exception], message: str, type: ArrayType) -> Switch:
    """Always the same operation, so that work which is repeated after equal checks is shared."""
    sides = (lambda x, n=n: _sides(error, message, list, x)[n]() for n in range(2))
    # Every line shares it, so its error must not name the first that asked.
    with source_line(""):
        return Switch(tuple(trace(side, [type])[0] for side in sides))


def insist(holds: Value, error: type[Exception], message: str, numbers: Numbers) -> None:
    """A check that no value depends on, which must therefore be an effect."""

    def reject(*found: NDArray) -> NoReturn:
        raise error(message.format(*found))

    switch(convert(holds, INDEX), [lambda: bind(Callback(reject), *numbers()), list])
