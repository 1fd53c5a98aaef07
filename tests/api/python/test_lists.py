"""Lists that traced loops and branches grow, shrink and index."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest
from api.python.agree import agrees, assert_close, compilations, program
from helpers import split

import gradmesh as gm

X = np.cos(np.arange(50.0) ** 2)


def operations(function, *args):
    return sum(1 for _ in program(function, *args).walk())


def trajectory(x, steps):
    states, times = [x], [0]
    for _ in range(steps):
        x = x + 0.01 * np.sin(x[::-1])
        states.append(x)
        times.append(times[-1] + 0.01)
    return np.array(times), np.stack(states, axis=1), np.concatenate(states), states[-2]


def descent(x):
    history = {"loss": [], "points": []}
    while x @ x > 1e-3:
        x = 0.9 * x
        history["loss"].append(float(x @ x))
        if len(history["loss"]) % 10 == 0:
            history["points"].append((len(history["loss"]), x[:2].copy()))
    return history, min(history["loss"], default=0.0), history["loss"][::-1][:3]


def peaks(x):
    found = [i for i in range(1, len(x) - 1) if x[i - 1] < x[i] > x[i + 1]]
    return found, x[found], 7 in found, [-1, *found[:0]] + found  # noqa: RUF005


def flood(x):
    walls, seen, stack = x.reshape(5, 10) > 0.9, np.zeros((5, 10), bool), [(2, 2)]
    while stack:
        i, j = stack.pop()
        if 0 <= i < 5 and 0 <= j < 10 and not seen[i, j] and not walls[i, j]:
            seen[i, j] = True
            stack.extend([(i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)])
    return seen


def longest_rise(x):
    best = [1] * len(x)
    for i in range(len(x)):
        for j in range(i):
            if x[j] < x[i]:
                best[i] = max(best[i], best[j] + 1)
    return best


def warping(x):
    cost = [[0] * 21 for _ in range(31)]
    for i in range(30):
        for j in range(20):
            cost[i + 1][j + 1] = abs(x[i] - x[30 + j]) + min(cost[i][j + 1], cost[i + 1][j])
    return cost[-1]


def counts_paths(x):
    paths = [[1] * 12 for _ in range(12)]
    for i in range(1, 12):
        for j in range(1, 12):
            paths[i][j] = 0 if x[i + j] > 0.99 else paths[i - 1][j] + paths[i][j - 1]
    return paths


def distances(x):
    total = sum(abs(x[i] - x[j]) for i, j in itertools.combinations(range(len(x)), 2))
    return total, np.array([[a - b for b in x] for a in x])


def walk(x):
    moves, path = [(0, 1), (1, 0), (0, -1)], [(0, 0)]
    for value in x:
        step = moves[int(abs(value) * 2.9)]
        path.append((path[-1][0] + step[0], path[-1][1] + step[1]))
    path.reverse()
    return np.array(path)


def halves(x):
    while x > 1e-3:
        yield x
        x = x / 2


def consumes(x):
    count = 0
    for value in halves(abs(x[0])):
        if value < abs(x[1]) / 50:
            break
        count += 1
    else:
        count = -1
    return count, list(halves(abs(x[2])))


def returns_early(x):
    if x[0] < 0.01:
        return "nothing to do", [0.5], None
    records = []
    for step, size in enumerate(halves(x[0]), 1):
        records.append((step, size))
        if size < abs(x[1]) / 50:
            break
    steps, sizes = zip(*records)  # noqa: B905
    return "done", list(sizes), np.array(steps)


def grows_in_a_branch_and_then_a_loop(x):
    found = []
    if x[0] > 0.5:
        found.append(x[0])
    for value in x:
        found.append(value)
    return found


def grows_in_unrolled_trips(x):
    found = [0.5]
    for i in range(4):
        found.append(x[i])
        if x[i] < -0.9:
            break
    for value in (1.0, 2.0, 3.0):
        found.append(value)
        if value * x[1] > 1:
            break
    return found


def grows_in_peeled_trips(x):
    found, total = [], 0
    for i in range(int(abs(x[0]) * 9)):
        total = total + x[:2]
        found.append(total[0] + i)
    return found


def grows_in_a_try(x):
    found = []
    try:
        found.append(x[0])
        found.append(1 / int(x[0] + 0.5))
    except ZeroDivisionError:
        found.append(-1.0)
    return found


def keeps_a_window(x):
    newest = []
    for value in x:
        newest.insert(0, value)
        if len(newest) > 5:
            del newest[-1]
    nearest = min((i for i in range(50) if x[i] > 0), key=lambda i: x[i])
    return sorted(newest), newest.index(max(newest)), nearest


@pytest.mark.parametrize(
    "function",
    [
        *[descent, peaks, flood, longest_rise, warping, distances, walk, consumes],
        *[grows_in_unrolled_trips, grows_in_peeled_trips, grows_in_a_try],
        *[counts_paths, returns_early, grows_in_a_branch_and_then_a_loop, keeps_a_window],
    ],
)
def test_one_short_program_gives_pythons_answer(function):
    assert compilations(agrees(function, (X,), (X[::-1].copy(),), (X / 300,))) == 1
    assert operations(function, X) < 500


def test_a_history_differentiates_maps_and_splits():
    agrees(trajectory, (X[:5], 100))
    assert operations(trajectory, X[:5], 100) == operations(trajectory, X[:5], 10_000)
    assert_close(gm.compile(trajectory)(split(X[:5], 3), 40), trajectory(X[:5], 40))

    def loss(x):
        return (trajectory(x, 40)[1] ** 2).sum()

    rows = X[:6].reshape(2, 3)
    assert_close(gm.compile(gm.vmap(gm.grad(loss)))(rows), np.array([*map(gm.grad(loss), rows)]))


def test_lists_that_are_zipped_between_their_changes():
    def remembers(x):
        steps, sizes = [], []
        while x @ x > 1e-3:
            weights, y = [], x.copy()
            for step, size in zip(reversed(steps), reversed(sizes), strict=False):
                weights.append(step @ y / size)
            for step, weight in zip(steps, reversed(weights), strict=False):
                y += 1e-3 * weight * step
            steps.append(x - y / 2)
            sizes.append(x @ x)
            x = y / 2
        return x

    agrees(remembers, (X[:3],))


def test_a_list_that_outgrows_its_room():
    def snapshots(u):
        found = []
        while u[0] < 40:
            u = u + 1
            found.append(u)
        return np.vstack(found)

    agrees(snapshots, (np.zeros(20_000),))


@dataclass
class Walker:
    x: np.ndarray
    path: list = field(default_factory=list)

    def run(self):
        for _ in range(40):
            self.x = np.cos(self.x)
            self.path.append(self.x.sum())


def test_the_callers_lists_grow_at_each_call():
    agrees(Walker.run, (Walker(X, [1.0]),))
    ours, pythons = Walker(X), Walker(X)
    compiled = gm.compile(lambda: ours.run())
    for _ in range(3):
        compiled(), pythons.run()
    assert_close(ours, pythons)
    assert compilations(compiled) == 1


def changed_after_it_is_appended(x):
    found = []
    for _ in range(34):
        x += 1
        found.append(x)
    return found


def changed_after_the_loop(x):
    found = []
    for _ in range(34):
        x = x + 1
        found.append(x)
    x[0] = 0
    return found


def changed_through_the_list(x):
    found = [x + i for i in range(34)]
    found[3][0] = 0
    return found


def one_row_many_times(x):
    rows = [[0.0] * 9] * 34
    for i in range(9):
        rows[i][i] = x[i % 2]
    return rows


def grows_as_it_is_read(x):
    found = [float(i) for i in range(34)]
    for value in found:
        if len(found) < 40:
            found.append(value)
    return found


def grows_under_a_branch_as_it_is_read(x):
    queue = [8.0]
    for value in queue:
        if value > abs(x[0]):
            queue.append(value / 2)
    return queue


def resumes_an_iterator(x):
    values = (2 * value for value in x[:5])
    for value in values:
        if value < 0:
            break
    return list(values)


@pytest.mark.parametrize("function", [grows_under_a_branch_as_it_is_read, resumes_an_iterator])
def test_an_iterator_that_tracing_cannot_follow_is_refused(function):
    with pytest.raises(gm.TraceError, match="iterat"):
        gm.compile(function)(X)


def beyond_64_bits(x):
    found = [1, 1]
    for _ in range(100):
        found.append(found[-1] + found[-2])
    return x * (found[-1] % 1000)


@pytest.mark.parametrize(
    "function",
    [
        changed_after_it_is_appended,
        changed_after_the_loop,
        changed_through_the_list,
        one_row_many_times,
        grows_as_it_is_read,
        beyond_64_bits,
    ],
)
def test_what_no_table_can_follow_is_unrolled(function):
    agrees(function, (X[:2],))


def test_what_can_be_neither_names_the_way_out():
    def aliased(x):
        found = []
        while x[0] < 5:
            x += 1
            found.append(x)
        return found

    with pytest.raises(gm.TraceError, match=r"copy\(\)"):
        gm.compile(aliased)(X.copy())
    with pytest.raises(IndexError, match="list index"):
        gm.compile(lambda x: [v for v in x if v > 2][0])(X)  # noqa: RUF015


def test_constants_in_traced_bodies():
    shapes, rounds = [], []

    def function(x):
        def body(y):
            shapes.append(y.shape)
            return y * 2

        for i in range(5):
            if x[i] > 0:
                rounds.append((1, "up"))
        return gm.while_loop(lambda y: y[0] < 9, body, x)

    compiled = gm.compile(function)
    compiled(X)
    traces = len(shapes)
    compiled(X)
    assert set(shapes) == {(50,)} and len(shapes) == traces
    assert rounds == [(1, "up")] * 2 * (X[:5] > 0).sum()
