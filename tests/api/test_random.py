"""Random numbers: their bits, their distributions, and their independence of the layout."""

import numpy as np
import pytest
from helpers import assert_same, layouts, modes
from scipy import stats

import gradmesh as gm
from gradmesh.primitives.arrays.threefry import threefry

KEY = gm.random.key(7)
MESH = gm.Mesh({"x": 2, "y": 3})
DRAWS = {
    "bits": lambda key: gm.random.bits(key, (5, 7)),
    "uniform": lambda key: gm.random.uniform(key, (5, 7), dtype=gm.float32),
    "normal": lambda key: gm.random.normal(key, (5, 7)),
    "integers": lambda key: gm.random.integers(key, (5, 7), -3, 1000),
    "bernoulli": lambda key: gm.random.bernoulli(key, 0.3, (5, 7)),
}


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x6B20015999BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FCBB002BE7),
        (0x13198A2E03707344, 0x243F6A8885A308D3, 0xC4923A9C483DF7A0),
    ],
)
def test_the_hash_gives_the_known_answers_of_random123(key, counter, expected):
    for run in modes(lambda k, c: gm.Array(threefry(k._read(), c._read()))):
        assert int(run(gm.asarray(np.uint64(key)), gm.asarray(np.uint64(counter)))) == expected


@pytest.mark.parametrize("name", DRAWS)
def test_a_key_gives_the_same_array_on_every_layout(name):
    draw = DRAWS[name]
    expected = draw(KEY)
    for number, layout in enumerate(layouts(2, MESH)):
        with gm.default_layout(layout):
            drawn = draw(KEY)
        assert drawn.layout == layout
        np.testing.assert_array_equal(drawn, expected)
        compiled = gm.compile(draw, outputs=layout)
        assert not compiled.explain(KEY).collectives
        if number in (4, 5):
            assert_same(compiled(KEY), expected)


def test_each_device_computes_only_its_shard():
    layout = gm.Layout([None, "d"], gm.Mesh({"d": 8}))
    peaks = [
        gm.compile(lambda key: gm.random.normal(key, (64, 64)), outputs=x).explain(KEY).peak_bytes
        for x in (layout, None)
    ]
    assert peaks[0] < peaks[1] / 6


def test_large_draws_continue_small_ones():
    with gm.default_mesh(gm.Mesh({"d": 2})):
        large = gm.random.bits(KEY, 400_001)
    assert_same(large[:35], gm.random.bits(KEY, 35))
    assert_same(large, gm.compile(lambda key: gm.random.bits(key, 400_001))(KEY))


def test_derived_keys_and_draws_are_all_distinct():
    words = [
        *np.asarray(gm.random.split(KEY, 50)),
        *(int(gm.random.fold_in(KEY, n)) for n in range(-5, 50)),
        *(int(gm.random.key(n)) for n in range(50)),
        *np.asarray(gm.random.bits(KEY, 50)),
    ]
    assert len(set(map(int, words))) == len(words)


def test_keys_pass_through_loops_and_traced_seeds():
    def walk(seed):
        def step(key, number):
            key, own = gm.random.split(key)
            return key, gm.random.normal(gm.random.fold_in(own, number), (3,))

        return gm.scan(step, gm.random.key(seed), gm.arange(4))[1]

    eager, compiled = (run(11) for run in modes(walk))
    assert_same(compiled, eager)
    assert len(np.unique(eager)) == 12


@pytest.mark.parametrize("dtype", [gm.float64, gm.float32])
def test_distributions(dtype):
    count = 100_000
    normal = np.asarray(gm.random.normal(KEY, count, dtype=dtype))
    uniform = np.asarray(gm.random.uniform(KEY, count, -2, 3, dtype=dtype))
    assert normal.dtype == uniform.dtype == dtype
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    assert stats.kstest(uniform, "uniform", (-2, 5)).pvalue > 1e-3
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.02
    assert abs(np.mean(np.asarray(gm.random.bernoulli(KEY, 0.2, count))) - 0.2) < 0.01
    chances = np.array([0.1, 0.0, 0.6, 0.3], dtype)
    with np.errstate(divide="ignore"):
        drawn = gm.random.categorical(KEY, np.log(chances), shape=count)
    np.testing.assert_allclose(np.bincount(drawn) / count, chances, rtol=0.05)


