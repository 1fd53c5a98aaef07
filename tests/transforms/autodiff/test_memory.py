"""Gradients of long loops in bounded memory."""

import gc
import math
import os
import subprocess
import sys
import tempfile
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import TESTS, assert_same, modes, split

import gradmesh as gm
from gradmesh.api.operands import value_of
from gradmesh.api.scope import known
from gradmesh.backends.native.runtime import tape_chunks
from gradmesh.ir import Factors, Primitive
from gradmesh.runtime import memory

runs = []


@dataclass(frozen=True)
class Counted(Primitive):
    """The identity. Unlike a callback, it runs again when its step is recomputed."""

    def infer(self, x):
        return [x]

    def evaluate(self, x):
        runs.append(1)
        return [x]

    def factors(self, x):
        return Factors([range(x.ndim)], [range(x.ndim)])

    def jvp(self, operands, results, tangents):
        return tangents


def step(h, w):
    return gm.Array(Counted()(value_of(h + w * gm.sin(h))))


def by_scan(w, steps, slots):
    return gm.scan(lambda h, _: (step(h, w), None), w + 1, length=steps, checkpoints=slots)[0]


def by_while(w, steps, slots):
    return gm.while_loop(
        lambda s: s[0] < steps, lambda s: (s[0] + 1, step(s[1], w)), (0, w + 1), checkpoints=slots
    )[1]


def optimum(steps, slots):
    """Griewank and Walther, Algorithm 799, proposition 1."""
    repeats = next(r for r in range(steps + 1) if math.comb(slots + r, slots) >= steps)
    return repeats * steps - math.comb(slots + repeats, slots + 1)


def forward_steps(both, steps, slots):
    """The last step runs only to be reversed, so it does not count."""
    runs.clear()
    h, slope = 1.001, 1
    for _ in range(steps):
        h, slope = h + 1e-3 * math.sin(h), slope * (1 + 1e-3 * math.cos(h)) + math.sin(h)
    assert_same(both(1e-3, steps, slots), (h, slope), 1e-9)
    return len(runs) - 1


@pytest.mark.parametrize(("steps", "slots"), [(1000, 10), (1, 3), (5, 9), (30, 1), (200, 3)])
def test_a_known_length_takes_the_fewest_steps(steps, slots):
    both = gm.compile(gm.value_and_grad(by_scan), static=("steps", "slots"))
    assert optimum(1000, 10) == 3636
    assert forward_steps(both, steps, slots) == optimum(steps, slots)


@pytest.mark.parametrize("slots", [1, 2, 3, 10, 50])
def test_an_unknown_length_takes_few_more(slots):
    both = gm.compile(gm.value_and_grad(by_while), static="slots")
    for steps in [1, 2, 3, 4, 7, 11, 12, 30, 66, 67, 100, *[286, 1000, 1400] * (slots > 2)]:
        # That a loop has ended is known only once its last step has replaced the state.
        most = 1.3 * optimum(steps, slots) + steps * (steps < 7 and slots < 4)
        assert forward_steps(both, steps, slots) <= most, steps


def test_checkpoint_runs_a_function_again_but_not_its_callbacks():
    seen = []

    def block(x):
        gm.callback(seen.append, x)
        return gm.sin(step(x, x))

    for both in modes(gm.value_and_grad(gm.checkpoint(block))):
        runs.clear(), seen.clear()
        inner = 1 + math.sin(1)
        assert_same(both(1.0), (math.sin(inner), math.cos(inner) * (inner + math.cos(1))))
        assert (len(runs), len(seen)) == (2, 1)


def long_loop(x, steps, **options):
    def step(state):
        return state[0] + 1, state[1] * (1 - 1e-5 * state[1])

    return gm.sum(gm.while_loop(lambda s: s[0] < steps, step, (0, x), **options)[1])


