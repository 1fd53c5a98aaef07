"""Corners in which eager code, compiled code and NumPy must agree."""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import modes, split

import gradmesh as gm
from gradmesh.api.operands import value_of
from gradmesh.backends.eager.execute import FUSED_SIZE
from gradmesh.backends.native.llvm import jit
from gradmesh.ir import Primitive
from gradmesh.primitives.arrays import scalar


@pytest.mark.parametrize("backend", ["native", "xla"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_powers_of_infinities_and_zeros(dtype, backend):
    host = np.array([-np.inf, -0.0, 0, 4, np.inf, -1], dtype)
    x = gm.relayout(host, gm.Layout([], gm.Mesh({"d": 1}, backend=backend)))
    for y in (0.5, -0.5, 1.5, -1.5, -1.0, 3.0, np.full(6, 0.5, dtype)):
        with np.errstate(all="ignore"):
            wanted = host**y
        for found in (x**y, gm.compile(lambda x: x**y)(x), gm.compile(gm.pow)(x, y)):
            np.testing.assert_allclose(found, wanted, rtol=1e-6)
            assert (np.signbit(np.asarray(found)) == np.signbit(wanted))[wanted == wanted].all()


@pytest.mark.parametrize("key", [0, (0,), np.int64(0), gm.asarray(0)])
def test_one_element_takes_only_a_scalar(key):
    def write(x):
        x[key] = gm.asarray([5.0])

    for f in modes(write):
        x = gm.zeros(3) + 0
        for _ in range(2):
            with pytest.raises(ValueError, match="with a sequence"):
                f(x)
            shared = x.copy()
    x[0, ...] = gm.asarray([5.0])
    assert (x.tolist(), shared.tolist()) == ([5, 0, 0], [0, 0, 0])


@pytest.mark.parametrize("wrap", [gm.checkpoint, gm.custom_jvp, gm.custom_vjp])
def test_a_wrapped_function_has_its_own_arrays(wrap):
    def doubled(y):
        y *= 2
        return y

    def f(x):
        y = wrap(lambda: x)()
        y[0] = 5
        return wrap(doubled)(x)

    for run in modes(f):
        x = gm.ones(2) + 0
        assert (run(x).tolist(), x.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("devices", [1, 2])
def test_large_eager_functions_do_not_compile_for_each_number(devices, monkeypatch):
    host = np.arange(FUSED_SIZE, dtype=np.float32)
    x = split(host, devices) if devices > 1 else gm.asarray(host)
    calls = [
        lambda xp, x, i: xp.take(x, i),
        lambda xp, x, i: xp.take(x, np.arange(i)),
        lambda xp, x, i: xp.roll(x, i),
        lambda xp, x, i: xp.clip(x, i, 2 * i),
        lambda xp, x, i: xp.tril(x.reshape(2048, -1), i),
        lambda xp, x, i: xp.arange(i, i + len(x)),
        lambda xp, x, i: xp.eye(2048, k=i),
    ]
    for call in calls:
        call(gm, x, 2)
    monkeypatch.delattr(jit, "load")
    for call in calls:
        np.testing.assert_array_equal(call(gm, x, 7), call(np, host, 7))


def test_a_primitive_from_outside_is_not_cached_on_disk():
    for factor in (2, 3):

        @dataclass(frozen=True)
        class Scale(Primitive):
            def infer(self, x):
                return [x]

            def localize(self, site, x):
                return [scalar.multiply(x, factor)]

        assert float(gm.compile(lambda x: gm.Array(Scale()(value_of(x))))(1.0)) == factor
