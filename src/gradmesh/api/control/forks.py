"""A traced choice between pieces of Python, after which every place holds what the chosen left."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from gradmesh.api.array import Array
from gradmesh.api.control import outlines, sharing
from gradmesh.api.control.outlines import Leaf, Outline, Same
from gradmesh.api.control.places import UNUSED, Place
from gradmesh.api.control.regions import Region
from gradmesh.api.lengths import carrying
from gradmesh.api.scope import Cell, current_scope, demanded
from gradmesh.errors import TraceError
from gradmesh.ir import BOOL, INDEX, Value, Values, bind, evaluate, is_inexact
from gradmesh.ir.source_lines import current_source
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.control.loop_switch import Switch, switch_of

# Beyond this many integer operations, running both arms costs more than a jump.
_MOST_SELECTED = 8


def _is_selection(op: Switch) -> bool:
    """Whether both arms may run: they are short, cannot fail, and have no derivative to spoil."""
    equations = [equation for branch in op.branches for equation in branch.equations]
    return (
        len(op.branches) == 2
        and len(equations) <= _MOST_SELECTED
        and not any(type.shape for type in op.branches[0].output_types)
        and all(
            own.op.is_elementwise
            and not own.op.checks_values
            and own.op.may_hoist(*(x.type for x in own.operands))
            and not any(x.shape or is_inexact(x.dtype) for x in own.results)
            for own in equations
        )
    )


def _selected(holds: Value, if_true: Value, if_false: Value) -> Value:
    if if_true.dtype == BOOL and if_false == sharing.NO:
        return sharing.both(holds, if_true)
    if if_true == sharing.YES:
        return sharing.either(holds, if_false)
    return if_true if if_true == if_false else scalar.where(holds, if_true, if_false)


class Fork:
    """Trace each arm with `arm`, and then `join` them.

    Args:
        what: An arm, in an error's words.
        choice: The number of the arm that runs, or for two arms, whether it is the second.
        variables: The places of the function's own frame that the arms may assign.
        is_strict: Whether the arms are plain Python, whose effects must all happen.
    """

    def __init__(
        self, what: str, choice: Value, variables: Iterable[Place] = (), is_strict: bool = False
    ) -> None:
        self._what, self._choice, self._is_strict = what, choice, is_strict
        self._variables = list(variables)
        self._source = current_source()
        self.arms: list[Region] = []
        # The arms that end in an exception, and so leave nothing.
        self.failing: list[Region] = []

    def arm[T](self, function: Callable[[], T]) -> T:
        region = Region(self._what, self._is_strict)
        if self.arms:
            region.observer = region.tracer = self.arms[0].tracer
        self.arms.append(region)
        with region.recording(self._variables):
            return function()

    def _objection(self, reason: str) -> NoReturn:
        # If numbers among the arguments decide the branch, they become static.
        demanded(self._choice)
        raise TraceError(
            f"this is {reason}, depending on the branch at {self._source}, which only the "
            "compiled code decides; give it one shape and dtype on every path"
        )

    def _shared_objection(self) -> NoReturn:
        demanded(self._choice)
        sharing.changed_through_another_name()()

    def _ends(self) -> dict[Place, list[Any]]:
        """What each arm leaves in the places that any of them changes."""
        before: dict[Place, Any] = {}
        for arm in self.arms:
            before |= {place: arm.before[place] for place in arm.changes()}
        return {
            place: [UNUSED if arm in self.failing else arm.after.get(place, x) for arm in self.arms]
            for place, x in before.items()
        }

    def _outline(self, ends: Sequence[Any]) -> Outline:
        found: Outline = Same(UNUSED)
        for arm, end in zip(self.arms, ends, strict=True):
            with arm.building():
                own = outlines.outline_of(arm.tracer, end, arm.owns)
                found = outlines.joined(arm.tracer, found, own, widens=True)
        return found

    def join(self, results: Sequence[Values] = ()) -> Values:
        """Emit the choice. Each arm may give more values, of which the chosen ones are returned."""
        tracer, ends = self.arms[0].tracer, self._ends()
        shapes = {place: self._outline(own) for place, own in ends.items()}
        cells = list({k: x for arm in self.arms for k, x in arm.written.items()}.values())
        outputs, parts, flags = [], [], []
        for number, arm in enumerate(self.arms):
            with arm.building():
                own = [
                    part
                    for place, shape in shapes.items()
                    for part in outlines.parts(tracer, shape, ends[place][number])
                ]
                leaves = [(leaf, x) for leaf, x in own if isinstance(leaf, Leaf)]
                values = [*(results[number] if results else ()), *map(arm.read, cells)]
                outputs.append([*values, *itertools.starmap(outlines.value_for, leaves)])
                flags.append(_relations(arm, leaves))
                parts.append(own)
        pairs = {pair: others for own in flags for pair, (others, _) in own.items()}
        exact = [
            pair for pair in pairs if all(own.get(pair, (0, 0))[1] is not None for own in flags)
        ]
        for values, own_flags in zip(outputs, flags, strict=True):
            values += [own_flags.get(pair, (None, sharing.NO))[1] or sharing.NO for pair in exact]

        chosen = iter(self._chosen(outputs))
        given = [next(chosen) for _ in (results[0] if results else ())]
        for cell in cells:
            _assign(cell, next(chosen))
        for arm in self.arms:
            for x, objection in arm.stale.values():
                sharing.make_stale(x, objection)
        arrays = [
            outlines.array_for(tracer, leaf, next(chosen))
            for leaf, _ in parts[0]
            if isinstance(leaf, Leaf)
        ]
        known = dict(zip(exact, chosen, strict=True))
        for pair, other in pairs.items():
            partner = arrays[other] if isinstance(other, int) else other
            sharing.link(arrays[pair[0]], partner, known.get(pair), self._shared_objection)
        self._store(shapes, arrays, parts)
        return given

    def _chosen(self, outputs: Sequence[Values]) -> Values:
        shapes, flat = [], []
        for arm, values in zip(self.arms, outputs, strict=True):
            with arm.building():
                shapes.append([carrying.seen_from_outside(x.shape) for x in values])
        columns = zip(*shapes, strict=True)
        ports = [carrying.Port(functools.reduce(carrying.joined, own)) for own in columns]
        for arm, values in zip(self.arms, outputs, strict=True):
            with arm.building():
                flat.append(carrying.flattened(ports, values))
        # Lengths that are equal on every path stay so, as those of `x[keep]` and `y[keep]` do.
        lengths = list(zip(*(own[len(ports) :] for own in flat), strict=True))
        emitted = self._emitted(flat)
        firsts = [emitted[len(ports) + lengths.index(own)] for own in lengths]
        return carrying.rebuilt(ports, iter([*emitted[: len(ports)], *firsts]))

    def _emitted(self, outputs: Sequence[Values]) -> Values:
        op, operands = switch_of([arm.builder for arm in self.arms], outputs)
        if self._is_strict and _is_selection(op):
            holds = convert(self._choice, BOOL)
            if_false, if_true = (evaluate(branch, operands) for branch in op.branches)
            return [_selected(holds, *pair) for pair in zip(if_true, if_false, strict=True)]
        return bind(op, convert(self._choice, INDEX), *operands)

    def _store(self, shapes: dict[Place, Outline], arrays: list[Array], parts: list[Any]) -> None:
        tracer, leaves = self.arms[0].tracer, iter(arrays)
        made: list[Any] = []
        values = {
            place: outlines.rebuilt(tracer, shape, leaves, self._objection, made)
            for place, shape in shapes.items()
        }
        copies = [
            (copy, [source for _, source in sources])
            for copy, *sources in zip(made, *parts, strict=True)
            if not isinstance(copy, Array) and outlines.is_changeable(sources[0][0])
        ]
        outlines.pair_twins(tracer, copies)
        kept = {place: x for place, x in values.items() if x is not UNUSED}
        self.arms[0].commit(kept, self._variables)


def _assign(cell: Cell, value: Value) -> None:
    """The arms have already spread their writes to the arrays that may be the same."""
    scope = current_scope()
    if scope is None:
        cell._write(value)
    else:
        scope.assign(cell, value)


def _relations(
    arm: Region, leaves: Sequence[tuple[Leaf, Any]]
) -> dict[tuple[int, object], tuple[Any, Value | None]]:
    """For each leaf, the outer cells and the numbers of the earlier leaves that it may be."""
    found: dict[tuple[int, object], tuple[Any, Value | None]] = {}
    by_cell: dict[int, list[int]] = {}
    for number, (leaf, x) in enumerate(leaves):
        if not leaf.is_mutable or not isinstance(x, Array):
            continue
        for key, (cell, is_same) in sharing.reach(x).items():
            if not arm.owns(cell):
                found[number, key] = cell, is_same
            for other in by_cell.get(key, ()):
                found[number, (other,)] = other, sharing.relation(x, leaves[other][1])
        by_cell.setdefault(id(x._cell), []).append(number)
    return found
