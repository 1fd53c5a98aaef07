"""Where arrays that are made from nothing go."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from gradmesh.backends.eager.execute import execute_together
from gradmesh.ir import Value, current_builder
from gradmesh.layout import Layout, Mesh
from gradmesh.primitives.arrays.layout_constraints import Relayout

_default: ContextVar[Layout | None] = ContextVar("default_layout", default=None)
current_default = _default.get


@contextmanager
def default_layout(layout: Layout | None) -> Iterator[None]:
    """A scope in which arrays made from nothing (`zeros`, `arange`, `random`) get this layout.

    Each device makes only its shard. Specs beyond an array's rank are ignored. The innermost
    scope decides, and `None` turns the default off.
    """
    if layout is not None and not isinstance(layout, Layout):
        raise TypeError(f"default_layout needs a Layout, got {layout!r}; see also default_mesh")
    token = _default.set(layout)
    try:
        yield
    finally:
        _default.reset(token)


def default_mesh(mesh: Mesh | None) -> AbstractContextManager[None]:
    """A scope in which arrays made from nothing are replicated over this mesh."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"default_mesh needs a Mesh, got {mesh!r}; see also default_layout")
    return default_layout(None if mesh is None else Layout([], mesh))


def placed_by_default(value: Value) -> Value:
    """A new value in the default layout, if there is one."""
    layout = current_default()
    if layout is None:
        return value
    if len(specs := layout.specs) > value.ndim:
        layout = Layout(specs[: value.ndim], layout.mesh)
    return Relayout(layout)(value)


def made_by_default(make: Callable[[], Value]) -> Value:
    """`placed_by_default(make())`, but no process computes the shards of another."""
    layout = current_default()
    if layout is None or layout.mesh.is_local or current_builder() is not None:
        return placed_by_default(make())
    return execute_together(lambda: placed_by_default(make()), "making an array")
