"""Slices whose bounds, and masks whose values, only compiled code knows."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, passes_in_job, split

import gradmesh as gm

A = np.random.default_rng(0).normal(size=(7, 5))
BOUNDS = [-9, -7, -3, -1, 0, 1, 2, 5, 7, 8]


def namespace(x):
    return gm if isinstance(x, gm.Array) else np


def agrees(function, cases, place=gm.asarray, first=A):
    """One compilation gives NumPy's results, writes and errors for all the cases."""
    compiled = gm.compile(lambda a, k: function(namespace(a), a, *k))
    for case in cases:
        host, x = first.copy(), place(first)
        try:
            with np.errstate(all="ignore"):
                expected = function(np, host, *case)
        except (IndexError, ValueError) as error:
            with pytest.raises(type(error)):
                compiled(x, np.array(case))
            continue
        try:
            assert_same([compiled(x, np.array(case)), x], [expected, host])
        except Exception as error:
            error.add_note(f"for {case}")
            raise


@pytest.mark.parametrize(("step", "devices"), [(1, 0), (1, 3), (3, 0), (-1, 0), (-2, 3)])
def test_any_bounds_read_and_write(step, devices):
    def function(xp, a, i, j):
        parts = [a[i:j:step].copy(), a[i::step, 1].copy(), a[2, :j:step] * 2]
        a[i:j:step] += 1
        a[:, j::step] = 2 * a[:, j::step]
        a[i : i + 2 * step : step, 1] = 7
        return parts

    place = (lambda x: split(x, devices)) if devices else gm.asarray
    agrees(function, itertools.product(BOUNDS, BOUNDS), place)


def assign(x, key, value):
    x[key] = value
    return x


