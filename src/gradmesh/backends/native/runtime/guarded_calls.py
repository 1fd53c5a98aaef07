"""The checked mode's guards around the inputs and outputs of a call."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gradmesh.backends.native.emit.guards import GUARD, UNWRITTEN
from gradmesh.backends.native.schedule.arena import GUARD_BYTES
from gradmesh.ir import NDArray


def overrun() -> AssertionError:
    return AssertionError("compiled code wrote outside a buffer, which is a fault of gradmesh")


@contextmanager
def guarded(
    arrays: Sequence[NDArray], overwritten: Container[int], new: range
) -> Iterator[tuple[NDArray, ...]]:
    """Stand-ins for a call's inputs and `new` outputs. Only the `overwritten` inputs may change."""
    originals = [x.reshape(-1).view(np.uint8) for x in arrays[: new.stop]]
    blocks = [np.full(len(x) + 2 * GUARD_BYTES, GUARD, np.uint8) for x in originals]
    insides = [block[GUARD_BYTES:-GUARD_BYTES] for block in blocks]
    for position, inside in enumerate(insides):
        inside[:] = UNWRITTEN if position in new else originals[position]
    try:
        yield (*(block[GUARD_BYTES:] for block in blocks), *arrays[new.stop :])
    finally:
        for position, block in enumerate(blocks):
            if (block[:GUARD_BYTES] != GUARD).any() or (block[-GUARD_BYTES:] != GUARD).any():
                raise overrun()
            if position in new or position in overwritten:
                originals[position][:] = insides[position]
            elif not np.array_equal(originals[position], insides[position]):
                raise overrun()
