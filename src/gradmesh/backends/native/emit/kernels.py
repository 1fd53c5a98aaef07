"""Emitting a kernel's loops, with explicit vectors. Each value is hoisted as far as it can be."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from gradmesh.backends.native.emit.polling import POLL_WORK, Routine, RoutineWriter
from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Guard, Node
from gradmesh.backends.native.ir.statements import Kernel, Level, Store
from gradmesh.backends.native.llvm.writer import (
    INT32,
    POINTER,
    Function,
    Lines,
    Module,
    Register,
    Variable,
)
from gradmesh.backends.native.math import operations
from gradmesh.backends.native.schedule.loop_order import (
    CODE_BUDGET,
    STRIP,
    register_depth,
    runs,
    transposes,
)
from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.layout import Interval
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.long_sums import doubled, is_long


@dataclass
class _LoopScope:
    """The inside of one run of a loop, or of the function."""

    lines: Lines
    ranges: dict[Axis, Interval]
    level: Level | None = None
    index: Any = None
    # The lanes that exist, if not all do.
    valid: list[bool] | None = None
    known: dict[Hashable, Any] = field(default_factory=dict)


def emit_kernel(
    module: Module, kernel: Kernel, split: Axis | None = None
) -> tuple[Routine, list[Buffer]]:
    """A function, and the buffers to pass to it.

    With `split`, it first takes the start and stop of its part of that loop, in whole vectors.
    """
    emitter = _KernelWriter(module, kernel, split)
    return emitter.finish(), list(emitter.pointers)


class _KernelWriter(RoutineWriter):
    def __init__(self, module: Module, kernel: Kernel, split: Axis | None) -> None:
        super().__init__(module, kernel.work)
        code = self.code
        # The run-time bounds of loops that do not run their whole length.
        self.limits: dict[Axis, tuple[Any, Any]] = {}
        if split:
            self.limits[split] = code.parameter(INDEX), code.parameter(INDEX)
        self.kernel = kernel
        self.pointers: dict[Buffer, Register] = {}
        self.levels = kernel.loops
        self.inner = self.levels[-1] if self.levels else Level(Axis(-1, 1), 1, 0)
        self.guards = list(dict.fromkeys(guard for node in kernel.nodes for guard in node.guards))
        self.scopes = [_LoopScope(code.place(), {})]
        self.stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
        # A sum stays in a register through the innermost loops that do not move its position.
        self.sums: dict[Store, tuple[int, Variable]] = {}
        self.running = Variable(code, kernel.stores[0].value.dtype) if kernel.serial else None
        for store in self.stores:
            if store.reduction and not store.dynamic and not kernel.serial:
                self._prepare_reduction(store)
        self.is_in_strips = transposes(kernel, self.levels)
        with self._strips() if self.is_in_strips else nullcontext():
            self._nest(0, CODE_BUDGET // (len(kernel.nodes) + 8))

    @contextmanager
    def _strips(self) -> Iterator[None]:
        whole = self.code.constant(0), self.code.constant(self.inner.length)
        low, high = self.limits.get(self.inner.axis, whole)
        with self.code.count(0, high - low, STRIP) as offset:
            start = low + offset
            self.limits[self.inner.axis] = start, high.intrinsic("smin", start + STRIP)
            yield

    @contextmanager
    def _loop(self, axis: Axis, start: int, stop: int, step: int) -> Iterator[Register]:
        code = self.code
        if axis not in self.limits:
            with code.count(start, stop, step) as index:
                yield index
            return
        low, high = self.limits[axis]
        low, high = low.intrinsic("smax", start), high.intrinsic("smin", stop)
        with code.when(low < high):
            if start + step >= stop:
                yield code.constant(start)
            else:
                with code.count(0, high - low, step) as index:
                    yield low + index

    def _prepare_reduction(self, store: Store) -> None:
        depth, dtype = register_depth(store, self.levels), store.value.dtype
        if depth < len(self.levels):
            terms = math.prod(level.length for level in self.levels[depth:])
            dtype = doubled(dtype) if store.reduction == "add" and is_long(terms, dtype) else dtype
            self.sums[store] = depth, Variable(self.code, dtype, self.inner.lanes)
        moving = [level for level in self.levels if store.position.step(level.axis)]
        if len(moving) < depth:
            self._clear(store, moving, self._pointer(store.buffer))

    def _clear(self, store: Store, levels: Sequence[Level], pointer: Register) -> None:
        dtype = store.value.dtype
        if not levels:
            neutral = self.code.constant(identity(store.reduction, dtype), dtype)
            return pointer.at(store.position.constant, dtype).store(neutral)
        with self._loop(levels[0].axis, 0, levels[0].length, 1) as index:
            offset = index * store.position.step(levels[0].axis)
            return self._clear(store, levels[1:], pointer.at(offset, dtype))

    def _nest(self, depth: int, copies: int) -> None:
        if depth == len(self.levels):
            return self._body()
        code, level, ranges = self.code, self.levels[depth], self.scopes[-1].ranges
        sums = {store: total for store, (start, total) in self.sums.items() if start == depth}
        for store, total in sums.items():
            total.set(identity(store.reduction, total.dtype))
        pieces = runs(level, self.guards, ranges, copies if level is self.inner else copies // 3)
        for start, stop in pieces:
            with self._loop(level.axis, start, stop, level.lanes) as index:
                partial = stop - start < level.lanes
                valid = [lane < stop - start for lane in range(level.lanes)] if partial else None
                own = {**ranges, level.axis: (start, stop)}
                self.scopes.append(_LoopScope(code.place(), own, level, index, valid))
                self._nest(depth + 1, copies // len(pieces))
                self.scopes.pop()
                self._poll(depth)
        for store, total in sums.items():
            folded = operations.convert(_fold(store.reduction, total.get()), store.value.dtype)
            is_partial = any(not store.position.step(outer.axis) for outer in self.levels[:depth])
            self._write(store, folded, combines=is_partial)
        return None

    def _poll(self, depth: int) -> None:
        """In a long kernel, the innermost loop that has much work counts it."""
        trips = [level.trips for level in self.levels[depth:]]
        if self.is_in_strips:
            trips[-1] = STRIP // self.inner.lanes
        each = math.prod(trips[1:]) * self.kernel.cost
        if self.poller and each < POLL_WORK and (not depth or each * trips[0] >= POLL_WORK):
            self.poller.spend(each)

    def _body(self) -> None:
        # Values that stay in registers are computed in order too, which bounds the recursion.
        values = {store: self._wide(store.value) for store in self.kernel.stores}
        for store in self.stores:
            if self.kernel.serial:
                self._write(store, self._run_on(store, values[store]), combines=False)
                continue
            if store not in self.sums:
                self._write(store, values[store], combines=bool(store.reduction))
                continue
            total = self.sums[store][1]
            before = total.get()
            after = operations.operate(
                store.reduction, before, operations.convert(values[store], total.dtype)
            )
            valid = self.scopes[-1].valid
            total.set(self.code.vector(valid, BOOL).select(after, before) if valid else after)

    def _run_on(self, store: Store, value: Register) -> Register:
        """The running reduction up to this element: in a register, or from the row before."""
        axis = self.kernel.serial
        assert axis is not None and self.running is not None
        is_later = next(s.index for s in self.scopes if s.level and s.level.axis == axis) > 0
        if axis == self.inner.axis:
            before = self.running.get()
        else:
            position = store.position.shifted(-store.position.step(axis))
            pointer, here = (
                self._address(store.buffer, p, value.dtype) for p in (position, store.position)
            )
            step = store.position.step(self.inner.axis)
            before = _load(
                is_later.select(pointer, here),
                value.dtype,
                value.lanes,
                step,
                self.scopes[-1].valid,
            )
        total: Register = is_later.select(operations.operate(store.reduction, before, value), value)
        if axis == self.inner.axis:
            self.running.set(total)
        return total

    def _write(self, store: Store, value: Register, combines: bool) -> None:
        dtype, lanes = value.dtype, value.lanes
        pointer = self._address(store.buffer, store.position, dtype)
        mask: Any = self.scopes[-1].valid if lanes > 1 else None
        if store.dynamic:
            offset, inside = map(self._value, store.dynamic)
            with self.code.when(inside):
                self._access(store, pointer.at(offset, dtype), value, mask, combines)
        else:
            self._access(store, pointer, value, mask, combines)

    def _access(
        self, store: Store, pointer: Register, value: Register, mask: Any, combines: bool
    ) -> None:
        step = store.position.step(self.inner.axis)
        if combines:
            before = _load(pointer, value.dtype, value.lanes, step, mask)
            value = operations.operate(store.reduction, before, value)
        if step == 1 or value.lanes == 1:
            return pointer.store(value, mask and sum(mask))
        for lane in range(sum(mask) if mask else value.lanes):
            pointer.at(lane * step, value.dtype).store(value.lane(lane))
        return None

    def _pointer(self, buffer: Buffer) -> Register:
        if buffer not in self.pointers:
            self.pointers[buffer] = self.code.parameter(POINTER)
        return self.pointers[buffer]

    def _scope_for(self, axes: int) -> _LoopScope:
        return next(s for s in reversed(self.scopes) if s.level is None or s.level.mask & axes)

    def _address(self, buffer: Buffer, position: Affine, dtype: DType) -> Register:
        """The address of the first lane's element."""
        pointer, path = self._pointer(buffer), [buffer, dtype.itemsize]
        for scope in self.scopes:
            if scope.level and (step := position.step(scope.level.axis)):
                path += [scope.level.axis, step]
                if (key := tuple(path)) not in scope.known:
                    with self.code.appending(scope.lines):
                        scope.known[key] = pointer.at(scope.index * step, dtype)
                pointer = scope.known[key]
        return pointer.at(position.constant, dtype)

    def _integer(self, position: Affine, dtype: DType = INDEX) -> Any:
        total = self.code.constant(position.constant)
        for scope in self.scopes:
            if scope.level and (step := position.step(scope.level.axis)):
                total = total + scope.index * step
        total = total.cast("trunc", dtype)
        step, lanes = position.step(self.inner.axis), self.inner.lanes
        if not step or lanes == 1:
            return total
        return total.splat(lanes) + self.code.vector(range(0, step * lanes, step), dtype)

    def _mask(self, guards: Sequence[Guard], scope: _LoopScope) -> bool | list[bool] | Register:
        """Where the guards hold: everywhere or nowhere, in known lanes, or as found at run time."""
        lanes, fixed, tests = self.inner.lanes, None, []
        for guard in guards:
            if (decided := guard.decided(scope.ranges)) is not None:
                if not decided:
                    return False
                continue
            start, stop = scope.ranges.get(self.inner.axis, (0, lanes + 1))
            each = [
                guard.decided({**scope.ranges, self.inner.axis: (start + lane, start + lane + 1)})
                for lane in range(lanes if stop - start <= lanes else 0)
            ]
            if each and None not in each:
                fixed = [bool(a and b) for a, b in zip(each, fixed or each, strict=True)]
                continue
            dtype = INT32 if max(map(abs, guard.position.bounds(scope.ranges))) < 2**30 else INDEX
            position = self._integer(guard.position, dtype)
            tests.append((position >= guard.start) & (position < guard.stop))
        if not tests:
            return True if fixed is None else fixed
        return _both([*tests, fixed] if fixed else tests, self.code)

    def _wide(self, node: Node) -> Register:
        """The value in every lane."""
        value, lanes = self._value(node), self.inner.lanes
        if value.lanes == lanes:
            return value
        scope = self._scope_for(node.axes)
        if (node, lanes) not in scope.known:
            with self.code.appending(scope.lines):
                scope.known[node, lanes] = value.splat(lanes)
        wide: Register = scope.known[node, lanes]
        return wide

    def _value(self, node: Node) -> Register:
        scope, key = self._scope_for(node.axes), node
        if node.op == "load" and not node.operands:
            key = (node.detail, node.position, node.guards, node.dtype)  # type: ignore[assignment]
        if key not in scope.known:
            outer, self.code.lines = self.code.lines, scope.lines
            scope.known[key] = self._compute(node, scope)
            self.code.lines = outer
        value: Register = scope.known[key]
        return value

    def _compute(self, node: Node, scope: _LoopScope) -> Register:
        if node.op == "constant":
            return self.code.constant(node.detail, node.dtype)
        if node.op == "index":
            index: Register = self._integer(node.position)
            return index
        if node.op == "load":
            return self._read(node, scope)
        operands = node.operands
        if node.op == "guarded":
            mask = self._mask(node.guards, scope)
            if isinstance(mask, bool):
                return self._value(operands[not mask])
            chooser = _both([mask], self.code)
            return chooser.select(*self._alike(operands, chooser.lanes))
        if node.op == "convert":
            return operations.convert(self._value(operands[0]), node.dtype)
        return operations.operate(node.op, *self._alike(operands))

    def _alike(self, nodes: Sequence[Node], lanes: int = 1) -> list[Register]:
        values = [self._value(node) for node in nodes]
        is_wide = max(lanes, *[value.lanes for value in values]) > 1
        return [self._wide(node) for node in nodes] if is_wide else values

    def _read(self, node: Node, scope: _LoopScope) -> Register:
        code, dtype = self.code, node.dtype
        guarded = self._mask(node.guards, scope)
        if guarded is False:
            return code.constant(0, dtype)
        pointer, step = (
            self._address(node.detail, node.position, dtype),
            node.position.step(self.inner.axis),
        )
        masks: list[Any] = [None if guarded is True else guarded]
        if node.operands:
            offset, inside = map(self._value, node.operands)
            pointer = pointer.at(offset, dtype)
            masks.append(inside)
        masks = [mask for mask in masks if mask is not None]
        varies = step or any(isinstance(x, list) or x.lanes > 1 for x in [pointer, *masks])
        lanes = self.inner.lanes if varies else 1
        masks += [scope.valid] if varies and scope.valid else []
        if all(isinstance(mask, list) for mask in masks):
            known = list(map(all, zip(*masks, strict=True)))
            return _load(pointer, dtype, lanes, step, known or None)
        return _load(pointer, dtype, lanes, step, _both(masks, code).splat(lanes))


