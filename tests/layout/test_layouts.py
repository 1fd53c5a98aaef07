"""Meshes and layouts: who holds what, moving it, showing it, and the errors."""

import itertools
import math

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, layouts, modes, passes_in_job, split, vectors

import gradmesh as gm

GRID = gm.Mesh({"x": 2, "y": 3})
ROWS = gm.Layout(["x"], GRID)


def check_vectors():
    cases = [c for c in vectors("layouts") if len(c["components"]) % gm.process_count() == 0]
    assert len(cases) > 10
    for case in cases:
        layout, array = gm.Layout(case["specs"], gm.Mesh(case["mesh"])), np.array(case["array"])
        own = [np.array(case["components"][d]) for d in layout.mesh.local_device_ids]
        assert_same(gm.unpack(gm.relayout(array, layout)), own)
        assert_same(gm.pack(own, layout), array)
        for make in modes(lambda x: gm.relayout(x + 0, layout)):
            assert_same(gm.unpack(make(array)), own)


def check_reported_cases():
    def shift_up(x):
        return gm.concat([x[1:], gm.full((1, 16), -1.0)])

    def counting(*shape):
        return np.arange(float(math.prod(shape))).reshape(shape)

    square = counting(16, 16)
    shifted = np.concatenate([square[1:], np.full((1, 16), -1.0)])
    cases = [
        (gm.mean, split(counting(3, 4), 2), 5.5),
        (gm.mean, split(counting(1, 4), 2), 1.5),
        (lambda x: gm.sum(x) + 10, split(np.arange(10), 2), 55),
        (gm.argmax, split(np.array([10, 5, 3, 8]), 2), 0),
        (lambda x: gm.reshape(x, (16, 6)), split(counting(12, 8), 4, 1), counting(16, 6)),
        (lambda x: gm.reshape(x, (-1,)), split(counting(6, 256), 4), counting(1536)),
        (gm.cumulative_sum, split(counting(11), 4), np.cumsum(counting(11))),
    ]
    for dims in ({"x": 8, "y": 1}, {"x": 2, "y": 4}):
        cases.append((shift_up, gm.relayout(square, gm.Layout(["x", "y"], gm.Mesh(dims))), shifted))
    for function, x, expected in cases:
        for each in modes(function):
            assert_same(each(x), expected)


def check_one_key_gives_one_array():
    def draw(key):
        return gm.random.normal(key, (5, 7))

    expected = np.asarray(draw(gm.random.key(3)))
    for specs in (["x"], [None, "y"]):
        with gm.default_layout(gm.Layout(specs, GRID)):
            for function in modes(draw):
                found = function(gm.random.key(3))
                assert found.layout == gm.Layout(specs, GRID)
                assert_same(found, expected)


def check_moves_between_meshes():
    host = np.arange(35).reshape(5, 7)
    others = [*layouts(2, gm.Mesh({"z": 4})), gm.Layout([("y", "x")], gm.Mesh({"y": 3, "x": 2}))]
    for first, second in itertools.product(layouts(2, GRID), others):
        there = gm.relayout(gm.relayout(host, first), second)
        back = gm.relayout(there, first)
        assert (there.layout, back.layout) == (second, first)
        assert_same([there, back], [host, host])


def check_pack_rebalances():
    mesh, host = gm.Mesh({"d": 4}), np.arange(20).reshape(10, 2)
    ragged, even = np.split(host, [7, 7, 8]), np.array_split(host, 4)
    packed = gm.pack([ragged[d] for d in mesh.local_device_ids], gm.Layout(["d"], mesh))
    assert_same(gm.unpack(packed), [even[d] for d in mesh.local_device_ids])


def check_defaults():
    with gm.default_layout(gm.Layout(["y", "x"], GRID)):
        line, scalar = gm.arange(7), gm.zeros(())
        with gm.default_mesh(GRID):
            assert gm.ones((2, 2)).layout == gm.Layout([], GRID)
        assert gm.ones((2, 2, 2)).layout == gm.Layout(["y", "x"], GRID)
    assert (line.layout.specs, scalar.layout.specs) == (["y"], [])
    assert_same(line, np.arange(7))
    assert gm.ones(2).layout.mesh.size == 1
    assert gm.zeros_like(line).layout == (line + np.arange(7)).layout == line.layout


CHECKS = [
    check_vectors,
    check_reported_cases,
    check_one_key_gives_one_array,
    check_moves_between_meshes,
    check_pack_rebalances,
    check_defaults,
]


@pytest.mark.parametrize("check", CHECKS)
def test_on_threads(check):
    check()


