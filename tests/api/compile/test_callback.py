import threading

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm

X = np.arange(14.0).reshape(7, 2)


@pytest.mark.parametrize("devices", [1, 3])
def test_calls_come_in_program_order_with_whole_values(devices):
    seen = []

    def note(label, tree):
        seen.append((label, tree["x"], threading.get_ident()))

    def f(x):
        gm.callback(note, "before", {"x": x})

        def body(x, _):
            gm.callback(note, "inside", {"x": x * 2})
            return x + gm.sum(x), None

        x, _ = gm.scan(body, x, length=2)
        gm.callback(note, "after", {"x": gm.sum(x)})

    second = X + X.sum()
    for run in modes(f):
        seen.clear()
        assert run(split(X, devices)) is None
        assert [label for label, _, _ in seen] == ["before", "inside", "inside", "after"]
        assert_same([x for _, x, _ in seen], [X, 2 * X, 2 * second, (second + second.sum()).sum()])
        assert {type(x) for _, x, _ in seen} == {np.ndarray}
        assert {thread for _, _, thread in seen} == {threading.get_ident()}


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("rows", [7, 5000])
def test_results_reach_every_device(devices, rows):
    x = np.random.default_rng(0).normal(size=(rows, 2))

    def f(x):
        found = gm.callback(
            lambda x: {"sorted": np.sort(x, axis=0), "count": len(x)},
            x,
            result={"sorted": x, "count": 0},
        )
        return found["sorted"] * found["count"] + x

    for run in modes(f):
        assert_same(run(split(x, devices)), np.sort(x, axis=0) * rows + x)


def test_only_the_chosen_branch_calls():
    seen = []
    f = gm.compile(
        lambda x: gm.cond(gm.sum(x) > 0, lambda: gm.callback(seen.append, x), lambda: None)
    )
    f(split(-X, 3))
    assert not seen
    f(split(X, 3))
    assert_same(seen, [X])


def test_the_function_may_change_and_keep_its_arguments():
    def f(x):
        doubled = x * 2
        gm.callback(lambda x: x.fill(0), doubled)
        gm.callback(lambda x: x.fill(0), x)
        return doubled + x

    for run in modes(f):
        assert_same(run(gm.asarray(X)), 3 * X)


def test_gradients_do_not_call_again():
    seen = []

    def loss(x):
        def body(y, _):
            gm.callback(seen.append, y)
            return y * x, None

        return gm.scan(body, x, length=3)[0]

    for run in modes(gm.grad(loss)):
        seen.clear()
        assert float(run(2.0)) == 32
        assert seen == [2, 4, 8]


def test_a_gradient_through_a_result_is_refused():
    for run in modes(gm.grad(lambda x: gm.callback(np.sin, x, result=x))):
        with pytest.raises(gm.TraceError, match="stop_gradient"):
            run(1.0)
    scaled = gm.grad(lambda x: x * gm.callback(np.sin, gm.stop_gradient(x), result=x))
    for run in modes(scaled):
        assert float(run(1.0)) == np.sin(1.0)


@pytest.mark.parametrize("devices", [1, 3])
def test_an_exception_ends_the_call_and_the_next_one_works(devices):
    def check(x):
        if x[0, 0] < 0:
            raise KeyError("negative")
        return x

    f = gm.compile(lambda x: gm.sum(gm.callback(check, x, result=x) * x))
    with pytest.raises(KeyError, match="negative"):
        f(split(X - 1, devices))
    assert float(f(split(X, devices))) == (X * X).sum()


@pytest.mark.parametrize("returned", [np.zeros(3, int), np.zeros(2), (1, 2, 3), None])
def test_a_result_of_another_type_is_refused(returned):
    for run in modes(lambda: gm.callback(lambda: returned, result=np.zeros(2, int))):
        with pytest.raises(TypeError, match="result="):
            run()


def test_the_function_may_use_gradmesh():
    inner = gm.compile(lambda x: gm.sum(x * x))
    outer = gm.compile(lambda x: gm.callback(lambda x: inner(split(x, 2)), x, result=0.0) + x)
    assert_same(outer(split(X, 2)), (X * X).sum() + X)
