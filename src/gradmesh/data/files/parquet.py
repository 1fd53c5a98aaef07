"""Parquet files."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gradmesh.data.blocks import Columns, objects
from gradmesh.data.files.base import blamed_on, chosen_columns, unreadable
from gradmesh.data.stage import BLOCK_BYTES
from gradmesh.ir import NDArray

_ERRORS = (pa.ArrowException, OSError)


def _open(path: str) -> Any:
    # Without these settings, a whole row group is held in memory, and that may be the whole file.
    return pq.ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    )


class ParquetFile:
    def __init__(self, path: str, rows: int, schema: Any) -> None:
        self.path, self.rows = path, rows
        self._schema = schema

    def blocks(self, start: int) -> Iterator[Columns]:
        with blamed_on(self.path, "Parquet", *_ERRORS), _open(self.path) as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                if start >= group.num_rows:
                    start -= group.num_rows
                    continue
                step = 4 * BLOCK_BYTES * group.num_rows // max(group.total_byte_size, 1)
                batches = file.iter_batches(
                    min(max(step, 1), 8192), [number], self._schema.names, use_threads=False
                )
                for batch in batches:
                    if start < len(batch):
                        yield self._columns(batch.slice(start))
                    start = max(0, start - len(batch))

    def empty(self) -> Columns:
        return self._columns(pa.RecordBatch.from_pylist([], self._schema))

    def _columns(self, batch: Any) -> Columns:
        return Columns.of(
            {
                field.name: self._convert(_cast(batch[field.name], field.type), field.name)
                for field in self._schema
            }
        )

    def _convert(self, column: Any, name: str) -> Any:
        """A tree of NumPy arrays. Lists become objects, since their lengths may differ."""
        kind, types = column.type, pa.types
        if isinstance(kind, pa.FixedShapeTensorType):
            return np.array(column.to_numpy_ndarray()) if len(column) else _no_tensors(kind)
        if isinstance(kind, pa.BaseExtensionType):
            return self._convert(column.storage, name)
        if types.is_dictionary(kind):
            return self._convert(column.dictionary_decode(), name)
        if types.is_struct(kind):
            parts = zip(kind, column.flatten(), strict=True)
            return {f.name: self._convert(part, f"{name}.{f.name}") for f, part in parts}
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            return self._lists(column, name)
        if types.is_decimal(kind):
            return self._convert(column.cast(pa.string()).cast(pa.float64()), name)
        if types.is_time(kind):
            return self._convert(column.cast(pa.string()), name)
        if types.is_nested(kind):
            raise unreadable(self.path, f"{name!r} is a {kind}; leave it out with columns=[...]")
        if column.null_count and (types.is_integer(kind) or types.is_boolean(kind)):
            raise unreadable(
                self.path,
                f"{name!r} has missing values, which {kind} cannot hold; store it as floats, or "
                "leave it out with columns=[...]",
            )
        return column.to_numpy(zero_copy_only=False, writable=True)

    def _lists(self, column: Any, name: str) -> NDArray:
        values = self._convert(column.flatten(), name)
        if isinstance(values, dict):
            values = objects(list(Columns.of(values)))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        stops = np.cumsum(lengths).tolist()
        cells = [values[low:high] for low, high in zip([0, *stops], stops, strict=False)]
        if values.dtype.hasobject:
            cells = list(map(_squared, cells))
        rows = objects(cells)
        rows[column.is_null().to_numpy(zero_copy_only=False)] = None
        return rows


def _squared(cells: NDArray) -> NDArray:
    """A list of equally long lists of numbers is a matrix."""
    is_numeric = all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in cells)
    return np.stack(list(cells)) if is_numeric and len({x.shape for x in cells}) == 1 else cells


def _no_tensors(kind: Any) -> NDArray:
    return np.empty((0, *kind.shape), pa.array([], kind.value_type).to_numpy().dtype)


def _cast(column: Any, kind: Any) -> Any:
    return column if column.type == kind else column.cast(kind)


def _columns_with_nulls(metadata: Any) -> set[str]:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    return {chunk.path_in_schema for chunk in chunks if getattr(chunk.statistics, "null_count", 0)}


def open_parquet(paths: Sequence[str], columns: Sequence[str] | None) -> list[ParquetFile]:
    schemas, rows, with_nulls = [], [], set[str]()
    for path in paths:
        with blamed_on(path, "Parquet", *_ERRORS), _open(path) as file:
            schemas.append(file.schema_arrow)
            rows.append(file.metadata.num_rows)
            with_nulls |= _columns_with_nulls(file.metadata)
    # pandas stores its row labels under such names.
    found = [[n for n in each.names if not n.startswith("__index_level_")] for each in schemas]
    names = chosen_columns(paths, found, columns)
    common = pa.schema([])
    for path, schema in zip(paths, schemas, strict=True):
        try:
            own = pa.schema([schema.field(name) for name in names])
            common = pa.unify_schemas([common, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise unreadable(path, f"its columns differ from {paths[0]}'s ({error})") from error
    # Missing numbers are NaN, and a column has one dtype in every batch.
    widened = pa.schema(
        field.with_type(pa.float64())
        if field.name in with_nulls
        and (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type))
        else field
        for field in common
    )
    return [ParquetFile(path, count, widened) for path, count in zip(paths, rows, strict=True)]
