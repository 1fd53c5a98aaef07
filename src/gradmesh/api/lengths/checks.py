"""Raising when compiled code finds that lengths do not fit. It calls Python only then."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from gradmesh.ir import BOOL, INDEX, NDArray, Value, Values, bind, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.control.callback import Callback
from gradmesh.primitives.control.calls import Reject
from gradmesh.primitives.control.loop_switch import switch

# The numbers for the gaps in a message.
type Numbers = Callable[[], Values]


def checked(
    x: Value, holds: Value, error: type[Exception], message: str, numbers: Numbers
) -> Value:
    """`x`, once a condition is known to hold. If nothing reads it, nothing is checked."""
    small = literal(True, BOOL) if x.shape else x
    branches: Sequence[Numbers] = [
        lambda: [Reject(error, message, small.dtype)(*numbers())],
        lambda: [small],
    ]
    (result,) = switch(convert(holds, INDEX), branches)
    return scalar.where(result, x, 0) if x.shape else result


def insist(holds: Value, error: type[Exception], message: str, numbers: Numbers) -> None:
    """A check that no value depends on, which must therefore be an effect."""

    def reject(*found: NDArray) -> NoReturn:
        raise error(message.format(*found))

    switch(convert(holds, INDEX), [lambda: bind(Callback(reject), *numbers()), list])
