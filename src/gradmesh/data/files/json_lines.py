"""JSON Lines. A first pass counts the records and finds each field's type.

pyarrow parses them where it can. Python's parser is slower, but takes NaN and other layouts, and
tells the line of a fault.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj

from gradmesh.data.files import text as texts
from gradmesh.data.files.arrow import Field, leaves
from gradmesh.data.files.base import blamed_on, unreadable
from gradmesh.data.files.tables import REMEDY, Table, gaps_in

# What may stand between records: commas and the closing bracket of an array, and comments.
_BETWEEN = re.compile(r"(?:[\s,]|\]\s*\Z|(?://|#|```)[^\r\n]*)*+")


def _dates_as_text(kind: Any) -> Any:
    """pyarrow takes some strings for timestamps, but only in a chunk where all are."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _dates_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


class JsonLinesFile(Table):
    def __init__(self, path: str, wanted: Sequence[str] | None) -> None:
        super().__init__(path, wanted)
        self._wanted = wanted
        self._chunks: Callable[[], Iterator[Any]] = self._lines
        try:
            self._scan()
        except pa.ArrowException:
            self._chunks = self._records
            try:
                self._scan()
            except pa.ArrowException as error:
                raise unreadable(path, f"{error}; {REMEDY}") from None

    def _lines(self) -> Iterator[str]:
        with texts.open_text(self.path) as text:
            while part := text.read(texts.CHUNK_LENGTH) + texts.read_line(text, self.path):
                yield part

    def _records(self) -> Iterator[list[Any]]:
        text, line, decode = "", 1, json.JSONDecoder().raw_decode
        for number, part in enumerate(itertools.chain(self._lines(), [""])):
            text += part if number else re.sub(r"^(\s*)\[", r"\1", part)
            records, end = [], 0
            while (end := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
                try:
                    if text[end] != "{":
                        raise json.JSONDecodeError("Expecting '{'", text, end)
                    record, end = decode(text, end)
                except (json.JSONDecodeError, RecursionError) as error:
                    is_cut = not text[getattr(error, "pos", end) :].strip()
                    if is_cut and part and len(text) < texts.LONGEST_ROW:
                        break
                    line += text.count("\n", 0, end)
                    cause = f"line {line}, {text[end : end + 40]!r}, starts no whole JSON object"
                    raise unreadable(
                        self.path, f"{cause} ({getattr(error, 'msg', error)})"
                    ) from None
                records.append(record)
            yield records
            text, line = text[end:], line + text.count("\n", 0, end)

    def _parse(self, chunk: str | list[Any], schema: Any = None) -> Any:
        if isinstance(chunk, str):
            data, others = chunk.encode(), "infer" if schema is None else "ignore"
            table = pj.read_json(
                pa.py_buffer(data),
                pj.ReadOptions(use_threads=False, block_size=len(data)),
                pj.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
            )
            table = table.select([x for x in table.column_names if self._is_wanted(x)])
            return (table.combine_chunks().to_batches() or [pa.record_batch([], names=[])])[0]
        batch = pa.RecordBatch.from_struct_array(pa.array([{}] * len(chunk), pa.struct([])))
        found = filter(self._is_wanted, dict.fromkeys(itertools.chain(*chunk)))
        for name in found if schema is None else schema.names:
            kind = None if schema is None else schema.field(name).type
            try:
                batch = batch.append_column(name, pa.array([x.get(name) for x in chunk], kind))
            except (pa.ArrowException, UnicodeError, OverflowError) as error:
                kinds = {type(x.get(name)): x.get(name) for x in chunk if x.get(name) is not None}
                cause = f"it mixes {[*kinds.values()]!r:.80}" if len(kinds) > 1 else error
                raise unreadable(self.path, f"column {name!r}: {cause}; {REMEDY}") from None
        return batch

    def _is_wanted(self, name: str) -> bool:
        return self._wanted is None or name in self._wanted

    def _survey(self, chunk: str | list[Any]) -> tuple[int, Any, set[Field]]:
        batch = self._parse(chunk)
        floats = (
            x for column in batch.columns for _, x in leaves(column, ()) if x.type == pa.float64()
        )
        is_huge = isinstance(chunk, str) and any(
            (pc.max(pc.abs(x)).as_py() or 0) >= 2**63 for x in floats
        )
        if is_huge and re.search(r"[:,\[]\s*-?\d{19,}\s*[,\]}]", str(chunk)):
            raise pa.ArrowInvalid("pyarrow rounds integers that fit no int64")
        return len(batch), pa.schema(_dates_as_text(pa.struct(batch.schema))), gaps_in(batch)

    def _scan(self) -> None:
        self._counts, self._gaps, self._schemas = list[int](), set[Field](), list[Any]()
        for count, schema, gaps in texts.in_parallel(self._survey, self._chunks()):
            self._counts.append(count)
            self._gaps |= gaps
            self._schemas += [schema] if count and schema not in self._schemas[-1:] else []
        self.rows = sum(self._counts)
        self.stored = pa.unify_schemas(
            [pa.schema([]), *self._schemas], promote_options="permissive"
        )

    def find_gaps(self, names: Sequence[str]) -> set[Field]:
        # A chunk says nothing of the fields that it lacks.
        own = {name: self.schema.field(name).type for name in names}
        is_known = all({x.name: x.type for x in each} == own for each in self._schemas)
        return self._gaps if is_known else super().find_gaps(names)

    def batches(self, start: int, names: Sequence[str]) -> Iterator[Any]:
        parse = functools.partial(self._parse, schema=pa.schema(map(self.schema.field, names)))
        with blamed_on(self.path, "JSON Lines", pa.ArrowException):
            yield from texts.rows_from(start, self.path, parse, self._chunks(), self._counts)
