"""`Dataset`: the public face of a chain of stages."""

import builtins
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from gradmesh.data.batching import Batch, Bucket, Join, Padding, collated
from gradmesh.data.blocks import stacked
from gradmesh.data.files import Files, open_files
from gradmesh.data.iterator import Chain, DataIterator, Epochs
from gradmesh.data.shuffling import shuffled
from gradmesh.data.sources import Arrays, Generated, Indexable, Range, at_epoch
from gradmesh.data.stage import Size, Stage
from gradmesh.data.transformations import Filter, Map, Repeat, Take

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


def _new_epochs() -> Epochs:
    return Epochs(next(_unseeded_shuffles))


def _join(operation: str, pad: Any, lengths: Sequence[int], collate: Any) -> Join:
    if collate is None:
        return stacked if pad is None else Padding(pad, lengths)
    require_function(collate, f"{operation}'s collate")
    return collated(collate)


class Dataset:
    """A sequence of elements, each a tree of NumPy arrays, numbers or text.

    Make one with a `from_` method or `range`. Transformations return a new dataset, and each
    `iter()` starts an epoch.
    """

    def __init__(
        self,
        stage: Stage,
        shared_epochs: Epochs | None = None,
        version_1: Callable[[], Stage] | None = None,
    ) -> None:
        if not isinstance(stage, Stage):
            raise TypeError("make a Dataset with Dataset.from_arrays or another of its sources")
        self._stage = stage
        self._shared_epochs = shared_epochs
        self._chain = Chain(stage, shared_epochs or Epochs(), version_1)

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

        Their `IterableDataset`s are read in order, as by `from_generator`. One that has `set_epoch`
        is told the number of each epoch.

        Args:
            source: The rows. Tensors among them become NumPy arrays.
            threads: How many rows to read at once.
        """
        is_indexable = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        is_stream = any(cls.__name__ == "IterableDataset" for cls in type(source).__mro__)
        as_it_is = partial(Generated, lambda epoch: source, False)
        if hasattr(source, "set_epoch") and (is_stream or not is_indexable):
            return Dataset(Generated(partial(at_epoch, source), False), _new_epochs(), as_it_is)
        if is_stream:
            return Dataset(as_it_is())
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
        return Dataset(Generated(lambda epoch: fn(), batched))

    @staticmethod
    def from_files(
        pattern: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        columns: Sequence[str] | None = None,
        **csv: Any,
    ) -> Dataset:
        """The rows of files of one kind, read as they are needed.

        They may be `.npy`, `.npz`, Parquet, Arrow, JSON Lines or CSV. A row of a table or an `.npz`
        file is a dict.

        Args:
            pattern: A file, a folder or a glob pattern, or a list of them. The files of a folder
                or pattern are sorted by name.
            columns: The columns to read, by default all.
            **csv: For CSV: `delimiter`, `encoding`, `skip_rows` (lines above the header), `names`
                (of the columns, where there is no header), `quoted` (false if quotes are text),
                `skip_empty_rows`, `skip_totals`, `decimal`, `thousands`, `missing` (further
                spellings of a missing number) and `dtypes` (by column; `str` for text).
        """
        files = open_files(pattern, columns, csv)

        def without_empty_rows() -> Stage:
            paths = [file.path for file in files]
            return Files(open_files(paths, columns, csv | {"skip_empty_rows": True}))

        differs = any(getattr(file, "has_empty_rows", False) for file in files)
        return Dataset(Files(files), version_1=without_empty_rows if differs else None)

    def _then(self, build: Callable[[Stage], Stage], epochs: Epochs | None = None) -> Dataset:
        earlier = self._chain.version_1
        version_1 = None if earlier is None else lambda: build(earlier())
        return Dataset(build(self._stage), self._shared_epochs or epochs, version_1)

    def map(self, fn: Callable[..., Any], *, threads: int = 1, seed: int | None = None) -> Dataset:
        """`fn(element)` for each element, in order.

        Args:
            fn: The function.
            threads: How many calls may run at once.
            seed: Call `fn(element, rng)`, with a NumPy generator that depends only on this seed,
                the epoch and the element's index. Its draws are the same on any mesh, and after
                a restart.
        """
        require_function(fn, "map")
        threads = count_of(threads, 1, "map", "threads")
        if seed is not None:
            seed = count_of(seed, 0, "map", "the seed")
        epochs = None if seed is None else _new_epochs()
        return self._then(lambda stage: Map(stage, fn, threads, seed), epochs)

    def filter(self, fn: Callable[[Any], Any]) -> Dataset:
        """The elements for which `fn(element)` is true."""
        require_function(fn, "filter")
        return self._then(lambda stage: Filter(stage, fn))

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
        epochs = self._shared_epochs or (_new_epochs() if seed is None else Epochs())
        return self._then(lambda stage: shuffled(stage, seed, buffer_size), epochs)

    def batch(
        self,
        n: int,
        drop_remainder: bool = False,
        *,
        pad: Any = None,
        pad_multiple: int = 1,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Dataset:
        """Each `n` elements stacked along a new first axis.

        Args:
            n: The size of a batch.
            drop_remainder: Whether to leave out a shorter last batch.
            pad: Fill each field up to its longest in the batch with this value. A dict or tuple
                gives a value for each field that is to be padded.
            pad_multiple: Round padded lengths up to a multiple, so that fewer shapes compile.
            collate: Makes the batch from a list of elements, in place of stacking and padding.
        """
        n = count_of(n, 1, "batch", "the size")
        multiple = count_of(pad_multiple, 1, "batch", "pad_multiple")
        if (pad is None and multiple > 1) or (pad is not None and collate is not None):
            raise TypeError("batch takes either pad=, with any pad_multiple=, or collate=")
        join = _join("batch", pad, [multiple], collate)
        return self._then(lambda stage: Batch(stage, n, drop_remainder, join))

    def bucket(
        self,
        lengths: Sequence[int],
        n: int | Sequence[int],
        drop_remainder: bool = False,
        *,
        pad: Any = 0,
        length: Callable[[Any], int] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Dataset:
        """Batches of elements of similar length, padded to the next of `lengths`.

        Args:
            lengths: The greatest length of each bucket, rising. Longer elements form one more,
                and are padded to a multiple of the last length.
            n: The size of a batch, or one size for each length.
            drop_remainder: Whether to leave out each bucket's shorter last batch.
            pad: As for `batch`.
            length: Gives an element's length; by default, that of its longest padded field.
            collate: As for `batch`.
        """
        limits = [count_of(x, 1, "bucket", "each length") for x in lengths]
        given = n if isinstance(n, Iterable) else [n] * len(limits)
        sizes = [count_of(x, 1, "bucket", "the size") for x in given]
        if not limits or limits != sorted(set(limits)) or len(sizes) != len(limits):
            raise ValueError(
                f"bucket needs rising lengths, and one size or one for each, got {lengths} and {n}"
            )
        measure = Padding(pad, limits).length_of if length is None else length
        require_function(measure, "bucket's length")
        join = _join("bucket", pad, limits, collate)
        return self._then(lambda stage: Bucket(stage, limits, sizes, drop_remainder, measure, join))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` epochs in a row, or endlessly many."""
        count = None if count is None else count_of(count, 0, "repeat", "the count")
        return self._then(lambda stage: Repeat(stage, count))

    def take(self, n: int) -> Dataset:
        """The first `n` elements, or all if there are fewer."""
        n = count_of(n, 0, "take", "the count")
        return self._then(lambda stage: Take(stage, n))

    @property
    def cardinality(self) -> Size:
        """The number of elements: an int, `math.inf`, or `None` for unknown."""
        return self._stage.size

    @cached_property
    def element_spec(self) -> Any:
        """An element's tree with a `Spec` for each leaf. This may read the first element."""
        return self._stage.spec()

    def __iter__(self) -> DataIterator:
        return DataIterator(self._chain, Stage.elements)

    def __repr__(self) -> str:
        return f"Dataset({self._stage.outline()})"
