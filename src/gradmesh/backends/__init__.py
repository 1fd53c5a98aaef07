"""Running programs: at once by NumPy, or compiled to machine code."""

from gradmesh.backends.eager.execute import execute
from gradmesh.ir.builder import set_executor

set_executor(execute)
