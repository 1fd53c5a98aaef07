"""Each expression of operations.txt gives PyTorch's values and gradients."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm

torch = pytest.importorskip("torch")

from torch.utils._pytree import tree_leaves  # noqa: E402

from gradmesh.interop.conversion import to_array, to_tensor  # noqa: E402
from gradmesh.interop.interpreter import Interpreter  # noqa: E402

aten, F = torch.ops.aten, torch.nn.functional
TEXT = Path(__file__).with_name("operations.txt").read_text("utf-8")
CHAPTERS = {
    name: body.strip().splitlines()
    for name, body in re.findall(r"## (\w+)\n([^\0]*?)(?=\n\n|\Z)", TEXT)
}
LINES = {f"{name}-{n}": line for name, own in CHAPTERS.items() for n, line in enumerate(own)}
RANDOM = {aten.rand.default, aten.randn.default, aten.randperm.default}


class Expression(torch.nn.Module):
    def __init__(self, line):
        super().__init__()
        self.line = line
        rng = np.random.default_rng(0)
        shapes = {"x": (3, 4), "y": (3, 4), "v": (4,), "s": (), "pool": (512,)}
        floats = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        floats |= {"im": rng.normal(size=(2, 4, 6, 7)), "vol": rng.normal(size=(1, 2, 4, 5, 6))}
        floats |= {"p": rng.uniform(0.5, 2, (3, 4)), "u": rng.uniform(0.1, 0.9, (3, 4))}
        for name, x in floats.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(x)))
        others = {"i": rng.integers(-3, 4, (3, 4)), "j": rng.choice([-2, -1, 1, 3], (3, 4))}
        others |= {"k": rng.integers(0, 3, (3, 4)), "m": rng.random((3, 4)) < 0.5}
        for name, x in others.items():
            self.register_buffer(name, torch.tensor(x))

    def forward(self):
        names = {"torch": torch, "aten": aten, "F": F, "attend": F.scaled_dot_product_attention}
        names |= {"r": lambda *shape: self.pool[: np.prod(shape)].view(shape)}
        names |= {"put": torch.Tensor.__setitem__, **self._parameters, **self._buffers}
        with torch.set_grad_enabled("# values" not in self.line):
            return [x for x in tree_leaves(eval(self.line, names)) if x is not None]


def weighted(results, convert):
    """A number that depends differently on every float of the results."""
    floats = [x for x in results if "float" in str(x.dtype)]
    weights = [np.cos(np.arange(np.prod(x.shape, dtype=int))).reshape(x.shape) for x in floats]
    return sum((x * convert(w)).sum() for x, w in zip(floats, weights, strict=True))


def expected_of(module):
    results = module()
    total = weighted(results, torch.tensor)
    if getattr(total, "requires_grad", False):
        total.backward()
    gradients = {
        name: to_array(torch.zeros_like(x) if x.grad is None else x.grad)
        for name, x in module.named_parameters()
    }
    return [to_array(x) for x in results], gradients


def with_gradients(model):
    def total(parameters):
        results = model(parameters)
        return weighted(results, gm.asarray) + 0 * parameters["s"], results

    def both(parameters):
        gradients, results = gm.grad(total, has_aux=True)(parameters)
        return results, gradients

    return both


def tolerance(line):
    """Gradients that pass through narrow floats are as coarse as those."""
    return (
        5e-2
        if "float16" in line
        else 1e-5
        if re.search(r"float(32|\()|linspace|hardsig", line)
        else 1e-9
    )


@pytest.mark.parametrize("line", LINES.values(), ids=LINES)
def test_values_and_gradients(line):
    module = Expression(line)
    model = gm.from_torch(module)
    assert_same(with_gradients(model)(model.parameters), expected_of(module), tolerance(line))


@pytest.mark.parametrize("name", ["writes-0", "writes-2", "indexing-2", "layers-5", "reductions-4"])
def test_compiled_and_sharded(name):
    module = Expression(LINES[name])
    model = gm.from_torch(module)
    parameters = {name: split(x, 2) if x.ndim else x for name, x in model.parameters.items()}
    assert_same(gm.compile(with_gradients(model))(parameters), expected_of(module), 1e-9)


def test_the_expressions_reach_every_core_operation(monkeypatch):
    reached, dispatch = set(RANDOM), Interpreter.__torch_dispatch__

    def recording(self, op, *rest, **options):
        reached.add(op)
        return dispatch(self, op, *rest, **options)

    monkeypatch.setattr(Interpreter, "__torch_dispatch__", recording)
    for line in LINES.values():
        model = gm.from_torch(Expression(line))
        model(model.parameters)
    core = set()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            family, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, family), overload or "default")
            core |= {op} if torch.Tag.core in op.tags else set()
    assert len(core) > 180
    assert sorted(map(str, core - reached)) == []


def test_random_draws_have_their_distributions():
    line = """(torch.rand(4000), torch.randn(4000), torch.randperm(50),
        torch.randint(2, 5, (4000,)),
        F.dropout(torch.ones(4000), 0.25), *aten.native_dropout(torch.ones(4000), 0.25, True),
        torch.empty(4000).bernoulli_(0.25), torch.tensor([1.0, 3.0]).multinomial(4000, True))"""
    model = gm.from_torch(Expression(line))
    uniform, normal, order, *others = (to_tensor(x).double() for x in model(model.parameters))
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    means = [x.mean() for x in (uniform, normal, normal**2, *others)]
    np.testing.assert_allclose(means, [0.5, 0, 1, 3, 1, 1, 0.75, 0.25, 0.75], atol=0.06)
    assert torch.equal(others[2] != 0, others[3] != 0)
