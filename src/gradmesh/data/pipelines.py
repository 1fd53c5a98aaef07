"""`distribute_from_function`: batches that each process makes for its own replicas."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.backends.transfer import assemble
from gradmesh.data.blocks import unequal_shapes
from gradmesh.data.dataset import Dataset, count_of, require_function
from gradmesh.data.draws import Draws
from gradmesh.data.iterator import DataIterator, prefetched
from gradmesh.data.placing import Placer, host_array, is_numeric
from gradmesh.data.spec import Spec
from gradmesh.data.stage import Epoch, Size, Stage
from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, NDArray
from gradmesh.layout.job import process_index
from gradmesh.runtime.messenger import gather

WHAT = "distribute_from_function"


@dataclass(frozen=True)
class InputContext:
    """Which part of the input a process is to read.

    Processes that hold the same replicas are one pipeline, and must read the same data.
    """

    num_input_pipelines: int
    input_pipeline_id: int
    num_replicas_in_sync: int

    def per_replica_batch_size(self, global_batch_size: int) -> int:
        size, left_over = divmod(global_batch_size, self.num_replicas_in_sync)
        if left_over:
            raise ValueError(
                f"a batch of {global_batch_size} cannot be shared equally by "
                f"{self.num_replicas_in_sync} replicas; use a multiple, or gm.data.distribute"
            )
        return size


def _outline(batch: Any) -> Any:
    """A tree as JSON, for a process that has no batch of its own to look at."""
    if isinstance(batch, dict):
        return {"dict": [[key, _outline(value)] for key, value in batch.items()]}
    if isinstance(batch, list | tuple):
        return {"list" if isinstance(batch, list) else "tuple": list(map(_outline, batch))}
    return None if batch is None else 0


def _skeleton(outline: Any) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, parts),) = outline.items()
    if kind == "dict":
        return {key: _skeleton(value) for key, value in parts}
    return (list if kind == "list" else tuple)(map(_skeleton, parts))


def _dtype_name(x: NDArray) -> str:
    return x.dtype.name if is_numeric(x.dtype) else "object"


class FromFunction:
    """Each `iter()` starts an epoch. See `distribute_from_function`."""

    def __init__(self, fn: Callable[[InputContext], Any], layout: Any, prefetch: int) -> None:
        require_function(fn, WHAT)
        self._placer = placer = Placer(WHAT, layout)
        self._prefetch = count_of(prefetch, 0, WHAT, "prefetch")
        mesh, splits = placer.mesh, {x.axes(len(x.specs) + 1)[0] for x in placer.all}
        if len(splits) > 1:
            raise LayoutError(f"{WHAT} needs layouts that split the first axis alike, got {layout}")
        dims, share = splits.pop(), len(mesh.local_device_ids)
        starts = range(0, mesh.size, share)
        held = [sorted({mesh.rank(start + n, dims) for n in range(share)}) for start in starts]
        # Where processes hold parts of each other's replicas, each replica has one reader.
        seen: dict[int, list[int]] = {}
        self._replicas = [[r for r in own if seen.setdefault(r, own) == own] for own in held]
        pipelines = list(dict.fromkeys(map(tuple, filter(None, self._replicas))))
        own = tuple(self._replicas[process_index()])
        self.context = InputContext(
            len(pipelines), pipelines.index(own) if own else 0, math.prod(mesh.sizes(dims))
        )
        self._count = len(own)
        self._source = source = fn(self.context)
        if not isinstance(source, Dataset):
            require_function(source, f"{WHAT}, as the result of its function, a Dataset or")
            self._source = Dataset.from_generator(lambda: _calls(source), batched=True)
        self._structure: tree.Structure | None = None

    @cached_property
    def cardinality(self) -> Size:
        """The number of steps in an epoch. In a job, all processes must ask together."""
        size = self._source.cardinality if self._count else 0
        steps = -(-size // max(1, self._count)) if isinstance(size, int) else size
        sizes = gather(f"{WHAT}'s cardinality", steps, self._placer.mesh.timeout)
        return math.inf if math.inf in sizes else None if None in sizes else max(sizes)

    @cached_property
    def element_spec(self) -> Any:
        """A batch's tree with a `Spec` for each leaf. This may read the first element."""
        specs = tree.map(lambda x: Spec((None, *x.shape[1:]), x.dtype), self._source.element_spec)
        return self._placer.spec(specs)

    def __iter__(self) -> DataIterator:
        # Each pipeline has its own length, and a state must be the same in all processes.
        pipelines, replicas = self.context.num_input_pipelines, self.context.num_replicas_in_sync
        outline = f"{WHAT}({pipelines} pipelines, {replicas} replicas)"
        return DataIterator(self._source._chain, self._open, self._placer.mesh, outline)

    def _open(self, stage: Stage, epoch: Epoch, start: int) -> Iterator[Any]:
        pipeline = self.context.input_pipeline_id
        elements = stage.elements(epoch._replace(pipeline=pipeline), start * self._count)
        # Generators and filters may share out the rows by draws that the pipelines have in common.
        code = stage.code if stage.is_indexed and self.context.num_input_pipelines > 1 else ()
        draws, positions = Draws(code), itertools.count(start)

        def step() -> list[Any]:
            with draws.apart(next(positions), pipeline):
                return list(itertools.islice(elements, self._count))

        steps = iter(step, [])
        ready = prefetched(steps, self._prefetch, bool(code)) if self._prefetch else steps
        # Processes talk on the caller's thread, so that their calls stay in one order.
        while (batch := self._joined(next(ready, []))) is not None:
            yield batch[0]

    def _hosts(self, parts: Sequence[Any]) -> list[list[NDArray]]:
        """The leaves of each replica's batch."""
        hosts: list[list[NDArray]] = []
        for part in parts:
            leaves, structure = tree.flatten(part)
            if hosts and structure != self._structure:
                raise ValueError(
                    f"{WHAT} needs batches of one structure, got {self._structure} and {structure}"
                )
            self._structure = structure
            hosts.append(list(map(host_array, leaves)))
            for leaf, field in zip(hosts[-1], tree.paths(structure, "batch"), strict=True):
                if not leaf.ndim:
                    raise ValueError(
                        f"{WHAT} needs batches, but {field} is a scalar; call .batch(n)"
                    )
        return hosts

    def _joined(self, parts: Sequence[Any]) -> tuple[Any] | None:
        """The global batch from this process's replicas, or None once all pipelines have ended."""
        hosts, mesh = self._hosts(parts), self._placer.mesh
        own = [[[x.shape, _dtype_name(x)] for x in leaves] for leaves in hosts]
        outline = _outline(parts[0]) if parts and not mesh.is_local else None
        reports = gather(f"a step of {WHAT}", [own, outline], mesh.timeout)
        forms = {
            r: form
            for (rows, _), ids in zip(reports, self._replicas, strict=True)
            for r, form in zip(ids, rows, strict=False)
        }
        if not forms:
            return None
        structure = (
            self._structure or tree.flatten(_skeleton(next(o for rows, o in reports if rows)))[1]
        )
        leaves: list[Any] = []
        for position, layout in enumerate(self._placer.layouts(structure)):
            type, spans = _stack_of(
                [(r, *forms[r][position]) for r in sorted(forms)], structure, position
            )
            pieces = [own[position] for own in hosts]
            if mesh.is_local or layout is None or type.dtype == object:
                leaves.append(
                    np.concatenate(pieces) if pieces else np.empty((0, *type.shape[1:]), type.dtype)
                )
                continue
            rest = tuple((0, length) for length in type.shape[1:])
            held = [[(spans[r], *rest) for r in ids if r in spans] for ids in self._replicas]
            given = dict(zip(held[process_index()], pieces, strict=True))
            leaves.append(Array(assemble(type, given, held, layout)))
        batch = structure.unflatten(leaves)
        return (self._placer.place(batch) if mesh.is_local else batch,)


