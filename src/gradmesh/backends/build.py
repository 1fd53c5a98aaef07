"""Choosing a mesh's backend. Each is imported at its first use, since that takes long."""

from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.runtime.deadlines import compiling


def build(lowered: Lowered) -> Executable:
    with compiling():
        if lowered.mesh.backend == "xla":
            from gradmesh.backends.xla import XlaExecutable

            return XlaExecutable(lowered)
        from gradmesh.backends.native.executable import NativeExecutable

        return NativeExecutable(lowered)
