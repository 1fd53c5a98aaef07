"""About how long statements take, for choosing between two ways to lower one program."""

from gradmesh.backends.native.ir.statements import Block, Check, Kernel, Statement, While
from gradmesh.backends.native.schedule.loop_order import instructions_each, plan_loops
from gradmesh.backends.native.schedule.shared_loops import expected_trips

# Estimates are rough, so they must differ by this much.
CLEAR_GAIN = 0.85


def is_faster(block: Block, other: Block) -> bool:
    return _expected_time(block) < CLEAR_GAIN * _expected_time(other)


def _expected_time(block: Block) -> float:
    """In instructions, with strided accesses and idle lanes counted."""
    return sum(map(_time, block.statements))


def _time(statement: Statement) -> float:
    if isinstance(statement, Kernel) and statement.axes:
        # A bound is taken to leave half of the elements.
        elements = statement.elements / (2 if statement.domain else 1)
        return (
            elements * instructions_each(statement, plan_loops(statement)) * bool(statement.writes)
        )
    inner = max(map(_expected_time, statement.blocks), default=0)
    if isinstance(statement, While):
        return inner * expected_trips(statement)
    return statement.work + inner * (not isinstance(statement, Check))
