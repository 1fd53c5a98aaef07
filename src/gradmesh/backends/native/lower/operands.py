"""Operands and results as products and routines want them in memory."""

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import ArrayType, Var
from gradmesh.primitives.arrays.lifetimes import Stored
from gradmesh.primitives.precision import working


@rules.lower.register
def _stored(op: Stored, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return x if isinstance(x, View) else frame.store(x, frame.place_for(result))


def widened(x: Tensor) -> Tensor:
    wide = working(x.dtype)
    return x if wide == x.dtype else tensors.mapped("convert", ArrayType(x.shape, wide), [x])


def stored(frame: Frame, x: Tensor) -> View:
    """In memory, with consecutive elements along its last axis."""
    if isinstance(x, View) and x.strides[-1] == (x.shape[-1] > 1):
        return x
    return frame.copy(x, row_major(x.shape))


def stored_wide(frame: Frame, x: Tensor) -> View:
    """That, in at least 32 bits. A widened copy lasts only for the routine that reads it."""
    return stored(frame, widened(x))


def in_rows(frame: Frame, result: Var) -> View:
    """A row-major place for a result: its destination, if that is one."""
    wanted, destination = row_major(result.shape), frame.destinations.get(result)
    if destination and destination.strides == View(result.type, destination.buffer, wanted).strides:
        return frame.place_for(result)
    return frame.allocate(result.type, wanted)
