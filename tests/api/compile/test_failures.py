"""What a call that fails, or is interrupted, leaves behind."""

import inspect
import os
import signal
import threading
import traceback

import numpy as np
import pytest
from helpers import modes, split

import gradmesh as gm

TABLE = gm.arange(5.0)
PLACEMENTS = pytest.mark.parametrize("place", [lambda x: x + 0, lambda x: split(x, 3) + 0])


def after(x, i):
    """`i`, once `x` has been computed."""
    return i + gm.astype(gm.sum(x) * 0, gm.int64)


@PLACEMENTS
def test_a_failure_while_overwriting_spoils_all_that_the_call_writes(place):
    weights, bias = place(gm.zeros(100_000)), gm.zeros(10) + 0

    @gm.compile
    def step(i):
        weights[...] += 1
        bias[...] += 1
        return TABLE[after(weights, i)]

    step(0)
    layout = weights.layout
    with pytest.raises(IndexError):
        step(9)
    for read in (lambda: weights[0], lambda: np.asarray(bias), lambda: bias + 1, lambda: step(0)):
        with pytest.raises(gm.SpoiledArray, match="step was ended by IndexError"):
            read()
    with pytest.raises(gm.SpoiledArray):
        weights[:5] = 0
    weights[...], bias[:] = 3, np.arange(10)
    step(0)
    assert (float(weights[7]), float(bias[7]), weights.layout) == (4, 8, layout)


@PLACEMENTS
def test_a_failure_before_overwriting_changes_nothing(place):
    weights, bias = place(gm.ones(100_000)), gm.ones(10) + 0

    @gm.compile
    def step(i):
        weights[...] += TABLE[i] + weights[i]
        bias[...] += 1

    with pytest.raises(IndexError):
        step(9)
    assert (float(weights[0]), float(bias[0])) == (1, 1)


def test_a_failure_leaves_an_array_whose_memory_is_shared():
    weights = gm.zeros(100_000) + 0
    kept = weights.copy()

    def step(i):
        weights[...] += 1
        return TABLE[after(weights, i)]

    with pytest.raises(IndexError):
        gm.compile(step)(9)
    assert float(weights[0]) == float(kept[0]) == 0


def interrupted(call, *delays):
    timers = [threading.Timer(x, os.kill, (os.getpid(), signal.SIGINT)) for x in delays]
    try:
        with pytest.raises(KeyboardInterrupt):
            for timer in timers:
                timer.start()
            call()
    finally:
        for timer in timers:
            timer.cancel()


def pairs(y):
    return gm.sum(gm.exp(-((y[:, None] - y) ** 2)), axis=1)


def products(x):
    for _ in range(60):
        x = x @ x
    return x


# Each would run for half a minute at least.
ENDLESS = {
    "kernel": (pairs, np.linspace(0, 1, 3_000_000)),
    "one loop": (lambda x: gm.sum(gm.sin(gm.arange(10**13) * x)), np.array(1.0)),
    "products": (products, np.eye(3000)),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_ends_long_straight_line_work(name, devices, monkeypatch):
    from gradmesh.backends.native.runtime.workspace import Workspace

    function, x = ENDLESS[name]
    run = Workspace.run

    def stopped(workspace, arrays):
        interrupted(lambda: run(workspace, arrays), 0.2)
        # Had the work run to its end, Python would have raised the interrupt, and not the code.
        assert len(ended) == 1

    ended, errors = [], Workspace._errors
    monkeypatch.setattr(Workspace, "_errors", lambda self: ended.append(self) or errors(self))
    monkeypatch.setattr(Workspace, "run", stopped)
    gm.compile(function)(split(x, devices) if devices > 1 and x.ndim else x)


def stepping():
    weights, count = gm.zeros(100_000) + 0, gm.zeros(3) + 0

    @gm.compile
    def step(before, during):
        def spin(trips, x):
            return gm.while_loop(
                lambda s: s[0] < trips, lambda s: (s[0] + 1, gm.sin(s[1])), (0, x)
            )[1]

        weights[...] += 1 + spin(before, 0.0)
        count[...] += 1 + spin(during, gm.sum(weights) * 0)

    step(1, 1)
    return step, weights, count


def test_ctrl_c_before_overwriting_stops_at_once():
    step, weights, count = stepping()
    interrupted(lambda: step(10**15, 1), 0.1)
    assert float(weights[0]) == float(count[0]) == 1


def test_ctrl_c_while_overwriting_finishes_the_step(capsys):
    step, weights, count = stepping()
    interrupted(lambda: step(1, 5 * 10**7), 0.1)
    assert float(weights[0]) == float(count[0]) == 2
    assert "finishes first" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_stops_the_step():
    step, weights, count = stepping()
    interrupted(lambda: step(1, 10**15), 0.2, 0.6)
    for x in (weights, count):
        with pytest.raises(gm.SpoiledArray, match="KeyboardInterrupt"):
            x.tolist()


def test_ctrl_c_leaves_numpy_arrays_as_they_were_in_a_long_call():
    @gm.compile
    def diffuse(x, trips):
        while trips > 0:
            x[...] = np.sin(x)
            trips = trips - 1.0

    x = np.ones(100_000)
    diffuse(x, 1.0)
    interrupted(lambda: diffuse(x, 1e15), 0.1)
    np.testing.assert_allclose(x, np.sin(1))


def test_a_brief_call_finishes_its_numpy_arrays_after_two_ctrl_cs(monkeypatch):
    from gradmesh.backends.native.runtime.workspace import Workspace

    run, x, seen = Workspace.run, np.zeros(100_000), []

    def run_and_interrupt(workspace, arrays):
        run(workspace, arrays)
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        seen.append("the end")

    def step(x, count):
        x += 1
        count += 1

    count = np.zeros(3)
    monkeypatch.setattr(Workspace, "run", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        gm.compile(step)(x, count)
    assert (seen, x.min(), count.min()) == (["the end"], 1, 1)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_bad_index_names_its_line(backend):
    def look_up(x, i, j):
        first = x[i]
        return first + x[j]

    x = gm.relayout(np.arange(5.0), gm.Layout([], gm.Mesh({"d": 1}, backend=backend)))
    with pytest.raises(IndexError, match=r"index 9 .* length 5") as caught:
        gm.compile(look_up)(x, 1, 9)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.lineno) == (__file__, inspect.getsourcelines(look_up)[1] + 2)


def test_a_mask_is_never_dropped(tmp_path):
    x = np.ma.array([1.0, 2.0], mask=[True, False])
    uses = [
        *modes(gm.sum),
        gm.grad(gm.sum),
        lambda x: gm.save(tmp_path / "saved", {"x": x}),
        lambda x: gm.pack([x], gm.Layout([], gm.Mesh({"d": 1}))),
        lambda x: gm.callback(lambda: x, result=np.zeros(2)),
        lambda x: gm.data.Dataset.from_arrays(x),
        lambda x: gm.zeros(3)[x.astype(int)],
    ]
    for use in uses:
        with pytest.raises(TypeError, match="masked"):
            use(x)
