"""`while_loop` and `scan`. Outside `compile` they are Python's own loops."""

import operator
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.branches import one_value
from gradmesh.api.control.memory_guard import MemoryGuard
from gradmesh.api.control.repeats import Carry, Repeat
from gradmesh.api.control.state import State
from gradmesh.api.lengths import carrying, symbolic
from gradmesh.api.lengths.bounded import with_length
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import cast
from gradmesh.api.scope import Scope, current_scope, entering, invoke, is_eager
from gradmesh.api.standard.manipulation import stack
from gradmesh.backends.plan_cache import Cache
from gradmesh.errors import TraceError
from gradmesh.ir import BOOL, INDEX, ArrayType, Equation, Value, Values, evaluate, literal
from gradmesh.ir.builder import Builder, building, current_builder
from gradmesh.ir.printing import format_program
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import row, with_row
from gradmesh.primitives.arrays.movement import full
from gradmesh.transforms.autodiff.reverse_calls import compiled_call
from gradmesh.transforms.simplify import is_open


class _CompiledLoop(NamedTuple):
    call: Callable[[Values], Values] | None
    # The call serves any mesh.
    mesh: None = None


# Eager code traces a loop at every call. Each entry keeps the memory of its checkpoints.
_loops: Cache[Hashable, _CompiledLoop] = Cache(limit=8)


def _limit(maximum_iterations: ArrayLike) -> Value:
    limit = one_value(maximum_iterations, "maximum_iterations")
    if limit.dtype.kind not in "iu":
        raise TypeError(f"maximum_iterations needs an integer, got {limit.dtype}")
    return cast(limit, INDEX)


def checkpoint_count(what: str, checkpoints: int | None) -> int | None:
    if checkpoints is not None and operator.index(checkpoints) < 1:
        raise ValueError(
            f"{what} needs checkpoints of at least 1, got {checkpoints}; None keeps every step"
        )
    return checkpoints and operator.index(checkpoints)


def _compiled_under_grad(run: Callable[[], Any]) -> State | None:
    """Run a loop compiled if an eager derivative, which would keep every step, is being taken.

    Gives None in any other context, and for a loop that only Python can run.
    """
    if current_builder() is None or not is_eager():
        return None
    builder = Builder()
    try:
        with building(builder):
            result = State.of(run())
    except TraceError as error:
        warnings.warn(
            "this loop cannot be compiled, so its derivative keeps every step in memory, whatever "
            f"checkpoints= and swap_memory= say: {error}",
            RuntimeWarning,
            stacklevel=3,
        )
        return None
    program, captured = builder.finish(result.values)
    key = (format_program(program), *map(_identity, program.walk()))
    call = (_loops.get(key) or _loops.put(key, _CompiledLoop(compiled_call(program)))).call
    return call and result.holding(call(captured))


def _identity(equation: Equation) -> Hashable:
    """What a program's text leaves out, such as the functions that an operation holds."""
    return equation.source, None if is_open(equation.op) else equation.op


class LoopBody:
    """A loop's body, traced for the dtypes at which its weak state settles.

    `body(state, *extras)` returns the next state and a tree of outputs.
    """

    def __init__(
        self,
        what: str,
        body: Callable[..., tuple[Any, Any]],
        init: Any,
        extras: Sequence[ArrayType],
    ) -> None:
        self.init = State.of(init)
        while True:
            builder = Builder()
            with building(builder), Scope(f"the body of {what}").entered():
                inputs = [builder.input(x.type, like=x) for x in self.init.values]
                before = self.init.holding(inputs)
                state, outputs = body(before.tree(), *[builder.input(type) for type in extras])
                after = State.of(state).joined(before, what, "state", False).placed_like(before)
                self.outputs = State.of(outputs)
                self._program, self._captured = builder.finish(
                    [*after.values, *self.outputs.values]
                )
            if after.signature == self.init.signature:
                break
            values = map(cast, self.init.arrays(), [value.dtype for value in after.values])
            self.init = after.holding(list(values))

    def __call__(self, *inputs: Value) -> list[Value]:
        return evaluate(self._program, [*inputs, *self._captured])


