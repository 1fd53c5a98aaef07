"""Drawing an array's values, and who holds what, as text and as HTML."""

import math
from collections.abc import Sequence
from typing import NamedTuple
lazy import html

import numpy as np

from gradmesh.errors import LayoutError
from gradmesh.ir import Constant
from gradmesh.layout import Mesh, cuts

# Longer rows, columns and lists of devices are shown by their ends.
MOST_SHOWN = 8
_GAP = "..."


class _Piece(NamedTuple):
    """A row or column of the drawing: its positions, and where on the mesh its holders are."""

    label: str
    coords: dict[str, int]


def _shown(count: int, most: int = MOST_SHOWN) -> Sequence[int | None]:
    return range(count) if count <= most else [*range(most - 2), None, count - 1]


def _pieces(x: Constant, shown_axes: Sequence[int]) -> list[_Piece | None]:
    mesh, axes = x.layout.mesh, x.layout.axes(x.ndim)
    dims = [name for axis in shown_axes for name in axes[axis]]
    pieces: list[_Piece | None] = []
    for number in _shown(math.prod(mesh.sizes(dims))):
        if number is None:
            pieces.append(None)
            continue
        coords = dict(zip(dims, map(int, np.unravel_index(number, mesh.sizes(dims))), strict=True))
        holder = _first_holder(mesh, coords)
        spans = [
            cuts(x.shape[axis], mesh.sizes(axes[axis]))[mesh.rank(holder, axes[axis])]
            for axis in shown_axes
        ]
        pieces.append(_Piece(", ".join(f"{start}:{stop}" for start, stop in spans), coords))
    return pieces


def _first_holder(mesh: Mesh, coords: dict[str, int]) -> int:
    return mesh.device_id(dict.fromkeys(mesh.dims, 0) | coords)


def _holders(mesh: Mesh, row: _Piece | None, column: _Piece | None) -> str:
    if row is None or column is None:
        return _GAP
    coords = row.coords | column.coords
    group = mesh.group(_first_holder(mesh, coords), [d for d in mesh.dims if d not in coords])
    ids = ", ".join(_GAP if n is None else str(group[n]) for n in _shown(len(group), 4))
    return f"device{'s' * (len(group) > 1)} {ids}"


def _grid(x: Constant) -> list[list[str]]:
    """A header of columns, then each row's label and cells. One axis runs across the columns."""
    split = [axis for axis, dims in enumerate(x.layout.axes(x.ndim)) if dims]
    across = max(split[-1], min(1, x.ndim - 1))
    down = [axis for axis in split if axis < across] or [0] * (across > 0)
    rows, columns = _pieces(x, down), _pieces(x, [across])
    corner = ", ".join(map(str, down)) + " \\ " * bool(down) + str(across)
    return [
        [f"axis {corner}", *(column.label if column else _GAP for column in columns)],
        *(
            [row.label if row else _GAP, *(_holders(x.layout.mesh, row, c) for c in columns)]
            for row in rows
        ),
    ]


def _summary(x: Constant) -> str:
    try:
        values = np.array2string(x.whole(), separator=", ", prefix="Array(")
    except LayoutError:
        values = "<partly in other processes>"
    shape = f", shape={x.shape}" if _GAP in values or "<" in values or not x.type.size else ""
    layout = f", layout={x.layout}" if x.layout.mesh.dims else ""
    return f"Array({values}{shape}, dtype={x.dtype}{layout})"


def as_values(x: Constant) -> str:
    """The values as NumPy prints them, if they are all in this process."""
    try:
        return str(x.whole())
    except LayoutError:
        return as_text(x)


def as_text(x: Constant) -> str:
    """The values and, for a split array, a table of its shards. It talks to no other process."""
    if x.layout.is_replicated:
        return _summary(x)
    header, *rows = grid = _grid(x)
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    rule = " " * widths[0] + " +" + "+".join("-" * (width + 2) for width in widths[1:]) + "+"
    lines = [_summary(x), "   ".join(map(str.center, header, widths)).rstrip(), rule]
    for label, *cells in rows:
        padded = [label.rjust(widths[0]), *map(str.center, cells, widths[1:])]
        lines += [" | ".join(padded) + " |", rule]
    return "\n".join(lines)


def as_html(x: Constant) -> str:
    """What `as_text` shows, with a colour for each shard."""
    summary = f"<pre>{html.escape(_summary(x))}</pre>"
    if x.layout.is_replicated:
        return summary
    header, *rows = _grid(x)
    lines = ["".join(f'<th style="text-align:center">{label}</th>' for label in header)]
    for number, (label, *cells) in enumerate(rows):
        # The golden angle keeps the hues of neighbours far apart.
        hues = [(number * len(cells) + column) * 137 % 360 for column in range(len(cells))]
        lines.append(f"<th>{label}</th>" + "".join(map(_html_cell, cells, hues)))
    return f"<div>{summary}<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def _html_cell(text: str, hue: int) -> str:
    colours = "" if text == _GAP else f";color:#000;background:hsl({hue},60%,82%)"
    return f'<td style="padding:1em;text-align:center{colours}">{text}</td>'
