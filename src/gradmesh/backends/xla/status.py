"""Failures in a running program, which XLA cannot raise.

A program carries a status: the code of its first failure, and a number that goes with it. After a
failure it runs on with harmless values, leaves its loops, and calls nothing on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gradmesh.ir import INDEX


class Status(NamedTuple):
    """`code` is 0 for success, above 0 for an error, or below 0 for a full tape."""

    code: Array
    detail: Array

    @staticmethod
    def success() -> Status:
        return Status(jnp.zeros((), INDEX), jnp.zeros((), INDEX))

    @property
    def is_fine(self) -> Array:
        return self.code == 0

    def failing(self, condition: Array, code: int, detail: Array | int = 0) -> Status:
        is_first = condition & self.is_fine
        return Status(
            jnp.where(is_first, code, self.code), jnp.where(is_first, detail, self.detail)
        )


# Makes the exception for a code, from the detail.
Explanation = Callable[[int], BaseException]