def _stack_of(
    forms: Sequence[tuple[Any, ...]], structure: tree.Structure, position: int
) -> tuple[ArrayType, dict[int, tuple[int, int]]]:
    """The type of one field's global batch, and the rows of each replica."""
    _, shape, dtype = forms[0]
    for _, other, other_dtype in forms:
        if tuple(other[1:]) != tuple(shape[1:]) or other_dtype != dtype:
            field = tree.paths(structure, "batch")[position]
            raise unequal_shapes(
                field, f"{dtype}{list(shape[1:])}", f"{other_dtype}{list(other[1:])}"
            )
    ends = list(itertools.accumulate((own[0] for _, own, _ in forms), initial=0))
    spans = dict(zip((replica for replica, _, _ in forms), itertools.pairwise(ends), strict=True))
    return ArrayType((ends[-1], *shape[1:]), np.dtype(dtype)), spans


def _calls(function: Callable[[], Any]) -> Iterator[Any]:
    """A callable's results, until it gives None or raises StopIteration; or what it yields."""
    try:
        while (result := function()) is not None:
            if isinstance(result, Iterator):
                yield from result
                return
            yield result
    except StopIteration:
        return


def distribute_from_function(
    fn: Callable[[InputContext], Any], layout: Any, *, prefetch: int = 2
) -> FromFunction:
    """Global batches from pipelines that each process builds for its own replicas.

    A replica is one cut of the layout's first axis. Each step takes one batch for each replica and
    joins them in order. Pipelines that end early add no rows until all have ended.

    Args:
        fn: Takes an `InputContext`, once in each process. It returns a `Dataset` of per-replica
            batches, or a function that returns the next one, and `None` at the end.
        layout: One layout for all leaves, or a tree of them.
        prefetch: How many steps to prepare ahead, on another thread.
    """
    return FromFunction(fn, layout, prefetch)
