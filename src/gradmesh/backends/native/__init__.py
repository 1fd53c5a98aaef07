"""The native backend: machine code for each device's thread, generated through llvmlite.

lowering -> statements (fused as they arrive) -> memory plan -> driver and kernels -> jit
"""

from gradmesh.backends.native.executable import NativeExecutable

__all__ = ["NativeExecutable"]
