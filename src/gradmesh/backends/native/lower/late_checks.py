"""Making a loop's checks once it has ended, so that its trips can fill vectors.

While: Check(x[t] >= 0); y[t] = ...   ->   While: ok = min(ok, x[t] >= 0); y[t] = ...
                                           Check(ok)
"""

from gradmesh.backends.native.ir.expressions import Affine, Buffer, Node, constant, operation
from gradmesh.backends.native.ir.folding import inequalities_of
from gradmesh.backends.native.ir.statements import Check, Kernel, Statement, Store
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.ir import INDEX


class LateChecks:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._flags: dict[Buffer, Check] = {}

    def _can_wait(self, check: Check) -> bool:
        """Whether no fact rests on it, and its error is the same in every trip."""
        read = {x for statement in check.failure.walk() for x in statement.reads}
        is_fixed = read <= {self._frame.effects, *check.failure.buffers}
        return is_fixed and not inequalities_of(check.holds)

    def replaced(self, statement: Statement) -> Statement:
        """A kernel that notes a check's outcome, or any other statement as it is."""
        if not isinstance(statement, Check) or not self._can_wait(statement):
            return statement
        self._flags[flag := Buffer(INDEX.itemsize)] = statement
        outcome = operation("where", statement.holds, constant(1), constant(0))
        store = Store(flag, Affine(), operation("minimum", _loaded(flag), outcome))
        return Kernel([], [store], source=statement.source)

    def add_before(self) -> None:
        for flag in self._flags:
            self._frame.block.buffers.add(flag)
            self._frame.add(Kernel([], [Store(flag, Affine(), constant(1))]))

    def add_after(self) -> None:
        for flag, check in self._flags.items():
            # A test for equality gives no facts, so the loop around this one can let it wait too.
            holds = operation("not_equal", _loaded(flag), constant(0))
            self._frame.add_nested(Check(holds, check.failure))


def _loaded(flag: Buffer) -> Node:
    return Node("load", INDEX, (), flag, Affine())