@pytest.mark.parametrize("dtype", [gm.float16, gm.bfloat16, gm.float32])
def test_uniform_never_reaches_its_upper_bound(dtype):
    for low, high in [(0.0, 1.0), (1000, 1024), (-60000, 60000)]:
        values = np.asarray(gm.random.uniform(KEY, 50_000, low, high, dtype=dtype))
        assert values.dtype == dtype
        assert dtype.type(low) <= values.min() < values.max() < dtype.type(high)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-3, 4, gm.int64),
        (0, 256, gm.uint8),
        (-(2**62), 2**63 - 1, gm.int64),
        (0, 2**64, gm.uint64),
    ],
)
def test_integers_cover_their_range_evenly(low, high, dtype):
    values = np.asarray(gm.random.integers(KEY, 20_000, low, high, dtype=dtype))
    assert values.dtype == dtype and low <= int(values.min()) and int(values.max()) < high
    bins = min(high - low, 8)
    counts = np.bincount([(int(x) - low) * bins // (high - low) for x in values])
    assert len(counts) == bins and stats.chisquare(counts).pvalue > 1e-3


def test_traced_bounds_give_what_static_ones_do_and_are_checked():
    for run in modes(lambda key, high: gm.random.integers(key, 40, 2, gm.asarray(high))):
        for high in (9, 2**40):
            assert_same(run(KEY, high), gm.random.integers(KEY, 40, 2, high))
        with pytest.raises(ValueError, match="low < high"):
            run(KEY, 2)


def test_permutation_and_categorical_of_split_arrays():
    x = np.arange(35.0).reshape(7, 5)
    order = np.asarray(gm.random.permutation(KEY, 7))
    assert sorted(order) == list(range(7)) != list(order)
    split = gm.relayout(x, gm.Layout(["y", "x"], MESH))
    for run in modes(
        lambda k, x: (gm.random.permutation(k, x), gm.random.categorical(k, x / 9, 0))
    ):
        shuffled, chosen = run(KEY, split)
        assert shuffled.layout == split.layout
        assert_same((shuffled, chosen), (x[order], gm.random.categorical(KEY, x / 9, axis=0)))


def test_uniform_differentiates_in_its_bounds():
    gradient = gm.grad(lambda high: gm.sum(gm.random.uniform(KEY, 9, 0.0, high)))(2.0)
    assert_same(gradient, gm.sum(gm.random.uniform(KEY, 9)))


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: gm.random.normal(0, (2,)), TypeError, "gm.random.key"),
        (lambda: gm.random.normal(gm.random.split(KEY), 2), ValueError, "one key"),
        (lambda: gm.random.normal(KEY, (-1,)), ValueError, "negative"),
        (lambda: gm.random.normal(KEY, 2, dtype=gm.int32), TypeError, "floating"),
        (lambda: gm.random.key(0.5), TypeError, "one integer"),
        (lambda: gm.random.key(2**64), ValueError, "64 bits"),
        (lambda: gm.random.integers(KEY, 2, 5, 5), ValueError, "low < high"),
        (lambda: gm.random.integers(KEY, 2, 0, 300, dtype=gm.uint8), ValueError, "256"),
        (lambda: gm.random.integers(KEY, 0, 10, (3,)), TypeError, "key, shape, low, high"),
        (lambda: gm.random.bernoulli(KEY, (3, 4)), TypeError, "key, p, shape"),
        (lambda: gm.random.bernoulli(KEY, np.ones(3), (4,)), ValueError, "broadcast"),
        (lambda: gm.random.categorical(KEY, np.ones((2, 3)), shape=5), ValueError, "ends like"),
    ],
)
def test_misuse_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_a_draw_along_a_run_time_inner_axis():
    def noisy(x):
        return x + gm.random.uniform(gm.random.key(0), x.shape)

    run = gm.compile(noisy, dynamic={"x": 1})
    for length in (5, 7):
        assert_same(run(np.ones((3, length))), noisy(np.ones((3, length))))
