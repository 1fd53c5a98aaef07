"""Scratch memory and tapes belong to the mesh."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS

import gradmesh as gm

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:.*compiled 8 times"),
]


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20


def sums(x):
    return gm.cumulative_sum(gm.cumulative_sum(x[:, None] * x, axis=0), axis=1).sum()


def sines(x, trips=4000, swap_memory=False):
    def step(state):
        return state[0] + 1, gm.sin(state[1])

    return gm.sum(gm.while_loop(lambda s: s[0] < trips, step, (0, x), swap_memory=swap_memory)[1])


@pytest.mark.parametrize("function", [sums, gm.grad(sines)], ids=["arena", "tape"])
def test_ten_signatures_keep_the_memory_of_one(function):
    compiled = gm.compile(function)
    first = np.asarray(compiled(np.ones(2500)))
    before = resident_megabytes()
    for length in range(2501, 2511):
        compiled(np.ones(length))
    assert resident_megabytes() - before < 80
    np.testing.assert_array_equal(compiled(np.ones(2500)), first)


def test_programs_take_turns_on_the_same_tapes():
    gradient = gm.compile(gm.grad(sines))
    calls = [(np.linspace(0, 1, n), trips) for n, trips in ((7, 9000), (5_000_000, 3), (900, 9000))]
    wanted = [np.asarray(gm.compile(gm.grad(sines))(*call)) for call in calls]
    for number in (0, 1, 2, 0, 2, 1, 1, 0):
        np.testing.assert_array_equal(gradient(*calls[number]), wanted[number])


def spill_under_a_limit():
    import resource

    gradient, x = gm.compile(gm.grad(sines)), np.ones(100_000)
    wanted = np.asarray(gm.grad(lambda x: sines(x, 500))(x[:1]))
    gradient(x, 2, True)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), -1))
    np.testing.assert_allclose(gradient(x, 500, True)[:1], wanted)
    with pytest.raises(MemoryError, match="swap_memory=True"):
        gradient(x, 500, False)


def test_a_spilled_tape_may_be_larger_than_the_address_space():
    call = TESTS / "call.py"
    subprocess.run([sys.executable, call, __file__, "spill_under_a_limit"], check=True)
