"""Each function's values and gradients are PyTorch's."""

import numpy as np
import pytest
from helpers import assert_same

import gradmesh as gm
from gradmesh import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional


def check(ours, theirs, *shapes, compiled=True):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = theirs(*tensors)
    seed = rng.normal(size=wanted.shape)
    slopes = torch.autograd.grad(wanted, tensors, torch.tensor(seed))

    def both(*arrays):
        result, pull_back = gm.vjp(ours, *arrays)
        return result, pull_back(seed)

    for run in [both, gm.compile(both)][: 1 + compiled]:
        assert_same(run(*arrays), [x.detach().numpy() for x in (wanted, *slopes)], 1e-9)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 3, 9, 8), (5, 3, 3, 3), {"padding": 1}),
        ((2, 4, 11, 10), (6, 2, 3, 2), {"stride": (2, 3), "padding": (2, 0), "groups": 2}),
        ((3, 6, 20), (6, 1, 4), {"dilation": 2, "padding": "same", "groups": 6}),
        ((2, 13), (3, 2, 3), {"stride": 4, "dilation": 2}),
        ((1, 2, 5, 6, 7), (3, 2, 2, 3, 1), {"stride": 2, "padding": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv(image, weight, options):
    theirs = getattr(F, f"conv{len(weight) - 2}d")
    shapes = image, weight, weight[:1]
    check(lambda *x: nn.conv(*x, **options), lambda *x: theirs(*x, **options), *shapes)


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 4, 5, 6), (4, 3, 3, 4), {"stride": 2, "padding": 1, "output_padding": (1, 0)}),
        ((2, 4, 7), (4, 3, 3), {"stride": 3, "dilation": 2, "groups": 2, "output_padding": 2}),
    ],
)
def test_conv_transpose(image, weight, options):
    theirs = getattr(F, f"conv_transpose{len(weight) - 2}d")
    shapes = image, weight, (weight[1] * options.get("groups", 1),)
    check(lambda *x: nn.conv_transpose(*x, **options), lambda *x: theirs(*x, **options), *shapes)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("max_pool", (2, 3, 9, 20), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("max_pool", (2, 3, 9, 8), {"kernel_size": (2, 3), "dilation": 2, "ceil_mode": True}),
        ("max_pool", (2, 3, 8, 9), {"kernel_size": (8, 9)}),
        ("avg_pool", (2, 3, 10), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", (1, 2, 7, 6), {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
        ("avg_pool", (2, 1, 4, 5, 6), {"kernel_size": 2, "divisor_override": 3}),
    ],
)
def test_pools(name, shape, options):
    ours, theirs = getattr(nn, name), getattr(F, f"{name}{len(shape) - 2}d")
    check(lambda x: ours(x, **options), lambda x: theirs(x, **options), shape)


def test_max_pool_prefers_the_first_of_equals():
    x = np.random.default_rng(0).integers(3, size=(2, 2, 7, 9)).astype(float)
    wanted = F.max_pool2d(torch.tensor(x), 3, 2, 1, return_indices=True)
    assert_same(nn.max_pool(x, 3, 2, 1, return_indices=True), [own.numpy() for own in wanted])


MASK = np.random.default_rng(1).random((2, 1, 5, 7)) < 0.4


@pytest.mark.parametrize(
    ("queries", "mask", "causal"),
    [(5, None, True), (5, MASK, False), (1, MASK[:, :, :1], False), (9, None, True)],
)
def test_attention(queries, mask, causal):
    def theirs(*x):
        own = None if mask is None else torch.tensor(mask)
        return F.scaled_dot_product_attention(*x, own, is_causal=causal, enable_gqa=True)

    shapes = (2, 6, queries, 4), (2, 2, 7, 4), (2, 2, 7, 3)
    check(lambda *x: nn.attention(*x, mask=mask, causal=causal), theirs, *shapes)


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_with_a_learned_bias(queries):
    check(
        lambda q, k, v, bias: nn.attention(q, k, v, mask=bias, scale=0.3),
        lambda *x: F.scaled_dot_product_attention(*x, scale=0.3, enable_gqa=True),
        *[(2, 6, queries, 4), (2, 3, 7, 4), (2, 3, 7, 4), (6, queries, 7)],
    )


