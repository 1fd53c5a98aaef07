"""Collectives between processes, as steps of point-to-point messages.

`run` and compiled code both use these. Small arrays take a tree, with a number of messages that
grows with the logarithm of the group; large ones take a ring, on which each link carries the least
data. They follow Thakur, Rabenseifner and Gropp, "Optimization of Collective Communication
Operations in MPICH" (2005). The order of a sum depends only on the sizes of the group and the
array, and all ranks get the same bits.

An array that has been sent is written again only after its receiver is known to have read it.
An algorithm reads and writes no element itself, but yields that work. So its steps can be kept, and
taken again on the same memory.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradmesh.ir import DType, NDArray
from gradmesh.layout import Interval, cuts
from gradmesh.primitives.precision import working
from gradmesh.runtime import memory

# A ring pays once each rank's part takes about as long to send as Python takes for a step.
RING_PART_BYTES = 1 << 14
# A broadcast passes down a chain in pieces of at least this size, so that all links work at once.
PIECE_BYTES = 1 << 16
# With this many pieces for each link, filling the chain adds an eighth to the time.
PIECES_FOR_A_LINK = 8
# Between two ranks a ring moves no less, and only pays once the sum outgrows the caches.
RING_OF_TWO_BYTES = 1 << 25


class Step(NamedTuple):
    """Arrays to send and arrays to fill, by rank. It ends when the latter have been filled."""

    sent: Sequence[tuple[int, NDArray]] = ()
    received: Sequence[tuple[int, NDArray]] = ()


type Work = Callable[[], object]
type Steps = Iterator[Step | Work]


def along(x: NDArray, axis: int, span: Interval) -> NDArray:
    return x[(*[slice(None)] * axis, slice(*span))]


def pieces(x: NDArray, axis: int, lengths: Sequence[int]) -> list[NDArray]:
    ends = itertools.accumulate(lengths, initial=0)
    return [along(x, axis, span) for span in itertools.pairwise(ends)]


def _cut(x: NDArray, count: int) -> list[NDArray]:
    """A contiguous array's elements, in equal parts."""
    flat = x.reshape(-1)
    return [flat[start:stop] for start, stop in cuts(x.size, (count,))]


def _copy(source: NDArray, target: NDArray) -> Work:
    return functools.partial(target.__setitem__, ..., source)


@np.errstate(all="ignore")
def _quietly(ufunc: np.ufunc, first: NDArray, second: NDArray, out: NDArray, dtype: DType) -> None:
    ufunc(first, second, out, dtype=dtype)


def _combine(op: str, first: NDArray, second: NDArray, result: NDArray) -> Work:
    wide = working(result.dtype)
    return functools.partial(_quietly, getattr(np, op), first, second, result, wide)


def _dense(x: NDArray) -> NDArray:
    """The array if it is contiguous, or else room for it."""
    return x if x.flags.c_contiguous else memory.empty(x.shape, x.dtype)


def takes_ring(nbytes: int, size: int, algorithm: str = "auto") -> bool:
    if algorithm != "auto":
        return algorithm == "bandwidth"
    return nbytes >= (RING_PART_BYTES * size if size > 2 else RING_OF_TWO_BYTES)


@functools.lru_cache(maxsize=256)
def _partners(rank: int, size: int) -> tuple[int, list[int]]:
    """How many ranks pair up to leave a power of two, and with whom this one then swaps."""
    levels = size.bit_length() - 1
    paired = 2 * (size - (1 << levels))
    seats = [*range(0, paired, 2), *range(paired, size)]
    return paired, [seats[seats.index(rank) ^ 1 << n] for n in range(levels * (rank in seats))]


def reduce_by_doubling(x: NDArray, total: NDArray, rank: int, size: int, op: str) -> Steps:
    """Ranks swap sums at distances 1, 2, 4 and so on. Those beyond a power of two first pair up."""
    paired, peers = _partners(rank, size)
    partial = x
    if size > 2 and working(x.dtype) != x.dtype:
        yield _copy(x, partial := memory.empty(x.shape, working(x.dtype)))
    if not peers:
        yield Step([(rank - 1, partial)], [(rank - 1, total)])
        return
    for peer in [rank + 1] * (rank < paired) + peers:
        is_last = peer == peers[-1] and partial.dtype == total.dtype
        theirs = total if is_last else memory.empty(x.shape, partial.dtype)
        yield Step([(peer, partial)] * (peer in peers), [(peer, theirs)])
        lower, upper = (partial, theirs) if rank < peer else (theirs, partial)
        yield _combine(op, lower, upper, theirs)
        partial = theirs
    if partial is not total:
        yield _copy(partial, total)
    if rank < paired:
        yield Step([(rank + 1, total)])


def _reduce_on_ring(parts: Sequence[NDArray], sums: Sequence[NDArray], rank: int, op: str) -> Steps:
    """Each part's sum starts after its owner, and goes once round. `sums[rank]` ends up whole."""
    size = len(parts)
    passed = parts[rank - 1]
    for step in range(2, size + 1):
        arrived = sums[rank - step]
        yield Step([((rank + 1) % size, passed)], [((rank - 1) % size, arrived)])
        yield _combine(op, arrived, parts[rank - step], arrived)
        passed = arrived


