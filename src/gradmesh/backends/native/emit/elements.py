"""Emitting a kernel's expressions inside its loops. Each value is hoisted as far as it can be."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmesh.backends.native.emit import vectors
from gradmesh.backends.native.emit.vectors import Tail
from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Guard, Node
from gradmesh.backends.native.ir.statements import Level
from gradmesh.backends.native.llvm.writer import INT32, Function, Lines, Register
from gradmesh.backends.native.math import operations
from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.layout import Interval

type Pointers = Callable[[Buffer], Register]
NO_LEVEL = Level(Axis(-1, 1), 1, 0)


@dataclass
class Scope:
    """The inside of one run of a loop, or of the whole kernel.

    Attributes:
        valid: The lanes that exist, if not all do.
        holds: The axes whose values may not be computed further out. Beyond a test for an empty
            loop, that is all of them, since no load may run for an element that does not exist.
    """

    lines: Lines
    ranges: dict[Axis, Interval]
    level: Level | None = None
    index: Any = None
    valid: list[bool] | Tail | None = None
    holds: Callable[[int], bool] = lambda _: True
    known: dict[Hashable, Any] = field(default_factory=dict)


class Elements:
    """The values of nodes in the current scopes, with vectors along one loop."""

    def __init__(
        self, code: Function, pointers: Pointers, vector: Level = NO_LEVEL, is_aligned: bool = True
    ) -> None:
        """`is_aligned` says that each run of that loop starts where its static range does."""
        self.code, self.vector = code, vector
        self.scopes = [Scope(code.place(), {})]
        self._pointers, self._is_aligned = pointers, is_aligned

    def pointer(self, buffer: Buffer) -> Register:
        outermost = self.scopes[0]
        if buffer not in outermost.known:
            with self.code.appending(outermost.lines):
                outermost.known[buffer] = self._pointers(buffer)
        pointer: Register = outermost.known[buffer]
        return pointer

    def _scope_for(self, axes: int) -> Scope:
        return next(scope for scope in reversed(self.scopes) if scope.holds(axes))

    def _symbolic_part(self, position: Affine) -> Any:
        outermost, key = self.scopes[0], position.symbols
        if key not in outermost.known:
            pointers = [self.pointer(symbol) for symbol, _ in key]
            with self.code.appending(outermost.lines):
                terms = [
                    p.cast("ptrtoint", INDEX) * n for p, (_, n) in zip(pointers, key, strict=True)
                ]
                outermost.known[key] = sum(terms[1:], terms[0])
        return outermost.known[key]

    def address(self, buffer: Buffer, position: Affine, dtype: DType) -> Register:
        """The address of the first lane's element."""
        pointer, path = self.pointer(buffer), [buffer, dtype.itemsize, position.symbols]
        for scope in self.scopes:
            if scope is self.scopes[0] and position.symbols:
                index, step = self._symbolic_part(position), 1
            elif scope.level and (step := position.step(scope.level.axis)):
                index = scope.index
                path += [scope.level.axis, step]
            else:
                continue
            if (key := tuple(path)) not in scope.known:
                with self.code.appending(scope.lines):
                    scope.known[key] = pointer.at(index * step, dtype)
            pointer = scope.known[key]
        return pointer.at(position.constant, dtype)

    def first_lane(self, position: Affine) -> Register:
        """A position's value, leaving out the axes whose loops have not begun."""
        total: Register = self.code.constant(position.constant)
        total = total + self._symbolic_part(position) if position.symbols else total
        for scope in self.scopes:
            if scope.level and (step := position.step(scope.level.axis)):
                total = total + scope.index * step
        return total

    def _integer(self, position: Affine, dtype: DType = INDEX) -> Register:
        total = self.first_lane(position).cast("trunc", dtype)
        step, lanes = position.step(self.vector.axis), self.vector.lanes
        if not step or lanes == 1:
            return total
        return total.splat(lanes) + self.code.vector(range(0, step * lanes, step), dtype)

    def _mask(self, guards: Sequence[Guard], scope: Scope) -> bool | list[bool] | Register:
        """Where the guards hold: everywhere or nowhere, in known lanes, or as found at run time."""
        axis, lanes, fixed, tests = self.vector.axis, self.vector.lanes, None, []
        for guard in guards:
            if (decided := guard.decided(scope.ranges)) is not None:
                if not decided:
                    return False
                continue
            start, stop = scope.ranges.get(axis, (0, lanes + 1))
            each = [
                guard.decided({**scope.ranges, axis: (start + lane, start + lane + 1)})
                for lane in range(lanes if stop - start <= lanes and self._is_aligned else 0)
            ]
            if each and None not in each:
                fixed = [bool(a and b) for a, b in zip(each, fixed or each, strict=True)]
                continue
            low, high = guard.position.bounds(scope.ranges)
            is_narrow = max(-low, high) < 2**30 and guard.position.step(axis)
            position = self._integer(guard.position, INT32 if is_narrow else INDEX)
            tests += [position >= guard.start] if low < guard.start else []
            tests += [position < guard.stop] if high > guard.stop else []
        if not tests:
            return True if fixed is None else fixed
        return vectors.both([*tests, fixed] if fixed else tests, self.code)

    def wide(self, node: Node) -> Register:
        """The value in every lane."""
        value, lanes = self.value(node), self.vector.lanes
        if value.lanes == lanes:
            return value
        scope = self._scope_for(node.axes)
        if (node, lanes) not in scope.known:
            with self.code.appending(scope.lines):
                scope.known[node, lanes] = value.splat(lanes)
        wide: Register = scope.known[node, lanes]
        return wide

    def value(self, node: Node) -> Register:
        scope, key = self._scope_for(node.axes), node
        if node.op == "load" and not node.operands:
            key = (node.detail, node.position, node.guards, node.dtype)  # type: ignore[assignment]
        if key not in scope.known:
            outer, self.code.lines = self.code.lines, scope.lines
            scope.known[key] = self._compute(node, scope)
            self.code.lines = outer
        value: Register = scope.known[key]
        return value

    def _compute(self, node: Node, scope: Scope) -> Register:
        if node.op == "constant":
            return self.code.constant(node.detail, node.dtype)
        if node.op == "index":
            return self._integer(node.position)
        if node.op == "load":
            return self._read(node, scope)
        operands = node.operands
        if node.op == "guarded":
            mask = self._mask(node.guards, scope)
            if isinstance(mask, bool):
                return self.value(operands[not mask])
            chooser = vectors.both([mask], self.code)
            sides = self._alike(operands, chooser.lanes)
            return operations.operate("where", chooser.splat(sides[0].lanes), *sides)
        if node.op == "convert":
            inner = operands[0]
            if inner.op == "convert" and node.dtype == inner.operands[0].dtype == BOOL:
                return self.value(inner.operands[0])
            return operations.convert(self.value(operands[0]), node.dtype)
        return operations.operate(node.op, *self._alike(operands))

    def _alike(self, nodes: Sequence[Node], lanes: int = 1) -> list[Register]:
        values = [self.value(node) for node in nodes]
        is_wide = max(lanes, *[value.lanes for value in values]) > 1
        return [self.wide(node) for node in nodes] if is_wide else values

    def _read(self, node: Node, scope: Scope) -> Register:
        code, dtype = self.code, node.dtype
        guarded = self._mask(node.guards, scope)
        if guarded is False:
            return code.constant(0, dtype)
        pointer = self.address(node.detail, node.position, dtype)
        step = node.position.step(self.vector.axis)
        masks: list[Any] = [] if guarded is True else [guarded]
        if node.operands:
            offset, inside = map(self.value, node.operands)
            pointer = pointer.at(offset, dtype)
            masks.append(inside)
        varies = step or any(isinstance(x, list) or x.lanes > 1 for x in [pointer, *masks])
        lanes = self.vector.lanes if varies else 1
        masks += [scope.valid] if varies and scope.valid else []
        if all(isinstance(mask, list) for mask in masks):
            known = list(map(all, zip(*masks, strict=True)))
            return vectors.load(pointer, dtype, lanes, step, known or None)
        if isinstance(masks[0], Tail):
            return vectors.load(pointer, dtype, lanes, step, masks[0])
        return vectors.load(pointer, dtype, lanes, step, vectors.both(masks, code).splat(lanes))
