"""Lowering the tables and barriers of a program that many devices share.

As with mailboxes, what a pool holds is valid until this device reaches its next barrier.
"""

from collections.abc import Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Buffer, Symbol
from gradmesh.backends.native.ir.pointers import Origin, Point
from gradmesh.backends.native.ir.statements import Barrier, Let, roots
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower.barriers import meet
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.integers import as_tensor
from gradmesh.backends.native.lower.rules import lower, lower_equation
from gradmesh.ir import Equation, Var
from gradmesh.primitives.communication.pooled import Meet, OwnNumber, Place


@lower.register
def _own_number(op: OwnNumber, frame: Frame, result: Var) -> Tensor:
    entry = View(result.type, Buffer())
    frame.add(Point(entry.buffer, Origin.TABLE, op.table, writes={entry.buffer}), early=True)
    symbol = Symbol(min(op.table), max(op.table) + 1, entry.at(()))
    frame.add(Let(symbol), early=True)
    return as_tensor(Affine.of(symbol))


def _view(frame: Frame, place: Place, origin: Origin) -> View:
    pointer = Buffer()
    point = Point(pointer, origin, place.byte_offsets, reads={frame.effects}, writes={pointer})
    frame.add(point, early=origin is Origin.NEXT_POOLS)
    return View(place.type, pointer, place.strides)


@lower_equation.register
def _meet(op: Meet, frame: Frame, equation: Equation, operands: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(operands, op.writes, strict=True)
    posted = [frame.store(x, _view(frame, place, Origin.NEXT_POOLS)) for x, place in pairs]
    meet(frame, Barrier(timeout=op.timeout, reads=roots(posted)))
    results = [
        _view(frame, place, Origin.LAST_POOLS) if place.type.size else tensors.filled(place.type, 0)
        for place in op.reads
    ]
    frame.borrowed = {root for x in results for root in x.sources}
    return results