class _Carried:
    """A loop with a state of its own, beside what its body writes to."""

    def __init__(self, what: str, body: Callable[..., Any], init: Any, trips: int | None) -> None:
        self._what, self.init, self._trips = what, State.of(init), trips
        self._shapes = [x.shape for x in self.init.values]
        self._builder, self._scope = current_builder(), current_scope()
        self.repeat = Repeat(f"the body of {what}", getattr(body, "__code__", what))

    @contextmanager
    def outside(self) -> Iterator[None]:
        """Compute a first value, in the midst of tracing the body."""
        with building(self._builder), entering(self._scope):
            yield

    def flattened(self, state: State) -> list[Value]:
        return carrying.flattened(list(map(carrying.Port, self._shapes)), state.values)

    def rebuilt(self, values: Iterator[Value]) -> State:
        return self.init.holding(carrying.rebuilt(list(map(carrying.Port, self._shapes)), values))

    def advanced(self, carry: Carry, step: Callable[[Any], Any]) -> State | None:
        """The next state, or None if its dtypes or its room have just changed."""
        with self.outside():
            first = self.flattened(self.init)
        before = self.rebuilt(map(carry, first))
        after = State.of(step(before.tree())).joined(before, self._what, "state")
        old, self._shapes = (
            self._shapes,
            [
                carrying.widened(shape, carrying.seen_from_outside(x.shape), self._trips)
                for shape, x in zip(self._shapes, after.values, strict=True)
            ],
        )
        if after.signature == self.init.signature and self._shapes == old:
            return after.placed_like(before)
        with self.outside():
            values = map(cast, self.init.arrays(), [value.dtype for value in after.values])
            self.init = after.holding(list(values))
        return None


def while_loop(
    cond: Callable[[Any], ArrayLike],
    body: Callable[[Any], Any],
    init: Any,
    *,
    maximum_iterations: ArrayLike = None,
    checkpoints: int | None = None,
    swap_memory: bool = False,
) -> Any:
    """Replace the state by `body(state)` while `cond(state)` holds, and return the last state.

    Gradients pass through it with no bound on the number of trips.

    Args:
        cond: Gives one boolean from the state.
        body: Gives the next state. It may write to the state that it gets.
        init: The first state: a tree of arrays and numbers.
        maximum_iterations: Ends the loop early. It may be traced.
        checkpoints: For a first derivative, keep at most this many states and recompute the rest.
        swap_memory: Let a compiled loop's history spill to temporary files.
    """
    slots = checkpoint_count("while_loop", checkpoints)
    if (slots or swap_memory) and (
        compiled := _compiled_under_grad(
            lambda: while_loop(
                cond,
                body,
                init,
                maximum_iterations=maximum_iterations,
                checkpoints=slots,
                swap_memory=swap_memory,
            )
        )
    ):
        return compiled.tree()

    def goes_on(state: State, trips: Value) -> Value:
        holds = cast(one_value(invoke(cond, state.tree()), "while_loop's condition"), BOOL)
        return holds if limit is None else scalar.bitwise_and(holds, scalar.less(trips, limit))

    limit = None if maximum_iterations is None else _limit(maximum_iterations)
    if is_eager():
        state, count, guard = State.of(init), 0, MemoryGuard()
        while Array(goes_on(state, literal(count, INDEX))):
            state, count = State.of(body(state.tree())).placed_like(state), count + 1
            guard.check()
        return state.tree()

    most = maximum_iterations if isinstance(maximum_iterations, int) else None
    loop = _Carried("while_loop", body, init, most)

    def trip(carry: Carry) -> Values | None:
        with loop.outside(), Scope("the condition of while_loop").entered():
            first = goes_on(loop.init, literal(0, INDEX))
        carry(first)
        trips = scalar.add(carry(literal(0, INDEX)), 1)
        if (state := loop.advanced(carry, lambda x: invoke(body, x))) is None:
            return None
        with Scope("the condition of while_loop").entered():
            return [goes_on(state, trips), trips, *loop.flattened(state)]

    loop.repeat.trace(trip)
    return loop.rebuilt(iter(loop.repeat.emit(None, slots, swap_memory)[2:])).tree()


