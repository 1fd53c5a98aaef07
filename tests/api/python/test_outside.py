"""What a compiled function reads from outside is current, and what it assigns there is seen."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import random
import time
import types
import weakref

import numpy as np
import pytest
import scipy.sparse
from api.python.agree import assert_close, compilations
from helpers import split

import gradmesh as gm

X = np.arange(1.0, 5)
RATE, WEIGHT, CALLS = 2.0, np.ones(4), 0


class Layer:
    bias = 0.0

    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return x * self.w + self.bias


def test_globals_are_current(monkeypatch):
    compiled = gm.compile(lambda x: x * RATE + WEIGHT)
    assert_close(compiled(X), X * 2 + 1)
    for weight in (np.full(4, 3.0), gm.asarray(X), gm.asarray(np.tile(X, 2))[:4]):
        monkeypatch.setitem(globals(), "WEIGHT", weight)
        assert_close(compiled(X), X * 2 + np.asarray(weight))
    assert compilations(compiled) == 1
    for rate in (5.0, 2.0, -0.0, 0.0):
        monkeypatch.setitem(globals(), "RATE", rate)
        assert_close(compiled(X), X * rate + X)
    assert compilations(compiled) == 4
    monkeypatch.setitem(globals(), "WEIGHT", split(np.ones((2, 4)), 2))
    assert_close(compiled(X), np.ones((2, 4)))


def test_closures_defaults_and_masks_are_current():
    w, mask, default = gm.asarray(X), np.ones(4, bool), np.zeros(4)

    def function(x, offset=default):
        return (x * w + offset)[mask].sum(), [1, 2][int(mask[0])]

    compiled = gm.compile(function)
    assert compiled(X) == (30, 2)
    w, mask[0], default[1] = w * 2, False, 100
    assert compiled(X) == (158, 1)


def test_attributes_of_captured_and_passed_objects_are_current(monkeypatch):
    model = types.SimpleNamespace(layers=[Layer(X.copy()), Layer(gm.asarray(X))])

    def apply(model, x):
        for layer in model.layers:
            x = layer(x)
        return x

    forms = [gm.compile(lambda x: apply(model, x)), gm.compile(apply), gm.compile(model.layers[0])]

    def check():
        found = [forms[0](X), forms[1](model, X), forms[2](X)]
        assert_close(found, [apply(model, X)] * 2 + [forms[2].__wrapped__(X)])

    check()
    model.layers[0].w, model.layers[1].w = X * 3, gm.asarray(-X)
    check()
    model = types.SimpleNamespace(layers=[Layer(X + 1), Layer(X + 2)])
    check()
    assert list(map(compilations, forms)) == [1, 1, 1]
    model.layers.append(Layer(2))
    check()
    monkeypatch.setattr(Layer, "bias", 0.5)
    check()
    model.layers[0].bias = 7
    check()


def test_methods_and_cached_results_are_current():
    class Model:
        def forward(self, x):
            return x + table()

    table, model = functools.cache(lambda: np.zeros(4)), Model()
    compiled = gm.compile(lambda x: model.forward(x))
    assert_close(compiled(X), X)
    table()[:] = 1
    assert_close(compiled(X), X + 1)
    Model.forward = lambda self, x: -x
    assert_close(compiled(X), -X)
    model.forward = np.square
    assert_close(compiled(X), X * X)


def test_containers_that_libraries_read_are_current():
    parameters = {"a": X.copy(), "b": [X * 2, gm.asarray(X)]}
    compiled = gm.compile(lambda: np.stack(gm.tree.leaves(parameters)).sum() + len(parameters))
    assert compiled() == 42
    parameters["b"][0][0] = 102
    assert compiled() == 142 and compilations(compiled) == 1
    parameters["c"] = X
    assert compiled() == 153


def test_a_scipy_matrix_is_current():
    matrix = scipy.sparse.csr_array(np.diag(X))
    compiled = gm.compile(lambda x: matrix @ x + matrix.dot(x))
    assert_close(compiled(X), 2 * X * X)
    matrix.data[:] = 1
    assert_close(compiled(X), 2 * X)


class Optimizer:
    def __init__(self):
        self.w, self.steps, self.best, self.history = np.zeros(4), 0, np.inf, []

    def step(self, target):
        slope = self.w - target
        self.steps += 1
        self.w = self.w - slope / (self.steps + 1)
        self.loss = (slope**2).sum()
        if self.loss < self.best:
            self.best = self.loss
            self.improved = self.steps
        self.history.append(self.loss)
        return self


def test_assignments_reach_the_caller():
    plain, own, compiled = Optimizer(), Optimizer(), gm.compile(Optimizer.step)
    for target in [X, X, -X, X * 0.3, X, -X]:
        plain.step(target)
        assert compiled(own, target) is own
        assert_close(vars(own), vars(plain))
    assert type(own.steps) is int and compilations(compiled) <= 3


def test_assignments_to_arguments_globals_and_closures():
    total = 0.0

    @gm.compile
    def advance(state):
        global CALLS
        nonlocal total
        CALLS += 1
        for _ in range(5):
            total += state["w"][0]
        state["w"] = state["w"] - 1
        state["t"] += 1
        state.setdefault("log", []).append(CALLS)

    state, before = {"w": X, "t": gm.compile(lambda t: t + 1)(0)}, CALLS
    for _ in range(3):
        advance(state)
    assert_close(state, {"w": X - 3, "t": 4, "log": [before + 1, before + 2, before + 3]})
    assert (CALLS, total) == (before + 3, 0.0) and X[0] == 1


def test_captured_numpy_arrays_are_written_and_swapped():
    grid = types.SimpleNamespace(now=X.copy(), before=np.zeros(4))
    first = grid.now

    @gm.compile
    def step():
        grid.before[:] = grid.now * 2
        grid.now, grid.before = grid.before, grid.now

    step(), step()
    assert grid.now is first and compilations(step) == 1
    assert_close(vars(grid), {"now": X * 4, "before": X * 2})


@pytest.mark.parametrize("make", [np.array, gm.asarray])
def test_outside_arrays_that_are_one(make):
    holder = types.SimpleNamespace(a=make(X), b=make(X))

    @gm.compile
    def bump(x):
        holder.a[0] += 1
        return holder.b[0] + x[0]

    assert bump(make(X)) == 2
    holder.b = holder.a
    assert bump(make(X)) == 4 and bump(holder.a) == 8
    if make is gm.asarray:
        holder.b = holder.a[:2]
        assert bump(make(X)) == 6


def test_a_context_manager_that_changes_settings():
    settings = types.SimpleNamespace(scale=1, table=frozendict(offset=np.zeros(4)))

    @contextlib.contextmanager
    def tripled():
        old, settings.scale = settings.scale, settings.scale * 3
        yield
        settings.scale = old

    @gm.compile
    def scaled(x):
        with tripled():
            x = x * settings.scale
        return x + settings.scale + settings.table["offset"]

    assert_close(scaled(X), 3 * X + 1)
    settings.scale, settings.table["offset"][:] = 2, 5
    assert_close([scaled(X), settings.scale], [6 * X + 7, 2])


def test_a_container_that_is_changed_must_come_once():
    state = {"w": X}

    @gm.compile
    def advance(own, other):
        own["w"] = own["w"] + 1
        return other["w"] + state["w"]

    assert_close(advance({"w": X}, {"w": -X}), 0 * X)
    twice = {"w": X}
    for given in [(twice, twice), (state, twice)]:
        with pytest.raises(gm.TraceError, match="pass it once"):
            advance(*given)


def test_a_failed_trace_changes_nothing():
    own = Optimizer()

    def failing(x):
        own.step(x)
        return np.zeros(int(x[0]))

    with pytest.raises(gm.TraceError):
        gm.compile(failing)(X)
    assert_close(vars(own), vars(Optimizer()))


def test_an_integer_field_that_is_a_shape_becomes_static():
    @dataclasses.dataclass
    class Attention:
        w: object
        heads: int
        step: int

    compiled = gm.compile(lambda a: a.w.reshape(a.heads, -1).sum(axis=1) * a.step)
    assert [compiled(Attention(X, 2, step)).tolist() for step in (1, 2)] == [[3, 7], [6, 14]]
    assert compiled(Attention(X, 1, 1)).tolist() == [10] and compilations(compiled) == 2


def test_random_numbers_and_clocks_are_never_frozen():
    def draw(x, rng):
        for i in range(4):
            x[i] += rng.normal() + np.random.rand() + random.random()
        return x + rng.integers(9, size=4) + np.random.default_rng(3).random()

    results = []
    for wrap in (lambda function: function, gm.compile):
        rng = np.random.default_rng(0)
        np.random.seed(1), random.seed(2)
        captures, takes = wrap(lambda x: draw(x, rng)), wrap(draw)
        results.append([(captures(X.copy()), takes(X.copy(), rng)) for _ in range(2)])
    assert_close(*results)
    clock = gm.compile(lambda: time.perf_counter())
    assert clock() < clock()
    numbers = itertools.count()
    for function in (lambda: np.random.default_rng().random(), lambda: next(numbers)):
        with pytest.raises(gm.TraceError, match=r"gm\.callback"):
            gm.compile(function)()


def test_a_function_that_keeps_compiling_names_the_captured_value():
    settings = types.SimpleNamespace(rate=0)
    compiled = gm.compile(lambda x: x * settings.rate)
    with pytest.warns(RuntimeWarning, match=r"settings\.rate changed"):
        for settings.rate in range(8):
            compiled.explain(1.0)


def test_returned_objects_and_callbacks_refer_to_the_present_call():
    compiled = gm.compile(lambda layer: Layer(layer.w * 2))
    assert [compiled(Layer(X * n)).w.tolist()[0] for n in (1, 2)] == [2, 4]

    @gm.compile
    def report(own):
        gm.callback(lambda x: own.history.append(x), 1.0)

    first, second = Optimizer(), Optimizer()
    report(first), report(first), report(second)
    assert (first.history, second.history) == ([1, 1], [1])


def test_a_tuple_is_appended_at_each_call_unless_it_is_constant():
    shapes, totals = [], []

    @gm.compile
    def record(x):
        shapes.append(("x", x.shape))
        totals.append(("x", x.sum()))

    record(np.ones(2)), record(np.full(2, 3.0))
    assert shapes == [("x", (2,))]
    assert [(name, float(total)) for name, total in totals] == [("x", 2), ("x", 6)]


def test_a_changed_argument_is_returned_itself():
    def step(state):
        state["x"] = state["x"] + 1
        return state

    state, compiled = {"x": np.zeros(2)}, gm.compile(step)
    assert compiled(compiled(state)) is state and state["x"].tolist() == [2, 2]


def test_each_call_returns_new_objects_and_text():
    compiled = gm.compile(lambda x: (np.random.default_rng(0), f"{x.sum():.1f}"))
    draws = [compiled(np.ones(2))[0].random() for _ in range(2)]
    assert draws[0] == draws[1] and compiled(np.ones(2) * 3)[1] == "6.0"


def test_a_number_that_became_static_keeps_its_derivative():
    assert gm.grad(gm.compile(lambda s: s * s + np.zeros(int(s)).sum()))(2.0) == 4


def test_what_would_be_read_only_once_is_refused():
    matrix, data = scipy.sparse.eye_array(2).tocsr(), gm.data.Dataset.range(4).shuffle(seed=0)

    def writes_and_multiplies(x):
        matrix.data[:] = x
        return matrix @ x

    for function in (
        writes_and_multiplies,
        lambda x: [x * row for row in data],
        gm.vmap(lambda x: x + np.random.rand()),
    ):
        with pytest.raises(gm.TraceError):
            gm.compile(function)(np.ones(2))


def test_a_returned_dataclass_keeps_attributes_that_are_not_fields():
    @dataclasses.dataclass
    class Grid:
        x: np.ndarray

        def __post_init__(self):
            self.step = self.x[1] - self.x[0]

    compiled = gm.compile(lambda x: Grid(x * 2))
    assert [compiled(x).step for x in (X, 2 * X)] == [2, 4]


def test_values_that_are_reached_by_a_call_are_current(monkeypatch):
    variable, weights = contextvars.ContextVar("variable"), np.ones(4)
    reference = weakref.ref(weights)

    def scaled(x, scale=1.0):
        return x * scale

    def function(x):
        return x * variable.get(1.0), x * reference(), x * globals()["RATE"], scaled(x)

    compiled = gm.compile(function)
    for change in (
        lambda: None,
        lambda: variable.set(3.0),
        lambda: weights.fill(5),
        lambda: monkeypatch.setitem(globals(), "RATE", 7.0),
        lambda: setattr(scaled, "__defaults__", (9.0,)),
    ):
        change()
        assert_close(compiled(X), function(X))
    assert compilations(compiled) <= 4


def test_classes_choose_as_they_do_for_numpys_arrays():
    @functools.singledispatch
    def doubled(x):
        return -x

    @doubled.register
    def _(x: np.ndarray):
        return 2 * x if x[0] > 0 else x

    def matching(x):
        match x:
            case str():
                return 0
            case np.ndarray():
                return 1

    assert_close(gm.compile(lambda x, s: (doubled(x), doubled(s)))(X, 2.0), (2 * X, -2.0))
    assert gm.compile(matching)("text") == 0
    with pytest.raises(gm.TraceError, match="isinstance"):
        gm.compile(matching)(X)


def test_a_numpy_array_that_is_written_and_returned_stays_the_callers():
    @gm.compile
    def step(x):
        x += 1
        return x

    first = np.zeros(3)
    assert step(step(step(first))) is first and first.tolist() == [3, 3, 3]
