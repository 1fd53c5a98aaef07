"""Compiled code against eager code. `PROGRAMS=1000:5000 pytest ...` tries other seeds."""

import os
import random
from functools import partial

import numpy as np
import pytest
from backends.random_programs import namespace, random_program

import gradmesh as gm
from gradmesh.backends import lowered
from gradmesh.backends.native import codegen, target
from gradmesh.backends.native.emit import polling
from gradmesh.backends.native.ir.tensors import Order
from gradmesh.backends.native.lower import contractions, inlining, updates
from gradmesh.backends.native.lower.storage_order import Reordering
from gradmesh.backends.native.schedule import divide_among_cores, register_tiles, row_blocks
from gradmesh.primitives.communication import messages

SEEDS = range(*map(int, os.environ.get("PROGRAMS", "0:320").split(":")))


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


def sensitivities(lines, devices, expected):
    """How far each array moves if the inputs change in their last bits."""
    noise = "np.random.default_rng(1).integers(-2, 3, {0}.shape) * np.finfo({0}.dtype).eps"
    nudges = [f"{name} *= 1 + {noise.format(name)}" for name in "abc"]
    nudged = outcome([*lines, *nudges], devices, lambda f: f)
    return [np.abs(x - y).max() for x, y in zip(nudged, expected, strict=True)]


def difference(lines, devices):
    expected = outcome(lines, devices, lambda f: f)
    try:
        actual = outcome(lines, devices, gm.compile)
    except Exception as error:
        return repr(error)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"array {number} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        wrong = (got != wanted) & ((got == got) | (wanted == wanted))
        if tolerance := {"float32": 5e-4, "float64": 1e-10}.get(got.dtype.name):
            # Each output has its own scale, but cancelling leaves the rounding of larger ones.
            residue = 32 * np.finfo(got.dtype).eps * max(np.abs(x).max() for x in expected)
            wrong &= ~(np.abs(got - wanted) <= tolerance * np.abs(wanted).max() + residue)
            # A sine of a large value magnifies rounding, in eager code as much as in compiled.
            if wrong.any():
                moved = sensitivities(lines, devices, expected)[number]
                wrong &= ~(np.abs(got - wanted) <= 8 * moved)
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


def any_storage(rng, program):
    lengths = {x.shape[-1] for equation in program.walk() for x in equation.operands if x.shape}
    copied = [p for p, x in enumerate(program.inputs) if x.ndim > 1 and rng.random() < 0.5]
    return Reordering({n: rng.choice(list(Order)) for n in sorted(lengths)}, tuple(copied))


def random_machine(seed, monkeypatch):
    """Choose the processor and the mesh, and return the number of devices."""
    rng = random.Random(f"machine {seed}")
    cores = rng.choice([1, 2, 3, 8])
    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")
    monkeypatch.setenv("GRADMESH_TARGET", rng.choice([*target.NAMED, "avx512", ""]))
    monkeypatch.setattr(codegen, "core_count", lambda: cores)
    if rng.random() < 0.5:
        # Small arrays then take the paths of large ones.
        monkeypatch.setattr(divide_among_cores, "LEAST_WORK", 4)
        monkeypatch.setattr(register_tiles, "LEAST_TILED_WORK", 0)
        monkeypatch.setattr(updates, "LEAST_RENEWED", 0)
        monkeypatch.setattr(inlining, "UNCACHED_BYTES", 0)
        for name in ("LEAST_TERMS", "LEAST_SIDE", "LEAST_BAND"):
            monkeypatch.setattr(contractions, name, 3)
        monkeypatch.setattr(polling, "LONG_WORK", 1000)
        monkeypatch.setattr(lowered, "IN_PLACE_BYTES", 0)
        monkeypatch.setattr(messages, "COPY_LIMIT", 64)
    devices = rng.choice([1, 1, 1, 1, 3, 4])
    if rng.random() < 0.5:
        monkeypatch.setattr(row_blocks, "LARGE_CACHES", 0)
        for name in ("KERNEL_ROWS", "PRODUCT_ROWS", "RUN_BYTES"):
            monkeypatch.setattr(row_blocks, f"LEAST_{name}", rng.choice([1, 2]))
        monkeypatch.setattr(row_blocks, "LEAST_BLOCKS_PER_CORE", 2)
    if rng.random() < 0.3:
        monkeypatch.setattr(codegen, "proposed_storage", partial(any_storage, rng))
        monkeypatch.setattr(codegen, "is_faster", lambda *blocks: True)
    return devices


# A product cut to one column, and a result written over memory that peers still read.
@pytest.mark.parametrize("seed", [*SEEDS, 41724, 50743])
def test_compiled_code_agrees_with_eager_code(seed, monkeypatch, run_by_numpy):
    devices = random_machine(seed, monkeypatch)
    lines = random_program(seed)
    if difference(lines, devices):
        lines = shrunk(lines, devices)
        pytest.fail("\n".join([difference(lines, devices), *lines]), pytrace=False)
    assert not run_by_numpy
