"""The names that `gradmesh` exports from this package."""

from gradmesh.api.differentiation.control import cond, scan, switch, while_loop
from gradmesh.api.differentiation.custom import checkpoint, custom_jvp, custom_vjp
from gradmesh.api.differentiation.gradients import grad, jvp, stop_gradient, value_and_grad, vjp

__all__ = [
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "grad",
    "jvp",
    "scan",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "while_loop",
]
