"""Branches on data that models commonly hold, and whose way is known without the data.

if torch.rand([]) < 0.0: skip the layer   ->   never taken
if x.isinf().any(): clamp x               ->   not taken, and compiled code checks that
"""

from typing import Any

import torch

import gradmesh as gm
from gradmesh.api.lengths.checks import insist
from gradmesh.api.operands import value_of
from gradmesh.api.scope import demanded
from gradmesh.interop.stand_ins import StandIn

aten = torch.ops.aten
_IF_FINITE = {aten.isnan.default: False, aten.isinf.default: False, aten.isfinite.default: True}
_MET_INFINITY = (
    "the module has a branch for NaN or infinity, and met one; compiled code cannot take that "
    "branch, so use torch.where there, or call the model without compile"
)


def note(op: Any, args: Any, result: Any) -> None:
    if op is aten.rand.default:
        result.contents.is_uniform_draw = True
    elif op in _IF_FINITE:
        result.contents.if_finite = _IF_FINITE[op]
    elif op in (aten.any.default, aten.all.default) and 0 not in args[0].contents.spec.shape:
        result.contents.if_finite = args[0].contents.if_finite


def result_of(op: Any, args: Any) -> Any:
    """The operation's result if that is known, and otherwise None."""
    if op is aten.is_nonzero.default and (expected := args[0].contents.if_finite) is not None:
        found = args[0].contents.read().reshape(())
        if demanded(value_of(found)) is None:
            insist(value_of(found == expected), FloatingPointError, _MET_INFINITY, list)
            return expected
    elif op.overloadpacket is aten.lt and getattr(args[0], "contents", None):
        x, bound = args
        if x.contents.is_uniform_draw and isinstance(bound, int | float) and bound <= 0:
            return StandIn.of(gm.zeros(x.contents.read().shape, bool))
    return None
