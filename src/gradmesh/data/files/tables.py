"""Files whose columns have types: Parquet and Arrow, and what JSON Lines shares with them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gradmesh.data.blocks import Columns
from gradmesh.data.files.arrow import Field, converted, leaves
from gradmesh.data.files.base import blamed_on, chosen_columns, index_name, unreadable
from gradmesh.data.stage import skipping

REMEDY = "store it in one type that NumPy has, or leave it out with columns=[...]"
_ERRORS = (pa.ArrowException, OSError)
_BATCH_BYTES = 1 << 22
# Where a few values fill a whole column, its size in the file says little.
_MOST_ROWS = 1 << 16


def gaps_in(batch: Any) -> set[Field]:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return {field for name, x in columns for field, leaf in leaves(x, (name,)) if leaf.null_count}


class Table:
    """A subclass sets `rows` and `stored` as it opens the file."""

    rows: int
    stored: Any

    def __init__(self, path: str, wanted: Sequence[str] | None) -> None:
        self.path = path
        # The file's own name for each column, the columns that its folders give, and the schema
        # and gaps of the whole dataset.
        self.sources: dict[str, str] = {}
        self.keys: dict[str, Any] = {}
        self.schema: Any = None
        self.gaps: set[Field] = set()

    def batches(self, start: int, names: Sequence[str]) -> Iterator[Any]:
        """At least these columns, from a row on."""
        raise NotImplementedError

    def find_gaps(self, names: Sequence[str]) -> set[Field]:
        return {field for x in self.batches(0, names) for field in gaps_in(x.select(names))}

    def blocks(self, start: int) -> Iterator[Columns]:
        for batch in self.batches(start, list(self.sources.values())):
            start += len(batch)
            yield self._columns(batch)
        if start != self.rows:
            raise unreadable(self.path, f"it should have {self.rows} rows, but {start} were read")

    def empty(self) -> Columns:
        return self._columns(None)

    def _columns(self, batch: Any) -> Columns:
        columns = {}
        for field in self.schema:
            name, source = field.name, self.sources.get(field.name, field.name)
            try:
                if batch is None:
                    column = pa.nulls(0, field.type)
                else:
                    column = (
                        pa.repeat(self.keys[name], len(batch))
                        if name in self.keys
                        else batch[source]
                    )
                column = column if column.type == field.type else column.cast(field.type)
                columns[name] = converted(column, (source,), self.gaps)
            except (ValueError, pa.ArrowException) as error:
                raise unreadable(self.path, f"column {name!r}: {error}; {REMEDY}") from None
        block = Columns.of(columns)
        if not block.leaves:
            raise unreadable(self.path, "its columns hold nothing but empty objects")
        return block


class ParquetFile(Table):
    def __init__(self, path: str, wanted: Sequence[str] | None) -> None:
        super().__init__(path, wanted)
        with self._open() as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            # Some writers leave the footer's own count at 0.
            self.rows, self.stored = sum(x.num_rows for x in groups), file.schema_arrow
            self._may_have_gaps = {
                chunk.path_in_schema
                for group in groups
                for chunk in map(group.column, range(group.num_columns))
                if chunk.physical_type in ("INT32", "INT64", "BOOLEAN")
                and getattr(chunk.statistics, "null_count", None) != 0
            }

    @contextmanager
    def _open(self) -> Iterator[Any]:
        # Without these settings a whole row group is held in memory, and that may be the file.
        options = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
        with blamed_on(self.path, "Parquet", *_ERRORS), pa.OSFile(self.path) as source:
            yield pq.ParquetFile(source, **options)

    def find_gaps(self, names: Sequence[str]) -> set[Field]:
        tops = {x[:end] for x in self._may_have_gaps for end, c in enumerate(f"{x}.") if c == "."}
        names = [x for x in names if x in tops or pa.types.is_null(self.stored.field(x).type)]
        return super().find_gaps(names) if names else set()

    def batches(self, start: int, names: Sequence[str]) -> Iterator[Any]:
        with self._open() as file:
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                if start < group.num_rows:
                    step = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                    step = min(max(step, 1), _MOST_ROWS)
                    yield from skipping(file.iter_batches(step, [number], names), start)
                start = max(0, start - group.num_rows)


class ArrowFile(Table):
    """Arrow's file format, which is also Feather's, or its stream format, as Hugging Face's."""

    def __init__(self, path: str, wanted: Sequence[str] | None) -> None:
        super().__init__(path, wanted)
        self.rows, self._gaps = 0, set[Field]()
        for batch in self.batches(0, []):
            self.rows += len(batch)
            self._gaps |= gaps_in(batch)

    def find_gaps(self, names: Sequence[str]) -> set[Field]:
        return self._gaps

    def batches(self, start: int, names: Sequence[str]) -> Iterator[Any]:
        with blamed_on(self.path, "Arrow", *_ERRORS), pa.OSFile(self.path) as source:
            if source.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                source.seek(0)
                batches = reader = pa.ipc.open_stream(source)
            self.stored = reader.schema
            parts = (x[n : n + _MOST_ROWS] for x in batches for n in range(0, len(x), _MOST_ROWS))
            yield from skipping(parts, start)


def _sources(schema: Any) -> list[tuple[str, str]]:
    """Each column's name, and its name in the file. pandas' unnamed row numbers are no data."""
    pairs: list[tuple[str, str]] = []
    for field in schema:
        if not re.fullmatch(r"__index_level_\d+__", field.name):
            pairs.append((field.name, field.name))
        elif not pa.types.is_integer(field.type):
            pairs.append((index_name([*schema.names, *dict(pairs)]), field.name))
    return pairs


def _typed_keys(folders: Sequence[Mapping[str, str]]) -> list[dict[str, Any]]:
    """The values in the names of folders such as `label=3`: integers if all are, else text."""
    pairs = [pair for keys in folders for pair in keys.items()]
    texts = {name for name, x in pairs if not re.fullmatch(r"(0|-?[1-9]\d{0,17})?", x, re.ASCII)}
    kinds = {name: pa.string() if name in texts else pa.int64() for name, _ in pairs}
    return [
        {name: pa.scalar(x or None, pa.string()).cast(kinds[name]) for name, x in keys.items()}
        for keys in folders
    ]


def open_tables(
    kind: type[Table], paths: Sequence[tuple[str, Mapping[str, str]]], wanted: Sequence[str] | None
) -> list[Table]:
    files = [kind(path, wanted) for path, _ in paths]
    for file, keys in zip(files, _typed_keys([keys for _, keys in paths]), strict=True):
        file.keys = {name: x for name, x in keys.items() if name not in file.stored.names}
    # An empty file of JSON Lines has no columns.
    files = [file for file in files if file.rows or len(file.stored)] or files
    found = [[name for name, _ in _sources(file.stored)] + list(file.keys) for file in files]
    names = chosen_columns([file.path for file in files], found, wanted)
    schema, gaps = pa.schema([]), set[Field]()
    for file in files:
        sources = dict(_sources(file.stored))
        file.sources = {name: sources[name] for name in names if name in sources}
        own = [
            (x, (file.keys[x] if x in file.keys else file.stored.field(sources[x])).type)
            for x in names
        ]
        try:
            schema = pa.unify_schemas([schema, pa.schema(own)], promote_options="permissive")
        except pa.ArrowException as error:
            raise unreadable(
                file.path, f"its columns differ from {files[0].path}'s ({error})"
            ) from None
    for file in files:
        file.schema, file.gaps = schema, gaps
        gaps |= file.find_gaps(list(file.sources.values()))
        gaps |= {(name,) for name, x in file.keys.items() if not x.is_valid}
    return files
