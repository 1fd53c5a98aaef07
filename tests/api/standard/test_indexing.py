"""NumPy-style keys, for reading and writing."""

import numpy as np
import pytest
from api.standard.cases import agrees, draw, placed
from helpers import assert_same, modes, split

import gradmesh as gm


def random_key(rng, shape):
    """A valid key. Its index arrays and masks broadcast together."""
    key, axis, count = [], 0, rng.integers(1, 4)
    kinds = ["slice", "slice", "int", "scalar", "array", "column", "new", "dots", "mask", "true"]
    while axis < len(shape) and rng.random() < 0.9:
        length, kind = shape[axis], rng.choice(kinds)
        if kind == "dots":
            kinds.remove(kind)
            key.append(...)
            axis += rng.integers(len(shape) - axis + 1)
            return [*key, *(rng.integers(n) if n else slice(None) for n in shape[axis:])]
        if kind in ("new", "true"):
            key.append(None if kind == "new" else True)
            continue
        lengths = shape[axis : axis + (rng.integers(1, 3) if kind == "mask" else 1)]
        if kind == "mask" and np.prod(lengths) >= count:
            key.append(rng.permutation(np.prod(lengths)).reshape(lengths) < count)
            axis += len(lengths)
            continue
        if kind in ("slice", "mask") or not length:
            ends = [rng.choice([None, None, rng.integers(-8, 9)]) for _ in range(2)]
            key.append(slice(*ends, rng.choice([None, None, 2, 3, -1, -2])))
        else:
            size = {"array": (count,), "column": (2, 1)}.get(kind, ())
            index = rng.integers(-length, length, size)
            key.append(int(index) if kind == "int" else np.asarray(index))
        axis += 1
    return key


@pytest.mark.parametrize("seed", range(60))
def test_random_keys(seed):
    rng = np.random.default_rng(seed)
    x = draw(rng, *rng.choice([0, 1, 2, 4, 4, 5, 5, 7, 7], rng.integers(1, 4)))
    key = random_key(rng, x.shape)
    # Integer arrays are passed as arguments, so that compiled code gets them at run time.
    passed = {n: e for n, e in enumerate(key) if isinstance(e, np.ndarray) and e.dtype != bool}
    part = x[tuple(key)]
    update = draw(rng, *part.shape[rng.integers(part.ndim + 1) :])

    def use(x, update, *indices):
        given = dict(zip(passed, indices, strict=True))
        own, y = tuple(given.get(n, entry) for n, entry in enumerate(key)), x.copy()
        y[own] = update
        return x[own], y, gm.add_at(x, own, update)

    written, added = x.copy(), x.copy()
    written[tuple(key)] = update
    np.add.at(added, tuple(key), np.broadcast_to(update, part.shape))
    agrees(use, [x, update, *passed.values()], (part, written, added), rng)
    if seed % 3 == 0:
        gm.testing.check_gradients(use, *placed(rng, [x, update, *passed.values()]), order=1)


def test_masks():
    rng = np.random.default_rng(0)
    x = draw(rng, 5, 4)

    def write(x):
        y, z = x.copy(), x.copy()
        y[y < 0] = 7
        z[:, x[0] > 0] = -1
        z[x[:, 0] > 0] = x[1]
        return y, z

    agrees(write, [x], write(x), rng)
    assert_same(split(x, 3)[split(x, 3) > 0], x[x > 0])
    assert_same(gm.compile(lambda x: x[x > 0])(x), x[x > 0])


@pytest.mark.parametrize("index", [5, -6, np.array([0, 5]), np.array(2**63, np.uint64)], ids=str)
def test_an_index_outside_raises(index):
    def write(x, i):
        x[i] = 1

    for function in (lambda x, i: x[i], write, lambda x, i: gm.add_at(x, i, 1)):
        for run in modes(function):
            with pytest.raises(IndexError, match="out of bounds"):
                run(split(np.arange(5.0), 3), index)


@pytest.mark.parametrize(
    "key", [1.0, (0, 0, 0), (..., ...), np.ones(3, bool), ([0, 1], [0, 1, 2]), "a"], ids=str
)
def test_malformed_keys_raise(key):
    with pytest.raises(IndexError):
        gm.zeros((5, 4))[key]


@pytest.mark.parametrize("start", [(0, 0), (4, 1), (-3, 2)])
def test_dynamic_slices(start):
    rng = np.random.default_rng(0)
    x, update = draw(rng, 7, 4), draw(rng, 3, 2)
    box = slice(start[0] % 7, start[0] % 7 + 3), slice(start[1], start[1] + 2)
    written = x.copy()
    written[box] = update

    def use(x, update, at):
        return gm.dynamic_slice(x, at, (3, 2)), gm.dynamic_update_slice(
            x, update, (at[0], start[1])
        )

    agrees(use, [x, update, np.array(start)], (x[box], written), rng)
    gm.testing.check_gradients(use, split(x, 3), update, gm.asarray(start))


def test_a_box_that_overhangs_raises():
    for function in (
        lambda x, i: gm.dynamic_slice(x, [i], [3]),
        lambda x, i: gm.dynamic_update_slice(x, x[:3], [i]),
    ):
        for run in modes(function):
            with pytest.raises(IndexError):
                run(split(np.arange(5.0), 3), 3)


def test_adding_at_one_position_of_a_split_axis_is_local():
    add = gm.compile(lambda x, i: gm.add_at(gm.add_at(x, (i, i), 1), 3, 2))
    assert not add.explain(split(np.zeros((6, 4)), 3), 2).collectives


def test_writes_keep_layout_and_dtype():
    x = split(np.arange(12, dtype=np.int32).reshape(4, 3), 3)
    layout = x.layout
    x[1:3] = split(np.full((2, 3), 2.7), 3, axis=1)
    x += split(np.ones((4, 3), np.int64), 3, axis=1)
    assert x.layout == layout
    assert_same(x, np.array([[1, 2, 3], [3, 3, 3], [3, 3, 3], [10, 11, 12]], np.int32))
    with pytest.raises(TypeError, match="float64"):
        x += 0.5
    with pytest.raises(TypeError, match="complex"):
        x[0] = 1j
