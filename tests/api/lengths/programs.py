"""Random programs over arrays whose lengths depend on the integers `k` and on masks.

They run as those of `api.views.programs` do. Many make NaN or infinities in their padding.
"""

import warnings

import numpy as np
from api.views.programs import run

# A program must run for each of these.
KS = [(2, 4), (1, 3), (3, 5)]
_BOUNDS = ["", "", "k[0]", "k[1]", "k[0] + 1", "-k[0]", "k[1] - k[0]", "1", "-1"]


def _slice(rng):
    if rng.random() < 0.15:
        return f"k[0]:k[0] + {rng.integers(1, 4)}"
    return f"{rng.choice(_BOUNDS)}:{rng.choice(_BOUNDS)}:{rng.choice([1, 1, 1, 1, 2, -1])}"


def _key(rng, ndim):
    entries = [
        _slice(rng) if rng.random() < 0.8 else rng.choice(["0", "-1", "k[0]"]) for _ in range(ndim)
    ]
    return ", ".join([*entries[: rng.integers(1, ndim + 1)], "..."])


def _statement(rng, x):
    n, m = (max(rng.integers(len(x), size=2)) for _ in range(2))
    a, b, ndim = f"x[{n}]", f"x[{m}]", x[n].ndim
    if not ndim:
        return f"x.append({a} * {b})"
    axis, key, mask = rng.integers(ndim), _key(rng, ndim), f"{a} > {rng.normal() / 2:.2f}"
    results = [
        *[f"{a}[{key}]"] * 6,
        f"{a}[{mask}]",
        f"xp.log({a}[{a} > 0.01])",
        f"{a}[{a}.sum(axis={tuple(range(1, ndim))}) > 0.01]",
        f"xp.log({a} * {a} + ({a} * 0 + xp.ones_like({a})))",
        f"{a} / xp.cumulative_sum(xp.ones_like({a}), axis={axis})",
        f"{a} * xp.sin({b})",
        f"{a} * xp.cos({b}.sum())",
        f"{a} - {a}.mean(axis={axis}, keepdims=True)",
        f"{a}.max(axis={axis})",
        f"xp.cos({a}).prod(axis={axis})",
        f"xp.sin({a} @ {b})",
        f"{a}.T @ xp.cos({a})",
        f"{a}.T",
        f"{a}.flatten()",
        f"{a}.reshape(-1, 1, *{a}.shape[1:]).copy()",
        f"xp.flip({a}, axis={axis})",
        f"xp.concat([{a}, {b}], axis={axis})",
        f"xp.concat([{a}[{_slice(rng)}], {a}])",
        f"xp.cumulative_prod(xp.cos({a}), axis={axis})",
        f"xp.sort({a}, axis={axis})",
        f"xp.roll({a}, 1, axis={axis})",
    ]
    writes = [
        f"{a}[{key}] *= xp.cos({a}[{key}])",
        f"{a}[{key}] = xp.sin({b}.sum())",
        f"{a}[{key}] += xp.sin({b})",
        f"{a}[{mask}] = xp.sin({a}[{mask}])",
        f"{a}[{mask}] = xp.sin(xp.flip({a}[{mask}]))",
    ]
    return str(rng.choice(writes)) if rng.random() < 0.25 else f"x.append({rng.choice(results)})"


def generate(rng, firsts, length):
    """Statements that NumPy runs without a warning, from each array and its `k`."""
    statements = []
    while len(statements) < length:
        statement = _statement(rng, run(statements, [firsts[0].copy()], KS[0]))
        try:
            with warnings.catch_warnings(action="error"):
                ends = [
                    run([*statements, statement], [a.copy()], k)
                    for a, k in zip(firsts, KS, strict=True)
                ]
        except IndexError, ValueError, TypeError, RuntimeWarning:
            continue
        if ends[0][-1].size in range(1, 200) and np.ndim(ends[0][-1]) < 4:
            statements.append(statement)
    return statements
