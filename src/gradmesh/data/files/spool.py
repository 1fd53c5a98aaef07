"""A temporary copy of a stream's rows, from which any row can be read at once."""

import marshal
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradmesh.data.blocks import Columns, objects
from gradmesh.data.files.base import read_records, read_spans
from gradmesh.ir import NDArray


class Spool:
    """Each row is a record of fixed size. Text and ragged cells lie in a second file.

    The files have no names, so nothing else can write to them and a crash leaves nothing behind.
    """

    def __init__(self, empty: Columns, blocks: Iterable[Columns]) -> None:
        self._structure = empty.structure
        self._is_loose = [leaf.dtype.hasobject for leaf in empty.leaves]
        fields = [
            (f"f{number}", np.int64, (2,)) if is_loose else (f"f{number}", x.dtype, x.shape[1:])
            for number, (x, is_loose) in enumerate(zip(empty.leaves, self._is_loose, strict=True))
        ]
        self._record = np.dtype(fields)
        self._records, self._heap = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        for file in (self._records, self._heap):
            weakref.finalize(self, file.close)
        for block in blocks:
            try:
                self._append(block)
            except OSError as error:
                error.add_note(
                    f"shuffle copies these files' rows to {tempfile.gettempdir()}; set TMPDIR to "
                    "a folder with room, or pass shuffle(buffer_size=...)"
                )
                raise

    def _append(self, block: Columns) -> None:
        records = np.empty(len(block), self._record)
        for number, leaf in enumerate(block.leaves):
            if self._is_loose[number]:
                cells = [marshal.dumps(_encoded(cell)) for cell in leaf]
                lengths = np.array([len(cell) for cell in cells], np.int64)
                leaf = np.stack([self._heap.tell() + np.cumsum(lengths) - lengths, lengths], 1)
                self._heap.writelines(cells)
            records[f"f{number}"] = leaf
        self._records.write(records.tobytes())
        self._records.flush()
        self._heap.flush()

    def read(self, rows: NDArray) -> Columns:
        data = read_records(self._records.fileno(), 0, self._record.itemsize, rows)
        records: NDArray = np.ndarray(len(rows), self._record, data)
        leaves = [
            self._cells(records[f"f{number}"]) if is_loose else records[f"f{number}"].copy()
            for number, is_loose in enumerate(self._is_loose)
        ]
        return Columns(leaves, self._structure)

    def _cells(self, spans: NDArray) -> NDArray:
        cells = read_spans(self._heap.fileno(), *spans.T.tolist())
        return objects([_decoded(marshal.loads(cell)) for cell in cells])


def _encoded(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _encoded(value) for key, value in cell.items()}
    if isinstance(cell, tuple):
        return tuple(map(_encoded, cell))
    if not isinstance(cell, np.ndarray | np.generic):
        return cell
    if cell.dtype.hasobject:
        return [_encoded(part) for part in cell.tolist()]
    return ..., cell.dtype.str, cell.shape, cell.tobytes()


def _decoded(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _decoded(value) for key, value in cell.items()}
    if isinstance(cell, list):
        return objects([_decoded(part) for part in cell])
    if isinstance(cell, tuple) and cell[0] is ...:
        _, dtype, shape, data = cell
        return np.ndarray(shape, dtype, bytearray(data))[()]
    return tuple(map(_decoded, cell)) if isinstance(cell, tuple) else cell
