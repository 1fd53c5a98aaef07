"""From Arrow's columns to trees of NumPy arrays."""

from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmesh.data.blocks import Columns, objects
from gradmesh.ir import NDArray

# A column's name, and those of the fields within it that lead to a leaf.
Field = tuple[str, ...]


def _plain(column: Any) -> Any:
    """The same values without any encoding, with a map as a list of pairs."""
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(column.storage)
    if pa.types.is_dictionary(kind):
        return _plain(column.dictionary_decode())
    if pa.types.is_run_end_encoded(kind):
        return _plain(pc.run_end_decode(column))
    return column.cast(pa.list_(kind.field(0))) if pa.types.is_map(kind) else column


def leaves(column: Any, field: Field) -> Iterator[tuple[Field, Any]]:
    column = _plain(column)
    if pa.types.is_struct(column.type):
        for child, part in zip(column.type, column.flatten(), strict=True):
            yield from leaves(part, (*field, child.name))
    elif pa.types.is_nested(column.type):
        yield from leaves(column.flatten(), field)
    else:
        yield field, column


def converted(column: Any, field: Field, gaps: Container[Field]) -> Any:
    """Lists become objects, since their lengths may differ. Missing numbers become NaN."""
    if isinstance(column.type, pa.FixedShapeTensorType) and field not in gaps:
        nothing = pa.array([], column.type.value_type).to_numpy().reshape(0, *column.type.shape)
        return np.array(column.to_numpy_ndarray()) if len(column) else nothing
    is_map, column = pa.types.is_map(column.type), _plain(column)
    kind, types = column.type, pa.types
    if types.is_struct(kind):
        parts = zip(kind, column.flatten(), strict=True)
        return {x.name: converted(part, (*field, x.name), gaps) for x, part in parts}
    if types.is_nested(kind):
        return _lists(column, converted(column.flatten(), field, gaps), is_map)
    if types.is_time(kind):
        column = column.cast(pa.string())
    elif types.is_decimal(kind):
        column = column.cast(pa.string()).cast(pa.float64())
        if not kind.scale and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
            raise ValueError("float64 would round its integers")
    elif (types.is_integer(kind) or types.is_boolean(kind)) and field in gaps:
        try:
            column = column.cast(pa.float64())
        except pa.ArrowInvalid:
            raise ValueError("it has gaps, and float64 would round its integers") from None
    elif (types.is_integer(kind) or types.is_boolean(kind)) and column.null_count:
        raise ValueError("it has gaps that the file did not declare when it was opened")
    return column.to_numpy(zero_copy_only=False, writable=True)


def _lists(column: Any, values: Any, is_map: bool) -> NDArray:
    if isinstance(values, dict):
        entries = list(Columns.of(values)) if values else [{}] * len(column.flatten())
        values = objects([tuple(entry.values()) for entry in entries] if is_map else entries)
    stops = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy()).tolist()
    cells = [values[low:high] for low, high in zip([0, *stops], stops, strict=False)]
    rows = objects(list(map(_squared, cells)) if values.dtype.hasobject else cells)
    rows[column.is_null().to_numpy(zero_copy_only=False)] = None
    return rows


def _squared(cells: NDArray) -> NDArray:
    """A list of equally long lists of numbers is a matrix."""
    is_numeric = all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in cells)
    return np.stack(list(cells)) if is_numeric and len({x.shape for x in cells}) == 1 else cells
