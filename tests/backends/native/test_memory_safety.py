"""Kernels write their own elements, once, and the checked mode notices if they do not."""

import re

import ml_dtypes
import numpy as np
import pytest

import gradmesh as gm
from gradmesh.backends.native import codegen, target
from gradmesh.backends.native.llvm import jit, writer
from gradmesh.backends.native.schedule import divide_among_cores
from gradmesh.ir import INDEX, ArrayType, trace
from gradmesh.ir.verify import verify
from gradmesh.primitives.arrays import scalar


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")


@pytest.fixture(params=[2, 3, 8])
def cores(request, monkeypatch):
    monkeypatch.setattr(codegen, "core_count", lambda: request.param)


@pytest.fixture(params=list(target.NAMED))
def any_target(request, monkeypatch):
    monkeypatch.setenv("GRADMESH_TARGET", request.param)


@pytest.mark.filterwarnings("ignore:.*compiled 8 times")
def test_the_cores_count_each_element_once(cores, any_target):
    moments = gm.compile(lambda x: [gm.sum((x * 2 + 1) ** k) for k in range(1, 5)])
    for n in range(100_000, 100_040, 8):
        assert list(map(float, moments(np.ones(n)))) == [3.0**k * n for k in range(1, 5)]


@pytest.mark.parametrize("offset", [0, 1])
def test_the_cores_update_each_element_once(cores, any_target, offset):
    @gm.compile
    def update(x, *state):
        y = x * 2 + 1
        for factor, own in enumerate(state, 2):
            own += y * factor + offset

    state = [gm.zeros(250_000) + 0 for _ in range(3)]
    for _ in range(3):
        update(np.ones(250_000), *state)
    assert [np.unique(x).tolist() for x in state] == [[3 * (3 * k + offset)] for k in (2, 3, 4)]


def write_rows(x, y):
    y[:, : x.shape[1]] = gm.astype(x * x + x, y.dtype)


NARROWINGS = [(ml_dtypes.bfloat16,) * 2, ("f4", "f2"), ("i8", "i4"), ("i4", "i1"), ("i2", "u1")]


@pytest.mark.parametrize(("wide", "narrow"), NARROWINGS)
def test_a_short_last_vector_leaves_its_neighbours(any_target, wide, narrow):
    for length in (9, 17, 33, 35, 65):
        y = gm.full((3, 70), 5, dtype=narrow)
        gm.compile(write_rows)(np.ones((3, length), wide), y)
        assert y.tolist() == [[2] * length + [5] * (70 - length)] * 3


def test_a_narrowing_store_does_not_reach_another_cores_part(cores, any_target):
    x = np.random.default_rng(0).integers(1, 9, (35, 34, 33)).astype(ml_dtypes.bfloat16)
    found = gm.compile(lambda x: x * gm.roll(x, 1, axis=2) + x)(x)
    np.testing.assert_array_equal(found, x * np.roll(x, 1, axis=2) + x)


@pytest.mark.skipif(not target.current_target().is_x86, reason="reads x86 assembly")
def test_avx512_code_stores_one_narrowed_lane_at_its_own_width(monkeypatch):
    """This needs no such processor, since it reads the code."""
    avx512 = target.current_target()._replace(cpu="x86-64-v4", features="+avx512f")
    monkeypatch.setattr(writer, "current_target", lambda: avx512)
    function = writer.Function(writer.Module(), writer.POINTER, writer.POINTER)
    into, out_of = function.parameters
    x = out_of.load(writer.INT32, 16)
    into.store((x * x >> 9).cast("trunc", np.dtype("i2")), 1)
    function.finish("narrow")
    text = jit.machine_for(avx512).emit_assembly(jit.llvm.parse_assembly(str(function.module)))
    assert re.findall(r"(\w+)\t.*, \(%rdi\)", text) in (["movw"], ["vpextrw"])


def test_the_checked_mode_finds_parts_that_overlap(cores, monkeypatch):
    monkeypatch.setattr(divide_among_cores, "cuts", lambda n, _: [(0, n // 2 + 1), (n // 2, n)])
    with pytest.raises(AssertionError, match="overlap"):
        gm.compile(lambda x: gm.exp(x))(np.ones(100_000))


@pytest.mark.parametrize("use", [lambda y: y, lambda y: gm.sort(y)[0]], ids=["output", "scratch"])
def test_the_checked_mode_finds_a_store_that_is_too_wide(use, monkeypatch):
    store = writer.Register.store
    monkeypatch.setattr(writer.Register, "store", lambda self, x, count=None: store(self, x))
    with pytest.raises(AssertionError, match="outside a buffer"):
        gm.compile(lambda x: use(x * 2))(np.ones(37))


def test_the_verifier_finds_broken_programs():
    program, _ = trace(lambda x: [scalar.add(scalar.negative(x), x)], [ArrayType((3,), INDEX)])
    verify(program)
    program.equations[1].results[0].type = ArrayType((4,), INDEX)
    with pytest.raises(AssertionError, match="other types"):
        verify(program)
    del program.equations[0]
    with pytest.raises(AssertionError, match="undefined"):
        verify(program)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "complex128"])
def test_registers_refuse_arithmetic_on_what_they_only_store(dtype):
    (x,) = writer.Function(writer.Module(), np.dtype(dtype)).parameters
    for misuse in (lambda: x + x, lambda: x < x, lambda: -x, lambda: abs(x), lambda: x.equals(x)):
        with pytest.raises(TypeError, match="holds bits"):
            misuse()
    with pytest.raises(TypeError, match="no value"):
        bool(x)
