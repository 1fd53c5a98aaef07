"""Compiled calls in the background, from threads, across fork, under Ctrl-C and with timers."""

import inspect
import json
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm


def test_asynchronous_calls_return_at_once_up_to_their_limit():
    gate, seen = threading.Event(), []

    @gm.compile
    def held(x):
        gm.callback(lambda x: seen.append(gate.wait(20) and x[0]), x)
        return x + 1

    x = split(np.zeros(4), 2)
    with gm.asynchronous(limit=2):
        x = held(held(x))
        assert (seen, x.shape) == ([], (4,))
        threading.Timer(0.05, gate.set).start()
        x = held(x)
        assert seen[0] == 0
        gm.wait()
        assert seen == [0, 1, 2]
        assert_same(held(x) * 2, np.full(4, 8.0))


@pytest.mark.parametrize("size", [3, 50_000])
def test_asynchronous_calls_keep_program_order(size):
    state, host = split(np.zeros(size), 2), np.zeros(size)

    @gm.compile
    def advance(x):
        state[...] = 2 * state + x
        return gm.max(state)

    with gm.asynchronous():
        found = []
        for step in range(12):
            host[:] = step
            found.append((advance(host), state.copy()))
    for step, (largest, copy) in enumerate(found):
        assert float(largest) == float(copy[-1]) == 2 ** (step + 1) - step - 2


def test_an_asynchronous_error_is_raised_at_a_read_at_wait_or_at_the_end():
    x = split(np.arange(4.0), 2)

    @gm.compile
    def take(x, i):
        x += 1
        return x[i]

    with gm.asynchronous():
        bad = gm.compile(gm.negative)(take(x, 9))
        with pytest.raises(IndexError):
            float(bad)
        gm.wait()
        take(x, 9)
        with pytest.raises(IndexError):
            gm.wait()
        assert float(take(x, 0)) == 1
    with pytest.raises(IndexError), gm.asynchronous():
        for index in [9, *[0] * 1500]:
            take(x, index)
    assert_same(x, np.arange(4.0) + 1)


def test_calls_from_several_threads():
    @gm.compile
    def shrunk(x, n):
        def loss(x):
            def step(state):
                return state[0] + 1, state[1] / 2 + gm.mean(state[1])

            return gm.sum(gm.while_loop(lambda s: s[0] < n, step, (0, x))[1])

        return gm.grad(loss)(x)[n]

    def work(number):
        x = split(np.ones(20), 2 + number % 2)
        for n in range(100):
            if n % 25 < 20:
                assert float(shrunk(x, n % 25)) == pytest.approx(1.5 ** (n % 25))
            else:
                with pytest.raises(IndexError):
                    shrunk(x, n % 25)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_needs_a_mesh_of_its_own():
    total, x = gm.compile(gm.sum), split(np.arange(4.0), 2)
    total(x), x + 1

    def child():
        for use in (total, gm.sum, lambda x: x + 1):
            with pytest.raises(gm.Error, match="fork"):
                use(x)
        own = split(np.arange(4.0), 2)
        assert float(total(own)) == float(total(np.arange(4.0))) == 6

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert (process.exitcode, float(total(x))) == (0, 6)


@pytest.mark.parametrize("scope", [nullcontext, gm.asynchronous])
@pytest.mark.parametrize(("devices", "size"), [(0, 1), (0, 1 << 20), (3, 5)])
def test_ctrl_c_stops_an_endless_loop(devices, size, scope):
    @gm.compile
    def spin(x, floor):
        return gm.while_loop(lambda x: gm.max(x) > floor, lambda x: x / 2, x)

    x = split(np.ones(size), devices) if devices else gm.ones(size)
    spin(x, 0.3)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), scope():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            spin(x, -1.0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same(spin(x, 0.3), np.full(size, 0.25))


def test_a_profile_counts_each_line(tmp_path):
    def step(h, w):
        h = h @ w
        return h / gm.sum(h), None

    w, first = np.ones((7, 8, 8)), inspect.getsourcelines(step)[1]
    profile = gm.compile(lambda h: gm.scan(step, h, w)[0]).profile(split(np.ones((6, 8)), 2))
    runs = {(row.kind, row.source): row.runs for row in profile.rows}
    assert runs["product", f"{__file__}:{first + 1}"] == 7
    assert runs["collective", f"{__file__}:{first + 2}"] == 7
    assert all(row.seconds > 0 for row in profile.rows)
    assert f"test_running.py:{first + 1}" in str(profile)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = len({event["tid"] for event in events})
    assert len(events) == threads * sum(runs.values())
    assert sum(event["dur"] for event in events) == pytest.approx(
        1e6 * threads * sum(row.seconds for row in profile.rows)
    )
