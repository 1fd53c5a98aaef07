"""Choices that save passes over memory, at the sizes at which they are made."""

import re
import runpy

import numpy as np
import pytest

import gradmesh as gm
from gradmesh.backends.native import codegen

RNG = np.random.default_rng(0)


@pytest.fixture
def statements(monkeypatch, capsys):
    """Runs a function both ways, compares, and gives the statements that it compiled to."""

    def run(function, *arguments):
        own, given = ([np.copy(x) for x in arguments] for _ in "og")
        expected = function(*own)
        monkeypatch.setenv("GRADMESH_SHOW", "statements")
        monkeypatch.setattr(codegen, "core_count", lambda: 2)
        np.testing.assert_allclose(gm.compile(function)(*given), expected, rtol=1e-9)
        for x, y in zip(given, own, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-9)
        return capsys.readouterr().err

    return run


def test_passes_over_a_large_matrix_share_its_rows(statements):
    def slope(x, w):
        return x.T @ np.tanh(x @ w)

    assert statements(slope, RNG.random((40_009, 50)), RNG.random(50)).count("Job(") == 1


def test_a_product_runs_in_blocks_with_its_neighbours(statements):
    def network(x, a, b):
        return np.maximum(x @ a - 4, 0) @ b

    text = statements(network, RNG.random((20_001, 16)), RNG.random((16, 100)), np.eye(100))
    assert text.count("Job(") == 1


def test_rows_that_need_other_rows_wait_for_them(statements):
    def centred(x):
        y = np.exp(x)
        return y[::-1] / y.sum(axis=1, keepdims=True) + y.max(axis=0)

    statements(centred, RNG.random((2000, 1000)))


def test_a_matrix_that_a_loop_reads_by_columns_is_stored_so(statements):
    def sweeps(x, r):
        for _ in range(20):
            for j in range(x.shape[1]):
                r -= x[:, j] * (x[:, j] @ r) / len(r)
        return r

    text = statements(sweeps, RNG.random((70, 30)), RNG.random(70))
    assert "30*i0" not in text[text.index("While") :]


def test_a_strided_write_touches_only_its_elements(statements):
    def mark(x):
        x[1::3, ::-2] += 1
        return x[2]

    assert "remainder" not in statements(mark, RNG.random((50, 41)))


def test_state_that_shrinks_costs_only_its_length(statements):
    def survivors(x, y):
        for _ in range(20):
            if not len(x):
                break
            x = x * y
            x, y = x[x > 0.01], y[x > 0.01]
        return x.sum() + y.sum()

    text = statements(survivors, *RNG.random((2, 500)))
    assert "Reject" not in text
    assert not re.search(r"Kernel\(i0 < 500 by \d+\)", text[text.index("While") :])


def test_the_gradient_of_a_loop_over_sparse_rows_keeps_no_padding():
    rows, count = 2000, 200_000
    starts, columns = np.arange(rows + 1) * 3, RNG.integers(rows, size=count)
    values, x = RNG.random(count), RNG.random(rows)

    def total(values, x):
        y = np.zeros(rows)
        for i in range(rows):
            y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
        return y.sum()

    gradient = gm.compile(gm.grad(total))
    np.testing.assert_allclose(gradient(values, x)[: 3 * rows], x[columns[: 3 * rows]])


@pytest.mark.parametrize("key", ["i * i :: i", "i:-3:i", ":: i + 1", "-i::i", "500::i"])
def test_a_write_with_a_traced_step_stays_in_its_loop(statements, key, tmp_path):
    (path := tmp_path / "sieve.py").write_text(
        "def sieve(x):\n"
        "    for i in range(2, 40):\n"
        "        if x[0, i] > 0.3:\n"
        f"            x[:, {key}] = x[:, i : i + 1] / 2\n"
        f"        x[1:, {key}] += x[0, i]\n"
        "    return x[1]\n"
    )
    text = statements(runpy.run_path(str(path))["sieve"], RNG.random((3, 300)))
    assert key == "500::i" or "While" in text


def factorise(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return np.log(np.diagonal(a)).sum()


def test_a_gradient_undoes_small_writes_and_keeps_no_slices(monkeypatch, capsys):
    a, direction = RNG.random((12, 12)) + 12 * np.eye(12), RNG.random((12, 12))
    gradient, inverse = gm.grad(lambda a: factorise(a.copy())), np.linalg.inv(a)
    second = gm.compile(gm.grad(lambda a: (gradient(a) * direction).sum()))(a)
    np.testing.assert_allclose(second, -inverse.T @ direction.T @ inverse.T, atol=1e-14)
    monkeypatch.setenv("GRADMESH_SHOW", "simplify")
    np.testing.assert_allclose(gm.compile(gradient)(a), inverse.T, atol=1e-14)
    assert set(re.findall(r"tape of \w+\[(.*?)\]", capsys.readouterr().err)) <= {"", "1, 1"}


def test_one_value_is_written_at_chosen_positions_as_they_lie(statements):
    def mark(x, counts, rows, columns):
        is_high = x > 0.5
        counts[rows[is_high], columns[is_high]] = 7
        np.add.at(counts[0], columns[~is_high], 1)
        return counts[1]

    text = statements(mark, RNG.random(40), np.zeros((9, 9), int), *RNG.integers(-9, 9, (2, 40)))
    assert not re.search(r"\[i0\] add=", text)
