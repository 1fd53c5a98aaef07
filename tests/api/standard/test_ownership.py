"""An array shares writable memory with its views alone, and never with the caller."""

import copy

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm

ROWS = gm.Layout(["d"], gm.Mesh({"d": 3}))
VALUES = np.arange(12.0).reshape(4, 3)
DERIVED = {
    "asarray": lambda x: gm.asarray(x, copy=True),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "slice": lambda x: x[:2].copy(),
    "rows": lambda x: x[[0, 1]],
    "reshaped transpose": lambda x: x.T.reshape(-1),
    "flatten": lambda x: x.flatten(),
    "astype": lambda x: x.astype(x.dtype),
    "times one": lambda x: x * 1,
    "broadcast": lambda x: gm.broadcast_to(x, (2, 4, 3)).copy(),
    "relayout": lambda x: gm.relayout(x, gm.Layout([], gm.Mesh({"e": 2}))),
    "unpack": lambda x: gm.unpack(x)[0],
    "from_dlpack": lambda x: gm.from_dlpack(x, copy=True),
    "compiled": gm.compile(lambda x: x.copy()),
    "compiled slice": gm.compile(lambda x: x[:2].copy()),
    "loop": lambda x: gm.while_loop(lambda _: False, lambda x: x + 1, x),
}


def assign(x):
    x[...] = -1


def increment(x):
    x += 1


WRITES = [assign, increment, gm.compile(assign), gm.compile(increment)]


@pytest.mark.filterwarnings("ignore:.*has been compiled")
@pytest.mark.parametrize("name", DERIVED)
def test_a_write_changes_one_array(name):
    for write in WRITES:
        for make in (gm.asarray, lambda x: split(x, 3)):
            x = make(VALUES)
            y = DERIVED[name](x)
            before = np.array(y)
            write(x)
            assert_same(y, before)
            x = make(VALUES)
            y = DERIVED[name](x)
            write(y)
            assert_same(x, VALUES)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "export", [np.asarray, np.from_dlpack, lambda x: np.from_dlpack(x, copy=False)]
)
def test_exports_keep_their_values(export, write):
    x = split(VALUES, 3)
    host = export(x)
    write(x)
    assert_same(host, VALUES)


@pytest.mark.parametrize(
    "make",
    [
        gm.asarray,
        gm.from_dlpack,
        gm.positive,
        lambda x: gm.relayout(x, ROWS),
        lambda x: gm.pack(np.array_split(x, 3), ROWS),
        lambda x: gm.reshape(x, (4, 3)),
        gm.compile(lambda x: x),
        gm.compile(lambda x: x.T.T[:]),
        gm.compile(lambda x: gm.relayout(x, ROWS)),
        gm.compile(lambda x: gm.while_loop(lambda x: x[0, 0] > 0, lambda x: x - 1, x)),
    ],
)
def test_host_data_is_copied(make):
    host = VALUES.copy()
    x = make(host)
    host[...] = -1
    assert_same(x, VALUES)


def test_a_copy_of_the_real_part_outlives_a_write():
    z = gm.asarray(VALUES + 1j)
    real = z.real.copy()
    z[0] = 0
    assert_same(real, VALUES)


def test_an_overlapping_write_reads_first():
    def shift(x):
        x[1:] = x[:-1]

    for run in (shift, gm.compile(shift)):
        x = split(VALUES, 3)
        run(x)
        assert_same(x, VALUES[[0, 0, 1, 2]])


def test_writes_that_would_be_lost_raise():
    x = gm.asarray(VALUES)
    with pytest.raises(ValueError, match="read-only"):
        gm.broadcast_to(x, (2, 4, 3))[0] = 5
    with pytest.raises(ValueError, match="read-only"):
        gm.linalg.diagonal(x)[1:] += 5
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 5
    with pytest.raises(ValueError, match="copy"):
        gm.asarray(VALUES, copy=False)
    assert_same(x, VALUES)
