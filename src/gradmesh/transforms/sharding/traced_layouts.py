"""The layout that a traced value will have, for code that asks while it is being traced."""

from gradmesh.ir import Constant, Program, Value, Var
from gradmesh.layout import NO_MESH, UNPLACED, Layout
from gradmesh.transforms.sharding.propagate import propagate
from gradmesh.transforms.simplify import prune


def layout_of(value: Value | Layout | None) -> Layout | None:
    """None where it depends on an input with no layout of its own, such as a lane of `vmap`."""
    if not isinstance(value, Var):
        return value.layout if isinstance(value, Constant) else value  # type: ignore[return-value]
    if value.known is not None:
        return layout_of(value.known)
    builder = value.builder
    sources = {var: outer for outer, var in builder.captured.items()} | builder.models
    if value.equation is None:
        return layout_of(sources.get(value))
    program = prune(Program([], builder.equations, [value]))
    used = {x for equation in program.equations for x in equation.operands}
    inputs = [var for var in (*builder.inputs, *builder.captured.values()) if var in used]
    layouts = [layout for var in inputs if (layout := layout_of(sources.get(var)))]
    if len(layouts) < len(inputs):
        return None
    mesh, plan = propagate(Program(inputs, program.equations, [value]), layouts, "layout")
    placement = plan.outputs[0]
    return Layout(list(placement.axes), mesh) if placement.placed and mesh != NO_MESH else UNPLACED
