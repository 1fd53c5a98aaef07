"""What becomes of particular loops: NumPy's values, by the statements that make them fast."""

import numpy as np
import pytest

import gradmesh as gm
from gradmesh.backends.native import codegen

RNG = np.random.default_rng(0)


@pytest.fixture
def statements(monkeypatch, capsys):
    """Checks a function against NumPy, and gives its statements on three cores."""
    monkeypatch.setenv("GRADMESH_SHOW", "statements")
    monkeypatch.setattr(codegen, "core_count", lambda: 3)

    def run(function, *arguments):
        ours, theirs = ([x.copy() if np.ndim(x) else x for x in arguments] for _ in "ab")
        found, wanted = gm.compile(function)(*ours), function(*theirs)
        for x, y in zip([found, *ours], [wanted, *theirs], strict=True):
            if y is not None:
                np.testing.assert_allclose(x, y, rtol=1e-11, atol=1e-11)
        return capsys.readouterr().err

    return run


def test_a_triangular_nest_is_kernels_with_no_checks(statements):
    def rank_update(c, a):
        for i in range(len(a)):
            for k in range(a.shape[1]):
                c[i, : i + 1] += a[i, k] * a[: i + 1, k]

    text = statements(rank_update, RNG.random((70, 70)), RNG.random((70, 50)))
    assert "While" not in text and "Check" not in text


def test_a_recurrence_keeps_its_order(statements):
    def smooth(x):
        for j in range(1, x.shape[1]):
            x[:, j] += 0.5 * x[:, j - 1]

    assert "in order" in statements(smooth, RNG.random((101, 37)))


def test_a_small_branch_becomes_a_selection(statements):
    def add_large(h, x):
        count = 0
        for i in range(len(x)):
            if x[i] > 0.5:
                h[i] += x[i]
                count += 1
        return count

    assert "While" not in statements(add_large, RNG.random(1001), RNG.random(1001))


def test_indices_are_checked_before_a_loop_of_unknown_length(statements):
    def differences(out, x, n):
        for i in range(n):
            out[i] = x[i + 1] - x[i]

    for n in (-5, 0, 1, 49):
        text = statements(differences, np.zeros(60), RNG.random(50), n)
        assert "\nWhile" not in text
    for n in (50, 61, 2**62):
        with pytest.raises(IndexError, match="index 50 is out of bounds"):
            gm.compile(differences)(np.zeros(60), RNG.random(50), n)


def test_a_loop_of_products_over_a_triangle_runs_as_products(statements):
    def gram(x, out):
        for i in range(x.shape[1]):
            out[i, i:] = x[:, i] @ x[:, i:]
        return x.T @ x

    assert statements(gram, RNG.random((201, 301)), np.zeros((301, 301))).count("Product") >= 6


def test_a_large_histogram_is_divided(statements):
    def counts(out, bins, weights):
        np.add.at(out, bins, weights)

    bins = RNG.integers(-9, 9, 70_001)
    assert "Parallel" in statements(counts, RNG.random((9, 2)), bins, RNG.random((70_001, 2)))


@pytest.mark.parametrize("n", [0, 1, 77, 299, 700])
def test_products_of_slices_stop_at_their_lengths(statements, n):
    def attend(x, w, n):
        rows = np.tanh(x[:, :n] @ w)
        return ((rows @ rows.mT) @ x[:, :n]).sum(axis=1)

    text = statements(attend, RNG.random((2, 700, 40)), RNG.random((40, 50)) / 40, np.int64(n))
    assert "limits=(None, None, None)" not in text and "Product" in text


def escape(steps, counts, points):
    total = 0.0
    for i in range(len(points)):
        z, n = 0.0, 0
        while abs(z) < 2 and n < 40:
            z, n = z * z + points[i], n + 1
        steps[i] = n
        counts[n] += 1
        total += z
    return total


def test_independent_trips_and_their_totals_are_shared_among_cores(statements):
    arguments = np.zeros(1003, int), np.arange(41), RNG.uniform(-1, 1, 1003)
    assert "Job" in statements(escape, *arguments)
    assert len({float(gm.compile(escape)(*map(np.copy, arguments))) for _ in range(3)}) == 1


@pytest.mark.parametrize("place", [0, 500, 1002])
def test_a_bad_index_in_any_cores_trips_raises(statements, place):
    def lengths(out, table, rows):
        for i in range(len(rows)):
            for j in range(1, 200):
                out[i] = out[i] * 0.5 + table[rows[i], j]

    rows = np.zeros(1003, int)
    assert "Job" in statements(lengths, np.zeros(1003), RNG.random((5, 200)), rows)
    rows[place] = 7
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        gm.compile(lengths)(np.zeros(1003), RNG.random((5, 200)), rows)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_arrays_that_swap_memory_end_in_their_own(statements, steps):
    def flow(u, v, p, steps):
        for _ in range(steps):
            before = u.copy()
            for _ in range(steps + 1):
                p[1:-1] = p[2:] - p[:-2] + v[1:-1]
            u[1:-1] = before[2:] + v[:-2] + p[1:-1]
            v[1:-1] = before[:-2] - v[2:]

    statements(flow, *RNG.random((3, 2500)), steps)


def test_a_loop_over_a_slice_stays_within_its_length(statements):
    def substitute(lower, x):
        for i in range(len(x)):
            x[i] -= np.tanh(lower[i, :i]) @ x[:i]
            x[:i] += 0.01 * np.flip(x[:i])

    text = statements(substitute, RNG.random((90, 90)) / 90, RNG.random(90))
    inside = text.split("While")[1].splitlines()
    assert all(">= 0" in line for line in inside if line.startswith("  Kernel(i0"))
