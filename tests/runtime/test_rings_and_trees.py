"""The algorithms between processes, with all their ranks in one thread."""

import functools
import math
from collections import Counter, defaultdict, deque

import ml_dtypes
import numpy as np
import pytest

from gradmesh.layout import box_shape, cuts
from gradmesh.runtime import rings_and_trees as algorithms

SIZES = [2, 3, 4, 5, 7, 8, 13]


def play(ranks):
    """Arrays are read only when they are received. Returns each rank's messages and bytes."""
    wires, messages, nbytes = defaultdict(deque), Counter(), Counter()
    waiting = dict.fromkeys(range(len(ranks)), ())
    while waiting:
        ready = [r for r, wanted in waiting.items() if all(wires[p, r] for p, _ in wanted)]
        assert ready, "the ranks wait for each other"
        # The last rank runs as far ahead as it can.
        for peer, target in waiting.pop(rank := ready[-1]):
            np.copyto(target, wires[peer, rank].popleft(), casting="no")
        while callable(step := next(ranks[rank], None)):
            step()
        if step:
            waiting = dict(sorted((waiting | {rank: step.received}).items()))
            for peer, x in step.sent:
                wires[rank, peer].append(x)
                messages[rank] += 1
                nbytes[rank] += x.nbytes
    assert not any(wires.values())
    return max(messages.values()), max(nbytes.values())


def arrays(size, shape, dtype):
    return list(np.random.default_rng(size).normal(size=(size, *shape)).astype(dtype))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(0,), (3, 1), (40_001, 3)])
def test_reductions(size, dtype, shape):
    xs = arrays(size, shape, dtype)
    totals = [np.empty(shape, dtype, order="F") for _ in xs]
    ranks = [algorithms.all_reduce(xs[r], totals[r], r, size, "add") for r in range(size)]
    messages, nbytes = play(ranks)
    exact, tolerance = np.sum(xs, axis=0, dtype=float), {"rtol": 2**-8, "atol": 1e-5}
    np.testing.assert_allclose(totals[0].astype(float), exact, **tolerance)
    assert len({total.tobytes() for total in totals}) == 1
    if xs[0].size < 10:
        assert messages <= math.ceil(math.log2(size))
    else:
        assert nbytes <= 2.001 * xs[0].nbytes * (size - 1) / size

    lengths = box_shape(cuts(shape[0], (size,)))
    parts = [np.empty((n, *shape[1:]), dtype) for n in lengths]
    play([algorithms.reduce_scatter(xs[r], parts[r], r, "add", 0, lengths) for r in range(size)])
    np.testing.assert_allclose(np.concatenate(parts).astype(float), exact, **tolerance)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("rows", [2, 70_000])
def test_movements(size, rows):
    xs = [x[:, : rank % 3] for rank, x in enumerate(arrays(size, (rows, 2), np.float32))]
    whole, lengths = np.concatenate(xs, axis=1), [x.shape[1] for x in xs]
    found = [np.empty_like(whole) for _ in xs]
    messages, _ = play([algorithms.all_gather(xs[r], found[r], r, 1, lengths) for r in range(size)])
    assert all(map(functools.partial(np.array_equal, whole), found))
    assert rows > 2 or messages == math.ceil(math.log2(size))

    root = size // 2
    found = [whole if rank == root else np.empty_like(whole, order="F") for rank in range(size)]
    messages, nbytes = play([algorithms.broadcast(found[r], r, size, root) for r in range(size)])
    assert all(map(functools.partial(np.array_equal, whole), found))
    assert nbytes == whole.nbytes if rows > 2 else messages == math.ceil(math.log2(size))
