"""Where checkpoints go, as integer code that runs inside the program.

Write B(s, r) for the binomial coefficient C(s + r, s). It is the longest loop that `s` checkpoints
reverse with no step run more than `r` times (Griewank and Walther, Algorithm 799: revolve, 2000).
"""

from typing import NamedTuple

from gradmesh.ir import INDEX, Value, literal
from gradmesh.primitives.arrays.boxes import row, with_row
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.arrays.scalar import (
    add,
    bitwise_and,
    bitwise_or,
    equal,
    floor_divide,
    less,
    less_equal,
    minimum,
    multiply,
    subtract,
    where,
)
from gradmesh.primitives.arrays.window import crop_axis
from gradmesh.primitives.control.loop_switch import repeat_while, when


def number(value: int) -> Value:
    return literal(value, INDEX)


def _one_more_run(reach: Value, slots: Value, runs: Value) -> Value:
    """B(slots, runs) from B(slots, runs - 1)."""
    return floor_divide(multiply(reach, add(slots, runs)), runs)


def _one_less_slot(reach: Value, slots: Value, runs: Value) -> Value:
    """B(slots - 1, runs) from B(slots, runs)."""
    return floor_divide(multiply(reach, slots), add(slots, runs))


def binomial_advance(length: Value, slots: Value) -> Value:
    """How far to go from a checkpoint before the next, to reverse `length > 1` steps optimally.

    `slots` counts the checkpoint that it starts from.
    """

    def grow(_: Value, reach: Value, runs: Value) -> list[Value]:
        return [reach, _one_more_run(reach, slots, add(runs, 2)), add(runs, 1)]

    # Find the last `runs` for which `short`, which is B(slots, runs), is less than the length.
    short, _, runs = repeat_while(
        lambda _, reach, __: less(reach, length), grow, [number(1), add(slots, 1), number(0)]
    )
    return minimum(short, subtract(length, _one_less_slot(short, slots, runs)))


class Online(NamedTuple):
    """Checkpoints for a loop that may end at any step.

    At first every state is kept. After that, each new checkpoint takes the slot of an old one,
    whose two segments merge. The segment at depth `d` will be reversed with `slots - d` slots, so
    it may grow to B(slots - d, runs). Short merges cost least, so sweeps over the checkpoints
    allow merges up to `limit`, which doubles after each; when no merge is left, `runs` grows.

    Attributes:
        steps: The step whose state each slot holds. A last, extra slot stands for the present.
        following: The slot of the next checkpoint in time.
        last: The slot of the newest checkpoint.
        due: The step at which the next checkpoint is taken, once all slots are full.
        left: The slot at which the sweep stands.
        room: `slots - d` for that checkpoint.
        reach: B(room, runs).
        longest: B(slots, runs).
    """

    steps: Value
    following: Value
    last: Value
    due: Value
    left: Value
    room: Value
    reach: Value
    longest: Value
    runs: Value
    limit: Value

    @staticmethod
    def start(slots: int) -> Online:
        counters = (slots - 1, slots + 1, 0, slots, slots + 1, slots + 1, 1, 2)
        return Online(Iota(slots + 1)(), Iota(slots, 1)(), *map(number, counters))

    @property
    def slots(self) -> int:
        return self.following.shape[0]

    def wants(self, step: Value) -> Value:
        """Whether the state before this step is to be kept."""
        filling = less(step, self.slots)
        return bitwise_or(filling, equal(step, self.due)) if self.slots > 1 else filling

    def take(self, step: Value) -> tuple[Value, Online]:
        """The slot for the state before a step that it wants, and the schedule after that."""
        if self.slots == 1:
            return step, self
        slot, *after = when(less_equal(self.slots, step), lambda: self._evict(step), [step, *self])
        return slot, Online(*after)

    def _evict(self, step: Value) -> list[Value]:
        steps, following = with_row(self.steps, number(self.slots), step), self.following

        def too_long(left: Value, room: Value, reach: Value, *rest: Value) -> Value:
            right = row(following, row(following, left))
            return less(minimum(reach, rest[-1]), subtract(row(steps, right), row(steps, left)))

        def move_on(
            left: Value, room: Value, reach: Value, longest: Value, runs: Value, limit: Value
        ) -> list[Value]:
            swept = equal(room, 2)
            exhausted = bitwise_and(swept, less_equal(longest, limit))
            more = add(runs, 1)
            longest = where(exhausted, _one_more_run(longest, number(self.slots), more), longest)
            return [
                where(swept, 0, row(following, left)),
                where(swept, self.slots, subtract(room, 1)),
                where(swept, longest, _one_less_slot(reach, room, runs)),
                longest,
                where(exhausted, more, runs),
                where(exhausted, 2, where(swept, add(multiply(limit, 2), 1), limit)),
            ]

        left, room, reach, longest, runs, limit = repeat_while(too_long, move_on, self[4:])
        slot = row(following, left)
        links = with_row(following, left, row(following, slot))
        links = with_row(links, where(equal(slot, self.last), left, self.last), slot)
        links = with_row(links, slot, number(self.slots))
        steps, due = with_row(steps, slot, step), add(step, add(runs, 1))
        return [slot, steps, links, slot, due, left, room, reach, longest, runs, limit]

    def in_order(self) -> tuple[Value, Value]:
        """The checkpoints' slots and their steps, from the oldest."""

        def visit(depth: Value, slot: Value, slots: Value, steps: Value) -> list[Value]:
            listed = with_row(slots, depth, slot), with_row(steps, depth, row(self.steps, slot))
            return [add(depth, 1), row(self.following, slot), *listed]

        start = [number(0), number(0), self.following, crop_axis(self.steps, 0, 0, self.slots)]
        *_, slots, steps = repeat_while(lambda depth, *_: less(depth, self.slots), visit, start)
        return slots, steps
