"""Lowering `Share`.

Each thread has two mailboxes, which barriers use in turn. What a peer posted is valid until this
thread reaches its next barrier, so values that still read it are copied out before then.
"""

import itertools
from collections.abc import Sequence

from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import Barrier, Outbox, roots
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.rules import lower_equation
from gradmesh.ir import Equation
from gradmesh.primitives.communication.messages import Share

# The barrier's flag comes first, so that a few scalars arrive in the same cache line.
FLAG_BYTES = 8


def slot_offsets(op: Share) -> list[int]:
    """Where each slot starts in a mailbox, and last, where the slots end."""
    offsets = [FLAG_BYTES]
    for nbytes in itertools.repeat(8, len(op.slot_bytes)) if op.lends else op.slot_bytes:
        if nbytes >= 256:
            offsets[-1] += -offsets[-1] % 64
        offsets.append(offsets[-1] + nbytes + -nbytes % 8)
    return offsets


@lower_equation.register
def _share(op: Share, frame: Frame, equation: Equation, operands: Sequence[Tensor]) -> list[Tensor]:
    offsets, posted, lent = slot_offsets(op), [], []
    for slot, x in zip(op.slots, operands, strict=True):
        if op.lends:
            is_ready = isinstance(x, View) and x.is_usual and x.sources.isdisjoint(frame.borrowed)
            posted.append(frame.view(x) if is_ready else frame.copy(x))
            lent.append((offsets[slot], posted[-1]))
        else:
            pointer = Buffer()
            frame.add(
                Outbox(pointer, offsets[slot], reads={frame.effects}, writes={pointer}), early=True
            )
            posted.append(frame.store(x, View(x.type, pointer)))
    received = [(Buffer(), thread, offsets[slot]) for thread, slot, _ in op.reads]
    meet(frame, Barrier(lent, received, op.lends, op.timeout, reads=roots(posted)))
    frame.lent = roots(posted) | {frame.effects} if op.lends else set()
    return [
        View(read[2], pointer) for read, (pointer, _, _) in zip(op.reads, received, strict=True)
    ]


def meet(frame: Frame, barrier: Barrier) -> None:
    frame.evict(frame.borrowed)
    frame.borrowed = {pointer for pointer, _, _ in barrier.received}
    barrier.reads |= frame.lent
    barrier.writes = {frame.effects, *frame.borrowed}
    frame.add(barrier)


def take_back(frame: Frame) -> None:
    """At the end of a program, wait until the peers have finished with what was lent."""
    if frame.lent:
        meet(frame, Barrier())
        frame.lent = set()