PEAK = """
import runpy, gradmesh as gm
long_loop = runpy.run_path({file!r})["long_loop"]
slope = gm.grad(lambda x: long_loop(x, 800, {option}))
print(float({mode}(slope)(gm.ones(1 << 17))[0]))
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.parametrize(
    ("option", "mode"), [("checkpoints=50", ""), ("swap_memory=True", "gm.compile")]
)
def test_800_megabytes_of_steps_fit_in_300(option, mode):
    script = PEAK.format(file=__file__, option=option, mode=mode)
    output = subprocess.check_output([sys.executable, "-c", script], cwd=TESTS)
    slope, kilobytes = map(float, output.split())
    assert slope == pytest.approx(1 / 1.008**2, rel=1e-6)
    assert kilobytes < 300_000


@pytest.fixture
def spilled(tmp_path, monkeypatch):
    """Tapes go to a folder after their first chunk. Gives what the process holds there."""
    monkeypatch.setattr(tape_chunks, "RESIDENT_BYTES", tape_chunks.CHUNK_BYTES)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def held():
        with open("/proc/self/maps") as maps:
            names = [*maps, *(os.path.realpath(fd.path) for fd in os.scandir("/proc/self/fd"))]
        return [name for name in names if str(tmp_path) in name] + os.listdir(tmp_path)

    return held


@pytest.mark.parametrize("devices", [1, 3])
def test_spilled_files_go_however_the_call_ends(spilled, devices):
    during = []

    def loss(x, index, swap_memory):
        total = long_loop(x, 300, swap_memory=swap_memory)
        gm.callback(lambda _: during.append(bool(spilled())), total)
        return total * x[index]

    def second(x, index, swap_memory):
        return gm.grad(lambda x: gm.sum(gm.grad(loss)(x, index, swap_memory) ** 2))(x)

    x, compiled = split(np.linspace(1, 2, 10_001), devices), gm.compile(second)
    assert_same(compiled(x, 5, True), compiled(x, 5, False))
    assert (during, spilled()) == ([True, False], [])
    with pytest.raises(IndexError) as caught:
        compiled(x, 10**6, True)
    assert not spilled(), caught


def test_a_folder_that_cannot_take_the_steps_is_named(spilled, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(MemoryError, match=r"test_memory.py:\d+ cannot spill.*absent.*checkpoints="):
        gm.compile(gm.grad(lambda x: long_loop(x, 300, swap_memory=True)))(gm.ones(10_000))


@pytest.mark.parametrize(
    ("devices", "size", "mode"), [(1, 1, 1), (1, 1 << 20, 1), (3, 10_000, 1), (3, 50_000, 0)]
)
def test_a_tape_that_would_outgrow_the_memory_raises(monkeypatch, devices, size, mode):
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")

    x = split(np.ones(size), devices)
    slope = modes(gm.grad(long_loop))[mode]
    expected, most = slope(x, 2), resident() + tape_chunks.RESERVE_BYTES + (1 << 25)
    monkeypatch.setattr(memory, "available_bytes", lambda: most - resident())
    with pytest.raises(MemoryError, match=r"loop at .*test_memory.py:\d+.*checkpoints="):
        slope(x, 10**9 // size)
    assert_same(slope(x, 2), expected)


def test_a_loop_that_only_python_can_run_says_that_it_has_no_checkpoints():
    def grown(x):
        return gm.while_loop(lambda y: y.item() <= 10, lambda y: y * x, 1.0, checkpoints=2)

    with pytest.warns(RuntimeWarning, match=r"keeps every step.*item\(\)") as caught:
        assert float(gm.grad(grown)(2.0)) == 32
    assert caught[0].filename == __file__


def test_an_eager_derivative_frees_its_values_without_a_collection():
    held = []

    def loss(x):
        y = gm.sin(x)
        held.append(weakref.ref(known(value_of(y)).whole()))
        return gm.sum(gm.checkpoint(gm.sin)(y) * y)

    x = gm.ones(5)
    gc.disable()
    try:
        gm.grad(loss)(x), gm.jvp(gm.grad(loss), (x,), (x,)), gm.jacobian(loss)(x)
        _, pull = gm.vjp(loss, x)
        assert [ref() is None for ref in held] == [True, True, True, False]
        del pull
        assert held[-1]() is None
    finally:
        gc.enable()


def test_an_eager_loop_with_checkpoints_is_compiled_once():
    def slope(x, scale):
        def loss(x):
            return gm.scan(lambda h, _: (h * x * scale, None), 1.0, length=3, checkpoints=2)[0]

        return float(gm.grad(loss)(x))

    assert slope(1.0, 1) == 3
    misses = gm.stats()["miss"]
    assert (slope(2.0, 1), gm.stats()["miss"]) == (12, misses)
    assert slope(2.0, 2) == 96
