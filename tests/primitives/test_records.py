"""Tests generated from each primitive's record."""

import importlib
import pkgutil

import numpy as np
import pytest
from helpers import LEFT_TO_NUMPY, assert_same, layouts

import gradmesh as gm
from gradmesh import primitives
from gradmesh.api.operands import value_of
from gradmesh.backends.eager.by_device import ReferenceExecutable
from gradmesh.backends.lowered import Lowered
from gradmesh.ir import ArrayType, Constant, Primitive, bind, trace

for module in pkgutil.walk_packages(primitives.__path__, f"{primitives.__name__}."):
    importlib.import_module(module.name)


def records(cls=Primitive):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from records(subclass)


EXAMPLES = [
    example
    for record in sorted(set(records()), key=lambda record: record.__name__)
    if "examples" in vars(record)
    for example in record.examples(np.random.default_rng(0))
]
MESHES = [gm.Mesh({"a": 3}), gm.Mesh({"a": 2, "b": 3})]


def each(examples):
    return pytest.mark.parametrize(("op", "arrays"), examples, ids=[op.name for op, _ in examples])


def applying(op):
    return lambda *arrays: [gm.Array(value) for value in bind(op, *map(value_of, arrays))]


def expected(op, arrays):
    with np.errstate(all="ignore"):
        return [np.asarray(result) for result in op.evaluate(*arrays)]


def random_layouts(arrays, mesh, rng):
    options = [list(layouts(array.ndim, mesh)) for array in arrays]
    return [own[rng.integers(len(own))] for own in options]


@each(EXAMPLES)
def test_native_code_matches_numpy(op, arrays, run_by_numpy):
    assert_same(gm.compile(applying(op))(*arrays), expected(op, arrays))
    assert not run_by_numpy


def another(x):
    """A second operand that is as valid as the first."""
    return x * x.dtype.type(0.75) if x.dtype.kind in "fc" else np.flip(x) if x.ndim else x // 2


@each([(op, arrays) for op, arrays in EXAMPLES if arrays])
def test_vmap_matches_a_loop(op, arrays):
    for mapped in {range(len(arrays)), *(range(p, p + 1) for p in range(len(arrays)))}:
        second = [np.asarray(another(x)) if p in mapped else x for p, x in enumerate(arrays)]
        lanes = [arrays, second, arrays]
        given = [
            np.stack(x) if p in mapped else x[0] for p, x in enumerate(zip(*lanes, strict=True))
        ]
        axes = tuple(0 if p in mapped else None for p in range(len(arrays)))
        wanted = [np.stack(x) for x in zip(*(expected(op, own) for own in lanes), strict=True)]
        assert_same(gm.vmap(applying(op), axes)(*given), wanted)


@each(EXAMPLES)
def test_partitioned_matches_whole(op, arrays):
    rng = np.random.default_rng(1)
    program, _ = trace(lambda *x: bind(op, *x), [ArrayType(x.shape, x.dtype) for x in arrays])
    for mesh in MESHES * 4:
        chosen = random_layouts(arrays, mesh, rng)
        run = ReferenceExecutable(Lowered(program, chosen, op.name))
        results = run(list(map(Constant.of, arrays, chosen)))
        assert_same([result.whole() for result in results], expected(op, arrays))


@each(EXAMPLES)
def test_sharded_native_code_matches_numpy(op, arrays, run_by_numpy):
    rng = np.random.default_rng(2)
    for mesh in MESHES[: 1 if op.name.islower() or op.name == "Convert" else 2]:
        sharded = map(gm.relayout, arrays, random_layouts(arrays, mesh, rng))
        assert_same(gm.compile(applying(op))(*sharded), expected(op, arrays))
    assert run_by_numpy <= LEFT_TO_NUMPY


def varied(op, arrays):
    return [p for p in op.differentiable(len(arrays)) if arrays[p].dtype == np.float64]


DIFFERENTIABLE = [
    (op, arrays)
    for op, arrays in EXAMPLES
    if varied(op, arrays) and all(x.dtype == np.float64 for x in expected(op, arrays))
]


@each(DIFFERENTIABLE)
def test_derivatives_match_finite_differences(op, arrays):
    rng, positions, step = np.random.default_rng(3), varied(op, arrays), 1e-6

    def function(*chosen):
        replaced = dict(zip(positions, chosen, strict=True))
        return applying(op)(*(replaced.get(p, x) for p, x in enumerate(arrays)))

    primals = [arrays[p] for p in positions]
    directions = [rng.normal(size=x.shape) for x in primals]
    ahead, behind = (
        function(*(x + h * d for x, d in zip(primals, directions, strict=True)))
        for h in (step, -step)
    )
    differences = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    tangents = gm.jvp(function, primals, directions)[1]
    assert_same(tangents, differences, tolerance=1e-5)

    weights = [rng.normal(size=t.shape) for t in tangents]
    cotangents = gm.vjp(function, *primals)[1](weights)
    forward = sum(float(gm.sum(w * t)) for w, t in zip(weights, tangents, strict=True))
    backward = sum(float(gm.sum(c * d)) for c, d in zip(cotangents, directions, strict=True))
    assert backward == pytest.approx(forward, rel=1e-9, abs=1e-9)
