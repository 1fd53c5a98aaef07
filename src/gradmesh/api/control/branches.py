"""`cond` and `switch`. Outside `compile` they are Python's own `if`."""

from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.forks import Fork
from gradmesh.api.control.state import State
from gradmesh.api.operands import as_array, cast, value_of
from gradmesh.api.scope import invoke, is_eager
from gradmesh.ir import BOOL, INDEX, Value
from gradmesh.primitives.arrays.elementwise import CheckIndex
from gradmesh.primitives.arrays.movement import reshape


def one_value(x: ArrayLike, what: str) -> Array:
    array = as_array(x)
    if array.size != 1:
        raise TypeError(f"{what} needs one value, got shape {array.shape}; reduce it first")
    return Array(reshape(value_of(array), ()))


def switch(index: ArrayLike, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """Run `branches[index](*operands)` and no other branch. A bad index raises `IndexError`."""
    chosen = one_value(index, "switch's index")
    if chosen.dtype.kind not in "biu":
        raise TypeError(f"switch needs an integer index, got {chosen.dtype}")
    return _choose("switch", CheckIndex(len(branches))(cast(chosen, INDEX)), branches, operands)


def cond(
    pred: ArrayLike, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """Run `if_true(*operands)` or `if_false(*operands)`, and not the other."""
    holds = Array(cast(one_value(pred, "cond's predicate"), BOOL))
    return _choose("cond", cast(holds, INDEX), [if_false, if_true], operands)


def _choose(
    what: str, index: Value, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    given = State.of(tuple(operands))
    if is_eager():
        return State.of(branches[int(Array(index))](*given.tree())).tree()
    fork = Fork(f"a branch of {what}", index)
    results = [
        fork.arm(lambda: State.of(invoke(branch, *given.tree())))  # noqa: B023
        for branch in branches
    ]
    outputs = []
    for arm, result in zip(fork.arms, results, strict=True):
        with arm.building():
            for other in results:
                result = result.joined(other, what, "result")
            outputs.append(result.values)
    return result.holding(fork.join(outputs)).tree()
