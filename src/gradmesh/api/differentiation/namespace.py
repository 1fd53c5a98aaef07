"""The names that `gradmesh` exports from this package."""

from gradmesh.api.differentiation.control import cond, scan, switch, while_loop
from gradmesh.api.differentiation.custom import checkpoint, custom_jvp, custom_vjp
from gradmesh.api.differentiation.gradients import grad, jvp, stop_gradient, value_and_grad, vjp
from gradmesh.api.differentiation.implicit import fixed_point
from gradmesh.api.differentiation.mapping import vmap
from gradmesh.api.differentiation.matrices import hessian, jacobian

__all__ = [
    "checkpoint",
    "cond",
    "custom_jvp",
    "custom_vjp",
    "fixed_point",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "scan",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
