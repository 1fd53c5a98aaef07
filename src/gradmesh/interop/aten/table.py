"""How rules are registered and found.

A rule takes every argument of the operation's schema in order, with arrays for tensors, except
those that say where a tensor is (`device`, `layout` and so on). `dtype` is that of the result. What
it returns is converted to the dtype that PyTorch would give, and broadcast to that shape. It may
return `NotImplemented` to have the operation decomposed.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

type Function = Callable[..., Any]
type Kind = Literal[
    "plain",
    "promoting",  # Operands come in the result's dtype, or in float32 if that has 16 bits.
    "comparing",  # Both operands come as arrays of their common dtype.
    "view",  # The result shares its storage with the first operand.
    "random",  # A function that gives keys comes first.
    "unpredictable",  # The results' shapes are not asked of PyTorch, as they may depend on data.
    "rewrite",  # It takes and returns tensors, and is written in PyTorch.
]


@dataclass(frozen=True)
class Rule:
    function: Function
    kind: Kind = "plain"
    # The positions of the operands that it may write to.
    writes: tuple[int, ...] = ()
    # For a view: whether gradmesh's view can be written to, and whether it drops the derivative.
    is_writable: bool = True
    detaches: bool = False
    # Whether it views the operand's whole storage, as a vector.
    of_storage: bool = False
    # For a view that changes the dtype, the function that undoes it.
    inverse: Function | None = None
    # False makes a rule of another kind "unpredictable" too.
    is_predictable: bool = True


RULES: dict[str, Rule] = {}


def define(functions: Mapping[str, Any], kind: Kind = "plain", **options: Any) -> None:
    """Each key lists names such as `max.dim`, or `add` for all of its functional overloads."""
    for names, function in functions.items():
        RULES.update(dict.fromkeys(names.split(), Rule(function, kind, **options)))


def rule[F: Function](names: str, kind: Kind = "plain", **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        define({names: function}, kind, **options)
        return function

    return register


@functools.cache
def rule_for(op: Any) -> Rule | None:
    namespace, family, overload = str(op).split(".")
    if any(x.is_out for x in op._schema.arguments):
        return None
    family = family if namespace == "aten" else f"{namespace}::{family}"
    return RULES.get(f"{family}.{overload}") or RULES.get(family)
