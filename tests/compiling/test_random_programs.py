"""Compiled code against eager code. `PROGRAMS=1000:5000 pytest ...` tries other seeds."""

import os

import numpy as np
import pytest
from compiling.random_programs import namespace, random_program

import gradmesh as gm

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:120").split(":")))


def outcome(lines, devices, wrap):
    """All that three calls return and leave behind. Only the last runs with its memory shared."""
    names = namespace(devices)
    exec("\n".join(lines), names)
    f, found = wrap(names["f"]), []
    for i in (2, 3, 4):
        shared = [names[name].copy() for name in "abc" if i == 4]
        results = f(names["a"], names["b"], gm.asarray(i))
        found += [np.array(x) for x in (*results, *shared, *map(names.get, "abc"))]
        del results
    return found


def difference(lines, devices):
    expected = outcome(lines, devices, lambda f: f)
    try:
        actual = outcome(lines, devices, gm.compile)
    except Exception as error:
        return repr(error)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"array {number} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        tolerance = {"float32": 2e-3, "float64": 1e-9}.get(got.dtype.name, 0)
        scale = 1 + max(np.abs(x.astype(float)).max() for x in expected)
        wrong = ~(np.abs(got - wanted) <= tolerance * scale) if tolerance else got != wanted
        if wrong.any():
            return f"array {number} differs in {wrong.sum()} of {wrong.size} elements"
    return None


def shrunk(lines, devices):
    """The program without the lines that the difference does not need."""
    for number in reversed(range(len(lines))):
        end = number + 1
        while end < len(lines) and lines[end].startswith(lines[number].split("def")[0] + " "):
            end += 1
        shorter = lines[:number] + lines[end:]
        try:
            if difference(shorter, devices):
                lines = shorter
        except Exception:
            continue  # What is left is not a valid program.
    return lines


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_code_agrees_with_eager_code(seed, devices):
    lines = random_program(seed)
    if difference(lines, devices):
        lines = shrunk(lines, devices)
        pytest.fail("\n".join([difference(lines, devices), *lines]), pytrace=False)
