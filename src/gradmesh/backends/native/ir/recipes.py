"""What the compiler needs to know of a whole routine, such as a convolution or a sort."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import Function, Register
from gradmesh.ir import DType, Shape


class Strided(NamedTuple):
    """How an array lies in memory, wherever that starts. Strides count elements."""

    shape: Shape
    strides: Shape
    dtype: DType

    @staticmethod
    def of(view: View) -> Strided:
        return Strided(view.shape, view.strides, view.dtype)

    def at(self, pointer: Register, *index: Any) -> Register:
        """The address of an element, given its first indices as numbers or registers."""
        for position, stride in zip(index, self.strides, strict=False):
            pointer = pointer.at(position * stride, self.dtype) if stride else pointer
        return pointer


class Recipe(ABC):
    """A routine as independent tasks, which the cores divide among them.

    Subclasses are frozen dataclasses. Equal recipes share one function, so a recipe holds shapes
    and strides, but no buffers.
    """

    @property
    @abstractmethod
    def tasks(self) -> int:
        """How many there are. No two write the same element."""

    @property
    @abstractmethod
    def work(self) -> int:
        """About how many instructions all of them take."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that one task needs. It starts a cache line, and holds anything at first."""
        return 0

    @abstractmethod
    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        """Emit one task, given the first element of each operand and then of each result."""
