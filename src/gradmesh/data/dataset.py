"""`Dataset`: the public face of a chain of stages."""

import builtins
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from gradmesh.data.files import open_files
from gradmesh.data.iterator import DataIterator, Epochs
from gradmesh.data.shuffling import shuffled
from gradmesh.data.sources import Arrays, Generated, Indexable, Range
from gradmesh.data.stage import Size, Stage
from gradmesh.data.transformations import Batch, Filter, Map, Repeat, Take

_unseeded_shuffles = itertools.count(1)


def count_of(value: Any, least: int, operation: str, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{operation} needs an integer as {name}, got {value!r}")
    if value < least:
        raise ValueError(f"{operation} needs {name} to be at least {least}, got {value}")
    return operator.index(value)


def require_function(value: Any, operation: str) -> None:
    if not callable(value):
        raise TypeError(f"{operation} needs a function, got a {type(value).__name__}")


class Dataset:
    """A sequence of elements, each a tree of NumPy arrays, numbers or text.

    Make one with a `from_` method or `range`. Transformations return a new dataset, and each
    `iter()` starts an epoch.
    """

    def __init__(self, stage: Stage, shuffle_epochs: Epochs | None = None) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("make a Dataset with Dataset.from_arrays or another of its sources")
        self._stage = stage
        self._shuffle_epochs = shuffle_epochs
        self._epochs = shuffle_epochs or Epochs()

    @staticmethod
    def range(*bounds: int) -> Dataset:
        """The int64 numbers of Python's `range(stop)` or `range(start, stop, step)`."""
        return Dataset(Range(builtins.range(*bounds)))

    @staticmethod
    def from_arrays(arrays: Any) -> Dataset:
        """The rows of a tree of arrays of one length. All but `np.memmap`s are copied."""
        return Dataset(Arrays(arrays))

    @staticmethod
    def from_source(source: Any, *, threads: int = 1) -> Dataset:
        """`source[i]` for each `i` below `len(source)`, as of a PyTorch or Hugging Face dataset.

        Their `IterableDataset`s are read in order, as by `from_generator`.

        Args:
            source: The rows. Tensors among them become NumPy arrays.
            threads: How many rows to read at once.
        """
        if any(cls.__name__ == "IterableDataset" for cls in type(source).__mro__):
            return Dataset.from_generator(lambda: source)
        is_indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if not is_indexable or isinstance(source, Mapping | str):
            raise TypeError(
                f"from_source needs rows with len() and [i], got a {type(source).__name__}; use "
                "from_arrays for a dict of columns, from_files for a path, or from_generator"
            )
        if count_of(threads, 1, "from_source", "threads") > 1:
            return Dataset.range(len(source)).map(lambda i: source[int(i)], threads=threads)
        return Dataset(Indexable(source))

    @staticmethod
    def from_generator(fn: Callable[[], Iterable[Any]], *, batched: bool = False) -> Dataset:
        """What `fn()` yields. It is called again for each epoch, and to restore a position.

        Args:
            fn: Returns an iterable, with the same elements in every process.
            batched: Whether the elements are batches already, so that `distribute` takes them.
        """
        require_function(fn, "from_generator")
        return Dataset(Generated(fn, batched))

    @staticmethod
    def from_files(
        pattern: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        columns: Sequence[str] | None = None,
        **csv: Any,
    ) -> Dataset:
        """The rows of `.npy`, `.npz`, Parquet or CSV files of one kind, read as they are needed.

        A row of a table or an `.npz` file is a dict.

        Args:
            pattern: A path or glob pattern, whose matches are sorted by name, or a list of them.
            columns: The columns to read, by default all.
            **csv: For CSV: `delimiter`, `encoding`, `skip_rows` (lines above the header), `names`
                (of the columns, where there is no header), `decimal`, `thousands`, `missing`
                (further spellings of a missing number) and `dtypes` (by column; `str` for text).
        """
        return Dataset(open_files(pattern, columns, csv))

    def _then(self, stage: Stage) -> Dataset:
        return Dataset(stage, self._shuffle_epochs)

    def map(self, fn: Callable[[Any], Any], *, threads: int = 1) -> Dataset:
        """`fn(element)` for each element, in order, with up to `threads` calls at once."""
        require_function(fn, "map")
        return self._then(Map(self._stage, fn, count_of(threads, 1, "map", "threads")))

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        """The elements for which `fn(element)` is true."""
        require_function(fn, "filter")
        return self._then(Filter(self._stage, fn))

    def shuffle(self, seed: int | None = None, *, buffer_size: int | None = None) -> Dataset:
        """The same elements in a new order each epoch, which all processes agree on.

        Any element can land anywhere, except in a generator, which passes through a buffer.
        Tables and `.npz` files are first copied to a temporary file, once.

        Args:
            seed: Decides the orders. Without it, each call of `shuffle` takes the next seed of a
                fixed sequence, so that a script still repeats exactly.
            buffer_size: Mix only through a buffer of this many elements, with no temporary file.
        """
        if seed is not None:
            seed = count_of(seed, 0, "shuffle", "the seed")
        if buffer_size is not None:
            buffer_size = count_of(buffer_size, 1, "shuffle", "buffer_size")
        epochs = self._shuffle_epochs or Epochs(next(_unseeded_shuffles) if seed is None else 0)
        return Dataset(shuffled(self._stage, seed, buffer_size), epochs)

    def batch(self, n: int, drop_remainder: bool = False) -> Dataset:
        """Each `n` elements stacked along a new first axis. The last batch may be shorter."""
        return self._then(Batch(self._stage, count_of(n, 1, "batch", "the size"), drop_remainder))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` epochs in a row, or endlessly many."""
        count = None if count is None else count_of(count, 0, "repeat", "the count")
        return self._then(Repeat(self._stage, count))

    def take(self, n: int) -> Dataset:
        """The first `n` elements, or all if there are fewer."""
        return self._then(Take(self._stage, count_of(n, 0, "take", "the count")))

    @property
    def cardinality(self) -> Size:
        """The number of elements: an int, `math.inf`, or `None` for unknown."""
        return self._stage.size

    @cached_property
    def element_spec(self) -> Any:
        """An element's tree with a `Spec` for each leaf. This may read the first element."""
        return self._stage.spec()

    def __iter__(self) -> DataIterator:
        return DataIterator(self._stage.elements, self._stage.outline(), self._epochs)

    def __repr__(self) -> str:
        return f"Dataset({self._stage.outline()})"