def check_across_processes():
    for check in CHECKS:
        check()
    x = split(np.arange(4), 2)
    assert "partly in other processes" in repr(x)
    with pytest.raises(gm.LayoutError, match="relayout"):
        np.asarray(x)
    with pytest.raises(gm.LayoutError, match="multiple"):
        gm.Mesh({"d": 3})
    with pytest.raises(gm.LayoutError, match="same host array"):
        gm.relayout(np.full(4, gm.process_index()), x.layout)
    with pytest.raises(gm.LayoutError, match="replicas"):
        gm.pack([np.full(4, gm.process_index())], gm.Layout([], x.layout.mesh))


def test_on_two_processes():
    passes_in_job(check_across_processes)


def test_each_dimension_of_a_tuple_cuts_the_pieces_of_the_one_before():
    host = np.arange(9)
    pieces = [part for half in np.array_split(host, 2) for part in np.array_split(half, 3)]
    assert_same(gm.unpack(gm.relayout(host, gm.Layout([("x", "y")], GRID))), pieces)


def test_components_share_no_memory_with_their_array():
    components = [np.zeros(2), np.ones(2)]
    x = gm.pack(components, gm.Layout(["d"], gm.Mesh({"d": 2})))
    components[0][:] = 7
    second = gm.unpack(x)[1]
    second[0] = 7
    assert x.tolist() == [0, 0, 1, 1]


def test_device_ids_are_row_major():
    assert GRID.coords(4) == {"x": 1, "y": 1}
    assert [GRID.device_id(GRID.coords(d)) for d in GRID.local_device_ids] == list(range(6))


def test_layout_strings_round_trip():
    odd = gm.Mesh({"it's, (odd)": 2, "y": 1}, devices=[0, 0], timeout=math.inf)
    for layout in (*layouts(2, GRID), *layouts(1, odd)):
        assert gm.Layout.from_string(str(layout)) == layout
    assert gm.Layout.from_string(str(gm.Layout([], odd))).mesh.timeout == math.inf
    assert {gm.Layout([], GRID), gm.Layout([None], GRID)} == {gm.Layout([(), None], GRID)}


def test_repr_draws_who_holds_what():
    x = gm.relayout(np.zeros((3, 4), int), ROWS)
    assert repr(x).splitlines()[-4:] == [
        "       0:2 | devices 0, 1, 2 |",
        "           +-----------------+",
        "       2:3 | devices 3, 4, 5 |",
        "           +-----------------+",
    ]
    hostile = gm.relayout(np.zeros(3), gm.Layout(["<b>"], gm.Mesh({"<b>": 3})))
    assert hostile._repr_html_().count("<td") == 3
    assert "<b>" not in hostile._repr_html_()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: gm.Mesh({"x": 0}), "positive integer"),
        (lambda: gm.Mesh({"x": 2}, backend="gpu"), "backend"),
        (lambda: gm.Mesh({"x": 2}, devices=[0]), "devices="),
        (lambda: gm.Layout(["z"], GRID), "unknown mesh dimension 'z'"),
        (lambda: gm.Layout(["x", ("y", "x")], GRID), "'x' is repeated"),
        (lambda: gm.Layout("x", GRID), "list"),
        (lambda: gm.Layout.from_string("Layout([], exit())"), "as str"),
        (lambda: gm.relayout(np.ones(3), gm.Layout(["x", "y"], GRID)), "has 1 axes"),
        (lambda: gm.pack([np.ones(2)] * 5, ROWS), "6 local devices"),
        (lambda: gm.pack([np.full(2, d) for d in range(6)], ROWS), "replicas"),
        (
            lambda: gm.pack([np.ones((2, 1))] * 3 + [np.ones((2, 2))] * 3, ROWS),
            r"\[2, ?2\]|\(2, 2\)",
        ),
        (lambda: gm.pack([np.ones(2)] * 3 + [np.ones(2, int)] * 3, ROWS), "int64"),
        (lambda: gm.pack([np.eye(2)] * 3 + [scipy.sparse.eye_array(2)] * 3, ROWS), "sparse"),
        (lambda: split(np.ones(4), 2) + split(np.ones(4), 3), "one mesh"),
        (lambda: gm.compile(gm.add)(split(np.ones(4), 2), split(np.ones(4), 3)), "one mesh"),
    ],
)
def test_errors_name_the_cause(misuse, words):
    with pytest.raises(gm.LayoutError, match=words):
        misuse()


def test_unpack_is_eager_only():
    with pytest.raises(gm.TraceError, match="per_device"):
        gm.compile(gm.unpack)(split(np.ones(4), 2))
