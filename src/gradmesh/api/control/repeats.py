"""A traced loop, whose state is whatever its body turns out to change.

The body is first traced with every place as it is. Those that it changed become inputs, and it is
traced again until their outlines hold. Arrays that are only written need no second trace.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NoReturn

from gradmesh.api.array import Array
from gradmesh.api.control import outlines, sharing
from gradmesh.api.control.loop_sharing import LoopSharing
from gradmesh.api.control.outlines import Leaf, Outline, Same
from gradmesh.api.control.places import Place
from gradmesh.api.control.regions import LoopRegion, Tracer, Uncarried, Unsettled
from gradmesh.api.lengths import carrying
from gradmesh.api.lengths.bounded import data_of, packed, with_data
from gradmesh.errors import TraceError
from gradmesh.ir import Literal, Program, Shape, Value, Values, Var, bind
from gradmesh.ir.source_lines import current_source
from gradmesh.primitives.control.loop_switch import Loop

# Each trace widens an outline, and a chain such as `a, b, c = b, c, x` takes one for each link.
_MOST_TRACES = 64
# Takes the first value of more state, and gives its value in this trip.
type Carry = Callable[[Value], Var]
# Gives the next values of what it passed to `Carry`, or None to be traced again. The first is
# whether the loop goes on.
type Trip = Callable[[Carry], Values | None]


class Repeat:
    """`trace` a loop's body, and then `emit` the loop.

    Args:
        what: The body, in an error's words.
        site: The same object whenever this loop of the source is traced.
        variables: The places of the function's own frame that the body may assign.
        is_strict: Whether the body is plain Python, whose effects must all happen.
        retry: Called, before an error, if tracing the loop in another way may avoid that.
        stretches: Whether an array whose fixed lengths change gets run-time ones.
        trips: A bound on the number of trips, if there is one.
    """

    def __init__(
        self,
        what: str,
        site: Hashable,
        variables: Iterable[Place] = (),
        is_strict: bool = False,
        retry: Callable[[], None] = lambda: None,
        stretches: bool = True,
        trips: int | None = None,
    ) -> None:
        self._stretches, self._trips = stretches, trips
        self._what, self._is_strict, self._retry = what, is_strict, retry
        self._variables = list(variables)
        self._source = current_source()
        self._spreads_writes = False
        self._equal = carrying.EqualLengths()
        self._outlines: dict[Place, Outline] = {}
        self._first: dict[Place, Any] = {}
        self.body = LoopRegion(what, is_strict, False)
        self._tracer: Tracer = self.body.tracer
        # What the last trace of the loop around this one found, or else loops would be traced a
        # number of times that is exponential in their depth.
        self._memory: dict[Hashable, Any] = {}
        if outer := next((x for x in self._tracer.regions[::-1] if type(x) is LoopRegion), None):
            outer.visits[site] = outer.visits.get(site, 0) + 1
            self._memory = outer.memories.setdefault((site, outer.visits[site]), {})

    def _remembered_as(self, place: Place) -> Hashable:
        """A frame's variables are new each time that it is traced."""
        return (type(place).__name__, place.key) if place in self._variables else place

    def _recall(self) -> None:
        own = {self._remembered_as(place): place for place in self._variables}
        for key, known in self._memory.get("outlines", {}).items():
            place = key if isinstance(key, Place) else own.get(key)
            if place is not None and all(x.is_recording for x in self._memory["makers"][key]):
                first = place.get() if key in own else self._tracer.load(place)
                outline = outlines.joined(self._tracer, Same(first), known, widens=False)
                if outlines.is_portable(outline):
                    self._first[place], self._outlines[place] = first, outline

    @property
    def is_tracing(self) -> bool:
        return self.body.is_recording

    def trace(self, trip: Trip) -> None:
        self._recall()
        recalled = bool(self._outlines)
        for _ in range(_MOST_TRACES):
            if self._traced(trip):
                break
            if recalled and not all(map(outlines.is_portable, self._outlines.values())):
                self._outlines, recalled = {}, False
        else:
            raise TraceError(f"{self._what} changes other objects each time that it runs")
        self._memory["outlines"] = {
            self._remembered_as(place): outline
            for place, outline in self._outlines.items()
            if outlines.is_portable(outline)
        }
        # An object that an earlier trace of an outer region made is of no more use.
        regions = self._tracer.regions
        self._memory["makers"] = {
            key: [x for x in regions if isinstance(key, Place) and x.owns(key.holder)]
            for key in self._memory["outlines"]
        }
        self._check()

    def _parts(self, values: dict[Place, Any]) -> list[tuple[Any, Any]]:
        return [
            part
            for place, outline in self._outlines.items()
            for part in outlines.parts(self._tracer, outline, values[place])
        ]

    def _rebuilt(
        self, arrays: list[Array], objection: Callable[[str], NoReturn], made: list[Any]
    ) -> dict[Place, Any]:
        leaves = iter(arrays)
        return {
            place: outlines.rebuilt(self._tracer, outline, leaves, objection, made)
            for place, outline in self._outlines.items()
        }

    def _flattened(self, leaves: list[tuple[Leaf, Any]]) -> list[Value]:
        return carrying.flattened(self._ports, list(itertools.starmap(outlines.value_for, leaves)))

    def _regrown(self, old: Shape, new: Shape) -> Shape | None:
        lengths: Any = [n for before, n in zip(old, new, strict=True) if isinstance(before, int)]
        if not self._stretches and any(getattr(n, "joins_fixed", False) for n in lengths):
            return None
        return carrying.widened(old, new, self._trips)

    def _traced(self, trip: Trip) -> bool:
        """Trace the body once, and say whether its state was as that assumed."""
        tracer = self._tracer
        body = self.body = LoopRegion(
            self._what, self._is_strict, self._spreads_writes, self._trips
        )
        body.observer = body.tracer = tracer
        body.memories = self._memory.setdefault("inner", {})
        self._first_parts = self._parts(self._first)
        self._leaves = [(leaf, x) for leaf, x in self._first_parts if isinstance(leaf, Leaf)]
        self._ports = [carrying.Port(leaf.type.shape) for leaf, _ in self._leaves]
        self._starts = self._flattened(self._leaves)
        self._inputs = [Var(value.type, body.builder) for value in self._starts]
        body.builder.models.update(zip(self._inputs, self._starts, strict=True))
        count = len(self._leaves)
        self._equal.begin(self._ports, self._starts[count:])
        lengths = self._equal.shared(self._inputs[count:])
        # A mutable array's cell is outside the body, which therefore sees how it is used.
        self._entering = [
            outlines.array_for(tracer, leaf, port.whole(start if leaf.is_mutable else var, lengths))
            for (leaf, _), port, start, var in zip(
                self._leaves, self._ports, self._starts, self._inputs, strict=False
            )
        ]
        body.slots = {id(x) for x in self._entering if not x._is_immutable}
        self._copies: list[Any] = []
        entry = self.entry = self._rebuilt(self._entering, self._unsettled, self._copies)
        for copy in self._copies:
            if not isinstance(copy, Array):
                tracer.twins[id(copy)] = []
        self._given: list[Value] = []

        def carry(first: Value) -> Var:
            self._given.append(first)
            return body.builder.input(first.type, like=first)

        try:
            with body.recording(self._variables):
                body.commit(entry, self._variables)
                self._outputs = trip(carry)
        except Unsettled as error:
            error.loop = self if error.loop is body else error.loop
            raise
        has_settled = self._widened() & self._keeps_links_out() and self._outputs is not None
        return has_settled and self._equal.hold(self._last_lengths)

    def _last_lengths(self) -> Values:
        with self.body.building():
            last = [(leaf, x) for leaf, x in self._parts(self.body.after) if isinstance(leaf, Leaf)]
            return self._flattened(last)[len(last) :]

    def _widened(self) -> bool:
        body, tracer, has_settled = self.body, self._tracer, True
        entering = set(map(id, self._entering))

        def is_inner(x: Any) -> bool:
            return id(x) in entering or body.owns(x)

        for place in {**self._outlines, **body.changes()}:
            self._first.setdefault(place, body.before[place])
            old = self._outlines.get(place, Same(self._first[place]))
            with body.building():
                own = outlines.outline_of(tracer, body.after[place], is_inner)
                new = outlines.joined(tracer, old, own, widens=False)
                new = outlines.regrown(tracer, old, new, self._regrown)
            if new != old:
                self._outlines[place], has_settled = new, False
        return has_settled

    def _keeps_links_out(self) -> bool:
        """Whether writes may wait until after the loop to reach the arrays that are linked."""
        linked = (own.other for x in self.body.written.values() for own in sharing.links(x))
        if self._spreads_writes or not any(id(cell) in self.body.inputs for cell in linked):
            return True
        self._spreads_writes = True
        return False

    def _unsettled(self, reason: str) -> NoReturn:
        raise Unsettled(
            f"this is {reason}, depending on the trip of the loop at {self._source}; give it one "
            "shape and dtype before the loop and in it",
            self,
        )

    def _objection(self, reason: str) -> NoReturn:
        self._retry()
        self._unsettled(reason)

    def _shared_objection(self) -> NoReturn:
        self._retry()
        sharing.changed_through_another_name()()

    def _check(self) -> None:
        body = self.body
        changed = body.written.keys() | body.stale.keys()
        if body.assumed & changed:
            raise Uncarried(f"{self._what} needs the values of an array that it also writes to")
        self._mutable = [p for p, (leaf, _) in enumerate(self._leaves) if leaf.is_mutable]
        slots = [self._entering[p] for p in self._mutable]
        self._sharing = LoopSharing(slots, [self._leaves[p][1] for p in self._mutable])
        with body.building():
            self._last_parts = self._parts(body.after)
            last = [(leaf, x) for leaf, x in self._last_parts if isinstance(leaf, Leaf)]
            self._ends = self._flattened(last)
            self._sharing.settle(body, [last[p][1] for p in self._mutable])
        holders = {id(place.holder) for place in body.changes()} | body.changed_twins
        copied = {
            id(x)
            for node, x in (*self._first_parts, *self._last_parts)
            if not isinstance(node, Leaf) and not body.owns(x)
        }
        if (
            self._sharing.is_wrong(body)
            or not body.stale.keys().isdisjoint(body.inputs.keys() - body.written.keys())
            or not holders.isdisjoint(copied)
            or not body.changed_twins.isdisjoint(map(id, self._copies))
        ):
            raise Unsettled(
                f"{self._what} changes an array or object that another of its names may refer "
                "to, depending on the trip; give that name a copy() of its own",
                self,
            )

    def is_all_python(self, lists: Sequence[Array] = ()) -> bool:
        """Whether the loop only computes with known numbers, which it may store in these."""
        values = [*self._given, *self._starts, *self.body.builder.captured]
        equations, types = self.body.builder.equations, [x._value.type for x in lists]
        return (
            self.body.inputs.keys() <= set(map(id, lists))
            and all(isinstance(value, Literal) for value in values)
            and not any(own.op.has_effects for own in equations)
            and all(x.type.size == 1 or x.type in types for own in equations for x in own.results)
        )

    def emit(
        self, trips: int | None = None, checkpoints: int | None = None, spills: bool = False
    ) -> Values:
        """Emit the loop, and return the last values of what the body passed to `Carry`."""
        body, builder = self.body, self.body.builder
        assert self._outputs is not None
        outer, inputs = dict(body.inputs), list(self._inputs)
        for position in self._mutable:
            if (used := outer.pop(id(self._entering[position]), None)) is not None:
                inputs[position] = used[1]
        cells = [outer.pop(key) for key in body.written if key in outer]
        with body.building():
            first_flags, flags, next_flags = self._sharing.flags(body)
            written = [packed(body.latest[id(x)]) for x, _, _ in cells]
        ends = [*self._outputs, *self._ends, *map(data_of, written)]
        outputs = list(map(builder.lift, [*ends, *next_flags]))
        inputs = [*builder.inputs, *inputs, *(var for _, var, _ in cells), *flags]
        inputs += [*(var for _, var, _ in outer.values()), *builder.captured.values()]
        operands = [*self._given, *self._starts, *(x for _, _, x in cells), *first_flags]
        operands += [*(x for _, _, x in outer.values()), *builder.captured]
        program = Program(inputs, list(builder.equations), outputs)
        body.is_open = False
        results = iter(bind(Loop(program, trips, checkpoints, spills), *operands))

        given = [next(results) for _ in self._given]
        data = [next(results) for _ in self._leaves]
        lengths = self._equal.shared([next(results) for _ in self._starts[len(data) :]])
        whole = carrying.rebuilt(self._ports, itertools.chain(data, lengths))
        last = zip(self._leaves, whole, strict=True)
        arrays = [outlines.array_for(self._tracer, leaf, value) for (leaf, _), value in last]
        for (cell, _, _), model in zip(cells, written, strict=True):
            cell._write(with_data(model, next(results)))
        for x, objection in body.stale.values():
            sharing.make_stale(x, objection)
        has_run = self._given[0] == sharing.YES
        slots = [arrays[position] for position in self._mutable]
        self._sharing.finish(body, slots, list(results), has_run, self._shared_objection)
        self._store(arrays, has_run)
        return given

    def _store(self, arrays: list[Array], has_run: bool) -> None:
        made: list[Any] = []
        values = self._rebuilt(arrays, self._objection, made)
        # A trip may pass on a container of any slot.
        firsts = [x for node, x in self._first_parts if not isinstance(node, Leaf)]
        entering = set(map(id, self._copies))
        copies = []
        for copy, (node, first), (_, last) in zip(
            made, self._first_parts, self._last_parts, strict=True
        ):
            if not isinstance(node, Leaf) and outlines.is_changeable(node):
                twins = [last, *self._tracer.twins.get(id(last), ())]
                is_passed_on = not entering.isdisjoint(map(id, twins))
                copies.append(
                    (copy, [last, *(firsts if is_passed_on else [first] * (not has_run))])
                )
        outlines.pair_twins(self._tracer, copies)
        for place, x in values.items():
            is_bound = not isinstance(self.body.after[place], outlines.PerhapsBound)
            if has_run and is_bound and isinstance(x, outlines.PerhapsBound):
                values[place] = x.value
        self.body.commit(values, self._variables)
