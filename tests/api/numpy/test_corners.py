"""Options, dtypes and corner cases: each line of `corners.txt`, as NumPy runs it."""

import itertools
import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same

import gradmesh as gm

LINES = (Path(__file__).parent / "corners.txt").read_text().splitlines()
# One in so many calls is also compiled, and split. `EVERY=1` checks them all.
EVERY = int(os.environ.get("EVERY", "40"))
ERRORS = (IndexError, TypeError, ValueError, ZeroDivisionError, OverflowError)


def arrays():
    rng = np.random.default_rng(5)
    x, v = rng.normal(size=(3, 4)), rng.normal(size=7)
    odd = np.array([1.5, -2.25, 7e3, 0.0, -0.0, 1e-310, np.inf, -np.inf, np.nan])
    holes = np.array([[1, 0, 0, 1], [1, 0, 1, 0], [1, 0, 0, 0]], bool)
    return {
        "x": x, "v": v, "v4": rng.normal(size=4), "t": rng.normal(size=(2, 3, 4)),
        "s": np.array(0.75), "e": np.zeros((0, 3)), "z": x + 1j * rng.normal(size=(3, 4)),
        "n": np.where(holes, np.nan, x), "h": x.astype(np.float16), "odd": odd,
        "odd32": odd.astype(np.float32), "i": rng.integers(-4, 6, (3, 4)),
        "i8": np.array([3, -7, 100, 0, -128, 12, 3], np.int8),
        "u8": np.array([9, 200, 3, 3, 0, 255, 17], np.uint8),
    }  # fmt: skip


def poke(result):
    result[...] = 42
    return result


def alternatives(text):
    """They are parted by a comma with no space after it."""
    return re.split(r",(?! )", text)


def expanded(line):
    parts = re.split(r"\{(.*?)\}", line)
    choices = [alternatives(part) if n % 2 else [part] for n, part in enumerate(parts)]
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def placed(x, devices):
    return gm.asarray(x, device=gm.Layout(["d"][: x.ndim], gm.Mesh({"d": devices})))


def outcome(run, given):
    try:
        return run(given)
    except ERRORS as error:
        return error


def check(text, index, is_traceable):
    code = compile(text, text, "eval")
    hosts = {name: x for name, x in arrays().items() if name in code.co_names}

    def runner(module):
        return lambda given: eval(code, {"np": module, "poke": poke, **given})

    with warnings.catch_warnings(action="ignore"):
        wanted = outcome(runner(np), {name: x.copy() for name, x in hosts.items()})
    # On a mesh, no shortcut to NumPy takes the place of a composition.
    runs = [("eager", runner(gm), gm.asarray), ("on a mesh", runner(gm), lambda x: placed(x, 1))]
    if index % EVERY == 0:
        run = gm.compile(runner(gm)) if is_traceable else runner(gm)
        runs.append(("split", run, lambda x: placed(x, 3)))
    for mode, run, place in runs:
        found = outcome(run, {name: place(x) for name, x in hosts.items()})
        if isinstance(wanted, Exception):
            assert isinstance(found, ERRORS), f"{mode}: NumPy raises {wanted!r}"
            continue
        assert not isinstance(found, Exception), f"{mode}: {found!r}"
        assert_same(found, wanted)


@pytest.mark.parametrize("line", [x for x in LINES if x[:1] not in "#"], ids=lambda x: x[:40])
def test_as_in_numpy(line):
    """A line that begins with `!` gives a shape that depends on the data."""
    failures = []
    for index, text in enumerate(expanded(line.removeprefix("!")), len(line)):
        try:
            check(text, index, is_traceable=not line.startswith("!"))
        except Exception as error:
            failures.append(f"{text}: {type(error).__name__} {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
