"""Which of the arrays in a loop's variables may be each other, or an array from outside.

The body is traced with a cell of its own for each, a *slot*. That is right as long as it does not
write to one of two that may be the same, and use the other.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.regions import LoopRegion
from gradmesh.api.control.sharing import NO, Objection
from gradmesh.api.scope import Cell
from gradmesh.ir import BOOL, ArrayType, Value, Var

# The identities of a slot and of another slot or an outer cell.
type Pair = frozenset[int]


def _direct(arrays: dict[int, Any]) -> dict[Pair, Value | None]:
    """The pairs of slots whose arrays share a cell, or are linked."""
    found: dict[Pair, Value | None] = {}
    by_cell: dict[int, list[int]] = {}
    for slot, x in arrays.items():
        for key in sharing.reach(x):
            for other in by_cell.get(key, ()):
                found[frozenset([slot, other])] = sharing.relation(x, arrays[other])
        by_cell.setdefault(id(x._cell), []).append(slot)
    return found


class LoopSharing:
    """Made before the loop, with each slot's first array. `settle` then takes the last ones."""

    def __init__(self, slots: Sequence[Array], first: Sequence[Any]) -> None:
        self._slots = list(map(id, slots))
        self.cells: dict[int, Cell] = {id(slot): slot for slot in slots}
        arrays = self._arrays(first)
        self._first = _direct(arrays)
        for slot, x in arrays.items():
            for key, (cell, is_same) in sharing.reach(x).items():
                self._first[frozenset([slot, key])], self.cells[key] = is_same, cell
        self._next: dict[Pair, Value | None] = {}
        # For each pair, whether a flag can say that they are the same.
        self._pairs = {pair: flag is not None for pair, flag in self._first.items()}

    def _arrays(self, values: Sequence[Any]) -> dict[int, Array]:
        return {s: x for s, x in zip(self._slots, values, strict=True) if isinstance(x, Array)}

    def settle(self, body: LoopRegion, last: Sequence[Any]) -> None:
        """Find the pairs of all later trips. This runs in the body."""
        arrays, slots = self._arrays(last), set(self._slots)
        self._next = _direct(arrays)
        self._holders: dict[int, list[tuple[int, Value | None]]] = {}
        for slot, x in arrays.items():
            for key, (cell, is_same) in sharing.reach(x).items():
                if key in slots or not body.owns(cell):
                    self._holders.setdefault(key, []).append((slot, is_same))
                    self.cells[key] = cell
                    if key not in slots:
                        self._next[frozenset([slot, key])] = is_same
        for key in self.cells.keys() - slots:
            self._holders.setdefault(key, []).append((key, sharing.YES))
        for pair, flag in self._next.items():
            self._pairs[pair] = self._pairs.get(pair, True) and flag is not None
        pending = list(self._pairs)
        while pending:
            old = pending.pop()
            for pair, flags in self._following(old):
                is_exact = self._pairs[old] and None not in flags and self._pairs.get(pair, True)
                if self._pairs.get(pair) != is_exact:
                    self._pairs[pair] = is_exact
                    pending.append(pair)

    def _following(self, pair: Pair) -> Iterator[tuple[Pair, tuple[Value | None, Value | None]]]:
        """The pairs that may hold this pair's arrays at the end of a trip."""
        first, second = pair
        for x, x_holds in self._holders.get(first, ()):
            for y, y_holds in self._holders.get(second, ()):
                if x != y:
                    yield frozenset([x, y]), (x_holds, y_holds)

    def is_wrong(self, body: LoopRegion) -> bool:
        changed = body.written.keys() | body.stale.keys()
        return any(pair <= body.inputs.keys() | changed and pair & changed for pair in self._pairs)

    def flags(self, body: LoopRegion) -> tuple[list[Value], list[Var], list[Value]]:
        """More state for the loop: the first values, inputs and outputs. This runs in the body."""
        self._exact = [pair for pair, is_exact in self._pairs.items() if is_exact]
        inputs = {pair: Var(ArrayType((), BOOL), body.builder) for pair in self._exact}
        outputs = {pair: self._next.get(pair) or NO for pair in self._exact}
        for old, held in inputs.items():
            for pair, (x, y) in self._following(old):
                if pair in outputs and x is not None and y is not None:
                    term = sharing.both(held, sharing.both(x, y))
                    outputs[pair] = sharing.either(outputs[pair], term)
        first = [self._first.get(pair) or NO for pair in self._exact]
        return first, list(inputs.values()), list(outputs.values())

    def _is_always_held(self, key: int) -> bool:
        """Whether the slots that may hold an outer cell only trade their arrays."""
        pairs = [pair for pair in self._pairs if key in pair]
        slots = {slot for pair in pairs for slot in pair - {key}}
        return all(self._pairs[pair] and pair not in self._next for pair in pairs) and all(
            any(flag == sharing.YES for _, flag in self._holders.get(slot, ())) for slot in slots
        )

    def finish(
        self,
        body: LoopRegion,
        results: Sequence[Array],
        flags: Sequence[Value],
        has_run: bool,
        objection: Objection,
    ) -> None:
        """After the loop, pass on its writes to slots, and link the arrays that they now hold."""
        final: dict[int, Cell] = self.cells | dict(zip(self._slots, results, strict=True))
        known = dict(zip(self._exact, flags, strict=True))
        changed = (body.written.keys() | body.stale.keys()) & set(self._slots)
        reached = {key for pair in self._pairs if pair & changed for key in pair}
        for key in [key for key in self.cells if key in reached and key not in self._slots]:
            if not self._is_always_held(key):
                sharing.make_stale(final[key], objection)
                continue
            for slot in self._slots:
                if (flag := known.get(frozenset([slot, key]))) is not None:
                    sharing.assign_if(flag, final[key], final[slot]._read())
        later = {*self._next, *(new for old in self._pairs for new, _ in self._following(old))}
        for pair in self._pairs:
            if pair in later or not has_run:
                x, y = pair
                sharing.link(final[x], final[y], known.get(pair), objection)
