"""Recording functions of values, in eager code by running them."""

from gradmesh.ir import Program, Value, Values, Var
from gradmesh.ir.builder import Builder, RunningBuilder, bind, building, current_builder, is_eager
from gradmesh.ir.primitive import Primitive
from gradmesh.primitives.control.callback import Callback
from gradmesh.primitives.control.loop_switch import Body
from gradmesh.transforms.dependence import behind


class BuilderLifetime:
    """Frees what a builder recorded as soon as nothing refers to this object.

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
        builder.release()


def record(function: Body, values: Values) -> tuple[Program, list[Value]]:
    """`function(*values)` as a program, and all of that program's inputs."""
    eager = is_eager()
    builder = RunningBuilder() if eager else Builder()
    with building(builder):
        inputs = [builder.input(x.type, x if eager else None) for x in values]
        program, captured = builder.finish(function(*inputs))
    return program, [*values, *captured]


class _IsolatedBuilder(RunningBuilder):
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

    def apply(self, op: Primitive, operands: Values) -> Values:
        # What a callback returns becomes a constant, so that the program can run again.
        if any(isinstance(x, Var) for x in operands) and not isinstance(op, Callback):
            return self.apply_dependent(op, operands)
        with building(None):
            return bind(op, *map(self.known, operands))


def run_isolated(
    function: Body, values: Values, is_differentiated: bool = True
) -> tuple[Program, list[Value], list[Value]]:
    """Run a function in eager code. Returns its program, what that captured, and its results.

    The program holds none of the values in between.
    """
    builder = _IsolatedBuilder(is_differentiated)
    with building(builder):
        outputs = function(*[builder.input(x.type, x) for x in values])
    results = list(map(builder.known, outputs))
    program, captured = builder.finish(outputs)
    for var in (*builder.inputs, *(x for e in program.equations for x in e.results)):
        var.known = None
    builder.release()
    return program, captured, results


def bind_known(op: Primitive, operands: Values, results: Values) -> Values:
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
