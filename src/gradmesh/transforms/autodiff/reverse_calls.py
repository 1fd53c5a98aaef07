"""Reverse mode through calls: checkpoints, compiled functions and custom derivatives."""

from collections.abc import Callable
from functools import partial

from gradmesh.ir import Program, Tangents, Value, Values, bind, is_eager
from gradmesh.primitives.control.calls import (
    ONLY_BRANCH,
    Checkpoint,
    CompiledCall,
    Custom,
    OwnRules,
)
from gradmesh.primitives.control.loop_switch import Switch, switch
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.autodiff.eager_recording import record
from gradmesh.transforms.autodiff.forward import spread
from gradmesh.transforms.autodiff.pullbacks import Linearize, Reversed, Use, dense, summed
from gradmesh.transforms.effects import can_recompute, without_effects


def compiled_call(program: Program) -> Callable[[Values], Values] | None:
    """A function that applies the program so that it, and what is derived from it, runs compiled.

    Derivatives run the program again, so there is none if it needs a callback's results.
    """
    op = CompiledCall((program,))
    return (lambda values: bind(op, ONLY_BRANCH, *values)) if can_recompute(program) else None


def _results(op: Switch, use: Use) -> Values:
    return bind(op, *use.operands) if use.known is None else use.known


def _recomputed(
    op: Switch,
    use: Use,
    linearize: Linearize,
    inputs: Values,
    cotangents: Tangents,
    running: Tangents,
) -> list[Value]:
    """Emit a call's forward pass again, and then its backward pass."""
    varied = [position - 1 for position in use.given]
    _, pullback = linearize(without_effects(op.branches[0]), inputs, varied, use.active)
    return dense(pullback(cotangents, running), [inputs[position] for position in varied])


def reverse_checkpoint(op: Checkpoint, use: Use, linearize: Linearize) -> Reversed:
    def pullback(cotangents: Tangents, running: Tangents) -> Tangents:
        backward = partial(_recomputed, op, use, linearize, use.operands[1:], cotangents, running)
        # Outside a branch of its own, the repeated work would be merged with the first run.
        return backward() if is_eager() else switch(ONLY_BRANCH, [backward])

    return _results(op, use), pullback


def reverse_compiled(op: CompiledCall, use: Use, linearize: Linearize) -> Reversed:
    """Tapes live only as long as a compiled call, so the backward call has its own forward pass."""
    inputs, nothing = use.operands[1:], [None] * len(use.given)

    def pullback(cotangents: Tangents, running: Tangents) -> Tangents:
        present = [position for position, cotangent in enumerate(cotangents) if cotangent]

        def backward(*values: Value) -> list[Value]:
            own = spread(len(cotangents), present, values[len(inputs) :])
            return _recomputed(op, use, linearize, values[: len(inputs)], own, nothing)

        key = ("vjp", tuple(use.given), tuple(use.active), tuple(present))
        return summed(running, op.derive(key, backward, [*inputs, *filter(None, cotangents)]))

    return _results(op, use), pullback


def reverse_custom(op: Custom, use: Use, linearize: Linearize) -> Reversed:
    op.check_varied(use.given)
    inputs, varied = use.operands[1:], [position - 1 for position in use.given]
    count = len(op.branches[0].outputs)
    if op.pull is None:
        # The rule is linear in its tangents, so its derivative at zero is the rule itself.
        tangents = [zeros(x.type) for x in inputs[: op.arguments]]
        program, values = record(partial(op.push, *inputs), tangents)
        both, transposed = linearize(program, values, varied, [count + p for p in use.active])
        return both[:count], transposed
    results, backward = op.pull(*inputs)

    def pullback(cotangents: Tangents, running: Tangents) -> Tangents:
        found = backward(*dense(spread(count, use.active, cotangents), results))
        return summed(running, [found[position] for position in varied])

    return results, pullback


def reverse_own(op: OwnRules, use: Use) -> Reversed:
    ready = use.known and op.pullback(use.operands, use.known, use.given)
    results, backward = (use.known or (), ready) if ready else op.pull(use.operands, use.given)

    def pullback(cotangents: Tangents, running: Tangents) -> Tangents:
        return summed(running, backward(spread(len(results), use.active, cotangents)))

    return results, pullback