CASES = {
    "sum": lambda xp, a, i, j: (a[:i].sum(), a[i:, :j].sum(axis=0), a[i:j].prod(axis=0)),
    "mean": lambda xp, a, i, j: (a[:i].mean(axis=0), a[i:, j:].var(), xp.std(a[:i, 0], ddof=1)),
    "max": lambda xp, a, i, j: (a[:i].max(), a[j:].argmin(), a[:i].argmax(axis=0)),
    "any": lambda xp, a, i, j: ((a[:i] > 1).any(axis=0), (a[j:] > -1).all()),
    "dot": lambda xp, a, i, j: (a[1, :i] @ a[2, :i], a[:i, :j] @ a[:j, i:], a[:i].T @ a[:i]),
    "unequal dot": lambda xp, a, i, j: a[:i, 0] @ a[j:, 1],
    "unequal sum": lambda xp, a, i, j: a[:i, 0] + a[j:, 1],
    "with fixed": lambda xp, a, i, j: a[:i, 0] * a[0],
    "unequal write": lambda xp, a, i, j: assign(a, np.s_[:i], a[j:] * 2),
    "flip": lambda xp, a, i, j: (xp.flip(a[:i]), a[i:, :j][::-2, ::-1], xp.roll(a[:i], 2, axis=0)),
    "concat": lambda xp, a, i, j: xp.concat([a[:i], a[:2], a[j:], a[:1]]),
    "stack": lambda xp, a, i, j: xp.stack([a[:i], 2 * a[:i]], axis=1),
    "flatten": lambda xp, a, i, j: (
        a[:i, :j].reshape(-1),
        a[:i].reshape(-1, 1, 5),
        a[:, j:].ravel(),
    ),
    "unflatten": lambda xp, a, i, j: (a[:i] * 1).reshape(5, -1),
    "to fixed": lambda xp, a, i, j: a[:i, :j].reshape(2, 5),
    "index": lambda xp, a, i, j: (a[:i][j], a[i:][-1], a[:i][np.array([0, 1])]),
    "slice of slice": lambda xp, a, i, j: (
        a[i:][1:] - a[i:][:-1],
        a[:i][j:][:2],
        xp.diff(a[:i, 0]),
    ),
    "write to slice": lambda xp, a, i, j: assign(a[i:], np.s_[1:, :j], 3.0),
    "write to result": lambda xp, a, i, j: assign(a[i:] * 2, np.s_[j:], a[0]),
    "cumulative": lambda xp, a, i, j: xp.cumulative_sum(a[i:, :j], axis=0, include_initial=True),
    "sort": lambda xp, a, i, j: (xp.sort(a[:i], axis=0), xp.argsort(a[j:, 0])),
    "search": lambda xp, a, i, j: (
        xp.searchsorted(xp.sort(a[:i, 0]), a[j:, 1]),
        xp.isin(a[:, 0], a[:i, 0]),
    ),
    "like": lambda xp, a, i, j: (xp.ones_like(a[:i]), xp.zeros(a[j:].shape), a[:i, :j].size + 0),
    "einsum": lambda xp, a, i, j: xp.einsum("ab,ac,c->b", a[:i], a[:i, :j], a[0, :j]),
    "batch": lambda xp, a, i, j: (
        (m := a[:i, :4].reshape(-1, 2, 2)) @ m * xp.linalg.det(m)[:, None, None]
    ),
    "window": lambda xp, a, i, j: (a[i : i + 3] * 2, a[2 * j : 2 * j + 2].sum()),
    "gather": lambda xp, a, i, j: a[0][xp.astype(abs(a[:i, 0]) * 3, xp.int64)],
    "scatter": lambda xp, a, i, j: assign(a, xp.argsort(a[:i, 0]), a[:i] * 2),
    "mask": lambda xp, a, i, j: (a[a > i - 3], a[a[:, 0] > j - 2], a[:, a[0] < i - 2].mean(axis=1)),
    "mask of slice": lambda xp, a, i, j: (a[:i, :j][a[:i, :j] > 0], a[i:][a[i:, 0] > 0][::-1]),
    "mask and index": lambda xp, a, i, j: a[a[:, 0] > i - 3, 1:j],
    "mask of mask": lambda xp, a, i, j: (b := a[a > i - 3])[b < j - 1],
    "masked update": lambda xp, a, i, j: assign(
        a, m := a > i - 3, xp.log(a[m] - i + 3) + a[m] ** 2
    ),
    "masked rows": lambda xp, a, i, j: assign(a, a[:, 0] > 0, xp.flip(a[a[:, 0] > 0], axis=0)),
    "masked by count": lambda xp, a, i, j: assign(a, a > 0.5, -a.reshape(-1)[: 2 * i + j]),
    "masked slice": lambda xp, a, i, j: assign(a[:i], a[:i] > 0, -a[:i][a[:i] > 0]),
    "nonzero": lambda xp, a, i, j: (xp.nonzero(a[:j] > i - 3), a[xp.nonzero(a > i - 3)]),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_functions_ignore_the_padding(name):
    place = [gm.asarray, lambda x: split(x, 3)][list(CASES).index(name) % 2]
    agrees(CASES[name], itertools.product([0, 1, 2, 5, 7], [0, 1, 2, 5, 6]), place)


def test_a_window_has_a_fixed_length_where_one_is_needed():
    def function(a, i):
        window = a[i : i + 3, :3]
        return gm.linalg.det(window) * len(window)

    compiled = gm.compile(function)
    assert_same(compiled(A, np.int64(2)), np.linalg.det(A[2:5, :3]) * 3)
    with pytest.raises(IndexError, match="ran off the end"):
        compiled(A, np.int64(5))


def test_what_needs_a_fixed_length_raises():
    for function in (gm.fft.rfft, gm.Array.__len__, lambda x: gm.linalg.qr(x[:, None] * x)):
        with pytest.raises(gm.TraceError):
            gm.compile(lambda a, function=function: function(a[a > 0]))(A)


def test_an_error_names_the_users_line():
    with pytest.raises(ValueError, match=r"got 3 and 2 \(test_slices.py:\d+\)"):
        gm.compile(lambda a, k: a[: k[0], 0] @ a[: k[1], 1])(A, np.array([2, 3]))


def test_equal_lengths_need_no_check():
    def function(a, k):
        i, j = k
        x = a[i:j, 0]
        return x @ a[i:j, 1] + (x[1:] * x[:-1]).sum() + (a[a > 0] * (2 * a)[a > 0]).sum()

    program = gm.compile(function).explain(A, np.array([1, 4]))._lowered.program
    assert not any(equation.op.bodies for equation in program.equations)


def test_the_padding_is_not_checked_for_nan():
    compiled = gm.compile(gm.value_and_grad(lambda a: gm.log(a[a > 0]).sum()))
    with gm.check_finite():
        assert_same(compiled(A), (np.log(A[A > 0]).sum(), np.where(A > 0, 1 / A, 0)))


def test_a_norm_of_zeros_has_a_gradient():
    gradient = gm.compile(gm.grad(lambda a, k: gm.sqrt((a[: k[0]] ** 2).sum())))
    assert_same(gradient(np.zeros(4), np.array([2])), np.zeros(4))


def across_processes():
    for name in ("dot", "concat", "mask", "write to slice", "unequal dot"):
        cases = [(2, 5), (7, 0)] if name != "unequal dot" else [(2, 5)]
        agrees(CASES[name], cases, lambda x: split(x, 2))


def test_across_processes():
    passes_in_job(across_processes)


def test_a_check_that_many_lines_share_names_the_line_that_failed():
    def product(a, b):
        first = int(a) * int(a)
        return first, int(b) * int(b)

    for numbers, line in (((2**40, 1), 1), ((1, 2**40), 2)):
        with pytest.raises(OverflowError) as caught:
            gm.compile(product)(*map(np.array, numbers))
        assert caught.traceback[-1].lineno + 1 == product.__code__.co_firstlineno + line
