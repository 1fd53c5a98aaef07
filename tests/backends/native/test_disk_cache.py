"""Machine code on disk and in memory."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, split

import gradmesh as gm
from gradmesh.backends.native import disk_cache
from gradmesh.backends.native.llvm import jit
from gradmesh.backends.native.runtime.library import library


@pytest.fixture
def folder(tmp_path, monkeypatch):
    library()
    monkeypatch.setenv("GRADMESH_CACHE_DIR", str(tmp_path))
    return disk_cache.location()


@pytest.fixture
def assembled(monkeypatch):
    texts, assemble = [], jit.assemble
    monkeypatch.setattr(
        jit, "assemble", lambda text, *rest: texts.append(text) or assemble(text, *rest)
    )
    return texts


def call():
    assert float(gm.compile(lambda x: gm.sum(x * 3))(split(np.arange(5.0), 2))) == 30


def test_another_process_finds_the_code(folder):
    script = """
import gradmesh as gm
x = gm.relayout(gm.arange(5.0), gm.Layout(["d"], gm.Mesh({"d": 2})))
def loss(x):
    gm.callback(print, x[1])
    return gm.sum(gm.scan(lambda h, y: (h * y, h), 1.0, gm.sort(x + 1))[1])
print(float(gm.compile(gm.grad(loss))(x)[3]))
"""
    for before in ("", "import gradmesh.backends.native.llvm.jit as jit; del jit.assemble"):
        output = subprocess.check_output([sys.executable, "-c", before + script], text=True)
        assert output.split() == ["1.0", "6.0"]
    assert folder.stat().st_mode & 0o077 == 0


def test_programs_that_differ_a_little_do_not_share_code(folder):
    x = np.arange(1.0, 7).reshape(2, 3)
    functions = [
        *(lambda x, c=c: gm.copysign(x, c) + c for c in (0.0, -0.0, 0.1, np.nextafter(0.1, 1))),
        *(lambda x, c=c: x * c for c in (x, -x)),
        *(lambda x, a=a: gm.cumulative_sum(x, axis=a) for a in (0, 1)),
        *(lambda x, f=f: gm.cond(x[0, 0] > 0, f, gm.abs, x) for f in (gm.negative, gm.square)),
        *(lambda x, c=c: gm.callback(lambda x: x + c, x, result=x) for c in (1, 2)),
    ]
    for function in functions:
        np.testing.assert_array_equal(gm.compile(function)(x), function(x))


def test_code_of_another_processor_is_not_used(folder, assembled, monkeypatch):
    call(), call()
    monkeypatch.setenv("GRADMESH_TARGET", "sse2")
    call()
    monkeypatch.setattr(disk_cache, "_toolchain", lambda: "another")
    call()
    assert len(assembled) == 3


def test_a_damaged_entry_is_replaced(folder, assembled):
    call()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for count, damaged in enumerate([b"", whole[:-1], whole[:-99] + bytes(99)], 2):
        entry.write_bytes(damaged)
        call(), call()
        assert len(assembled) == count


def test_a_folder_that_others_can_write_to_is_not_used(folder, assembled, monkeypatch):
    call()
    folder.chmod(0o777)
    call()
    folder.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    call()
    assert len(assembled) == 3


@pytest.mark.parametrize("setting", ["", os.devnull])
def test_no_folder_is_needed(monkeypatch, assembled, setting):
    library()
    assembled.clear()
    monkeypatch.setenv("GRADMESH_CACHE_DIR", setting)
    call(), call()
    assert len(assembled) == 2


def test_concurrent_writers_stay_within_the_bound(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 1 << 16)

    def work(_):
        for number in range(200):
            content = bytes([number]) * 3000
            assert disk_cache.cached(str(number), lambda: content) == content

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert 0 < sum(path.stat().st_size for path in folder.iterdir()) <= disk_cache.MOST_BYTES


def test_the_code_of_a_dropped_function_is_freed(monkeypatch):
    def code_bytes():
        with open("/proc/self/maps") as maps:
            rows = [row for row in map(str.split, maps) if "x" in row[1] and len(row) == 5]
        return sum(int(b, 16) - int(a, 16) for a, b in (row[0].split("-") for row in rows))

    call(), gc.collect()
    before, weights = code_bytes(), np.arange(3.0)
    functions = [gm.compile(lambda x, n=n: x * weights + n) for n in range(5)]
    results = [function(split(weights, 2)) for function in functions]
    assert code_bytes() > before
    first = weakref.ref(functions[0])
    del functions
    gc.collect()
    assert (first(), code_bytes()) == (None, before)
    assert_same(results[4], weights**2 + 4)
