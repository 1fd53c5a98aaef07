"""Large eager work, divided among the device threads of a mesh within one process.

The threads share whole arrays, so each takes a band that is contiguous in memory, whatever the
layout, and writes it straight into the one result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gradmesh.backends.eager.by_device import THREADED_BYTES
from gradmesh.ir import ArrayType, NDArray, Primitive
from gradmesh.ir.primitive import Labels
from gradmesh.layout import Interval, Mesh, cut, cuts
from gradmesh.layout.job import core_count
from gradmesh.runtime import memory
from gradmesh.runtime.blas import single_threaded_blas
from gradmesh.runtime.threads import pinned, run_together

# What NumPy cannot write in place is computed in parts that stay in the cache.
CACHED_BYTES = 1 << 18


def evaluator(
    op: Primitive, types: Sequence[ArrayType], mesh: Mesh
) -> Callable[..., Sequence[Any]]:
    """`op.evaluate`, or the same on several threads where that is faster."""
    if not op.eager_work or op.is_view(*types):
        return op.evaluate
    results = op.infer(*types)
    work = op.eager_work * max(
        t.nbytes for t in (results if op.reads_table else (*types, *results))
    )
    if work < THREADED_BYTES or not results[0].size:
        return op.evaluate
    threads = min(mesh.size if mesh.dims else work, core_count(), 2 * work // THREADED_BYTES)
    # Even one thread gains from writing into memory from the pool.
    return _Banded(op, types, threads, mesh) if threads > 1 or op.is_elementwise else op.evaluate


class _Banded:
    def __init__(self, op: Primitive, types: Sequence[ArrayType], threads: int, mesh: Mesh) -> None:
        self._op, self._results, self._threads = op, op.infer(*types), threads
        self._cores = mesh.local_cores and mesh.local_cores[:threads]
        self._factors = factors = op.factors(*types)
        self._lengths = {
            label: length
            for labels, type in zip(factors.operands, types, strict=True)
            for label, length in zip(labels, type.shape, strict=True)
            if label is not None
            and label not in factors.shifted
            and (label in factors.results[0] or not op.reads_table)
        }

    def __call__(self, *arrays: NDArray) -> Sequence[NDArray]:
        label = self._outermost(arrays)
        if label is None:
            return self._op.evaluate(*arrays)
        bands = cuts(self._lengths[label], (self._threads,))
        if label not in self._factors.results[0]:
            terms = self._together(lambda n: self._op.evaluate(*self._cut(arrays, label, bands[n])))
            combine = getattr(np, self._factors.reduction)
            return [functools.reduce(combine, [term for (term,) in terms])]
        results = [_allocate(type, arrays) for type in self._results]
        try:
            with single_threaded_blas() if self._op.eager_work > 1 else nullcontext():
                self._together(lambda thread: self._fill(results, arrays, label, bands[thread]))
        except np.linalg.LinAlgError:
            # A band cannot tell where in the batch its matrix lies.
            return self._op.evaluate(*arrays)
        return results

    def _together(self, job: Callable[[int], Any]) -> list[Any]:
        def run(thread: int) -> Any:
            with pinned(self._cores[thread] if self._cores else None):
                return job(thread)

        return run_together(run, self._threads)

    def _outermost(self, arrays: Sequence[NDArray]) -> int | None:
        """The factor that has the longest strides, among those that divide evenly enough."""
        strides = dict.fromkeys(self._lengths, 0)
        for labels, array in zip(self._factors.operands, arrays, strict=True):
            for label, stride in zip(labels, array.strides, strict=True):
                if label in strides:
                    strides[label] = max(strides[label], abs(stride))
        if self._op.reads_table:
            strides = {label: -self._factors.results[0].index(label) for label in strides}
        even = [
            label
            for label, length in self._lengths.items()
            if length >= 4 * self._threads or length % self._threads == 0
        ]
        return max(even, key=strides.__getitem__, default=None)

    def _cut(self, arrays: Sequence[NDArray], label: int, band: Interval) -> list[NDArray]:
        pairs = zip(arrays, self._factors.operands, strict=True)
        return [_band(array, labels, label, band) for array, labels in pairs]

    def _fill(
        self, results: Sequence[NDArray], arrays: Sequence[NDArray], label: int, band: Interval
    ) -> None:
        result, labels, (first, last) = results[0], self._factors.results[0], band
        if ufunc := self._op.ufunc:
            ufunc(*self._cut(arrays, label, band), out=_band(result, labels, label, band))
            return
        count = math.ceil(result.nbytes / self._threads / CACHED_BYTES)
        # Parts of an inner axis would be too narrow for NumPy's loops.
        is_outer = result.strides[labels.index(label)] * self._lengths[label] >= result.nbytes
        count = min(count, last - first) if is_outer else 1
        for number in range(count):
            start, stop = cut(last - first, count, number)
            part = first + start, first + stop
            found = self._op.evaluate(*self._cut(arrays, label, part))
            for target, own, values in zip(results, self._factors.results, found, strict=True):
                _band(target, own, label, part)[...] = values


def _allocate(type: ArrayType, arrays: Sequence[NDArray]) -> NDArray:
    """Memory in the order of a full operand, so that a transposed one is not read across."""
    for array in arrays:
        if array.shape == type.shape and all(array.strides):
            order = np.argsort([-abs(stride) for stride in array.strides], stable=True)
            ordered = memory.empty(tuple(type.shape[axis] for axis in order), type.dtype)
            return ordered.transpose(np.argsort(order))
    return memory.empty(type.shape, type.dtype)


def _band(array: NDArray, labels: Labels, label: int, band: Interval) -> NDArray:
    return array[(*(slice(*band) if own == label else slice(None) for own in labels), ...)]
