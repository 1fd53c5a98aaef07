"""The shapes and dtypes of a dataset's elements."""

from gradmesh.ir import DType
from gradmesh.layout import Layout


class Spec:
    """What one leaf of an element is like.

    Attributes:
        shape: Its shape, with `None` for a batch length that may vary.
        dtype: Its dtype, which is `object` for Python strings.
        layout: Its layout once distributed, or `None` for a leaf on the host.
    """

    # Not a named tuple or dataclass, since those are containers and this is a leaf.
    __slots__ = ("dtype", "layout", "shape")

    def __init__(
        self, shape: tuple[int | None, ...], dtype: DType, layout: Layout | None = None
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.layout = layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.shape, self.dtype, self.layout

    def __repr__(self) -> str:
        layout = "" if self.layout is None else f", {self.layout}"
        return f"Spec({self.shape}, {self.dtype}{layout})"