def _reduce_directly(parts: Sequence[NDArray], total: NDArray, rank: int, op: str) -> Steps:
    """For 16-bit floats, whose partial sums would need twice the bytes on a ring."""
    terms = [memory.empty(total.shape, total.dtype) for _ in parts]
    yield from all_to_all(parts, terms, rank)
    yield _copy(terms[0], wide := memory.empty(total.shape, working(total.dtype)))
    for term in terms[1:]:
        yield _combine(op, wide, term, wide)
    yield _copy(wide, total)


def _reduce_parts(parts: Sequence[NDArray], sums: Sequence[NDArray], rank: int, op: str) -> Steps:
    if working(parts[0].dtype) == parts[0].dtype:
        return _reduce_on_ring(parts, sums, rank, op)
    return _reduce_directly(parts, sums[rank], rank, op)


def _gather_on_ring(own: NDArray, places: Sequence[NDArray], rank: int) -> Steps:
    size = len(places)
    for step in range(size - 1):
        passed = places[rank - step] if step else own
        yield Step([((rank + 1) % size, passed)], [((rank - 1) % size, places[rank - step - 1])])


def _gather_by_doubling(own: NDArray, places: Sequence[NDArray], rank: int) -> Steps:
    """Bruck's algorithm: a rank holds the parts from its own on, and twice as many each step."""
    size, turned = len(places), [*places[rank:], *places[:rank]]
    ends = [0, *itertools.accumulate(place.size for place in turned)]
    held = np.empty(ends[-1], own.dtype)
    yield _copy(own, held[: own.size].reshape(own.shape))
    for level in range((size - 1).bit_length()):
        distance = 1 << level
        count = min(distance, size - distance)
        arriving = held[ends[distance] : ends[distance + count]]
        yield Step(
            [((rank - distance) % size, held[: ends[count]])],
            [((rank + distance) % size, arriving)],
        )
    for place, (start, stop) in zip(turned, itertools.pairwise(ends), strict=True):
        yield _copy(held[start:stop].reshape(place.shape), place)


def all_reduce(
    x: NDArray, total: NDArray, rank: int, size: int, op: str, algorithm: str = "auto"
) -> Steps:
    if not takes_ring(x.nbytes, size, algorithm):
        yield from reduce_by_doubling(x, total, rank, size, op)
        return
    terms, dense = _dense(x), _dense(total)
    if terms is not x:
        yield _copy(x, terms)
    sums = _cut(dense, size)
    yield from _reduce_parts(_cut(terms, size), sums, rank, op)
    yield from _gather_on_ring(sums[rank], sums, rank)
    if dense is not total:
        yield _copy(dense, total)


def reduce_scatter(
    x: NDArray, total: NDArray, rank: int, op: str, axis: int, lengths: Sequence[int]
) -> Steps:
    size = len(lengths)
    if size > 2 and not takes_ring(x.nbytes, size):
        whole = np.empty(x.shape, x.dtype)
        yield from reduce_by_doubling(x, whole, rank, size, op)
        yield _copy(pieces(whole, axis, lengths)[rank], total)
        return
    parts = pieces(x, axis, lengths)
    # One block comes from the pool, while new pages for each part would cost more than the sums.
    room = pieces(memory.empty((x.size * (size > 2),), x.dtype), 0, [part.size for part in parts])
    # The part before this rank's own only starts here.
    sums = [
        total if n in (rank, (rank - 1) % size) else room[n].reshape(part.shape)
        for n, part in enumerate(parts)
    ]
    yield from _reduce_parts(parts, sums, rank, op)


def all_gather(x: NDArray, whole: NDArray, rank: int, axis: int, lengths: Sequence[int]) -> Steps:
    places = pieces(whole, axis, lengths)
    if len(places) > 2 and not takes_ring(whole.nbytes, len(places)):
        yield from _gather_by_doubling(x, places, rank)
    else:
        yield from _gather_on_ring(x, places, rank)
        yield _copy(x, places[rank])


def all_to_all(parts: Sequence[NDArray], places: Sequence[NDArray], rank: int) -> Steps:
    """Each rank starts with its next neighbour, so that none gets everything at once."""
    size = len(parts)
    yield Step(
        [((rank + n) % size, parts[(rank + n) % size]) for n in range(1, size)],
        [((rank - n) % size, places[rank - n]) for n in range(1, size)],
    )
    yield _copy(parts[rank], places[rank])


def broadcast(x: NDArray, rank: int, size: int, root: int) -> Steps:
    """`x` is filled everywhere but on the root."""
    position = (rank - root) % size
    count = min(x.nbytes // PIECE_BYTES, PIECES_FOR_A_LINK * (size - 2))
    if count < 2:
        # A binomial tree: each rank hears from the one without its lowest bit.
        lowest = position & -position or size
        if position:
            yield Step(received=[((rank - lowest) % size, x)])
        distances = [1 << level for level in reversed(range(size.bit_length()))]
        if sent := [((rank + d) % size, x) for d in distances if d < min(lowest, size - position)]:
            yield Step(sent)
        return
    dense = _dense(x)
    if not position and dense is not x:
        yield _copy(x, dense)
    for piece in _cut(dense, count):
        if position:
            yield Step(received=[((rank - 1) % size, piece)])
        if position < size - 1:
            yield Step([((rank + 1) % size, piece)])
    if position and dense is not x:
        yield _copy(dense, x)
