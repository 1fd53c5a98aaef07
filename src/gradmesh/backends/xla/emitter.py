"""Emitting one operation of one device."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla import indexing, linalg
from gradmesh.backends.xla.python_calls import Host
from gradmesh.backends.xla.rules import lower
from gradmesh.backends.xla.shapes import fit
from gradmesh.backends.xla.status import Explanation, Status
from gradmesh.backends.xla.tapes import Capacities
from gradmesh.errors import raised_at
from gradmesh.ir import INDEX, ArrayType, Equation, Literal, Shape, Value, is_inexact
from gradmesh.primitives.arrays.elementwise import CheckIndex, out_of_bounds
from gradmesh.primitives.arrays.scalar import add, multiply, power, subtract
from gradmesh.primitives.control.callback import Callback
from gradmesh.primitives.control.calls import Insist
from gradmesh.primitives.control.tape import NewTape, ReadTape, WriteTape
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.precision import working

HOST_FAILURE = 1


class Emitter:
    """The state of one trace of a program by JAX.

    An array may be larger than the type of the value that it holds, which then lies in its corner.

    Attributes:
        explanations: What each error code stands for.
        host_calls: How many calls to the host have been emitted.
        checks: How many operations so far may set the status.
    """

    def __init__(self, capacities: Capacities, host: Host) -> None:
        self._capacities = capacities
        self._host = host
        self.explanations: dict[int, Explanation] = {HOST_FAILURE: host.error}
        self.host_calls = 0
        self.checks = 0
        self._source = ""

    def begin(self, device: Array) -> None:
        self.device = device
        self.status = Status.success()

    def shape(self, type: ArrayType) -> Shape:
        return (self._capacities.length(type), *type.shape) if type.tape else type.shape

    def poll(self) -> None:
        """Fail if the user has pressed Ctrl-C."""
        self.host_calls += 1
        self._fail(self._host.poll(), HOST_FAILURE)

    def apply(self, equation: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        op, types = equation.op, [result.type for result in equation.results]
        self._source = equation.source
        if isinstance(op, Callback) and op.function is None:
            return []
        if isinstance(op, NewTape):
            return [jnp.zeros(self.shape(op.type), op.type.dtype)]
        if not op.has_effects and not any(type.size for type in types):
            # Passing an empty shard on keeps the other devices' writes to it in place.
            if isinstance(op, indexing.Write | WriteTape):
                return operands[:1]
            return [jnp.zeros(type.shape, type.dtype) for type in types]
        if isinstance(op, indexing.Access | ReadTape | WriteTape):
            others = map(fit, operands[1:], [x.shape for x in equation.operands[1:]])
            return [self._access(op, equation.operands[0].type, operands[0], *others)]
        operands = list(map(fit, operands, [x.shape for x in equation.operands]))
        if isinstance(op, CheckIndex):
            return [self._check_index(op, *operands)]
        if isinstance(op, Insist):
            self._raise_if(~operands[0].all(), lambda _: ValueError(op.message))
            return operands[1:]
        if op is power and operands[1].dtype.kind == "i":
            self._check_exponent(equation.operands[1], operands[1])
        if op in (add, subtract, multiply) and is_inexact(types[0].dtype):
            # XLA would merge constants that it can see, and turn `(x + c) - c` into `x`.
            operands = [
                lax.optimization_barrier(x) if isinstance(value, Literal) else x
                for x, value in zip(operands, equation.operands, strict=True)
            ]
        if op.reads_halves and not (isinstance(op, Dot) and operands[0].dtype == operands[1].dtype):
            operands = [x.astype(working(x.dtype)) for x in operands]
        results = lower(op, *operands)
        if results is None:
            return self._on_host(equation, operands)
        results = results if isinstance(results, Sequence) else [results]
        results = [
            lax.convert_element_type(x, t.dtype) for x, t in zip(results, types, strict=True)
        ]
        if isinstance(op, linalg.Fallible):
            return self._or_on_host(equation, operands, results)
        return results

    def read_apart(self, equation: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        """Read from an array that is about to be written.

        XLA would fuse the read into work that follows the write, and so have to copy the array on
        each trip of a loop.
        """
        read = partial(self.apply, equation, operands)
        if jax.default_backend() != "cpu":
            return list(lax.optimization_barrier(read()))
        # The CPU's compiler drops barriers before it fuses, but it keeps a branch.
        nothing = [jnp.zeros(x.shape, x.dtype) for x in equation.results]
        return list(lax.cond(lax.optimization_barrier(True), read, lambda: nothing))

    def scoped(self, function: Callable[..., Any]) -> Callable[..., tuple[Any, Status]]:
        """A function that JAX may trace apart: it takes the status first and returns it last."""

        def threaded(status: Status, *arguments: Any) -> tuple[Any, Status]:
            self.status = status
            return function(*arguments), self.status

        return threaded

    def choose(self, index: Array, branches: Sequence[Callable[[], Any]]) -> Any:
        results, self.status = lax.switch(index, list(map(self.scoped, branches)), self.status)
        return results

    def _fail(self, condition: Array, code: int, detail: Array | int = 0) -> None:
        self.checks += 1
        self.status = self.status.failing(condition, code, detail)

    def _raise_if(
        self, condition: Array, explanation: Explanation, detail: Array | int = 0
    ) -> None:
        code, source = len(self.explanations) + 1, self._source
        self.explanations[code] = lambda detail: raised_at(source, explanation(detail))
        self._fail(condition, code, detail)

    def _access(
        self, op: indexing.Access | ReadTape | WriteTape, type: ArrayType, x: Array, *others: Array
    ) -> Array:
        if isinstance(op, WriteTape):
            return indexing.write_box(x, {0: others[1]}, others[0][None], op.mode)
        if isinstance(op, ReadTape):
            if not self._capacities.is_exact(type):
                is_beyond = others[0] >= self._capacities.capacity(type)
                self._fail(is_beyond, self._capacities.code(type), others[0])
            return indexing.read_box(x, {0: others[0]}, (1, *type.shape))[0]
        return indexing.access(op, type.shape, x, *others)

    def _check_index(self, op: CheckIndex, index: Array) -> Array:
        wrapped = jnp.where(index < 0, index + op.length, index)
        bad = (wrapped < 0) | (wrapped > op.length - op.size)
        culprit = jnp.max(jnp.where(bad, index, np.iinfo(INDEX).min))
        self._raise_if(bad.any(), partial(out_of_bounds, length=op.length), culprit)
        return jnp.where(bad, 0, wrapped)

    def _check_exponent(self, value: Value, exponent: Array) -> None:
        if not isinstance(value, Literal) or value.whole() < 0:
            message = "Integers to negative integer powers are not allowed."
            self._raise_if((exponent < 0).any(), lambda _: ValueError(message))

    def _or_on_host(
        self, equation: Equation, operands: Sequence[Array], results: Sequence[Array]
    ) -> Sequence[Array]:
        """Where a decomposition fails JAX gives NaN, so NumPy decides whether that is an error."""
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in results]).all()
        branches = [lambda: list(self._on_host(equation, operands)), lambda: list(results)]
        chosen: list[Array] = self.choose(is_finite.astype(int), branches)
        return chosen

    def _on_host(self, equation: Equation, operands: Sequence[Array]) -> Sequence[Array]:
        # The status passes through each call, which keeps them in order.
        self.host_calls += 1
        failed, results = self._host.call(equation, self.status.is_fine, self.device, operands)
        self._fail(failed, HOST_FAILURE)
        return results
