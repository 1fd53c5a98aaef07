"""Kernels and products alike as passes over memory, which can be cut along an axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Moved, Node, resolved
from gradmesh.backends.native.ir.folding import rebuilt, substituted
from gradmesh.backends.native.ir.statements import Kernel, Product, Statement, Store, roots
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower.overlap import Access
from gradmesh.ir import ArrayType, DType


class Touch(NamedTuple):
    """A load or a store. `position` leaves out any run-time offset."""

    access: Access
    position: Affine
    dtype: DType
    writes: bool = False
    reduction: str = ""

    @staticmethod
    def of(x: Node | Store) -> Touch:
        if isinstance(x, Store):
            return Touch(Access.of(x, ()), x.position, x.value.dtype, True, x.reduction)
        return Touch(Access.of(x, ()), x.position, x.dtype)

    @property
    def nbytes(self) -> int:
        low, high = self.position._replace(symbols=()).bounds()
        count = math.prod(axis.length for axis, _ in self.position.terms)
        return min(count, high - low) * self.dtype.itemsize


# Where some touches go instead.
type Places = Mapping[Touch, tuple[Buffer, Affine]]


@dataclass(eq=False)
class Pass:
    """`axes` are those along which it may be cut."""

    statement: Kernel | Product
    axes: Sequence[Axis]
    touches: Sequence[Touch]

    @staticmethod
    def of(x: Statement) -> Pass | None:
        if isinstance(x, Product) and not any(x.limits):
            touches = [_matrix_touch(*own, writes=not n) for n, own in enumerate(_operands(x))]
            *others, _, terms = _product_axes(x)
            return Pass(x, [*others, terms], touches)
        if not isinstance(x, Kernel) or x.domain or any(store.dynamic for store in x.stores):
            return None
        # Loops are cut where a guard changes, which needs the place to be fixed.
        guarded = {axis for node in x.nodes for g in node.guards for axis, _ in g.position.terms}
        axes = [axis for axis in x.axes if axis not in (x.serial, x.ordered, *guarded)]
        stores = [store for store in x.stores if store.buffer not in x.unstored]
        touches = list(dict.fromkeys([*map(Touch.of, stores), *map(Touch.of, x.loads)]))
        return Pass(x, axes, touches) if stores else None

    @property
    def largest(self) -> Touch:
        return max(self.touches, key=lambda x: x.nbytes)

    def row_axes(self) -> list[Axis]:
        """From the outermost axis of its largest array inwards."""
        position = self.largest.position
        return sorted(self.axes, key=lambda axis: -abs(position.step(axis)))

    def touches_of(self, root: Buffer) -> list[Touch]:
        return [x for x in self.touches if x.access.buffer.root is root]

    def moved(self, old: Axis, new: Axis, index: Affine, places: Places, runs: int) -> Statement:
        """The statement with a shorter axis, and `index` in place of the old one."""
        statement, values = self.statement, {old: index}

        def place(x: Touch) -> tuple[Buffer, Affine]:
            return places.get(x) or (x.access.buffer, x.position.substituted(values))

        if isinstance(statement, Product):
            result, left, right = (
                _matrix(x.dtype, [new if axis == old else axis for axis in axes], *place(x))
                for x, (_, axes) in zip(self.touches, _operands(statement), strict=True)
            )
            reads, writes = roots([left, right, result]), {result.buffer.root}
            return replace(
                statement, result=result, left=left, right=right, reads=reads, writes=writes
            )

        def change(node: Node, operands: list[Node]) -> Node:
            if node.op != "load":
                return substituted(node, operands, values)
            return Node("load", node.dtype, operands, *place(Touch.of(node)), node.guards)

        nodes, stores = rebuilt([store.value for store in statement.stores], change), []
        for store in statement.stores:
            stores.append(Store(*place(Touch.of(store)), nodes[store.value], store.reduction))
        axes = [new if x == old else x for x in statement.axes if x != old or new.length > 1]
        return replace(statement, axes=axes, stores=stores, runs=statement.runs * runs)


def _product_axes(x: Product) -> list[Axis]:
    """The batch, the rows, the columns and the terms."""
    return list(map(Axis, range(len(x.result.shape) + 1), (*x.result.shape, x.left.shape[-1])))


def _operands(x: Product) -> list[tuple[View, list[Axis]]]:
    *batch, rows, columns, terms = _product_axes(x)
    return [
        (x.result, [*batch, rows, columns]),
        (x.left, [*batch, rows, terms]),
        (x.right, [*batch, terms, columns]),
    ]


def _matrix_touch(view: View, axes: Sequence[Axis], writes: bool) -> Touch:
    buffer, position = resolved(view.buffer, view.position(tuple(map(Affine.of, axes))), view.dtype)
    return Touch(Access(buffer, position, ()), position, view.dtype, writes, "add" * writes)


def _matrix(dtype: DType, axes: Sequence[Axis], buffer: Buffer, position: Affine) -> View:
    moved = Moved(buffer, Affine(0, (), position.symbols), dtype) if position.symbols else buffer
    type = ArrayType(tuple(axis.length for axis in axes), dtype)
    return View(type, moved, tuple(map(position.step, axes)), position.constant)
