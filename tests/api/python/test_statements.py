"""Python's branches, loops and built-in functions on traced values."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import linecache
import math
import operator
import runpy
import traceback

import numpy as np
import pytest
from api.python.agree import agrees, assert_close, compilations, loops, program
from helpers import passes_in_job, split, whole

import gradmesh as gm

X = np.array([0.5, -1.25, 2.0, 0.75, -0.5, 3.5, 1.0])
Point = collections.namedtuple("Point", "x y")
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def insertion_sort(x, n):
    for i in range(1, len(x)):
        key, j = x[i], i - 1
        while j >= 0 and x[j] > key:
            x[j + 1] = x[j]
            j -= 1
        x[j + 1] = key


@case
def search_with_else(x, n):
    for i, value in enumerate(x):  # noqa: B007
        if value > n:
            break
    else:
        i = -1
    return i


@case
def returns_from_endless_loop(x, n):
    y = abs(x[0]) + n
    while True:
        y = y / 2
        if y < 0.01:
            return y


@case
def continues_outer_from_else(x, n):
    total = 0
    for i in range(6):
        for j in range(i, 7):
            if x[j] > n:
                break
        else:
            continue
        total += i * j
    return total


@case
def best_starts_as_none(x, n):
    best = None
    for row in x[1:].reshape(6, 1) * x:
        if best is None or row.sum() < best.sum():
            best = row
    return best


@case
def sum_starts_as_a_number(x, n):
    total = 0
    for i in range(n + 4):
        total = total + x * i
    return total


@case
def swaps_buffers(x, n):
    other = np.zeros_like(x)
    for _ in range(n + 5):
        other[1:-1] = 0.5 * (x[:-2] + x[2:])
        x, other = other, x
    x[0] = 9.0
    return x.copy()


@case
def writes_through_a_chosen_name(x, n):
    y = x * 2
    early = x[1:3]
    chosen = x if x[0] > 0 else y
    chosen[1] = 7.0
    x[2] = -7.0
    return early + 0, y, chosen + 0


@case
def writes_then_rebinds(x, n):
    for _ in range(6):
        x[0] += 1
        x = x * 0.5
    return x


@case
def collects_in_a_list(x, n):
    rows = []
    for i in range(n + 4):
        rows.append(x * i)
    return np.stack(rows)


@case
def indexes_python_objects(x, n):
    layers = {f"w{i}": np.full(7, i + 1.0) for i in range(5)}
    functions = [np.sin, np.cos, np.tanh, abs, np.negative]
    for i in range(5):
        x = functions[i](x * layers[f"w{i}"])
        if x[0] > 0.9:
            break
    return x


@case
def looks_up_a_table(x, n):
    weights, total = [0.5, 1.5, -2.0], 0.0
    for value in x:
        total += weights[int(abs(value)) % 3]
    return total


@case
def carries_trees(x, n):
    state, point = {"u": x, "t": 0.0}, Point(0, x[0])
    while state["t"] < 2 + n:
        state = {"u": np.sin(state["u"]), "t": state["t"] + 0.75}
        point = point._replace(x=point.x + 1, y=point.y * 0.5)
    return state["u"] + 0, point


@dataclasses.dataclass
class Particle:
    position: float
    speed: float = 0.0

    def __add__(self, other):
        if other.position > 0:
            return Particle(self.position + other.position, self.speed)
        return Particle(self.position, self.speed + 1)

    def __len__(self):
        return 2


@case
def uses_operators_of_a_class(x, n):
    particle = Particle(0.0)
    for value in x:
        particle = particle + Particle(value)
    return particle.position, particle.speed, len(particle)


class Base:
    def step(self, x):
        return x + 1 if x.sum() > 0 else x - 1


class Derived(Base):
    def __init__(self):
        self.__count = 0

    def step(self, x):
        for _ in range(5):
            self.__count += 1
            x = super().step(x)
        return x * self.__count


@case
def calls_methods(x, n):
    return Derived().step(x)


@case
def logic_gives_operands(x, n):
    return x[0] and x[1], x[1] * 0 or n, not x[2], -1 < x[0] < x[2] <= 2, n in (1, 2, 5)


@case
def builtins_on_numbers(x, n):
    a, b = x[0], x[1]
    return (
        [min(a, b, 0.0), max(x), abs(b), sum(x), sum(v * v for v in x if v > 0), round(b * 3)],
        [int(b), float(n) / 4, divmod(n + 7, 4), pow(a, 2), bool(a), round(a * math.pi, 2)],
        [any(v > 3 for v in x), all(x > -2), max(range(7), key=lambda i: x[i]), x[2].item()],
        [isinstance(x, np.ndarray), isinstance(n, int), isinstance(a, float), (a > 0) + 1],
    )


@case
def math_on_numbers(x, n):
    a, b = abs(x[0]), x[1]
    return (
        [math.sqrt(a), math.log(a, 3), math.atan2(a, b), math.floor(b), math.ceil(b)],
        [math.hypot(a, b, 1), math.isnan(a), math.copysign(2, b), math.erf(b), math.fsum(x)],
        [math.prod(x), math.gcd(n + 4, 6), math.isclose(a, 0.5), math.factorial(n)],
    )


@case
def known_arrays_stay_known(x, n):
    sizes = np.cumsum(np.arange(1, 4))
    mask = np.arange(7) % 2 == 0
    buffer = np.zeros(sizes[-1])
    names = ["a", "b", "c", "d"]
    buffer[:4] = x[mask]
    return buffer, names[int(sizes[1])], np.nonzero(mask)[0]


@case
def counts_in_python(x, n):
    size, big = 1, 1
    while size < len(x):
        size *= 2
    for i in range(1, 30):
        big *= i
    return np.zeros(size) + x[0], big % 1000003


@case
def counter_survives_a_loop(x, n):
    width = 0
    for _ in range(5):
        x = np.sin(x)
        width += 2
    return np.ones(width) * x[0]


@case
def iterates_in_many_ways(x, n):
    total = 0.0
    for i, (a, b) in enumerate(zip(x, reversed(x[1:]), strict=False), 1):
        total += i * a * b
    for i, j in itertools.product(range(3), range(2, 5)):
        total += x[i] * x[j]
    for i, j in np.ndindex(2, 3):
        total -= x[i + j]
    for i in itertools.count(2):
        if i * i > 20 + n:
            break
    for step in itertools.repeat(0.5, n + 4):
        total *= step
    for j in range(6, n, -2):
        total += x[j]
    for j in range(0, 7, n + 1):
        total += x[j]
    return total, i


def pairs(x):
    for i in range(3):
        yield i, x[i] * 2


@case
def uses_generators_and_closures(x, n):
    scales = [functools.partial(operator.mul, v) for _, v in pairs(x)]
    total = functools.reduce(lambda a, f: a + f(2) if f(1) > 0 else a, scales, 0.0)
    while (half := total / 2) > 0.1:
        total = half
    return total, half


@case
def uses_try_with_and_match(x, n):
    for i in range(5):
        try:
            scale = {"a": 2}["b"]
        except KeyError:
            scale = 3
        finally:
            x[i] += 1
        with np.errstate(all="ignore"):
            if x[i] > 2.5:
                continue
        match ("scale", scale):
            case ("scale", factor):
                x[i] *= factor


@case
def recurses_on_an_argument(x, n):
    return x if n <= 0 else np.sin(recurses_on_an_argument(x, n - 1))


@case
def shapes_depend_on_an_argument(x, n):
    y = np.zeros(n + 1) if n > 1 else np.ones((2, 2))
    return y + x[0], x[1 : n + 2], [0] * n


@case
def keeps_a_heap(x, n):
    heap = []
    for i in range(6):
        heapq.heappush(heap, -i)
    return x * heap[0]


@case
def assigns_on_some_paths(x, n):
    for i in range(n + 1):
        last = x * i
    if x[0] > -100:
        y = last + 1
    return y


@case
def counts_in_a_list(x, n):
    counts = [0] * 4
    for value in x:
        counts[int(abs(value))] += 1
    return counts, sorted([x[2], x[0], 1.5], reverse=True), sorted(range(3), key=lambda i: x[i])


@case
def raises_to_negative_powers(x, n):
    total = 0.0
    for (i,), value in np.ndenumerate(x):
        total += value * (-1) ** i * 2**-i
    return total


def first_above(x, limit):
    for i, value in enumerate(x):
        if value > limit:
            return i
    return None


@case
def may_find_nothing(x, n):
    found, row = first_above(x, n), None
    for value in x:
        if value > n and (row is None or value > row[0]):
            row = x * value
    if found is not None:
        x[found] = row.sum()
    return found, row, found or -1, isinstance(found, int), found == 5


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_a_function_gives_pythons_answer(function):
    agrees(function, (X, 2), (-X, 2), (X[::-1].copy(), 0))


def test_a_long_comprehension_fills_an_array_in_a_loop():
    def distances(x):
        table = np.array([[abs(a - b) if i else 0 for b in x] for i, a in enumerate(x)])
        return table, np.mean([(i, x[i]) for i in range(40)], axis=0), sum([v for v in x if v > 0])

    x = np.random.default_rng(0).normal(size=40)
    agrees(distances, (x,))
    assert loops(distances, x) == 4
    agrees(lambda x: np.array([x[i] * len(str(i)) for i in range(40)]), (x,))


def test_deep_nesting_compiles(tmp_path):
    cases = "".join(f"    if x[0] == {i}:\n        return x + {i}\n" for i in range(20))
    (tmp_path / "long.py").write_text(f"def f(x):\n{cases}    return -x\n")
    agrees(runpy.run_path(str(tmp_path / "long.py"))["f"], (X + 16.5,))

    def depth(x, n):
        return depth(x, n - 1) if n else x + 1

    assert_close(gm.compile(depth, static="n")(X, 300), X + 1)


def test_loops_stay_loops_and_integers_stay_inputs():
    def relax(u, steps):
        for _ in range(steps):
            for i in range(1, len(u) - 1):
                u[i] = 0.5 * (u[i - 1] + u[i + 1])

    assert loops(relax, np.ones(1000), 1000) == 2
    assert loops(insertion_sort, X, 1) == 2 and loops(swaps_buffers, X, 1) == 1
    assert compilations(agrees(relax, (X, 0), (X, 3), (X, 40))) == 1
    window = agrees(lambda x, i: x[i : i + 2].sum(), (X, 0), (X, 3), (X, 6))
    assert compilations(window) == 1
    assert compilations(agrees(lambda x, n: x[:n].sum(), (X, 0), (X, 3), (X, 7))) == 1
    agrees(lambda x, n: x[: 2 * n].reshape(n, 2).T.tolist(), (X, 1), (X, 3))


@pytest.mark.parametrize("gradient", [False, True])
def test_a_loop_of_single_elements_moves_a_split_array_once(gradient):
    def sweep(a):
        for _ in range(5):
            for i in range(1, len(a)):
                for j in range(i):
                    a[i, j] = np.sin(a[i - 1, j] + a[j, i])
        return a.sum()

    a = np.random.default_rng(0).normal(size=(20, 20))
    function, given = gm.grad(sweep) if gradient else sweep, split(a, 3)
    assert {own.depth for own in gm.compile(function).explain(given).collectives} == {0}
    assert_close([gm.compile(function)(given), given], [gm.compile(function)(a), a])
    assert given.layout == split(a, 3).layout


def test_nested_loops_are_not_traced_exponentially_often(monkeypatch):
    from gradmesh.api.control.repeats import Repeat

    def nest(x, depth):
        total = 0
        for i in range(4):
            total += nest(x, depth - 1) if depth else x[i]
        return total

    count, traced = itertools.count(), Repeat._traced
    monkeypatch.setattr(Repeat, "_traced", lambda *args: (next(count), traced(*args))[1])
    assert loops(lambda x: nest(x, 9), X) == 10
    assert next(count) < 150


def test_print_happens_each_time(capsys):
    @gm.compile
    def count_down(x):
        print("start")
        while x > 1:
            x = x / 2
            if x < 3:
                print(f"x={x:.2f}", "%d" % x, "{}".format(x), sep="|")  # noqa: UP031, UP032

    for _ in range(2):
        count_down(9.0)
        assert capsys.readouterr().out == "start\nx=2.25|2|2.25\nx=1.12|1|1.125\nx=0.56|0|0.5625\n"


class TooLarge(Exception):
    pass


def checked_root(x):
    assert x.min() >= 0, "negative"
    for i, value in enumerate(x):
        if value > 10:
            raise TooLarge(f"{value:.1f} at {i}")
    return np.sqrt(x)


@pytest.mark.parametrize("devices", [1, 3])
def test_raise_and_assert_happen_only_if_the_code_gets_there(devices):
    compiled = gm.compile(checked_root)
    assert_close(compiled(split(abs(X), devices)), np.sqrt(abs(X)))
    with pytest.raises(AssertionError, match="negative"):
        compiled(split(X, devices))
    with pytest.raises(TooLarge, match=r"14\.0 at 5") as caught:
        compiled(split(abs(X) * 4, devices))
    assert "raise TooLarge" in traceback.extract_tb(caught.value.__traceback__)[-1].line
    with pytest.raises(UnboundLocalError):
        gm.compile(assigns_on_some_paths)(X, -1)
    with pytest.raises(TypeError, match="None"):
        gm.compile(lambda x: first_above(x, 9) + 1)(X)


def test_python_integers_do_not_wrap():
    def power(n, steps):
        total = 1
        for _ in range(steps):
            total *= n
        return total

    compiled = agrees(power, (3, 39), (-2, 63))
    for call in (
        lambda: compiled(3, 40),
        lambda: gm.compile(lambda x, step: x / 2**step)(1.0, 64),
        lambda: gm.compile(lambda n: n + 1)(2**63 - 1),
        lambda: gm.compile(lambda n: 1 << n)(63),
        lambda: gm.compile(lambda n: -n)(-(2**63)),
        lambda: gm.compile(lambda x: int(x))(1e30),
    ):
        with pytest.raises(OverflowError):
            call()
    assert gm.compile(lambda n: (n * n, 2**n))(62) == (62 * 62, 2**62)


def adds_to_a_set(x):
    found = set()
    for value in x:
        if value > 0:
            found.add(1)
    return found


def logs_under_a_branch(x):
    if x[0] > 0:
        linecache.clearcache()


def catches_a_traced_error(x):
    try:
        while x[0] < 10:
            x = x + checked_root(x)
    except Exception:
        return x


def writes_through_an_unknown_view(x):
    row = x[:2] if x[0] > 0 else x[2:4]
    row[0] = 1.0
    return x.sum()


def recurses_on_data(x):
    return x if x[0] < 0.1 else recurses_on_data(x / 2)


def advances_an_iterator(x):
    numbers = itertools.count()
    while x[0] < 10:
        x = x + next(numbers)
    return x


def suppresses(x):
    with contextlib.suppress(TooLarge):
        checked_root(x)


@pytest.mark.parametrize(
    ("function", "way_out"),
    [
        (adds_to_a_set, "array of fixed size"),
        (logs_under_a_branch, "gm.callback"),
        (catches_a_traced_error, "return a flag"),
        (suppresses, "return a flag"),
        (writes_through_an_unknown_view, r"copy\(\)"),
        (recurses_on_data, "while loop"),
        (advances_an_iterator, "gm.callback"),
    ],
)
def test_what_cannot_be_compiled_names_the_line_and_the_way_out(function, way_out):
    with pytest.raises(gm.TraceError, match=way_out) as caught:
        gm.compile(function)(X)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].filename == __file__


def newton(a):
    x = a
    for _ in range(100):
        x = 0.5 * (x + a / x)
        if abs(x * x - a) < 1e-13:
            return 0.5 * (x + a / x)
    return None


def test_plain_loops_differentiate_and_map():
    a = np.array([0.3, 2.0, 9.0])
    assert_close(gm.compile(gm.vmap(newton))(a), a**0.5)
    assert_close(gm.vmap(gm.compile(newton))(a), a**0.5)
    assert_close(gm.grad(gm.compile(newton))(4.0), 0.25)
    assert_close(gm.compile(gm.grad(gm.grad(newton)))(4.0), -1 / 32)
    assert_close(gm.compile(gm.grad(gm.grad(gm.grad(newton))))(4.0), 3 / 256)
    assert_close(gm.compile(gm.vmap(gm.grad(newton)))(split(a, 3)), 0.5 * a**-0.5)
    assert_close(gm.compile(gm.vmap(checked_root))(abs(X)[None]), np.sqrt(abs(X))[None])


def on_two_devices(backend="native"):
    def function(x, n):
        assert x[0] > 0
        history = [x[0]]
        for i in range(1, n):
            if x[i] > 3:
                break
            x[i] += x[:i].sum()
            history.append(history[-1] * x[i])
        return (x * x).sum() + newton(x[0]) + sum(history)

    layout = gm.Layout(["d"], gm.Mesh({"d": 2}, backend=backend))
    x, expected = gm.relayout(X, layout), X.copy()
    gradient = gm.compile(gm.grad(function))(x, 7)
    assert_close(whole(gradient), gm.grad(function)(X, 7))
    assert_close([gm.compile(function)(x, 7), whole(x)], [function(expected, 7), expected])


def test_plain_python_runs_in_a_job():
    passes_in_job(on_two_devices)


def test_plain_python_runs_on_xla():
    on_two_devices("xla")


def test_checkpoint_bounds_the_memory_of_plain_loops():
    def run(x):
        for _ in range(200):
            x = np.sin(x)
        return x.sum()

    x = np.linspace(0, 1, 1000)
    bounded = gm.compile(gm.grad(gm.checkpoint(run, checkpoints=5)))
    assert_close(bounded(x), gm.compile(gm.grad(run))(x))
    assert not any(v.type.tape for e in program(bounded, x).walk() for v in e.results)


def test_the_functional_loops_accept_writes():
    def function(x):
        seen, count = np.zeros(7), [0]

        def step(i):
            seen[i] = x[i]
            count[0] += 1
            gm.cond(x[i] > 0, lambda: x.__setitem__(i, 0), lambda: None)
            return i + 1

        gm.while_loop(lambda i: seen.sum() < 2, step, 0)
        return seen, count[0]

    x = X.copy()
    assert_close(gm.compile(function)(x), (X * (np.arange(7) < 4), 4))
    assert x.tolist() == [0, -1.25, 0, 0, *X[4:]]


def test_source_is_used_only_while_it_matches(tmp_path, monkeypatch):
    text = "def f(x):\n    return x + 1 if x > 0 else x\n"
    namespace = {}
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, text.splitlines(True), "<cell>"))
    exec(compile(text, "<cell>", "exec"), namespace)
    assert gm.compile(namespace["f"])(1.0) == 2
    (tmp_path / "edited.py").write_text("def f(x):\n    return x + 5\n")
    exec(compile("def f(x):\n    return x + 1\n", str(tmp_path / "edited.py"), "exec"), namespace)
    assert gm.compile(namespace["f"])(1.0) == 2
    first, second = (lambda x: x + 1 if x else x), (lambda x: (lambda y: y if y else 5.0)(x))
    assert [gm.compile(first)(1.0), gm.compile(second)(0.0)] == [2, 5]
