"""What is a view in NumPy is one here."""

import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, modes, passes_in_job, split

import gradmesh as gm
from gradmesh.ir import INDEX, ArrayType, trace

VALUES = np.arange(1.0, 21).reshape(5, 4)
PLACES = [gm.asarray, lambda x: split(x, 3)]


def set_boundary(row):
    row[0] = row[-1] = 0


def ordinary_code(u):
    inner = u[1:-1]
    inner += 1
    for row in u:
        row /= row.sum()
    set_boundary(u[1])
    flat = u.reshape(-1)
    flat[::7] = -1
    u[2][3] = 5
    u.T[0] += 2
    return inner


def check_ordinary_code(place):
    for run in modes(ordinary_code):
        host, u = VALUES.copy(), place(VALUES)
        results = run(u), ordinary_code(host)
        assert_same(u, host)
        for result in results:
            result[0] = 9
        assert_same(u, host)


@pytest.mark.parametrize("place", PLACES)
def test_writes_pass_through_views(place):
    check_ordinary_code(place)


def across_processes():
    check_ordinary_code(lambda x: split(x, 2))


def test_views_across_processes():
    passes_in_job(across_processes)


def test_scalars_are_immutable():
    def function(a):
        element, total, box = a[1, 2], a.sum(), a[0, 0, ...]
        saved = element, total
        element += 1
        total *= 2
        box += 100
        a[1, 2] = -1
        return saved, element, total

    for run in modes(function):
        host, a = VALUES.copy(), gm.asarray(VALUES)
        assert_same([run(a), a], [function(host), host])


@pytest.mark.parametrize("place", PLACES)
def test_an_overlapping_vector_is_read_before_it_is_written(place):
    for key in (np.s_[::3], np.s_[gm.asarray(0) :: 3]):
        a = place(np.arange(30.0))
        a[key] = a[5:15]
        assert a[::3].tolist() == list(range(5, 15))


def test_setting_a_shape_leaves_other_views_alone():
    def function(a):
        b = a * 2
        row, column = b[1], b[:, 0]
        b.shape = -1
        row.shape = (2, 2)
        b[4:6] = column[:2] + row[1]
        return b, row, column

    with pytest.warns(DeprecationWarning):
        expected = function(VALUES)
    for run in modes(function):
        assert_same(run(gm.asarray(VALUES)), expected)
    with pytest.raises(gm.TraceError, match="reshape"):
        gm.compile(lambda a: setattr(a, "shape", -1))(VALUES)


def test_flags_make_an_array_read_only_but_not_its_older_views():
    def function(a):
        b = a * 2
        row = b[1]
        b.setflags(write=False)
        row[0] = -1
        flags = b.flags.writeable, b[0].flags.writeable, row.flags.writeable
        b.flags.writeable = True
        b[2] = 0
        return b, flags

    for run in modes(function):
        assert_same(run(gm.asarray(VALUES)), function(VALUES))
    (a := gm.asarray(VALUES)).flags["W"] = False
    with pytest.raises(ValueError, match="read-only"):
        a[0] += 1.0


@pytest.mark.parametrize("shape", [(4, 5), (3, 2), (5, 5)])
@pytest.mark.parametrize("order", "CF")
def test_resizing_in_place(shape, order):
    host, a = VALUES.copy(order), gm.asarray(VALUES, order=order)
    for x in (host, a):
        x.resize(shape, refcheck=False)
    assert_same(a, host)


def test_a_scalar_counts_and_pickles_as_numpys():
    count = gm.asarray([1, 3]).max()
    assert [0] * count == count * [0] == [0, 0, 0]
    assert pickle.loads(pickle.dumps(count)) in {3}


@pytest.mark.parametrize("place", PLACES)
def test_writes_through_flat_einsum_and_another_dtype(place):
    def function(a):
        square = a[:4]
        a.flat[::7] += a.flat[1]
        a += (a.flat + a.ravel()).reshape(5, 4)
        np.einsum("ii->i", square)[1:] *= 2
        pairs = a.view(complex)
        pairs *= 1j
        pairs.reshape(-1)[0] = 5
        a.view(np.uint32)[:, ::2] = 0

    function(expected := VALUES.copy())
    for run in modes(function):
        run(a := place(VALUES))
        assert_same(a, expected)


def test_the_parts_of_an_infinite_number_stay_apart():
    def function(z):
        z.imag[0] = np.inf
        z.real[1:] = z.imag[:-1]

    for run in modes(function):
        z = gm.asarray([1 + 2j, 3 + 4j])
        run(z)
        assert z.tolist() == [complex(1, np.inf), complex(np.inf, 4)]


def test_a_view_argument_compiles_once_for_all_positions():
    @gm.compile
    def smooth(row, other):
        row += 0.5 * other

    host, a = VALUES.copy(), gm.asarray(VALUES)
    for i in range(1, 5):
        smooth(a[i], a[i - 1])
        host[i] += 0.5 * host[i - 1]
    assert_same(a, host)
    assert smooth._cache.misses == 1


@pytest.mark.parametrize("place", [*PLACES, lambda x: gm.asarray(x, order="F").T])
def test_an_eager_write_does_not_copy_the_array(place):
    a = place(np.zeros((1000, 1000)))
    a.reshape(-1)[0] = 0
    kept = [a[5], a.T, a.reshape(-1), a[3, 3], a[7].copy(), np.asarray(a[8])]
    tracemalloc.start()
    a[1] = a[0] + 1
    a[2] = a[1]
    a[3, 4] += 1
    a[4, 1:] += a[2, 1:]
    kept[0] *= 2
    kept[1][6] = 3
    kept[2][7] = 0
    a[[8, 9], 2] = 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 10
    assert float(a.sum()) == 3000 + 3000 - 3


@pytest.mark.parametrize("place", PLACES)
def test_threads_write_to_their_own_parts(place):
    a = place(np.zeros((200, 64)))

    def work(column):
        a[:, column] = np.ones(200)
        a[:, column] += 1.0
        a[:, column] **= 2
        a[np.arange(100), column] = a.copy()[:100, column] + 1

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(64)))
    finally:
        sys.setswitchinterval(interval)
    assert_same(a, np.repeat([[5.0], [4.0]], 100, axis=0) * np.ones(64))


def test_an_update_of_one_element_traces_to_few_operations():
    def update(a, i, j):
        a, i, j = map(gm.Array, (a, i, j))
        a[i, j] += 1.0
        a[i, 1:] += 1.0
        return [a._read()]

    position = ArrayType((), INDEX)
    program, _ = trace(update, [ArrayType((9, 9), VALUES.dtype), position, position])
    names = [equation.op.name for equation in program.equations]
    assert names.count("DynamicUpdate") == names.count("CheckIndex") == 2
    assert len(names) <= 17


def test_an_export_is_in_row_major_order():
    w = gm.asarray(VALUES)
    saved = safetensors.numpy.save({"w": np.asarray(w.T)})
    assert_same(safetensors.numpy.load(saved)["w"], VALUES.T)
    assert_same(pickle.loads(pickle.dumps(w[::-2])), VALUES[::-2])


def test_the_shortcut_for_arithmetic_is_checked_for_nan():
    x = gm.asarray(np.zeros(3))
    assert gm.all(gm.isnan(x / x))
    with gm.check_finite(), pytest.raises(FloatingPointError):
        x / x
    with gm.check_finite(), pytest.raises(FloatingPointError):
        x[1:] /= 0.0
