"""Emitting the statements that find a device's own data."""

from collections.abc import Callable

import numpy as np

from gradmesh.backends.native.emit.support import Context, word
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.pointers import Origin, Point
from gradmesh.backends.native.llvm.writer import POINTER, Register
from gradmesh.ir import INDEX

# Where CPython keeps a tuple's items, and NumPy an array's data pointer.
_ITEMS, _DATA = tuple.__basicsize__, object.__basicsize__


def array_at(context: Register, position: Register | int) -> Register:
    """The data of one of the call's arrays."""
    item = word(context, Context.ARRAYS).load(POINTER).at(_ITEMS).at(position, INDEX)
    return item.load(POINTER).at(_DATA).load(POINTER)


def address_of(context: Register, point: Point, pointer: Callable[[Buffer], Register]) -> Register:
    table = context.code.table(np.array(point.table, INDEX))
    entry = table.at(word(context, Context.THREAD).load(), INDEX)
    if point.origin is Origin.TABLE:
        return entry
    offset = entry.load()
    if point.origin is Origin.ARRAYS:
        return array_at(context, offset)
    if point.origin is Origin.ITSELF:
        unread = word(context, Context.UNREAD).load(POINTER).at(~offset)
        return (offset < 0).select(unread, pointer(point.pointer).at(offset))
    turn = (word(context, Context.EPOCH).load() + int(point.origin is Origin.NEXT_POOLS)) & 1
    return word(context, Context.POOLS).at(turn, INDEX).load(POINTER).at(offset)
