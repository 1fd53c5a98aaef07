"""Every row once, and fresh random numbers, whatever each process does on its own."""

import itertools
import random

import numpy as np
import pytest
from helpers import in_job, passes_in_job, whole

import gradmesh as gm
from gradmesh.data import Dataset, distribute, distribute_from_function


def rows():
    return gm.Layout(["d"], gm.Mesh({"d": gm.process_count()}))


def values(batches):
    return [x for batch in batches for x in whole(batch).tolist()]


def own_share(dataset):
    def pipeline(context):
        count, own = context.num_input_pipelines, context.input_pipeline_id
        return dataset.map(lambda batch: batch[own::count])

    return distribute_from_function(pipeline, rows())


PIPELINES = [
    lambda n, seed: Dataset.range(n).shuffle(seed),
    lambda n, seed: Dataset.from_source(list(range(n))).map(abs).shuffle(seed).shuffle(),
    lambda n, seed: Dataset.range(n).shuffle(seed).filter(lambda x: True),
    lambda n, seed: Dataset.from_generator(lambda: range(n)).shuffle(seed, buffer_size=5),
    lambda n, seed: Dataset.from_source(Stream(n)),
]


class Stream:
    def __init__(self, length):
        self.length, self.epoch = length, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.RandomState(self.epoch).permutation(self.length))


def check_every_row_once():
    shared, own = random.Random(0), random.Random(1 + gm.process_index())

    def meddle(dataset):
        actions = [
            lambda: next(iter(dataset)),
            lambda: list(dataset),
            lambda: list(dataset.take(2).shuffle()),
            lambda: Dataset.range(3).shuffle(),
            lambda: dataset.element_spec,
        ]
        for action in own.choices(actions, k=own.randrange(4)):
            action()

    for _ in range(40):
        meddle(Dataset.range(3))
        count, pipeline = shared.randint(15, 30), shared.choice(PIPELINES)
        dataset = pipeline(count, shared.choice([None, 0])).batch(shared.randint(1, 7))
        batches = distribute(dataset, rows()) if shared.random() < 0.7 else own_share(dataset)
        orders = set()
        for _ in range(3):
            meddle(dataset)
            order = values(batches)
            assert sorted(order) == list(range(count))
            orders.add(tuple(order))
        assert len(orders) == 3
    with pytest.raises(ValueError, match="same pipeline"):
        iter(distribute(Dataset.range(9).shuffle(gm.process_index()).batch(3), rows()))
    iterator = iter(distribute(Dataset.range(9).batch(3), rows()))
    with pytest.raises(ValueError, match="same state"):
        iterator.restore(iterator.state() | {"position": gm.process_index()})


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.rng.random()


def check_draws():
    np.random.seed(0)
    random.seed(0)
    rng = np.random.default_rng(0)
    for dataset in (
        Dataset.range(12).map(lambda _: np.random.randn()),
        Dataset.range(12).map(lambda _: random.random(), threads=2),
        Dataset.range(12).map(lambda _: rng.random()),
        Dataset.from_source(Noise()),
        Dataset.range(12).map(lambda _, rng: rng.random(), seed=0),
    ):
        for batches in (
            distribute(dataset.batch(5), rows()),
            distribute_from_function(lambda context: dataset.batch(5), rows()),
        ):
            drawn = values(batches) + values(batches)
            assert len(set(drawn)) == len(drawn) >= 24
    # What the processes draw for themselves, such as weights, is still the same in all.
    assert np.random.randn() == np.random.RandomState(0).randn()
    assert rng.random() == np.random.default_rng(0).random()


def check_in_job():
    check_every_row_once()
    check_draws()


@pytest.mark.parametrize("processes", [2, 3])
def test_in_a_job(processes):
    passes_in_job(check_in_job, processes=processes)


def peek_alone():
    batches = distribute(Dataset.range(12).shuffle(0).batch(4), rows())
    if gm.process_index() == 0:
        next(iter(batches))
    values(batches)


def test_starting_a_distributed_epoch_alone_is_an_error():
    status, output = in_job(peek_alone)
    assert status != 0
    assert "iter() of a distributed dataset" in output


def test_a_seeded_map_depends_on_seed_epoch_and_index_alone():
    def noisy(seed=0, threads=1):
        return Dataset.range(9).map(lambda x, rng: (x, rng.random()), seed=seed, threads=threads)

    dataset = noisy()
    first, second = dict(dataset), dict(dataset.take(9))
    assert dict(noisy(threads=3).shuffle(1)) == first
    assert len({*first.values(), *second.values(), *dict(noisy(1)).values()}) == 27


def test_a_stream_gets_a_new_epoch_for_each_turn():
    dataset = Dataset.from_source(Stream(9)).repeat().batch(9)
    assert len({tuple(x) for _ in range(2) for x in itertools.islice(dataset, 3)}) == 6


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: map(abs, x), lambda x: (y for y in x)])
@pytest.mark.parametrize("make", [iter, lambda x: (y for y in x), np.nditer])
def test_a_used_up_iterator_is_an_error(make, wrap):
    iterator = make(np.arange(3))
    with pytest.raises(ValueError, match="starts anew"):
        list(Dataset.from_generator(lambda: wrap(iterator)).repeat(2))
    assert list(Dataset.from_generator(list).repeat(2)) == []
