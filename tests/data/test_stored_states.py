"""Iterator states that release 0.1.0 wrote continue with the rows that it would have given.

`version-1/states.json` holds, for each pipeline, the state after three batches of the second epoch,
and the batches that followed, to the end of the third epoch.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, whole

import gradmesh as gm
from gradmesh.data import Dataset, distribute, distribute_from_function

STORED = Path(__file__).parent / "version-1"
FILES = ["part-*.npy", "columnwise.npy", "table.npz", "table.parquet", "table.tsv.gz"]
FILES += ["table.csv", "empty-rows.csv"]


class IterableDataset:
    """A stream as Hugging Face's are."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(20), self.epoch).tolist())


def from_file(name, order):
    return lambda: order(Dataset.from_files(STORED / name)).batch(3)


PIPELINES = {
    "range": lambda: Dataset.range(20).batch(3),
    "no seed": lambda: Dataset.range(20).shuffle().batch(3),
    "long": lambda: Dataset.range(100_000).shuffle(1).take(20).batch(3),
    "arrays": lambda: Dataset.from_arrays({"x": np.arange(20)}).shuffle(2).batch(3, True),
    "source": lambda: Dataset.from_source(list(range(20)), threads=2).batch(3).shuffle(3),
    "map": lambda: Dataset.range(20).map(lambda x: x * x).shuffle(4).repeat(2).batch(7),
    "filter": lambda: Dataset.range(30).filter(lambda x: x % 3).shuffle(5).batch(3),
    "endless": lambda: Dataset.range(7).repeat().shuffle(6).batch(3).take(6),
    "repeated": lambda: Dataset.range(7).repeat(3).shuffle(7).batch(3),
    "generator": lambda: Dataset.from_generator(lambda: range(20)).shuffle(8).batch(3),
    "buffer": lambda: Dataset.range(20).shuffle(9, buffer_size=4).batch(3),
    "stream": lambda: Dataset.from_source(IterableDataset()).batch(3),
}
for name in FILES:
    PIPELINES[name] = from_file(name, lambda x: x)
    PIPELINES[f"{name}, shuffled"] = from_file(name, lambda x: x.shuffle(1))
    PIPELINES[f"{name}, buffered"] = from_file(name, lambda x: x.shuffle(1, buffer_size=4))


def distributed(name, devices):
    layout = gm.Layout(["d"], gm.Mesh({"d": devices}))
    if name.startswith("function of "):
        pipeline = PIPELINES[name.removeprefix("function of ")]
        return distribute_from_function(
            lambda context: pipeline(), gm.Layout(["d"], gm.Mesh({"d": 1}))
        )
    return distribute(PIPELINES[name](), layout)


def listed(batches):
    def plain(x):
        return [str(x.dtype), (whole(x) if isinstance(x, gm.Array) else x).tolist()]

    return [gm.tree.map(plain, batch) for batch in batches]


NAMES = [*PIPELINES, "function of no seed", "function of empty-rows.csv, shuffled"]
# These have other rows today, from the next epoch on.
CHANGED = ("stream", "empty-rows.csv", "function of empty-rows.csv")


@pytest.mark.parametrize("name", NAMES)
def test_a_state_of_version_1_continues(name):
    stored = json.loads((STORED / "states.json").read_text())[name]
    batches = distributed(name, 3)
    iterator = iter(batches)
    iterator.restore(stored["state"])
    assert iterator.state() == stored["state"]
    assert listed([next(iterator)]) == stored["rest"][:1]
    state, iterator = iterator.state(), iter(batches)
    iterator.restore(state)
    assert listed(iterator) == stored["rest"][1:]
    if name.startswith(CHANGED):
        assert iter(batches).state()["version"] == 2
    else:
        assert listed(batches) == stored["next"]


def test_a_jobs_checkpoint_of_version_1_continues():
    saved = gm.load(STORED / "checkpoint", gm.Layout(["d"], gm.Mesh({"d": 3})))
    assert_same(saved["w"], np.arange(15.0).reshape(5, 3))
    iterator = iter(distributed("no seed", 3))
    iterator.restore(saved["input"])
    assert listed(iterator) == saved["rest"]
