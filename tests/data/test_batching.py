"""Padding, buckets and collation."""

import numpy as np
import pytest

from gradmesh.data import Dataset, Spec

ROWS = [{"ids": list(range(1, n + 1)), "y": n, "name": f"n{n}"} for n in (2, 0, 5, 1, 9, 3)]


def listed(batches):
    return [{name: x.tolist() for name, x in batch.items()} for batch in batches]


def test_padding_to_the_longest_or_a_multiple():
    rows = Dataset.from_source(ROWS)
    first = {"ids": [[1, 2], [-1, -1]], "y": [2, 0], "name": ["n2", "n0"]}
    assert repr(listed(rows.batch(2, pad=-1))[0]) == repr(first)
    batches = rows.batch(2, pad={"ids": 0}, pad_multiple=4)
    assert [batch["ids"].shape for batch in batches] == [(2, 4), (2, 8), (2, 12)]
    assert batches.element_spec["ids"] == Spec((None, None), np.dtype(int))


def test_each_field_has_its_own_fill():
    rows = [
        (np.ones((n, 3 - n), "f4"), ["a"] * n, np.ones(3, "u1"), None if n == 1 else [7])
        for n in (1, 2)
    ]
    ((grid, words, fixed, rare),) = Dataset.from_source(rows).batch(2, pad=(0.5, "-", None, -100))
    assert (grid.dtype, grid.tolist()) == (np.float32, [[[1, 1], [0.5, 0.5]], [[1, 0.5], [1, 0.5]]])
    assert (words.tolist(), fixed.shape) == ([["a", "-"], ["a", "a"]], (2, 3))
    assert rare.tolist() == [[-100], [7]]


def test_buckets_hold_every_row_once():
    batches = listed(Dataset.from_source(ROWS).bucket([2, 4], [2, 1]))
    assert [batch["y"] for batch in batches] == [[2, 0], [5], [9], [3], [1]]
    assert [len(batch["ids"][0]) for batch in batches] == [2, 8, 12, 4, 2]
    whole = Dataset.from_source(ROWS).bucket([2, 9], 2, True, length=lambda row: row["y"])
    assert [batch["y"] for batch in listed(whole)] == [[2, 0], [5, 9]]


def test_collate_gets_the_rows():
    def collate(rows):
        return {"flat": [x for row in rows for x in row["ids"]], "n": len(rows)}

    assert listed(Dataset.from_source(ROWS[:4]).batch(3, collate=collate)) == [
        {"flat": [1, 2, 1, 2, 3, 4, 5], "n": 3},
        {"flat": [1], "n": 1},
    ]


@pytest.mark.parametrize(
    ("pad", "words"),
    [({"id": 0, "ids": 0}, r"pad names row\['id'\]"), (0.5, "int64"), ({"y": 0}, "one shape")],
)
def test_wrong_padding_is_named(pad, words):
    with pytest.raises(ValueError, match=words):
        list(Dataset.from_source(ROWS).batch(2, pad=pad))
    with pytest.raises(ValueError, match="rising"):
        Dataset.range(3).bucket([4, 2], 1)
