"""What a compiled function takes and returns, and what it says when it is misused."""

import collections
import dataclasses
import os
import queue
import traceback
import warnings

import numpy as np
import pytest
from helpers import assert_same, modes, split

import gradmesh as gm
from gradmesh.errors import PACKAGE

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Model:
    weight: object
    name: str


def test_trees_none_and_values_that_pass_through():
    def function(model, pair, *, extra=None):
        return {"same": model, "pair": Pair(pair.second * 2, None), "rest": [extra, 3, "text"]}

    x = split(np.arange(5.0), 3)
    for run in modes(function):
        found = run(Model(x, "a"), Pair(None, x), extra=(x, x))
        assert (found["same"].name, found["pair"].second, found["rest"][1:]) == (
            "a",
            None,
            [3, "text"],
        )
        assert found["same"].weight.layout == x.layout
        assert_same([found["same"].weight, found["pair"], found["rest"][0]], [x, x * 2, x, x])
    found["same"].weight[0] = found["rest"][0][0][1] = 9.0
    assert_same([x, found["rest"][0][1]], [np.array([9.0, 9, 2, 3, 4])] * 2)


def test_equal_static_values_of_other_types_differ():
    same = gm.compile(lambda value: value, static="value")
    values = [1, True, 1.0, 0.0, -0.0, (1, 2), (1.0, 2)]
    assert repr([same(value) for value in values]) == repr(values)


def test_a_dict_keeps_its_order():
    joined = gm.compile(lambda parts: gm.stack(list(parts.values())))
    assert [joined(x).tolist() for x in ({"a": 1, "b": 2}, {"b": 2, "a": 1})] == [[1, 2], [2, 1]]


def test_numbers_are_weak_inputs_of_one_program():
    traces = []

    @gm.compile
    def decayed(x, step):
        traces.append(1)
        return x * 0.9**step

    x = np.arange(3, dtype=np.float32)
    for step in range(3):
        assert_same(decayed(x, step), x * 0.9**step)
    assert len(traces) == 1
    assert (gm.compile(lambda rate: rate / 2)(1.0) * x).dtype == np.float32


def test_nested_functions_keep_their_statics_and_output_layouts():
    mesh = gm.Mesh({"d": 3})
    columns = gm.Layout([None, "d"], mesh)
    inner = gm.compile(lambda x, n: (x[:n], gm.sum(x)), static="n", outputs=(columns, None))
    x = np.arange(20.0).reshape(5, 4)
    for outer in modes(lambda x: inner(x + 1, 2)):
        found = outer(split(x, 3))
        assert found[0].layout == columns
        assert_same(found, (x[:2] + 1, np.sum(x + 1)))


def test_random_keys_are_honoured():
    def draw(key):
        return gm.scan(lambda _, k: (_, gm.random.uniform(k, (3,))), 0, gm.random.split(key, 2))[1]

    compiled = gm.compile(draw)
    found = [np.asarray(compiled(gm.random.key(seed))) for seed in (1, 2)]
    assert len(np.unique(found)) == 12
    np.testing.assert_array_equal(found[1], draw(gm.random.key(2)))


@pytest.mark.parametrize("devices", [1, 3])
def test_run_time_errors_are_exceptions(devices):
    x = split(np.arange(10), devices)
    for read in (*modes(lambda x, i: x[i]), *modes(lambda x, i: x[gm.stack([0 * i, i])][1])):
        for index in (13, -11):
            with pytest.raises(IndexError, match=f"{index}.*10"):
                read(x, index)
        assert int(read(x, -1)) == 9
    top, bottom = np.array([7, -(2**63), 0]), np.array([0, -1, 0])
    with np.errstate(all="ignore"):
        for divide in modes(lambda a, b: (a // b, a % b)):
            assert_same(divide(split(top, devices), bottom), (top // bottom, top % bottom))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3_000_001,), 0),
        ((1_000_001, 3), 0),
        ((3, 1_000_001), 1),
        ((2, 100_001, 17), 1),
        ((1733, 1731), None),
    ],
)
def test_long_float32_sums_are_as_accurate_as_numpys(shape, axis):
    x = np.random.default_rng(0).random(shape, np.float32) / 100 + np.float32(0.1)
    exact = x.sum(axis, np.float64)
    # NumPy sums in pairs only along the last axis.
    bound = max(4e-7, 1.5 * np.abs(x.sum(axis) / exact - 1).max())
    for total in modes(lambda x: gm.sum(x, axis=axis)):
        for given in (x, split(x, 3)):
            np.testing.assert_allclose(np.asarray(total(given)), exact, rtol=bound)


escaped = []


@pytest.mark.parametrize(
    ("function", "way_out"),
    [
        (lambda x, n: x if x[0] > 0 else x[None], "one shape and dtype"),
        (lambda x, n: gm.zeros((int(x[0]), 2)), "static="),
        (lambda x, n: gm.reshape(x, (int(x[0]), -1)), "static=|fixed length"),
        (lambda x, n: [x[:k].tobytes() for k in range(int(x[0]))], "gm.callback"),
        (lambda x, n: x.tobytes(), "gm.callback"),
        (lambda x, n: os.getpid() if x[0] > 0 else 0, "gm.callback"),
        (
            lambda x, n: (
                gm.cond(n > 0, lambda: escaped.append(-x), lambda: None),
                escaped[-1] + 1,
            ),
            "return it",
        ),
    ],
)
def test_misuse_ends_at_the_users_line_and_names_the_way_out(function, way_out):
    with pytest.raises(gm.TraceError, match=way_out) as caught:
        gm.compile(function)(gm.ones(4), 2)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert not any(frame.filename.startswith(PACKAGE) for frame in frames)
    assert frames[-1].filename == __file__


def test_an_escaped_array_says_where_it_was_made():
    hidden = queue.SimpleQueue()
    gm.compile(lambda x: hidden.put(x * 2))(gm.ones(3))
    x = hidden.get()
    for use in (
        gm.sin,
        np.asarray,
        gm.compile(gm.sin),
        gm.compile(lambda y: y + x),
        gm.grad(gm.sum),
    ):
        with pytest.raises(gm.TraceError, match=r"test_calls.py:\d+.*return it"):
            use(x if use.__name__ != "<lambda>" else gm.ones(3))


def test_wrong_arguments():
    def scaled(x, factor):
        return x * factor

    with pytest.raises(TypeError, match=r"scaled\(\) missing.*factor"):
        gm.compile(scaled)(1.0)
    with pytest.raises(TypeError, match=r"got a set.*static="):
        gm.compile(scaled)(1.0, {2})
    with pytest.raises(TypeError, match="hashable"):
        gm.compile(scaled, static="factor")(1.0, np.ones(2))
    with pytest.raises(ValueError, match=r"factr.*factor"):
        gm.compile(scaled, static="factr")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (
            lambda n: ({"rows": np.ones(n)}, 1),
            r"batch\['rows'\] changed from float64\[6\] to float64\[7\]",
        ),
        (lambda n: ({"rows": np.ones(2)}, n), "depth changed from 6 to 7"),
        (lambda n: ([1.0] * n, 1), r"batch\[6\] changed from absent"),
    ],
)
def test_a_function_that_keeps_recompiling_says_why(arguments, reason):
    compiled = gm.compile(lambda batch, depth: None, static="depth")
    with warnings.catch_warnings(action="error"):
        for n in [*range(7), *range(7)]:
            compiled(*arguments(n))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        compiled(*arguments(7))
    assert [warning.filename for warning in caught] == [__file__]
