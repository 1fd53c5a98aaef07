"""Update rules, their state, clipping and schedules."""

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm
from gradmesh import optimizers


def test_adamw_follows_its_formula_and_resumes_from_a_checkpoint(tmp_path):
    start = np.arange(1.0, 8.0)
    optimizer = optimizers.adamw(optimizers.linear(0.1, 10), weight_decay={"*.w": 0.5})
    step = gm.compile(lambda x, state: optimizer.update(x, gm.tree.map(gm.sin, x), state))
    x = {"layer": {"w": split(start, 3), "b": split(start, 3)}}
    state = optimizer.init(x)
    wanted, decay, mean, square = np.stack([start, start]), np.array([[0], [0.5]]), 0, 0
    for n in (1, 2, 3):
        step(x, state)
        gm.save(tmp_path / "run", (x, state))
        x, state = gm.load(tmp_path / "run", like=(x, state))
        rate, slope = 0.1 * (1 - (n - 1) / 10), np.sin(wanted)
        mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
        direction = mean / (1 - 0.9**n) / (np.sqrt(square / (1 - 0.999**n)) + 1e-8)
        wanted = wanted - rate * (direction + decay * wanted)
    assert_same(x, list(wanted))
    assert state["step"] == 3 and state["mean"]["layer"]["w"].layout == split(start, 3).layout


def test_small_updates_of_narrow_parameters_add_up():
    optimizer, x = optimizers.sgd(1e-3), gm.ones(3, gm.bfloat16)
    state = optimizer.init(x)
    step = gm.compile(lambda x, state: optimizer.update(x, gm.ones_like(x), state))
    for _ in range(250):
        step(x, state)
    assert_same(x, np.full(3, 0.75, gm.bfloat16))


def test_numpy_parameters_are_written_and_missing_gradients_skipped():
    optimizer, x = optimizers.sgd(0.5, momentum=0.5), [np.ones(2), np.ones(2)]
    state = optimizer.init(x)
    for _ in range(2):
        optimizer.update(x, [np.ones(2), None], state)
    assert_same(x, [np.full(2, -0.25), np.ones(2)])


def test_clipping_scales_all_leaves_alike():
    gradients = {"a": split(np.array([3.0, 0, 0]), 3), "b": np.array([4.0])}
    assert optimizers.global_norm(gradients) == 5
    assert_same(optimizers.clip_by_global_norm(gradients, 10), gradients)
    clipped = optimizers.clip_by_global_norm(gradients, 1)
    assert_same(clipped, [np.array([0.6, 0, 0]), np.array([0.8])], 1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optimizers.linear(1, 4, warmup=2, end=0.5), [0, 0.5, 1, 0.75, 0.5, 0.5]),
        (optimizers.cosine(2, 3), [2, 1.5, 0.5, 0, 0, 0]),
        (optimizers.exponential(1, 0.5, every=2, warmup=1), [0, 1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_schedules(schedule, rates):
    assert_same(schedule(np.arange(6)), np.array(rates, float))


def test_mistakes_name_the_parameter():
    optimizer, x = optimizers.adamw(), {"w": gm.ones(3)}
    with pytest.raises(TypeError, match="'count' is int64"):
        optimizer.init({"count": gm.arange(3)})
    with pytest.raises(ValueError, match="'w' has shape"):
        optimizer.update(x, {"w": gm.ones(1)}, optimizer.init(x))
    with pytest.raises(ValueError, match="gradients must match"):
        optimizer.update(x, {"v": gm.ones(3)}, optimizer.init(x))


def test_a_schedule_is_plain_python_and_reads_current_values():
    settings = {"peak": 1.0}

    def rate(step):
        step += 1
        return settings["peak"] if step < 2 else settings["peak"] / step

    for compiled in (gm.compile, lambda function: function):
        settings["peak"], optimizer, x = 1.0, optimizers.sgd(rate), gm.zeros(())
        step, state = compiled(optimizer.update), {"step": gm.zeros((), gm.int64)}
        for peak in (1.0, 1.0, 30.0):
            settings["peak"] = peak
            step(x, -1.0, state)
        assert x == 1 + 1 / 2 + 30 / 3 and state["step"] == 3
