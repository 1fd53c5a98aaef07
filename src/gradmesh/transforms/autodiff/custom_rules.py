"""Custom derivative rules, as functions of values.

A rule runs when a derivative is taken, which may be long after the call was traced. So it is
recorded as a program, and whatever it uses from outside becomes an operand of the call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from gradmesh.errors import TraceError
from gradmesh.ir import ArrayType, Program, Value, Values, evaluate, is_inexact
from gradmesh.ir.builder import Builder, bind, building, is_eager, trace
from gradmesh.primitives.control.calls import ONLY_BRANCH, Custom
from gradmesh.primitives.control.loop_switch import Body
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.autodiff.eager_recording import bind_known, record, run_isolated
from gradmesh.transforms.autodiff.forward import spread
from gradmesh.transforms.autodiff.pullbacks import dense
from gradmesh.transforms.autodiff.reverse import linearize

# Operands to the results, and a function from their cotangents to those of the arguments.
Pull = Callable[..., tuple[Values, Body]]

# A rule may call its own function, whose rule must then wait until it is needed.
_in_rule: ContextVar[bool] = ContextVar("in_rule", default=False)


@contextlib.contextmanager
def _tracing_rule() -> Iterator[None]:
    token = _in_rule.set(True)
    try:
        yield
    finally:
        _in_rule.reset(token)


class TracedPull(NamedTuple):
    """`forward` maps `(*operands, *captured)` to `(*results, *residuals)`, and `backward` maps
    `(*cotangents, *residuals)` to the arguments' cotangents."""

    forward: Program
    backward: Program
    captured: list[Value]
    results: int

    @staticmethod
    def of(pull: Pull, types: Sequence[ArrayType]) -> TracedPull:
        builder = Builder()
        with building(builder):
            results, pullback = pull(*map(builder.input, types))
            backward, residuals = trace(pullback, [result.type for result in results])
        forward, captured = builder.finish([*results, *residuals])
        return TracedPull(forward, backward, captured, len(results))


def push_from_pull(pull: Pull) -> Body:
    """The forward rule that is the transpose of a backward one."""

    def push(*values: Value) -> list[Value]:
        arguments, tangents = values[: len(values) // 2], values[len(values) // 2 :]
        results, backward = pull(*arguments)
        program, inputs = record(backward, [zeros(result.type) for result in results])
        varied = [p for p, result in enumerate(results) if is_inexact(result.dtype)]
        _, transposed = linearize(program, inputs, varied, range(len(arguments)))
        found = spread(len(results), varied, transposed(tangents, [None] * len(varied)))
        return [*results, *dense(found, results)]

    return push


def custom_call(
    what: str, function: Body, arguments: Values, push: Body, pull: Pull | None
) -> Values:
    """Emit `function(*arguments)`, with rules that take the arguments alone. See `Custom`."""
    count = len(arguments)
    if not is_eager():
        return _traced_call(what, function, arguments, push, pull)
    program, captured, results = run_isolated(function, arguments, is_differentiated=False)
    op = Custom(
        (program,),
        what,
        count,
        lambda *values: push(*values[:count], *values[count + len(captured) :]),
        pull and (lambda *values: pull(*values[:count])),
    )
    return bind_known(op, [ONLY_BRANCH, *arguments, *captured], results)


def _traced_call(
    what: str, function: Body, arguments: Values, push: Body, pull: Pull | None
) -> Values:
    count, types = len(arguments), [x.type for x in arguments]
    traced_push = functools.cache(_tracing_rule()(lambda: trace(push, types * 2)))
    traced_pull = functools.cache(_tracing_rule()(lambda: TracedPull.of(pull, types)))  # type: ignore[arg-type]
    builder = Builder()
    with building(builder):
        outputs = function(*[builder.input(x.type, like=x) for x in arguments])
    if not _in_rule.get():
        # A rule that cannot be traced is an error only once a derivative needs it.
        with contextlib.suppress(TraceError):
            for value in traced_pull().captured if pull else traced_push()[1]:
                builder.lift(value)
    program, captured = builder.finish(outputs)

    def current(operands: Values, used: Values) -> list[Value]:
        stand_ins = dict(zip(captured, operands[count:], strict=False))
        return [stand_ins.get(value, value) for value in used]

    def closed_push(*values: Value) -> list[Value]:
        rule, used = traced_push()
        tangents = values[count + len(captured) :]
        return evaluate(rule, [*values[:count], *tangents, *current(values, used)])

    def closed_pull(*values: Value) -> tuple[Values, Body]:
        forward, backward, used, results = traced_pull()
        outputs = evaluate(forward, [*values[:count], *current(values, used)])
        return outputs[:results], lambda *given: evaluate(backward, [*given, *outputs[results:]])

    op = Custom((program,), what, count, closed_push, pull and closed_pull)
    return bind(op, ONLY_BRANCH, *arguments, *captured)
