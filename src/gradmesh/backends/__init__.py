"""Running programs: at once by NumPy, or compiled to machine code."""

from gradmesh.backends.eager import execute
from gradmesh.backends.lowering import Executable, Lowered
from gradmesh.ir.builder import set_executor
from gradmesh.runtime.watch import compiling

set_executor(execute)


def build(lowered: Lowered) -> Executable:
    """Compile a program with its mesh's backend."""
    with compiling():
        if lowered.mesh.backend == "xla":
            from gradmesh.backends.xla import XlaExecutable

            return XlaExecutable(lowered)
        from gradmesh.backends.native import NativeExecutable

        return NativeExecutable(lowered)
