"""Special functions in XLA. Those that have neither a formula nor JAX's function use the host."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradmesh.backends.xla.rules import lower
from gradmesh.primitives.special.arithmetic import ArrayMath, Step
from gradmesh.primitives.special.functions import Special

_IN_JAX: dict[str, Any] = {"gammainc": lax.igamma, "gammaincc": lax.igammac, "betainc": lax.betainc}


class _Math(ArrayMath):
    def repeat(
        self, step: Step, active: Array, state: Sequence[Array], constants: Sequence[Array]
    ) -> Sequence[Array]:
        def advance(carried: list[Array]) -> list[Array]:
            going, *before = carried
            is_last, *after = step(*before, *constants)
            return [going & ~is_last, *map(jnp.where, [going] * len(after), after, before)]

        return lax.while_loop(lambda carried: carried[0].any(), advance, [active, *state])[1:]


@lower.register
def _special(op: Special, *operands: Array) -> Array | None:
    arrays = jnp.broadcast_arrays(*operands)
    if op.formula:
        return jnp.asarray(op.formula(_Math(jnp), *arrays))
    return jnp.asarray(_IN_JAX[op.label](*arrays)) if op.label in _IN_JAX else None
