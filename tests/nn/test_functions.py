"""The functions of `gm.nn` on every layout, to higher orders, and given bad arguments."""

import numpy as np
import pytest
import scipy.signal
from helpers import assert_same, layouts, modes, split

import gradmesh as gm
from gradmesh import nn

RNG = np.random.default_rng(0)


def draw(*shapes):
    return [RNG.normal(size=shape) for shape in shapes]


def plain_attention(q, k, v, mask=True):
    k, v = (gm.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    return gm.softmax(gm.where(mask, q @ k.mT / np.sqrt(q.shape[-1]), -gm.inf)) @ v


def test_conv_is_a_correlation():
    x, w = draw((1, 1, 9, 8), (1, 1, 3, 5))
    wanted = scipy.signal.correlate(x[0, 0], w[0, 0], "same")
    assert_same(nn.conv(x, w, padding="same")[0, 0], wanted)


LAYERS = {
    "conv": (lambda x, w: nn.conv(x, w, None, 2, 1, groups=2), (2, 4, 7, 5), (6, 2, 3, 2)),
    "conv_transpose": (lambda x, w: nn.conv_transpose(x, w, None, 2, 1), (2, 3, 5), (3, 2, 4)),
    "pools": (lambda x: nn.avg_pool(nn.max_pool(x, 3, 2, 1), 2, 1), (2, 2, 9, 7)),
    "attention": (lambda q, k: nn.attention(q, k, k, causal=True), (2, 4, 5, 3), (2, 2, 5, 3)),
    "batch_norm": (lambda x: nn.batch_norm(x), (4, 2, 3)),
    "cross_entropy": (lambda x: nn.cross_entropy(x, np.array([4, -100, 0, 1])), (4, 5)),
    "top_k": (lambda x: gm.top_k(x, 2, 0).values, (7, 4)),
}


def with_gradient(function, count):
    return gm.value_and_grad(lambda *x: gm.sum(gm.sin(function(*x))), tuple(range(count)))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layout_gives_one_result(name):
    function, *shapes = LAYERS[name]
    arrays, both, mesh = draw(*shapes), with_gradient(function, len(shapes)), gm.Mesh({"d": 3})
    wanted = both(*arrays)
    for position, x in enumerate(arrays):
        for layout in layouts(x.ndim, mesh):
            placed = [gm.relayout(x, layout) if p == position else y for p, y in enumerate(arrays)]
            # A split of the last axis but one is the hardest: space, or the queries.
            is_hard = position == 0 and any(layout.axes(x.ndim)[-2])
            assert_same((gm.compile(both) if is_hard else both)(*placed), wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives_and_vmap(name):
    function, *shapes = LAYERS[name]
    x, *others = draw(*shapes)
    (direction,), step = draw(x.shape), 1e-6

    def gradient(x):
        return with_gradient(function, 1)(x, *others)[1][0]

    ends = gm.vmap(gradient)(np.stack([x + step * direction, x - step * direction]))
    difference = (ends[0] - ends[1]) / (2 * step)
    assert_same(gm.jvp(gradient, [x], [direction])[1], difference, 1e-5)
    assert_same(gm.grad(lambda x: gm.sum(gradient(x) * direction))(x), difference, 1e-5)


def test_a_split_image_moves_only_halos():
    x, w = split(np.zeros((1, 4, 30, 10)), 3, 2), np.zeros((4, 4, 3, 3))
    report = gm.compile(lambda x: nn.max_pool(nn.conv(x, w, padding=1), 3, 1, 1)).explain(x)
    assert [(c.kind, c.nbytes) for c in report.collectives] == [("exchange", 2 * 4 * 10 * 8)] * 2


def test_attention_drops_weights():
    (q, k), key = draw((2, 4, 30, 3), (2, 2, 20, 3)), gm.random.key(0)
    v, mask = np.broadcast_to(np.eye(20), (2, 2, 20, 20)), np.arange(30)[:, None] > 0
    whole = nn.attention(q, k, v, mask=mask, causal=True)
    dropped = gm.compile(nn.attention)(q, k, v, mask=mask, causal=True, dropout_p=0.25, key=key)
    assert_same(dropped, gm.where(dropped == 0, 0, whole / 0.75))
    assert 0.7 < gm.sum(dropped != 0) / gm.sum(whole != 0) < 0.8
    with pytest.raises(TypeError, match="random key"):
        nn.attention(q, k, v, dropout_p=0.25)


def test_attention_needs_memory_in_proportion_to_the_length():
    gradient = gm.compile(with_gradient(lambda *x: nn.attention(*x, causal=True), 3))
    x = np.broadcast_to(np.float32(0), (1, 8, 4096, 64))
    assert gradient.explain(x, x, x).peak_bytes < 10 * x.nbytes


def test_attention_and_top_k_take_lengths_found_at_run_time():
    q, k, v = draw((1, 4, 3, 5), (1, 2, 9, 5), (1, 2, 9, 5))

    def function(attend, q, k, n):
        scores = attend(q, k[:, :, :n], v[:, :, :n]).sum()
        return scores + gm.top_k(k[0, 0, :n, 0], 2).values.sum()

    compiled = gm.compile(gm.value_and_grad(lambda *x: function(nn.attention, *x), (0, 1)))
    for n in (2, 7):
        wanted = gm.value_and_grad(lambda *x: function(plain_attention, *x), (0, 1))(q, k, n)
        assert_same(compiled(q, np.where(np.arange(9)[:, None] < n, k, np.nan), n), wanted)
    with pytest.raises(ValueError, match="top_k needs k from 0 to 1"):
        compiled(q, k, 1)


@pytest.mark.parametrize("dtype", [gm.bfloat16, gm.float16])
@pytest.mark.parametrize("name", ["conv", "attention", "batch_norm"])
def test_halves_are_rounded_once(name, dtype):
    function, *shapes = LAYERS[name]
    arrays = [x.astype(dtype) for x in draw(*shapes)]
    wanted = function(*(x.astype(np.float32) for x in arrays)).astype(dtype)
    for call in modes(function):
        assert_same(call(*arrays), wanted)
    slope = gm.compile(with_gradient(function, 1))(*arrays)[1][0]
    assert slope.dtype == dtype


def test_top_k_is_the_start_of_a_stable_sort():
    x = RNG.integers(5, size=(3, 40))
    for call in modes(lambda x: (gm.top_k(x, 7), np.top_k(x, 7, mode="smallest"))):
        for (values, positions), keys in zip(call(gm.asarray(x)), (-x, x), strict=True):
            assert_same(positions, np.argsort(keys, stable=True)[:, :7])
            assert_same(values, np.take_along_axis(x, np.asarray(positions), 1))


def test_dropout_keeps_the_mean_on_any_layout():
    key, x = gm.random.key(0), np.ones(3000)
    dropped = nn.dropout(key, x, 0.25)
    assert set(dropped.tolist()) == {0, 4 / 3} and abs(dropped.mean() - 1) < 0.05
    assert_same(gm.compile(nn.dropout)(key, split(x, 3), 0.25), dropped)
    assert_same([nn.dropout(key, x, 1.0), nn.dropout(key, x, training=False)], [x * 0, x])


def test_one_hot():
    assert_same(nn.one_hot([[2, 0]], 3), np.eye(3, dtype=np.float32)[[[2, 0]],])


X = np.zeros((1, 4, 5, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv(X, np.zeros((2, 3, 3, 3))), "needs 3 channels"),
        (lambda: nn.conv(X, np.zeros((2, 4, 7, 7))), "window that fits"),
        (lambda: nn.conv(X, np.zeros((2, 4, 3, 3)), stride=0), "stride of at least 1"),
        (lambda: nn.max_pool(X, 2, padding=2), "less padding"),
        (lambda: nn.attention(X, X[:, :3], X[:, :3]), "a multiple"),
        (lambda: nn.attention(X, X, X, mask=np.ones((4, 5), bool)), "broadcasts to"),
        (lambda: gm.compile(nn.cross_entropy)(X[0, 0], np.arange(1, 6)), "labels from 0 to 4"),
        (lambda: nn.one_hot([-1], 3), "labels from 0 to 2"),
        (lambda: nn.shard({"up.weight": X}, gm.Mesh({"d": 2}), {"weight": ["d"]}), "up.weight"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