def _scan_length(xs: State, length: int | None) -> int:
    lengths = {x.shape[0] if x.ndim else None for x in xs.values}
    lengths |= set() if length is None else {operator.index(length)}
    if has_symbols(tuple(lengths)) and None not in lengths:
        return operator.index(length) if length is not None else xs.values[0].shape[0]
    found = lengths.pop() if len(lengths) == 1 else None
    if found is None or found < 0:
        raise ValueError(
            f"scan needs one length, from length= or the first axis of xs, got length={length} "
            f"and shapes {[x.shape for x in xs.values]}"
        )
    return found


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoints: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each row `x` of `xs`; return the carry and stacked `y`.

    Args:
        body: Gives the next carry and an output.
        init: The first carry.
        xs: A tree of arrays with a common first axis, or `None`.
        length: The number of steps, if `xs` does not give it.
        reverse: Go from the last row to the first. Outputs keep the order of the rows.
        checkpoints: For a first derivative, keep at most this many carries and recompute the rest.
    """
    slots = checkpoint_count("scan", checkpoints)
    if slots and (
        compiled := _compiled_under_grad(
            lambda: scan(body, init, xs, length=length, reverse=reverse, checkpoints=slots)
        )
    ):
        carry, stacked = compiled.tree()
        return carry, stacked
    rows = State.of(xs)
    count = _scan_length(rows, length)

    rows = rows.holding([with_length(x, 0, count) for x in rows.values]).padded()
    each = State(rows.structure, [], rows.weak, rows.shapes and [n[1:] for n in rows.shapes])

    def rows_at(position: Value) -> list[Value]:
        return [row(x, position) for x in rows.values]

    def call(carry: Any, *current: Value) -> tuple[Any, Any]:
        result = invoke(body, carry, each.holding(current).tree())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"scan's body must return (carry, y), got {result!r}")
        return result[0], result[1]

    if is_eager() and count:
        state, ys, guard = State.of(init), [], MemoryGuard()
        for position in reversed(range(count)) if reverse else range(count):
            carry, y = call(state.tree(), *rows_at(literal(position, INDEX)))
            state = State.of(carry).placed_like(state)
            ys.append(State.of(y).tree())
            guard.check()
        return state.tree(), tree.map(lambda *y: stack(y), *(ys[::-1] if reverse else ys))

    if not capacity(count):
        step = LoopBody("scan", call, init, [x.type.with_shape(x.shape[1:]) for x in rows.values])
        return step.init.tree(), _stacked(step.outputs, _stacks(step.outputs, 0), 0)
    loop, outputs = _Carried("scan", body, init, capacity(count)), list[State]()
    total = symbolic.value(count)

    def trip(carry: Carry) -> Values | None:
        with loop.outside():
            first = scalar.less(0, total)
        carry(first)
        trips = carry(literal(0, INDEX))
        position = scalar.subtract(scalar.subtract(total, 1), trips) if reverse else trips

        def step(state: Any) -> Any:
            state, y = call(state, *rows_at(position))
            outputs[:] = [State.of(y).padded("an output of scan")]
            return state

        if (state := loop.advanced(carry, step)) is None:
            return None
        with loop.outside():
            empty = _stacks(outputs[0], capacity(count))
        pairs = zip(map(carry, empty), outputs[0].values, strict=True)
        stacks = [with_row(stacked, position, y, "fresh") for stacked, y in pairs]
        done = scalar.add(trips, 1)
        return [scalar.less(done, total), done, *loop.flattened(state), *stacks]

    loop.repeat.trace(trip)
    final = iter(loop.repeat.emit(None if has_symbols(count) else count, slots)[2:])
    return loop.rebuilt(final).tree(), _stacked(outputs[0], list(final), count)


def _stacks(outputs: State, count: int) -> list[Value]:
    return [full(y.type.with_shape((count, *y.shape)), 0) for y in outputs.values]


def _stacked(like: State, values: Values, count: int) -> Any:
    shapes = [(count, *shape) for shape in like.shapes or [y.shape for y in like.values]]
    return State(like.structure, values, [False] * len(values), shapes).tree()
