"""The XLA backend: the devices' programs, replayed as one JAX function.

device programs -> a team that emits them in lockstep -> rules -> XLA -> arrays on the devices
"""

try:
    from gradmesh.backends.xla import neural, special  # noqa: F401
    from gradmesh.backends.xla.executable import XlaExecutable
except ModuleNotFoundError as error:
    if error.name != "jax":
        raise
    raise ModuleNotFoundError(
        'a mesh with backend="xla" needs JAX; run pip install "gradmesh[xla]"', name="jax"
    ) from None

__all__ = ["XlaExecutable"]