LABELS, WEIGHTS = np.array([[0, 3, -100], [4, 4, 1]]), np.linspace(0.5, 2, 5)
PLAIN = {
    "relu": (nn.relu, F.relu, (7,)),
    "gelu": (nn.gelu, F.gelu, (7,)),
    "gelu by tanh": (lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), (7,)),
    "silu": (nn.silu, F.silu, (7,)),
    "softplus": (lambda x: nn.softplus(x, 2), lambda x: F.softplus(x, 2), (7,)),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: F.log_softmax(x, 0), (4, 3)),
    "linear": (nn.linear, F.linear, (2, 3, 4), (5, 4), (5,)),
    "layer_norm": (
        nn.layer_norm,
        lambda x, *own: F.layer_norm(x, (3, 4), *own),
        *[(2, 3, 4), (3, 4), (3, 4)],
    ),
    "rms_norm": (nn.rms_norm, lambda x, w: F.rms_norm(x, (4,), w), (3, 4), (4,)),
    "group_norm": (
        lambda x, *own: nn.group_norm(x, 2, *own),
        lambda x, *own: F.group_norm(x, 2, *own),
        *[(2, 6, 5), (6,), (6,)],
    ),
    "batch_norm": (
        lambda x, *own: nn.batch_norm(x, None, None, *own, True),
        lambda x, *own: F.batch_norm(x, None, None, *own, True),
        *[(3, 2, 4, 5), (2,), (2,)],
    ),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS, axis=1),
        lambda x: F.cross_entropy(x, torch.tensor(LABELS)),
        (2, 5, 3),
    ),
    "weighted and smoothed": (
        lambda x: nn.cross_entropy(x, LABELS, axis=1, weight=WEIGHTS, label_smoothing=0.1),
        lambda x: F.cross_entropy(
            x, torch.tensor(LABELS), torch.tensor(WEIGHTS), label_smoothing=0.1
        ),
        (2, 5, 3),
    ),
    "soft labels": (
        lambda x, y: nn.cross_entropy(x, y * y, weight=WEIGHTS, label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x, y * y, torch.tensor(WEIGHTS), label_smoothing=0.1),
        *[(3, 5), (3, 5)],
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_functions(name):
    check(*PLAIN[name], compiled=False)


def test_running_statistics():
    x = np.random.default_rng(0).normal(size=(4, 3, 5))
    ours, theirs = [gm.zeros(3), gm.ones(3)], [torch.zeros(3).double(), torch.ones(3).double()]
    for training in (True, True, False):
        wanted = F.batch_norm(torch.tensor(x), *theirs, training=training)
        assert_same(nn.batch_norm(x, *ours, training=training), wanted.numpy())
    assert_same(ours, [own.numpy() for own in theirs])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("AdamW", {"betas": (0.8, 0.9), "weight_decay": 0.2}),
    ],
)
def test_optimizers(name, options):
    start = np.random.default_rng(0).normal(size=(3, 4))
    optimizer = getattr(gm.optimizers, name.lower())(0.05, **options, max_norm=2.0)
    x, tensor = gm.asarray(start), torch.tensor(start, requires_grad=True)
    state, theirs = optimizer.init(x), getattr(torch.optim, name)([tensor], 0.05, **options)
    for _ in range(5):
        optimizer.update(x, gm.sin(x), state)
        tensor.grad = torch.sin(tensor.detach())
        torch.nn.utils.clip_grad_norm_([tensor], 2.0)
        theirs.step()
    assert_same(x, tensor.detach().numpy())
