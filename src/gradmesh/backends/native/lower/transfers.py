"""Lowering a `Remote` that starts or finishes a transfer.

Between the two, another thread reads and writes the transfer's memory. So no variable stands for
that memory, and nothing can update it in place or move it.
"""

from collections.abc import Sequence

from gradmesh.backends.native.ir.statements import HostCall, roots
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.rules import lower_equation
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import ArrayType, Equation
from gradmesh.primitives.communication.messages import TICKET, Remote


class _Ticket(View):
    """It holds the number that the runtime gave a transfer, and knows that transfer's memory."""

    sent: Sequence[View]
    filled: Sequence[View]


def _reserved(frame: Frame, type: ArrayType) -> View:
    return View(type, frame.scratch(type.nbytes), row_major(type.shape))


def _frozen(frame: Frame, x: Tensor) -> View:
    if isinstance(x, View) and x.buffer in frame.block.buffers and x.span == x.buffer.nbytes:
        frame.writable.pop(x.buffer, None)
        return x
    return frame.store(x, _reserved(frame, x.type))


@lower_equation.register
def _remote(
    op: Remote, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    if op.phase == "start":
        ticket = _Ticket(TICKET, frame.scratch(TICKET.nbytes))
        ticket.sent = [_frozen(frame, x) for x in operands]
        ticket.filled = [_reserved(frame, type) for type in op.result_types]
        frame.call_host(op, ticket.sent, [*ticket.filled, ticket])
        return [ticket]
    if op.phase == "finish":
        (given,) = operands
        assert isinstance(given, _Ticket)
        reads, writes = roots([given, *given.sent]), roots([*given.filled, frame.effects])
        frame.add(HostCall(op, [given], [], reads=reads, writes=writes))
        frame.writable.update((view.buffer, view) for view in given.filled)
        return given.filled
    return None
