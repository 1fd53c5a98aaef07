"""Machine code agrees with each primitive's meaning on random shapes, targets and core counts.

`SHAPES=0:500` runs a longer campaign.
"""

import itertools
import os

import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import assert_same
from primitives.test_records import applying, expected, random_layouts

import gradmesh as gm
from gradmesh.backends.native import codegen, target
from gradmesh.backends.native.emit import tiles
from gradmesh.backends.native.llvm import jit
from gradmesh.backends.native.llvm.writer import Module
from gradmesh.backends.native.lower import pairs
from gradmesh.backends.native.math.floats import fma
from gradmesh.backends.native.routines import panels
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays.top_k import TopK
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.neural.attention import Attention, AttentionGradient
from gradmesh.primitives.neural.convolution import LEADING, Convolution
from gradmesh.primitives.neural.pooling import AddToTaps, LargestTap, MaxPool, ReadTaps
from gradmesh.primitives.neural.sliding import Slide, lengths_of

SEEDS = range(*map(int, os.environ.get("SHAPES", "0:4").split(":")))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_slides(rng):
    axes, slides = pick(rng, 1, 2, 2, 3), []
    for _ in range(axes):
        size = pick(rng, 1, 1, 2, 3, 3, [300, 8, 4][axes - 1])
        count = int(rng.integers(1, [1500, 40, 9][axes - 1] // pick(rng, 1, 4) + 1))
        slide = Slide(0, count, size, pick(rng, 1, 1, 2, 3), pick(rng, 1, 1, 2))
        before, after = (pick(rng, 0, 0, -1, 1, size // 2) for _ in range(2))
        slides.append(slide._replace(length=max(1, slide.reach - before - after), before=before))
    return tuple(slides)


def convolutions(rng, draw):
    slides = random_slides(rng)
    most = 5 if np.prod([s.size * s.count for s in slides]) > 8000 else 300
    lengths = [pick(rng, 1, 2, 5), pick(rng, 1, 1, 3), pick(rng, 1, 3, most), pick(rng, 1, 7, 20)]
    for makes in LEADING:
        op = Convolution(slides, makes)
        sides = op.sides[:2]
        yield op, [draw(*(lengths[a] for a in LEADING[x]), *lengths_of(slides, x)) for x in sides]


def pools(rng, draw):
    slides = random_slides(rng)
    x = draw(2, 3, *lengths_of(slides, "image"))
    x[x > 0.7] = np.nan
    (taps,) = LargestTap(slides).evaluate(x)
    yield from ((op(slides), [x]) for op in (MaxPool, LargestTap))
    yield ReadTaps(slides), [x, taps]
    yield AddToTaps(slides), [draw(*taps.shape), taps]


def attentions(rng, draw):
    batch, group = pick(rng, (), (3,), (2, 5)), pick(rng, 1, 3)
    queries, keys = (int(rng.integers(1, pick(rng, 10, 200))) for _ in range(2))
    depth, width = (pick(rng, 1, 5, 16, 40) for _ in range(2))
    q, k, v = draw(*batch, group, queries, depth), *(draw(*batch, keys, n) for n in (depth, width))
    mask = draw(*(pick(rng, 1, n, n) for n in (*batch, group, queries, keys)))
    is_seen = (mask > -0.2) & (np.arange(mask.shape[-1]) >= pick(rng, 0, 100))
    masks = pick(rng, [], [is_seen], [np.where(is_seen, mask, -np.inf)])
    fields = 2.0, pick(rng, None, 0, 7, -3)
    result, logsumexp = expected(Attention(*fields), [q, k, v, *masks])
    yield Attention(*fields), [q, k, v, *masks]
    others = draw(*result.shape), logsumexp, draw(*logsumexp.shape)
    yield AttentionGradient(*fields), [q, k, v, *others, *masks]


def products(rng, draw):
    """Some are wide enough to fetch ahead, and some have long sums."""
    lengths = [int(rng.integers(2, pick(rng, *own))) for own in ((14, 300), (40, 1300), (40, 900))]
    for left, right in itertools.product([(0, 1), (1, 0)], [(1, 2), (2, 1)]):
        yield Dot(left, right, (0, 2)), [draw(*(lengths[a] for a in x)) for x in (left, right)]


def selections(rng, draw):
    x = draw(3, int(rng.integers(1, 400))).round(pick(rng, 1, 6))
    x[x > 0.5] = np.nan
    yield (
        TopK(int(rng.integers(x.shape[1] + 1)), pick(rng, True, False)),
        [pick(rng, x, np.sort(x))],
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cases", [convolutions, pools, attentions, products, selections])
def test_native_code(cases, seed, monkeypatch, run_by_numpy):
    rng = np.random.default_rng(seed)
    dtype, cores = pick(rng, np.float32, np.float32, np.float64), pick(rng, 1, 2, 3, 8)
    monkeypatch.setenv("GRADMESH_TARGET", pick(rng, *target.NAMED))
    for module in (codegen, panels):
        monkeypatch.setattr(module, "core_count", lambda: cores)
    for op, arrays in cases(rng, lambda *shape: (rng.normal(size=shape) / 4).astype(dtype)):
        if op.reads_halves and dtype == np.float32:
            half = pick(rng, dtype, *HALVES)
            arrays[:3] = [x.astype(pick(rng, half, half, dtype)) for x in arrays[:3]]
        given = arrays
        if rng.random() < 0.3:
            given = list(map(gm.relayout, arrays, random_layouts(arrays, gm.Mesh({"a": 2}), rng)))
        tolerance = 2e-4 if dtype == np.float32 else None
        assert_same(gm.compile(applying(op))(*given), expected(op, arrays), tolerance)
    assert not run_by_numpy


def add_pairs_by_halves(x, y, total):
    for half in (lambda word: word << 16, lambda word: word & 0xFFFF0000):
        total = fma(*(half(own).cast("bitcast", total.dtype) for own in (x, y)), total)
    return total


@pytest.mark.parametrize("seed", SEEDS)
def test_products_of_bfloat16_pairs(seed, monkeypatch, tmp_path):
    """A processor without the instruction runs all the rest."""
    monkeypatch.setenv("GRADMESH_CACHE_DIR", str(tmp_path))
    if not target.current_target().pair_product:
        monkeypatch.setattr(target.Target, "pair_product", "emulated")
        monkeypatch.setattr(tiles, "_add_pairs", add_pairs_by_halves)
    rng, used, words = np.random.default_rng(seed), [], pairs._words
    monkeypatch.setattr(pairs, "_words", lambda *own: used.append(own) or words(*own))
    depth = 2 * int(rng.integers(2, pick(rng, 40, 1300))) + seed % 2
    lengths = [int(rng.integers(64, 100)), depth, int(rng.integers(64, 400)), pick(rng, 1, 3)]
    for left, right in itertools.product([(3, 0, 1), (3, 1, 0)], [(3, 1, 2), (3, 2, 1)]):
        op, shapes = Dot(left, right, (3, 0, 2)), ([lengths[a] for a in x] for x in (left, right))
        arrays = [rng.integers(-9, 9, shape).astype(gm.bfloat16) for shape in shapes]
        assert_same(gm.compile(applying(op))(*arrays), expected(op, arrays), 0)
    assert len(used) == 8


@pytest.mark.skipif(not target.current_target().is_x86, reason="LLVM has only this family loaded")
def test_zen_4_multiplies_pairs_in_one_instruction(monkeypatch):
    zen = target.current_target()._replace(cpu="znver4", features="+avx512bf16", vector_bytes=64)
    monkeypatch.setattr(tiles, "current_target", lambda: zen)
    name = tiles.multiply_tile(module := Module(), target.PAIR, 6, 64, False)
    text = str(module).replace("define internal", "define")
    assembly = jit.machine_for(zen).emit_assembly(llvm.parse_assembly(text))
    assert name in assembly and assembly.count("vdpbf16ps") == 6 * 4