def _both(masks: Sequence[Any], code: Function) -> Register:
    registers = [code.vector(m, BOOL) if isinstance(m, list) else m for m in masks]
    lanes = max(register.lanes for register in registers)
    result: Register = registers[0].splat(lanes)
    for register in registers[1:]:
        result = result & register.splat(lanes)
    return result


def _load(pointer: Register, dtype: DType, lanes: int, step: int, mask: Any) -> Register:
    """Elements `step` apart. The mask is None, a list of known lanes, or a register."""
    code = pointer.code
    if pointer.lanes == 1 and (step == 1 or lanes == 1):
        return pointer.load(dtype, lanes, None if mask is None else _both([mask], code))
    if isinstance(mask, Register):
        offsets = code.vector([lane * step for lane in range(lanes)], INDEX)
        return pointer.at(offsets, dtype).load(dtype, lanes, mask)
    if step == -1 and mask is None:
        return pointer.at(1 - lanes, dtype).load(dtype, lanes).shuffle(range(lanes)[::-1])
    # Separate loads are faster than the processor's gather instruction.
    zero = code.constant(0, dtype)
    elements = [
        pointer.at(lane * step, dtype).load(dtype) if mask is None or mask[lane] else zero
        for lane in range(lanes)
    ]
    return code.join(elements, lanes)


def _fold(op: str, vector: Register) -> Register:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = operations.operate(
            op, vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))
        )
    return vector
