"""`for` and `while`. Each becomes one traced loop if it can, and is unrolled if it cannot.

State that changes its shape, dtype or kind at first, as `total = 0` and `best = None` do, is met by
*peeling*: the first trips are traced on their own, ahead of the loop.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.outlines import Exit, Jump
from gradmesh.api.control.places import Result
from gradmesh.api.control.regions import Unsettled
from gradmesh.api.control.repeats import Carry, Repeat
from gradmesh.api.lengths.integers import assume, integer
from gradmesh.api.lengths.symbolic import high, low
from gradmesh.api.operands import cast
from gradmesh.api.python import generators
from gradmesh.api.python.branches import (
    NEXT,
    NO_VARIABLES,
    Block,
    Ending,
    Truth,
    Variables,
    chosen,
    goes_on,
    if_,
    renamed,
    settled,
    then,
    truth,
    without_next,
)
from gradmesh.api.python.deferred import can_wait
from gradmesh.api.python.growth import Attempts, check_unchanged, pass_on_keepers
from gradmesh.api.python.session import Retry, Session, current_session
from gradmesh.api.python.spans import Span, require_length, span_of
from gradmesh.api.python.tables import refuse
from gradmesh.api.python.values import each
from gradmesh.errors import TraceError
from gradmesh.ir import BOOL, INDEX, Value, Values, current_builder
from gradmesh.primitives.arrays import scalar

# Loops of up to this many trips are unrolled, while that makes at most so many copies of a body.
_SHORT, _MOST_COPIES = 3, 9
# `a, b = b, x` settles after two.
_MOST_PEELED = 2
# A loop whose arrays change their shapes, as a multigrid's do, is unrolled up to this many trips.
_MOST_RESHAPED = 32
# A loop on known numbers alone runs in Python, with its unbounded integers, for this many trips.
_PYTHON_TRIPS = 1000
# Beyond these, unrolled code would take minutes to compile, or the loop may have no end.
_MOST_OPERATIONS, _MOST_GUARDED_TRIPS = 200_000, 1000
# What is tried after a loop has left something that could not be used once, and twice.
_PEEL, _UNROLL = 1, 2
_DONE = Exit.by(Jump.DONE)


@contextmanager
def checkpointing(count: int | None) -> Iterator[None]:
    """Give the outermost loops that are traced in this scope so many checkpoints."""
    if (session := current_session()) is None:
        yield
        return
    outer, session.checkpoints = session.checkpoints, count
    try:
        yield
    finally:
        session.checkpoints = outer


def _unrolled(
    next_trip: Callable[[], Callable[[], Ending]],
    variables: Variables,
    reason: Exception | None = None,
) -> Ending:
    """Run trips until one says that the loop is done. After a traced jump, each is a branch."""
    ending: Ending = None
    builder, guarded = current_builder(), 0
    equations = builder.equations if builder and current_session() else []
    most = len(equations) + _MOST_OPERATIONS
    while ending is None or Jump.NEXT in ending.jumps:
        guarded += ending is not None
        if len(equations) > most or guarded > _MOST_GUARDED_TRIPS:
            why = reason or "it is not over a range or the rows of arrays"
            raise TraceError(f"this loop is too long to unroll, and cannot stay a loop: {why}")
        ending = then(ending, next_trip(), variables)
    return renamed(ending, Jump.DONE, Jump.NEXT)


class _Trips:
    """One trip for each item. A trip under a branch may be traced twice, on the same item."""

    def __init__(self, items: Iterator[Any], body: Callable[[Any], Ending]) -> None:
        self._items, self._body = items, body
        self._item: Any = None
        self._can_repeat = True

    def __call__(self) -> Callable[[], Ending]:
        is_new = True

        def trip() -> Ending:
            nonlocal is_new
            if is_new:
                is_new, work = False, _work_so_far()
                self._item = next(self._items, _DONE)
                self._can_repeat = work == _work_so_far()
            elif not self._can_repeat:
                refuse("grows in a loop over an iterator that computes; make a list of it first")
            item = self._item
            return _DONE if item is _DONE else renamed(self._body(item), Jump.CONTINUE, Jump.NEXT)

        return trip


def _work_so_far() -> tuple[int, ...]:
    builder, session = current_builder(), current_session()
    regions = session.regions[-1:] if session else []
    return len(builder.equations) if builder else 0, *(len(own.before) for own in regions)


class _Loop:
    """One run of a loop statement. Subclasses say how it counts."""

    def __init__(self, session: Session, body: Callable[..., Ending], variables: Variables) -> None:
        self.session, self.body, self.variables = session, body, variables
        self._site = id(body.__code__)
        self._complaints = session.lessons.loops.get(self._site, 0)
        self._peeled = 0

    def first(self) -> Truth:
        """Whether there is another trip."""
        raise NotImplementedError

    def single(self) -> Ending:
        """Run that trip."""
        raise NotImplementedError

    def traced(self, carry: Carry) -> tuple[Ending, Truth, Values]:
        """Trace any trip. Also give whether another follows, and the next values of its state."""
        raise NotImplementedError

    def unrolled(self, holds: Truth, reason: Exception | None) -> Ending:
        raise NotImplementedError

    def can_unroll(self, holds: Truth) -> bool:
        raise NotImplementedError

    def in_python(self) -> Block:
        """How to run the loop if it only computes with known numbers, unless it is long."""
        return None

    def trips(self) -> int | None:
        return None

    def trip_range(self) -> tuple[float, float]:
        """The fewest and most trips, if none jumps."""
        return 0, math.inf

    def _retry(self) -> None:
        if self._complaints < _UNROLL and self.session.outside is not None:
            self.session.lessons.loops[self._site] = self._complaints + 1
            raise Retry

    def _peel(self, holds: Truth) -> Ending:
        self._peeled += 1
        state = dict(vars(self))

        def trips() -> Ending:
            # An arm may be traced twice.
            vars(self).update(state)
            return then(self.single(), self.run, self.variables)

        return if_(holds, trips, None, self.variables)

    def run(self) -> Ending:
        if (holds := self.first()) is False:
            return None
        if self._complaints == _PEEL and not self._peeled:
            return self._peel(holds)
        if self._complaints == _UNROLL and self.can_unroll(holds):
            try:
                return self.unrolled(holds, None)
            except TraceError:
                # The next trace ends in the error that led here.
                self.session.lessons.loops[self._site] += 1
                raise Retry from None
        ending = Result(NEXT)
        places = [*self.variables.places, ending]
        trips = self.trips()
        is_last_resort = self._peeled == _MOST_PEELED or self._complaints == 2
        stretches = is_last_resort and (trips is None or trips > _MOST_RESHAPED)
        repeat: Any = None
        session, attempts = self.session, Attempts(self.session)

        def attempt() -> None:
            nonlocal repeat
            repeat = Repeat(
                "a traced loop", self._site, places, True, self._retry, stretches, trips
            )
            repeat.trace(functools.partial(self._trip, repeat, cast(holds, BOOL), ending))
            pass_on_keepers(session, [repeat.body], repeat.entry)
            check_unchanged(session, repeat.body)
            if repeat.body.growth:
                least, most = self.trip_range()
                attempts.make_room([repeat.body], 0 if self._jumps else least, most)

        try:
            with checkpointing(None):
                attempts.run(attempt)
        except RecursionError:
            raise
        except Exception as error:
            owner = error.loop if isinstance(error, Unsettled) else None
            if owner is not repeat and isinstance(owner, Repeat) and owner.is_tracing:
                raise
            reason = error
        else:
            if repeat.is_all_python(attempts.constant_columns) and (block := self.in_python()):
                attempts.undo()
                return block()
            repeat.emit(None if self._jumps else self.trips(), session.checkpoints)
            attempts.finish()
            pass_on_keepers(session, [repeat.body])
            found: Exit = ending.get()
            return without_next(found) if self._is_endless and holds is True else settled(found)
        if owner is repeat and self._peeled < _MOST_PEELED:
            return self._peel(holds)
        if self.can_unroll(holds):
            return self.unrolled(holds, reason)
        if can_wait(reason) and not self._peeled:
            return self._peel(holds)
        raise reason

    def _trip(self, repeat: Repeat, first: Value, result: Result, carry: Carry) -> Values:
        carry(first)
        ending, holds, state = self.traced(carry)
        if goes_on(ending) is False:
            raise Unsettled("this loop never makes a second trip", repeat)
        self._jumps = ending is not None
        self.variables.forget(ending)
        result.set(ending or NEXT)
        return [cast(holds, BOOL), *state]

    _jumps = _is_endless = False


class _For(_Loop):
    def __init__(
        self, session: Session, body: Callable[..., Ending], variables: Variables, span: Span
    ) -> None:
        super().__init__(session, body, variables)
        self._span = span

    def _is_before_end(self, position: Value) -> Value:
        stop, step = cast(self._span.stop, INDEX), self._span.step
        if not isinstance(step, Array):
            return scalar.less(position, stop) if step > 0 else scalar.less(stop, position)
        rises = scalar.less(0, step._read())
        return scalar.where(rises, scalar.less(position, stop), scalar.less(stop, position))

    def first(self) -> Truth:
        if self._span.is_known:
            return bool(self._span.positions())
        return truth(Array(self._is_before_end(cast(self._span.start, INDEX))))

    def single(self) -> Ending:
        span, self._span = self._span, self._span.rest()
        return renamed(self.body(span.at(span.start)), Jump.CONTINUE, Jump.NEXT)

    def traced(self, carry: Carry) -> tuple[Ending, Truth, Values]:
        span, session = self._span, self.session
        ends = [cast(x, INDEX) for x in (span.start, span.stop)]
        session.counters.add(position := carry(ends[0]))
        start, stop = map(session.bounds_of, ends)
        if start and stop:
            session.bounds[position] = min(start[0], stop[0]), max(start[1], stop[1])
        self._note_range(position, *ends)
        ending = renamed(self.body(span.at(Array(position, weak=True))), Jump.CONTINUE, Jump.NEXT)
        following = scalar.add(position, cast(span.step, INDEX))
        holds = sharing.both(self._is_before_end(following), cast(goes_on(ending), BOOL))
        return ending, Array(holds), [following]

    def _note_range(self, position: Value, start: Value, stop: Value) -> None:
        """This gives `a[i:i + 3]` a fixed length, and spares indices their checks."""
        span = self._span
        if span.is_known:
            positions = span.positions()
            assume(position, *sorted([positions[0], positions[-1]]))
        elif not isinstance(span.step, Array) and span.step > 0:
            assume(position, low(integer(start)), high(integer(stop)) - 1)
        elif not isinstance(span.step, Array):
            assume(position, low(integer(stop)) + 1, high(integer(start)))

    def can_unroll(self, holds: Truth) -> bool:
        bounds = self._span.start, self._span.stop, self._span.step
        traced = [x._read() for x in bounds if isinstance(x, Array)]
        return all(self.session.can_demand(x) for x in traced)

    def unrolled(self, holds: Truth, reason: Exception | None) -> Ending:
        span = self._span
        trips = _Trips(iter(span.positions()), lambda position: self.body(span.at(position)))
        return _unrolled(trips, self.variables, reason)

    def in_python(self) -> Block:
        is_short = self._span.is_known and self._span.count <= _PYTHON_TRIPS
        return (lambda: self.unrolled(True, None)) if is_short else None

    def trips(self) -> int | None:
        return self._span.count if self._span.is_known else None

    def trip_range(self) -> tuple[float, float]:
        span = self._span
        if self.can_unroll(True):
            return len(span), len(span)
        if isinstance(span.step, Array):
            return 0, math.inf
        start, stop = (integer(cast(x, INDEX)) for x in (span.start, span.stop))
        reach = high(stop - start if span.step > 0 else start - stop)
        return 0, reach if math.isinf(reach) else max(0, math.ceil(reach / abs(span.step)))

    def run(self) -> Ending:
        count, session = self.trips(), self.session
        if count is None or count > _SHORT or (count > 1 and count * session.copies > _MOST_COPIES):
            return super().run()
        copies, session.copies = session.copies, session.copies * max(count, 1)
        try:
            return self.unrolled(True, None)
        finally:
            session.copies = copies


class _While(_Loop):
    def __init__(
        self,
        session: Session,
        body: Callable[..., Ending],
        variables: Variables,
        test: Callable[[], Truth],
    ) -> None:
        super().__init__(session, body, variables)
        self._test = test
        self._python_trips = 0

    def first(self) -> Truth:
        return self._test()

    def single(self) -> Ending:
        return renamed(self.body(), Jump.CONTINUE, Jump.NEXT)

    def traced(self, carry: Carry) -> tuple[Ending, Truth, Values]:
        def test() -> Truth:
            holds = self._test()
            self._is_endless = holds is True
            return holds

        ending = self.single()
        return ending, chosen(goes_on(ending), test, lambda: False, self.variables.places), []

    def can_unroll(self, holds: Truth) -> bool:
        return not isinstance(holds, Array) or self.session.can_demand(holds._read())

    def unrolled(self, holds: Truth, reason: Exception | None) -> Ending:
        pending = [holds]

        def trip() -> Ending:
            holds = pending.pop() if pending else self._test()
            if reason and not self.can_unroll(holds):
                raise reason
            return self.single() if holds else _DONE

        return _unrolled(lambda: trip, self.variables, reason)

    def _known_trips(self) -> Ending:
        holds: Truth = True
        while holds is True and self._python_trips < _PYTHON_TRIPS:
            self._python_trips += 1
            if (ending := self.single()) is not None:
                return then(ending, self.run, self.variables)
            holds = self._test()
        return self._peel(holds)

    def in_python(self) -> Block:
        return self._known_trips if self._python_trips < _PYTHON_TRIPS else None


def _finished(ending: Ending, orelse: Block, variables: Variables) -> Ending:
    if orelse is None:
        return renamed(ending, Jump.BREAK, Jump.NEXT)
    ending = then(renamed(ending, Jump.BREAK, Jump.LEFT), orelse, variables)
    return renamed(ending, Jump.LEFT, Jump.NEXT)


def for_(
    items: Any,
    body: Callable[[Any], Ending],
    orelse: Block,
    variables: Variables = NO_VARIABLES,
    last: Variables = NO_VARIABLES,
) -> Ending:
    session = current_session()
    if session is not None and (span := span_of(items)) is not None:
        spanned, session.spanned = session.spanned, []
        ending = _For(session, body, variables, span).run()
        for own, count in spanned:
            require_length(own, count)
        return _finished(ending, orelse, last)
    if session is not None:
        # A `zip` that gave no span may have noted some of its lists.
        session.spanned = []
    if session is not None and (feed := generators.feed_of(session, items)) is not None:
        return _finished(generators.run(session, feed, body, variables), orelse, last)
    ending = _unrolled(_Trips(iter(each(items)), body), variables)
    if session is not None and ending and len(ending.jumps) > 1 and isinstance(items, Iterator):
        # Tracing has taken all its items, but the code may jump before the last.
        session.spent.add(id(session.born(items)))
    return _finished(ending, orelse, last)


def while_(
    test: Callable[[], Truth],
    body: Callable[[], Ending],
    orelse: Block,
    variables: Variables,
    last: Variables,
) -> Ending:
    if (session := current_session()) is not None:
        return _finished(_While(session, body, variables, test).run(), orelse, last)
    trips = _Trips(iter(test, False), lambda _: body())
    return _finished(_unrolled(trips, variables), orelse, last)
