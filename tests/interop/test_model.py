"""What `from_torch` promises, on modules written in plain PyTorch."""

import copy
import operator

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from gradmesh.interop.conversion import to_array  # noqa: E402


class Calling(nn.Module):
    """A module whose forward pass is a function of the module and its arguments."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_agrees(module, x, devices=2):
    """The result, the gradients and the buffers, compiled with a split batch."""
    model = gm.from_torch(module)

    def loss(parameters, x):
        return gm.sum(gm.sin(y := model(parameters, x))), y

    found = gm.compile(gm.grad(loss, has_aux=True))(model.parameters, split(x, devices))
    (y := module(torch.tensor(x))).sin().sum().backward()
    gradients = {name: to_array(own.grad) for name, own in module.named_parameters()}
    assert_same(found, (gradients, to_array(y)), 2e-4)
    assert_same(model.buffers, {name: to_array(own) for name, own in module.named_buffers()})


def u_net(m, x):
    skip = F.silu(m.norm(m.first(x)))
    low = F.leaky_relu(m.batch(m.down(F.max_pool2d(skip, 2))), inplace=True)
    return m.last(torch.cat([skip, m.up(low), F.interpolate(low, scale_factor=2)], 1))


def packed(m, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 4], True, enforce_sorted=False)
    outputs, (last, _) = m.lstm(sequences)
    return nn.utils.rnn.pad_packed_sequence(outputs, True, 3.0, 6)[0] + last.sum()


ARCHITECTURES = {
    "packed": lambda: (Calling(packed, lstm=nn.LSTM(3, 2, bidirectional=True)), normal(3, 5, 3)),
    "u-net": lambda: (
        Calling(
            u_net,
            first=nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            norm=nn.GroupNorm(2, 4),
            down=nn.Conv2d(4, 4, 3, padding=1, bias=False),
            batch=nn.BatchNorm2d(4),
            up=nn.ConvTranspose2d(4, 2, 2, 2),
            last=nn.Conv2d(10, 1, 1),
        ),
        normal(3, 2, 8, 8),
    ),
    "recurrent": lambda: (
        Calling(
            lambda m, x: m.gru(m.lstm(x)[0])[0],
            lstm=nn.LSTM(3, 4, bidirectional=True, batch_first=True, proj_size=2),
            gru=nn.GRU(4, 2, num_layers=2, batch_first=True),
        ),
        normal(3, 5, 3),
    ),
    "encoder": lambda: (
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).eval(),
        normal(3, 5, 8),
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    torch.manual_seed(0)
    assert_agrees(*ARCHITECTURES[name]())


def test_tied_parameters_appear_once_and_are_written_back():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    model, x = gm.from_torch(module), normal(4, 3)
    assert list(model.parameters) == ["0.weight", "0.bias", "1.weight", "1.bias", "2.bias"]
    assert_agrees(copy.deepcopy(module), x)
    doubled = {name: split(2 * own, 2) for name, own in model.parameters.items()}
    model(doubled, x)
    assert module[1].num_batches_tracked == 0
    assert model.eval().to_torch(doubled) is module
    assert module[1].num_batches_tracked == 1 and module[2].weight is module[0].weight
    assert_same(model(doubled, x), to_array(module(torch.tensor(x))))
    module.to("meta")
    assert_same(model(doubled, x), to_array(model.to_torch(doubled)(torch.tensor(x))))
    assert module[2].weight is module[0].weight
    assert set(model.state_dict()) == set(module.state_dict()) - {"2.weight"}


def test_compiled_code_follows_the_mode_the_shapes_and_the_weights():
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2, momentum=0.5))
    model = gm.from_torch(module)
    run = gm.compile(lambda x: model(model.parameters, x))
    for rows, is_training in [(4, True), (4, True), (4, False), (5, False), (4, True)]:
        model.train(is_training)
        assert_same(run(normal(rows, 3)), to_array(module(torch.tensor(normal(rows, 3)))))
    module[0].bias.data += 1
    model.parameters = model.parameters | {"0.bias": to_array(module[0].bias)}
    model.buffers = gm.tree.map(gm.copy, model.buffers)
    for is_training in (True, False):
        model.train(is_training)
        assert_same(run(normal(4, 3)), to_array(module(torch.tensor(normal(4, 3)))))


def test_dropout_differs_between_calls_and_not_between_meshes():
    draws = []
    for devices, wrap in [(1, lambda f: f), (3, gm.compile)]:
        model = gm.from_torch(nn.Dropout(0.5), seed=7)
        run, ones = wrap(model), split(np.ones(300, np.float32), devices)
        draws.append([run({}, ones), run({}, ones)])
    assert_same(*draws)
    first, second = draws[0]
    assert 100 < int(gm.sum(first != second)) < 200
    key = gm.random.key(1)
    assert_same(model({}, ones, random_key=key), model({}, ones, random_key=key))
    assert_same(model.eval()({}, ones), ones)


def test_frozen_parameters_have_no_derivative_and_may_be_left_out():
    module = nn.Linear(3, 2)
    module.bias.requires_grad_(False)
    model = gm.from_torch(module)
    gradient = gm.grad(lambda own: gm.sum(model(own, normal(4, 3))))
    assert list(gradient(model.trainable)) == ["weight"]
    assert not gm.any(gradient(model.parameters)["bias"])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x)
        context.scale = scale
        return x.round()

    @staticmethod
    def backward(context, cotangent):
        return -context.scale * cotangent * context.saved_tensors[0], None


def test_derivatives_are_those_of_autograd():
    def forward(m, x):
        with torch.no_grad():
            scale = m.linear.weight.abs().sum()
        y = torch.utils.checkpoint.checkpoint(m.linear, x, use_reentrant=False)
        return Reversed.apply(3 * y, 2.0) * scale + m.linear.bias.data * y

    assert_agrees(Calling(forward, linear=nn.Linear(3, 2)), normal(4, 3))


def test_checkpoints_save_memory_and_keep_their_effects():
    def forward(m, x):
        for _ in range(6):
            x = m.wrap(m.block, x)
        return x + kept.pop()

    block = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))
    kept, found, peaks, x = [], [], [], normal(500, 4)
    block[3].register_forward_hook(lambda _, __, y: kept.append(y.sin()))
    for wrap in (operator.call, torch.utils.checkpoint.checkpoint):
        model = gm.from_torch(Calling(forward, block=block, wrap=wrap))
        gradient = gm.grad(lambda own, model=model: gm.mean(model(own, x) ** 2))
        found.append((gradient(model.parameters), model.buffers, model.key))
        peaks.append(gm.compile(gradient).explain(model.parameters).peak_bytes)
    assert_same(*found, 1e-5)
    assert peaks[1] < peaks[0] / 2


def test_hooks_and_writes_that_autograd_does_not_see():
    def forward(m, x):
        y = m.linear(x) * 1
        with torch.no_grad():
            y[0] = y[1] * 2
        if y.requires_grad and not x.requires_grad:
            y.register_hook(lambda cotangent: -cotangent)
        m.queue[m.place] = x[0]
        m.place.add_(1)
        m.queue.data = m.queue * 0.5
        return y * y + y @ m.queue

    module = Calling(forward, linear=nn.Linear(3, 3))
    module.register_buffer("queue", torch.ones(3, 3))
    module.register_buffer("place", torch.tensor(1))
    module.linear.bias.register_hook(lambda cotangent: cotangent * 3)
    assert_agrees(module, normal(4, 3))
    module.linear.register_full_backward_hook(print)
    with pytest.raises(NotImplementedError, match="backward hooks of Linear"):
        gm.from_torch(module)(dict(module.named_parameters()), normal(4, 3))


def test_a_backward_pass_is_never_skipped():
    apply = Reversed.apply
    with pytest.raises(NotImplementedError, match="backward pass"):
        gm.from_torch(Calling(lambda m, x: apply(x, 1.0)))({}, normal(3))


def test_eager_derivatives_update_the_buffers_once():
    model = gm.from_torch(module := nn.BatchNorm1d(3))

    def loss(parameters):
        return gm.sum(model(parameters, normal(4, 3)) * model(parameters, normal(4, 3) + 1))

    gm.jvp(gm.grad(loss), [model.parameters], [model.parameters])
    module(torch.tensor(normal(4, 3))), module(torch.tensor(normal(4, 3) + 1))
    assert_same(model.buffers, {name: to_array(x) for name, x in module.named_buffers()})
    with pytest.raises(gm.TraceError, match="eval"):
        gm.jacobian(loss)(model.parameters)


def test_python_arguments_and_writes_to_arguments():
    def forward(m, x, *, count, scale, how):
        x[0] += 1
        return {"parts": x.chunk(count), "total": getattr(x, how)() * scale}

    model = gm.from_torch(Calling(forward))
    for run in modes(model):
        x = gm.zeros(4, gm.float32)
        found = run({}, x, count=2, scale=0.5, how="sum")
        assert x.tolist() == [1, 0, 0, 0] and len(found["parts"]) == 2
        assert_same(found["total"], np.float32(0.5))


def test_a_branch_on_data_runs_eagerly_and_raises_when_compiled():
    model = gm.from_torch(Calling(lambda m, x: x if x.sum() > 0 else -x))
    assert model({}, -np.ones(2)).tolist() == [1, 1]
    with pytest.raises(gm.TraceError, match="traced"):
        gm.compile(model)({}, np.ones(2))


def test_branches_that_raise_or_treat_infinity_are_checked_when_the_code_runs():
    def forward(m, x):
        if not (x != 1).all():
            raise ValueError("a one")
        if x.max().item() == 2:
            raise ValueError(f"{x.max()} is too large")
        if x[x > 0].shape != x[x >= 0].shape:
            raise ValueError("a zero")
        torch._check(x.min().item() > -9)
        return x.clamp(max=9) if x.isinf().any() else x

    run = gm.compile(gm.from_torch(Calling(forward)))
    assert run({}, np.array([-1.0, 10])).tolist() == [-1, 10]
    for wrong in (1, 2, 0, -9):
        with pytest.raises(RuntimeError, match="check in"):
            run({}, np.array([-1.0, wrong]))
    with pytest.raises(FloatingPointError, match="branch"):
        run({}, np.array([-1.0, np.inf]))


def routed(m, x):
    weights, choices = m.linear(x).softmax(-1).topk(2)
    result = torch.zeros_like(x)
    for expert in range(3):
        rows, ranks = torch.where(choices == expert)
        result.index_add_(0, rows, m.linear(x[rows] + expert) * weights[rows, ranks, None])
    return result


def selecting(m, x):
    rows = (y := m.linear(x))[keep := x[:, 0] > 0]
    rows[:, :2].contiguous().add_(1)
    rows.view(-1).mul_(2)
    joined = torch.cat([rows, rows.new_ones(rows.shape[0] + 1, 3), y])
    y[keep] = rows.flip(0) / rows.size(0)
    labels = (x[keep, 1] > 0).long()
    return y + F.cross_entropy(rows, labels) + joined.T.mean(1) + y[: keep.sum().item()].sum()


@pytest.mark.parametrize("forward", [routed, selecting])
def test_shapes_that_depend_on_data_compile(forward):
    torch.manual_seed(0)
    assert_agrees(Calling(forward, linear=nn.Linear(3, 3)), normal(7, 3))


def test_lengths_may_change_between_calls():
    module = nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 4)).eval()
    model = gm.from_torch(module)
    run = gm.compile(lambda x: model(model.parameters, x), dynamic={"x": 0})
    for length in (5, 7):
        x = normal(length, 2, 3)
        assert_same(run(x), to_array(module(torch.tensor(x))), 1e-5)


def test_each_token_meets_its_expert():
    def forward(m, x, ends):
        return torch._grouped_mm(x, m.weights, ends)

    weights, x = normal(4, 4, 4), normal(30, 4)
    model = gm.from_torch(Calling(forward, weights=nn.Parameter(torch.tensor(weights))))
    pulled = gm.compile(lambda *own: gm.vjp(lambda *a: model(*a, own[2]), *own[:2])[1](own[1]))
    for ends in ([0, 0, 30, 30], [1, 5, 9, 30], [7, 14, 14, 26]):
        owners = np.searchsorted(ends, np.arange(30), "right")[:, None] == np.arange(4)
        expected = (
            np.einsum("te,ti,to->eio", owners, x, x),
            np.einsum("te,eio,to->ti", owners, weights, x),
        )
        found = pulled(model.parameters, x, np.array(ends, np.int32))
        assert_same((found[0]["weights"], found[1]), expected, 1e-5)


def test_draws_outside_torch_are_never_fixed():
    model = gm.from_torch(Calling(lambda m, x: x * np.random.rand()))
    with pytest.raises(gm.TraceError, match="random numbers"):
        gm.compile(model)({}, np.ones(2))


def test_cond_compiles():
    def forward(m, x):
        if not torch.compiler.is_exporting():
            return m.linear(x) if x.sum() > 0 else x.cos()
        return torch.cond(x.sum() > 0, m.linear, torch.cos, (x,))

    assert_agrees(Calling(forward, linear=nn.Linear(3, 3)), abs(normal(4, 3)))


def test_a_layer_may_be_used_twice():
    layer = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3, bias=False)), nn.BatchNorm1d(3))
    assert_agrees(nn.Sequential(layer, nn.Tanh(), layer).eval(), normal(4, 3))


def test_a_missing_operation_is_named_with_its_module():
    inner = Calling(lambda m, x: torch.special.zeta(x, x))
    model = gm.from_torch(nn.Sequential(nn.ReLU(), nn.Sequential(inner)))
    for run in modes(model):
        with pytest.raises(NotImplementedError, match=r"aten.special_zeta.*'1.0' \(Calling\)"):
            run({}, normal(3))


def test_mistakes_are_named():
    model = gm.from_torch(module := nn.Linear(3, 2))
    for parameters, error, text in [
        (normal(3), TypeError, "dict of parameters first"),
        ({"weight": normal(2, 3)}, ValueError, "needs 'bias' too"),
        (model.parameters | {"b": 1}, ValueError, "no parameter 'b'"),
        (model.parameters | {"bias": normal(3)}, ValueError, r"'bias' needs shape \(2,\)"),
    ]:
        with pytest.raises(error, match=text):
            model(parameters, normal(3))
    with pytest.raises(RuntimeError):
        model(model.parameters, normal(4, 4))
    assert type(module.weight) is nn.Parameter
    table = gm.from_torch(nn.Embedding(3, 2))
    with pytest.raises(IndexError):
        table(table.parameters, np.array([-1]))
