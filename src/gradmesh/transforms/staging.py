"""Recording functions of values, in eager code by running them."""

from collections.abc import Sequence

from gradmesh.ir import Builder, Primitive, Program, Value, Var, bind, current_builder
from gradmesh.ir.builder import RunningBuilder, building, is_eager
from gradmesh.primitives.callback import Callback
from gradmesh.primitives.control import Body
from gradmesh.transforms.dependence import behind


class Lease:
    """When this goes, so does what a builder recorded.

    Variables, equations and their builder refer to each other. Python would free them, and the
    arrays that they hold in eager code, only at a full collection, many derivatives later.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __del__(self) -> None:
        builder = self.builder
        for equation in builder.equations:
            equation.operands = equation.results = ()
        builder.inputs, builder.equations = [], []
        builder.captured, builder.models, builder._seen = {}, {}, {}


def record(function: Body, values: Sequence[Value]) -> tuple[Program, list[Value]]:
    """`function(*values)` as a program, and all of that program's inputs."""
    eager = is_eager()
    builder = RunningBuilder() if eager else Builder()
    with building(builder):
        inputs = [builder.input(x.type, x if eager else None) for x in values]
        program, captured = builder.finish(function(*inputs))
    return program, [*values, *captured]


class _Aside(RunningBuilder):
    """Runs and records operations without showing them to the traces around it."""

    def __init__(self, is_differentiated: bool) -> None:
        super().__init__()
        self.parent = None
        self._is_differentiated = is_differentiated

    def carries_derivative(self, var: Var) -> bool:
        if not self._is_differentiated:
            return False
        sources = {own: outer for outer, own in self.captured.items()}
        sources |= {own: own.known for own in self.inputs if own.known}
        entering = (
            own
            for own, outer in sources.items()
            if isinstance(outer, Var) and outer.builder.carries_derivative(outer)
        )
        program = Program([], self.equations, [var])
        return not behind(program, [var], derivative=True).isdisjoint(entering)

    def known(self, value: Value) -> Value:
        while isinstance(value, Var) and value.known is not None:
            value = value.known
        return value

    def apply(self, op: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        # What a callback returns becomes a constant, so that the program can run again.
        if any(isinstance(x, Var) for x in operands) and not isinstance(op, Callback):
            return self.apply_dependent(op, operands)
        with building(None):
            return bind(op, *map(self.known, operands))


def run_aside(
    function: Body, values: Sequence[Value], is_differentiated: bool = True
) -> tuple[Program, list[Value], list[Value]]:
    """Run a function in eager code. Returns its program, what that captured, and its results.

    The program holds none of the values in between.
    """
    builder = _Aside(is_differentiated)
    with building(builder):
        outputs = function(*[builder.input(x.type, x) for x in values])
    results = list(map(builder.known, outputs))
    program, captured = builder.finish(outputs)
    for var in (*builder.inputs, *(x for e in program.equations for x in e.results)):
        var.known = None
    builder.captured.clear()
    return program, captured, results


def bind_known(
    op: Primitive, operands: Sequence[Value], results: Sequence[Value]
) -> Sequence[Value]:
    """Like `bind` in eager code, for an operation whose results are already there."""
    builder = current_builder()
    if not isinstance(builder, RunningBuilder) or not any(isinstance(x, Var) for x in operands):
        return results
    with building(builder.parent):
        results = bind_known(op, list(map(builder.known, operands)), results)
    variables = builder.record(op, list(map(builder.lift, operands)), [x.type for x in results])
    for var, result in zip(variables, results, strict=True):
        var.known = result
    return variables
