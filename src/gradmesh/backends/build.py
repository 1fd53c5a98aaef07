"""Choosing a mesh's backend. Each is imported at its first use, since that takes long."""

from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.runtime.deadlines import compiling
lazy from gradmesh.backends.native.executable import NativeExecutable
lazy from gradmesh.backends.xla import XlaExecutable


def build(lowered: Lowered) -> Executable:
    with compiling():
        if lowered.mesh.backend == "xla":
            return XlaExecutable(lowered)
        return NativeExecutable(lowered)
