"""Moving data onto a mesh: from the host, from another mesh, or from pieces of any size."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradmesh.backends.lowered import checksum
from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Constant, NDArray
from gradmesh.layout import NO_MESH, Box, Layout, Mesh, box_shape, box_slices, overlap, relative
from gradmesh.layout.job import process_count, process_index
from gradmesh.runtime import memory
from gradmesh.runtime.courier import Courier
from gradmesh.runtime.messenger import gather


def move(x: Constant, layout: Layout) -> Constant:
    """The array on another mesh."""
    source, mesh = x.layout, layout.mesh
    if source.mesh == NO_MESH and not mesh.is_local:
        _require_same_everywhere(x, layout)
    if (mesh.is_local or layout.is_replicated) and (source.mesh.is_local or source.is_replicated):
        return Constant(x.type, layout, x.whole())
    if source.mesh.is_local or source.is_replicated:
        whole = tuple((0, length) for length in x.shape)
        return assemble(x.type, {whole: x.whole()}, [[whole]] * process_count(), layout)
    boxes = [source.box(x.shape, device) for device in source.mesh.local_device_ids]
    pieces = dict(zip(boxes, x.shards(), strict=True))
    return assemble(x.type, pieces, boxes_by_process(x.type, source), layout)


def _require_same_everywhere(x: Constant, layout: Layout) -> None:
    found = gather("relayout", [f"{x.type} in {layout}", checksum(x)], layout.mesh.timeout)
    for process, other in enumerate(found):
        if other != found[0]:
            got = "other values" if other[0] == found[0][0] else other[0]
            raise LayoutError(
                f"relayout needs the same host array in every process, but process 0 has "
                f"{found[0][0]} and process {process} has {got}; use one seed everywhere, or give "
                "each process's own part to gm.pack"
            )


def boxes_by_process(type: ArrayType, layout: Layout) -> list[list[Box]]:
    """The distinct shards that each process holds."""
    share = len(layout.mesh.local_device_ids)
    starts = [0] * process_count() if layout.mesh.is_local else range(0, layout.mesh.size, share)
    return [
        list(dict.fromkeys(layout.box(type.shape, start + n) for n in range(share)))
        for start in starts
    ]


def assemble(
    type: ArrayType, pieces: Mapping[Box, NDArray], held: Sequence[Sequence[Box]], layout: Layout
) -> Constant:
    """Copy each local shard together from this process's `pieces`, and those that others hold."""
    own, wanted = process_index(), boxes_by_process(type, layout)
    shards = {box: memory.empty(box_shape(box), type.dtype) for box in wanted[own]}
    holders: dict[Box, list[int]] = {}
    for process, boxes in enumerate(held):
        for box in boxes:
            holders.setdefault(box, []).append(process)
    sent, received, crosses = [], [], False
    for target, goals in enumerate(wanted):
        for goal, box in ((goal, box) for goal in goals for box in holders):
            part = tuple(map(overlap, goal, box))
            if not all(box_shape(part)):
                continue
            options = holders[box]
            source = target if target in options else options[target % len(options)]
            crosses |= source != target
            given = _part(pieces[box], part, box) if source == own else None
            if target == own:
                place = _part(shards[goal], part, goal)
                if given is None:
                    received.append((source, place))
                else:
                    place[...] = given
            elif given is not None:
                sent.append((target, given))
    if crosses:
        _trade(sent, received, f"{type}{hash(tuple(map(tuple, (*held, *wanted))))}", layout)
    devices = layout.mesh.local_device_ids
    return Constant(type, layout, shards=[shards[layout.box(type.shape, d)] for d in devices])


def _part(array: NDArray, part: Box, box: Box) -> NDArray:
    key: Any = (*box_slices(relative(part, box)), ...)
    view: NDArray = array[key]
    return view


def _trade(
    sent: Sequence[tuple[int, NDArray]],
    received: Sequence[tuple[int, NDArray]],
    identity: str,
    layout: Layout,
) -> None:
    mesh = Mesh({"process": process_count()}, timeout=layout.mesh.timeout)
    with Courier(mesh, "a move between meshes", identity.replace(" ", "")) as courier:
        courier.exchange(sent, received)
