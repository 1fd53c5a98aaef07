"""Loop state that only counts, and loops whose trips are known when they start.

    Loop(i < n, i = 3): ...; i = i + 2   ->   i = 3 + 2 * trip, with the fact 3 + 2 * trip < n

Counters are then affine forms, which need no memory.
"""

from collections.abc import Sequence

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Inequalities,
    Node,
    Symbol,
    constant,
    operation,
)
from gradmesh.backends.native.ir.folding import at_least_zero, fits, folded, integer, linear
from gradmesh.backends.native.ir.inequalities import greatest, implies
from gradmesh.backends.native.ir.tensors import Formula, Tensor
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.integers import (
    as_tensor,
    condition_of,
    excess,
    near_position_of,
    position_of,
)
from gradmesh.ir import INDEX, ArrayType, Equation, Literal, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Convert
from gradmesh.primitives.base import is_literal
from gradmesh.primitives.control.loop_switch import Loop, Switch

# At a trip each nanosecond, this many take half a year.
MOST_TRIPS = 1 << 54
FEW_TRIPS, LONG_STEP = 1 << 30, 32
_INTEGER = ArrayType((), INDEX)


class Counters:
    """What a loop counts.

    Attributes:
        trip: The number of the current trip, from 0.
        total: The number of trips, once the loop has ended.
        values: For each position in the state that counts, its value during a trip.
        condition: If the loop is counted, whether trip number `trip` takes place.
        bounds: What holds of `trip` during every trip.
        reach: Then, how far the first trip is within its limit, and how much nearer the next is.
        count: The number of trips, if a formula gives it before the loop.
    """

    def __init__(self, frame: Frame, op: Loop, operands: Sequence[Tensor]) -> None:
        self._frame, self._body = frame, op.body
        self._equations: dict[Value, Equation] = {
            x: equation for equation in op.body.equations for x in equation.results
        }
        self._constants = dict(list(zip(op.body.inputs, operands, strict=True))[op.carried :])
        steps = op.steps
        starts = {p: position_of(frame, operands[p]) for p, step in steps.items() if step}
        # Long steps would wrap within the most trips, unless the loop is known to end sooner.
        for most in [FEW_TRIPS] * any(abs(x) > LONG_STEP for x in steps.values()) + [MOST_TRIPS]:
            self.trip, self.total = Symbol(0, most), Symbol(0, most + 1)
            values = {p: start.plus(Affine.of(self.trip), steps[p]) for p, start in starts.items()}
            self.values = {p: x for p, x in values.items() if fits(x.shifted(steps[p]).bounds())}
            self.condition: Node | None = None
            self.bounds: Inequalities = ()
            self.count: Affine | None = None
            self.reach: tuple[Affine, int] | None = None
            self._forms: dict[Value, Affine | None] = {
                op.body.inputs[position]: value for position, value in self.values.items()
            }
            self._count(operands[0].at(()))
            if self.trip.high < most:
                break

    def _form(self, value: Value) -> Affine | None:
        if value.type != _INTEGER:
            return None
        if isinstance(value, Literal):
            return Affine(int(value.whole()))
        if value in self._constants:
            return position_of(self._frame, self._constants[value])
        equation = self._equations.get(value)
        if value not in self._forms and equation and equation.op.is_elementwise:
            self._forms[value] = None
            forms = list(filter(None, map(self._form, equation.operands)))
            if len(forms) == len(equation.operands):
                self._forms[value] = linear(equation.op.name, forms)
        return self._forms.get(value)

    def _count(self, starts: Node) -> None:
        tests = [self._equations.get(self._body.outputs[0])]
        for test in tests:
            if test and test.op is scalar.bitwise_and:
                tests += map(self._equations.get, test.operands)
            elif test and isinstance(test.op, Switch):
                tests.append(self._guarding(test))
            elif test and test.op in (scalar.less, scalar.less_equal) and not self.bounds:
                self._bound(test, starts, is_only=len(tests) == 1)

    def _guarding(self, choice: Equation) -> Equation | None:
        """The first test of `a and b`, as the branch that Python's `and` becomes."""
        chooser, otherwise = self._equations.get(choice.operands[0]), choice.op.bodies[0]
        if not chooser or chooser.op != Convert(INDEX) or len(choice.results) != 1:
            return None
        (condition,), (result,) = chooser.operands, otherwise.outputs
        given: dict[Value, Value] = dict(zip(otherwise.inputs, choice.operands[1:], strict=True))
        is_false = is_literal(result, False) or given.get(result) is condition
        return self._equations.get(condition) if is_false else None

    def _bound(self, test: Equation, starts: Node, is_only: bool) -> None:
        """Learn from a test that ends the loop, if the first trip has passed it too."""
        frame, trip = self._frame, self.trip
        # Each trip tests for the next.
        earlier = {trip: Affine.of(trip).shifted(-1)}
        sides = [x.substituted(earlier) for x in filter(None, map(self._form, test.operands))]
        slack = excess(test.op.name, *sides) if len(sides) == 2 else None
        if slack is None or (step := dict(slack.symbols).get(trip, 0)) >= 0:
            return
        first = slack.substituted({trip: Affine()})
        wanted, terms = at_least_zero(first, frame.facts), [starts]
        for term in terms:
            terms += term.operands if term.op == "bitwise_and" else ()
        given = tuple(x for term in terms for x in condition_of(frame, term) or ())
        if not all(implies((*frame.facts, *given), x) for x in wanted):
            return
        self.bounds = at_least_zero(slack, frame.facts)
        trip.high = max(1, greatest(Affine.of(trip), (*frame.facts, *self.bounds)) + 1)
        self.total.high = trip.high + 1
        is_same = condition_of(frame, starts) is not None
        if not (is_only and is_same and all(implies((*frame.facts, *wanted), x) for x in given)):
            return
        self.condition = operation(test.op.name, *map(integer, sides))
        self.reach = first, -step
        if step == -1 and fits(first.bounds()):
            node = folded("maximum", INDEX, [integer(first.shifted(1)), constant(0)], frame.facts)
            self.count = position_of(frame, Formula((), INDEX, lambda _: node))
        elif first.is_constant:
            self.count = Affine(max(0, first.constant // -step + 1))

    def count_up_to(self, most: int) -> Affine:
        """The number of trips of a counted loop, or `most` if there are more."""
        assert self.reach is not None
        frame, (first, step) = self._frame, self.reach
        near = {x: near_position_of(frame, as_tensor(Affine.of(x))) for x, _ in first.symbols}
        node = operation(
            "floor_divide", integer(first.substituted(near).shifted(step)), constant(step)
        )
        node = operation("maximum", operation("minimum", node, constant(most)), constant(0))
        return position_of(frame, Formula((), INDEX, lambda _: node))

    def final(self, position: int) -> Affine:
        return self.values[position].substituted({self.trip: self.count or Affine.of(self.total)})
