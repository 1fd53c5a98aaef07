"""Emitting a kernel's loops, with explicit vectors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from gradmesh.backends.native.emit import vectors
from gradmesh.backends.native.emit.elements import NO_LEVEL, Elements, Pointers, Scope
from gradmesh.backends.native.emit.polling import POLL_WORK, Poller, Routine, RoutineWriter
from gradmesh.backends.native.emit.vectors import Tail
from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer
from gradmesh.backends.native.ir.statements import Kernel, Level, Store
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register, Variable
from gradmesh.backends.native.math import division, operations
from gradmesh.backends.native.schedule.loop_order import (
    CODE_BUDGET,
    register_depth,
    runs,
    strip_width,
)
from gradmesh.ir import INDEX
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.long_sums import doubled, is_long

type Limits = tuple[Register, Register]


def emit_kernel(
    module: Module, kernel: Kernel, split: Axis | None = None
) -> tuple[Routine, list[Buffer]]:
    """A function, and the buffers to pass to it.

    With `split`, it first takes the start and stop of its part of that loop, in whole vectors.
    """
    routine, buffers = RoutineWriter(module, kernel.work), []
    code = routine.code

    def parameter(buffer: Buffer) -> Register:
        buffers.append(buffer)
        return code.parameter(POINTER)

    part = {split: (code.parameter(INDEX), code.parameter(INDEX))} if split else {}
    KernelWriter(code, kernel, parameter, routine.poller, part)
    return routine.finish(), buffers


class KernelWriter:
    """Writes a kernel at the end of a function as it is made."""

    def __init__(
        self,
        code: Function,
        kernel: Kernel,
        pointers: Pointers,
        poller: Poller | None = None,
        part: dict[Axis, Limits] = {},  # noqa: B006
    ) -> None:
        self.code, self.kernel, self.poller = code, kernel, poller
        self.levels = kernel.loops
        innermost = self.levels[-1] if self.levels else NO_LEVEL
        self.vector = next((level for level in self.levels if level.lanes > 1), innermost)
        # Each bound of the domain limits the innermost of the loops that it names.
        self.bounds: dict[Level, list[Affine]] = {level: [] for level in self.levels}
        for bound in (bound for bound in kernel.domain if bound.terms):
            self.bounds[[x for x in self.levels if x.mask & bound.mask][-1]].append(bound)
        tests = [Elements(code, pointers).first_lane(x) >= 0 for x in kernel.domain if not x.terms]
        with code.when(vectors.both(tests, code)) if tests else nullcontext():
            self._emit(pointers, part)

    def _emit(self, pointers: Pointers, part: dict[Axis, Limits]) -> None:
        code, kernel = self.code, self.kernel
        self.elements = Elements(code, pointers, self.vector, not self.bounds.get(self.vector))
        self.scopes = self.elements.scopes
        # The run-time limits of loops of which only a part runs here.
        self.limits = {axis: self._share(axis, *limits) for axis, limits in part.items()}
        self.guards = list(dict.fromkeys(guard for node in kernel.nodes for guard in node.guards))
        self.stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
        # A sum stays in a register through the innermost loops that do not move its position.
        self.sums: dict[Store, tuple[int, Variable]] = {}
        self.running = Variable(code, kernel.stores[0].value.dtype) if kernel.serial else None
        for store in self.stores:
            if store.reduction and not store.dynamic and not kernel.serial:
                self._prepare_reduction(store)
        self.strip = strip_width(kernel)
        with self._strips() if self.strip else nullcontext():
            self._nest(0, CODE_BUDGET // (len(kernel.nodes) + 8))

    def _within(self, level: Level, bounds: Sequence[Affine], limits: Limits | None) -> Limits:
        """The indices that satisfy some bounds, given those of the loops around."""
        low, high = limits or (self.code.constant(0), self.code.constant(level.length))
        for bound in bounds:
            step, rest = bound.step(level.axis), self.elements.first_lane(bound)
            most = rest if abs(step) == 1 else division.floored(rest, rest.like(abs(step)))[0]
            if step > 0:
                low = low.intrinsic("smax", -most)
            else:
                high = high.intrinsic("smin", most + 1)
        return low, high

    def _share(self, axis: Axis, start: Register, stop: Register) -> Limits:
        """A part of a loop, as the same share of the indices that the symbols leave of it."""
        (level,) = (level for level in self.levels if level.axis == axis)
        if not (own := [x for x in self.bounds[level] if x.mask == 1 << axis.number]):
            return start, stop
        low, high = self._within(level, own, None)
        trips = ((high - low).intrinsic("smax", 0) + (level.lanes - 1)) / level.lanes
        # The fraction has 16 bits, so that the product cannot wrap.
        start, stop = (((x / level.lanes) << 16) / level.trips for x in (start, stop))
        return low + ((trips * start) >> 16) * level.lanes, low + (
            (trips * stop) >> 16
        ) * level.lanes

    @contextmanager
    def _strips(self) -> Iterator[None]:
        inner = self.levels[-1]
        low, high = self._within(inner, (), self.limits.get(inner.axis))
        with self.code.count(0, high - low, self.strip) as offset:
            start = low + offset
            self.limits[inner.axis] = start, high.intrinsic("smin", start + self.strip)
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

    def _bounded_limits(self, level: Level, bounds: Sequence[Affine]) -> Limits:
        low, high = self._within(level, bounds, self.limits.get(level.axis))
        return low, high.intrinsic("smin", level.length) if level.axis in self.limits else high

    @contextmanager
    def _inside(
        self, level: Level, index: Register, run: tuple[int, int], valid: list[bool] | Tail | None
    ) -> Iterator[None]:
        outer = self.scopes[-1]
        # What the ordered loop's earlier trips have stored must be loaded again.
        mask = -1 if level.axis == self.kernel.ordered else level.mask
        ranges = {**outer.ranges, level.axis: run}
        place, valid = self.code.place(), valid or outer.valid
        self.scopes.append(Scope(place, ranges, level, index, valid, lambda x: bool(x & mask)))
        yield
        self.scopes.pop()

    def _prepare_reduction(self, store: Store) -> None:
        depth, dtype = register_depth(store, self.levels), store.value.dtype
        if depth < len(self.levels):
            terms = math.prod(level.length for level in self.levels[depth:])
            dtype = doubled(dtype) if store.reduction == "add" and is_long(terms, dtype) else dtype
            self.sums[store] = depth, Variable(self.code, dtype, self.vector.lanes)
        moving = [level for level in self.levels if store.position.step(level.axis)]
        if len(moving) < depth:
            self._clear(store, moving)

    def _clear(self, store: Store, levels: Sequence[Level]) -> None:
        code, dtype = self.code, store.value.dtype
        if not levels:
            neutral = code.constant(identity(store.reduction, dtype), dtype)
            return self.elements.address(store.buffer, store.position, dtype).store(neutral)
        level = levels[0]
        bounds = [x for x in self.bounds[level] if not x.mask & ~store.position.mask]
        low, high = self._bounded_limits(level, bounds)
        with (
            code.when(low < high),
            code.count(0, high - low) as index,
            self._inside(level, low + index, (0, level.length), None),
        ):
            return self._clear(store, levels[1:])

    def _nest(self, depth: int, copies: int) -> None:
        if depth == len(self.levels):
            return self._body()
        level = self.levels[depth]
        sums = {store: total for store, (start, total) in self.sums.items() if start == depth}
        for store, total in sums.items():
            total.set(identity(store.reduction, total.dtype))
        (self._bounded_loop if self.bounds[level] else self._fixed_loop)(depth, copies)
        for store, total in sums.items():
            value = total.get()
            if not store.position.step(self.vector.axis):
                value = vectors.fold(store.reduction, value)
            is_partial = any(not store.position.step(outer.axis) for outer in self.levels[:depth])
            self._write(store, operations.convert(value, store.value.dtype), combines=is_partial)
        return None

    def _fixed_loop(self, depth: int, copies: int) -> None:
        level, ranges = self.levels[depth], self.scopes[-1].ranges
        pieces = runs(level, self.guards, ranges, copies if level is self.vector else copies // 3)
        for start, stop in pieces:
            with self._loop(level.axis, start, stop, level.lanes) as index:
                partial = stop - start < level.lanes
                valid = [lane < stop - start for lane in range(level.lanes)] if partial else None
                with self._inside(level, index, (start, stop), valid):
                    self._nest(depth + 1, copies // len(pieces))
                self._poll(depth)
        if self.kernel.has_unknown_work and self.poller and level is self.levels[-1]:
            self.poller.spend(level.trips * self.kernel.cost)

    def _bounded_loop(self, depth: int, copies: int) -> None:
        """Whole vectors, and then a last one with as many lanes as are left."""
        code, level, outer = self.code, self.levels[depth], self.scopes[-1]
        low, high = self._bounded_limits(level, self.bounds[level])
        whole, run = (high - low) & -level.lanes, (0, level.length)
        with code.when(low < high):
            self.scopes.append(Scope(code.place(), outer.ranges, valid=outer.valid))
            with code.when(whole > 0), code.count(0, whole, level.lanes) as index:
                with self._inside(level, low + index, run, None):
                    self._nest(depth + 1, copies // 2)
                self._poll(depth)
            if level.lanes > 1:
                left = high - low - whole
                with (
                    code.when(left > 0),
                    self._inside(level, low + whole, run, Tail.of(left, level.lanes)),
                ):
                    self._nest(depth + 1, copies // 2)
            self.scopes.pop()
            if self.kernel.has_unknown_work and self.poller and level is self.levels[-1]:
                self.poller.spend((high - low) * -(-self.kernel.cost // level.lanes))

    def _poll(self, depth: int) -> None:
        """In a long kernel, the innermost loop that has much work counts it."""
        if not self.poller or self.kernel.has_unknown_work:
            return
        trips = [level.trips for level in self.levels[depth:]]
        if self.strip:
            trips[-1] = self.strip // self.levels[-1].lanes
        each = math.prod(trips[1:]) * self.kernel.cost
        if each < POLL_WORK and (not depth or each * trips[0] >= POLL_WORK):
            self.poller.spend(each)

    def _body(self) -> None:
        # Values that stay in registers are computed in order too, which bounds the recursion.
        values = {store: self.elements.wide(store.value) for store in self.kernel.stores}
        for store in self.stores:
            value = values[store]
            if self.kernel.serial:
                self._write(store, self._run_on(store, value), combines=False)
            elif self._is_only_term(store):
                neutral = value.like(identity(store.reduction, value.dtype))
                result = operations.operate(store.reduction, neutral, value)
                self._write(store, result, combines=False)
            elif store in self.sums:
                total = self.sums[store][1]
                value = self._only_valid(store, operations.convert(value, total.dtype))
                total.set(operations.operate(store.reduction, total.get(), value))
            elif (
                store.reduction and not store.dynamic and not store.position.step(self.vector.axis)
            ):
                self._write(
                    store, vectors.fold(store.reduction, self._only_valid(store, value)), True
                )
            else:
                self._write(store, value, combines=bool(store.reduction))

    def _is_only_term(self, store: Store) -> bool:
        """Whether a reduction visits each element once, as when one tile holds all its rows."""
        moves = all(store.position.step(level.axis) for level in self.levels)
        return bool(store.reduction) and not store.dynamic and moves

    def _only_valid(self, store: Store, term: Register) -> Register:
        if not (valid := self.scopes[-1].valid) or store.position.step(self.vector.axis):
            return term
        neutral = term.like(identity(store.reduction, term.dtype))
        return operations.operate("where", vectors.both([valid], self.code), term, neutral)

    def _run_on(self, store: Store, value: Register) -> Register:
        """The running reduction up to this element: in a register, or from the row before."""
        axis = self.kernel.serial
        assert axis is not None and self.running is not None
        is_later = next(s.index for s in self.scopes if s.level and s.level.axis == axis) > 0
        if axis == self.vector.axis:
            before = self.running.get()
        else:
            position = store.position.shifted(-store.position.step(axis))
            pointer, here = (
                self.elements.address(store.buffer, p, value.dtype)
                for p in (position, store.position)
            )
            step, valid = store.position.step(self.vector.axis), self.scopes[-1].valid
            before = vectors.load(
                is_later.select(pointer, here), value.dtype, value.lanes, step, valid
            )
        total: Register = is_later.select(operations.operate(store.reduction, before, value), value)
        if axis == self.vector.axis:
            self.running.set(total)
        return total

    def _write(self, store: Store, value: Register, combines: bool) -> None:
        pointer = self.elements.address(store.buffer, store.position, value.dtype)
        if store.dynamic:
            offset, inside = map(self.elements.value, store.dynamic)
            pointer = pointer.at(offset, value.dtype)
            if value.lanes == 1 and not combines:
                # Under a mask, a branch would be guessed wrong half the time.
                inside.select(pointer, self.code.stack("i128")).store(value)
                return
            with self.code.when(inside):
                self._access(store, pointer, value, combines)
        else:
            self._access(store, pointer, value, combines)

    def _access(self, store: Store, pointer: Register, value: Register, combines: bool) -> None:
        step = store.position.step(self.vector.axis)
        mask = self.scopes[-1].valid if value.lanes > 1 else None
        if combines:
            before = vectors.load(pointer, value.dtype, value.lanes, step, mask)
            value = operations.operate(store.reduction, before, value)
        vectors.store(pointer, value, step, mask)
