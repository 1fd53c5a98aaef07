"""Many devices share a few programs, which give what one program for each device gives."""

import numpy as np
import pytest
from backends import test_random_programs as campaign
from helpers import assert_same, layouts, passes_in_job, split

import gradmesh as gm
from gradmesh.backends.native import codegen, shared_programs

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(47, 29)), RNG.normal(size=(29, 29))


def stencil(u):
    padded = gm.pad(u, 2)
    return padded[:-4, 2:-2] + padded[4:, 3:-1] - padded[1:-3, 2:-2] * gm.sum(u)


def written(x):
    x = x * 2
    x[5:40] = x[2:37] + 1
    return gm.concat([x[::3], gm.flip(x, axis=0), x[40:]])


PROGRAMS = {
    "gradient": lambda x: gm.grad(lambda w: gm.sum(gm.tanh(x @ w) ** 2))(gm.asarray(W)),
    "loop": lambda x: gm.scan(lambda u, _: (gm.tanh(stencil(u)), u[7]), x, length=3),
    "moves": written,
    "reshape": lambda x: gm.reshape(x, (29, 47)) + gm.arange(29)[:, None],
    "positions": lambda x: (x[gm.argmax(x, axis=0)], gm.cumulative_sum(x, axis=0), gm.max(x)),
    "callback": lambda x: x * gm.callback(np.linalg.norm, x, result=gm.zeros(())),
}


@pytest.fixture
def sharing(monkeypatch):
    monkeypatch.setattr(shared_programs, "MOST_SEPARATE", 1)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("dims", [{"d": 11}, {"a": 3, "b": 4}])
def test_programs(name, dims):
    x = gm.relayout(X, gm.Layout(list(dims), gm.Mesh(dims)))
    assert_same(gm.compile(PROGRAMS[name])(x), PROGRAMS[name](gm.asarray(X)))


def test_every_move_between_layouts(sharing):
    check_moves(2)


def check_moves(step):
    mesh, x = gm.Mesh({"a": 2, "b": 3}), X[:7, :2]
    everywhere = list(layouts(2, mesh))
    move = gm.compile(lambda x: [gm.relayout(x + 1, layout) for layout in everywhere])
    for layout in everywhere[::step]:
        assert_same(move(gm.relayout(x, layout)), [x + 1] * len(everywhere))


@pytest.mark.parametrize("rows", [6 * 40, 6 * 40 + 1])
def test_collectives_written_by_hand(rows, sharing):
    check_collectives(rows)


def check_collectives(rows):
    def collectives(comm, x):
        total = comm.along("b", "a").all_reduce(x[:40].astype(gm.float32), algorithm="bandwidth")
        odd = comm.split([[4, 0], [1, 2, 3, 5]]).all_reduce(x[:3], "max")
        return (
            comm.all_to_all(x) + comm.rank,
            comm.all_to_all(x, 1, 0)[:, :1],
            comm.along("a").reduce_scatter(comm.all_gather(x)),
            comm.along("b").broadcast(total[:3] + odd, root=2),
            comm.permute(x[:2], [(0, 3), (3, 0), (1, 1), (0, 5)]),
        )

    mesh = gm.Mesh({"a": 2, "b": 3})
    layout, x = gm.Layout([("a", "b")], mesh), RNG.normal(size=(rows, 12))
    function = gm.per_device(collectives, [layout], (layout,) * 5)
    gradient = gm.grad(lambda x: sum(gm.sum(y * y) for y in function(x)[:3]))
    for own in (function, gradient):
        assert_same(gm.compile(own)(x), own(gm.relayout(x, layout)), 1e-5)


def check_in_job():
    shared_programs.MOST_SEPARATE = 1
    x = gm.relayout(X, gm.Layout(["a", "b"], gm.Mesh({"a": 2 * gm.process_count(), "b": 2})))
    for name in ("gradient", "loop", "callback"):
        assert_same(gm.compile(PROGRAMS[name])(x), PROGRAMS[name](gm.asarray(X)))
    check_moves(4)
    check_collectives(6 * 40 + 1)


def test_in_a_job():
    """Three processes cut across the rows of a 2 x 3 mesh."""
    passes_in_job(check_in_job, processes=3)


@pytest.mark.parametrize("seed", campaign.SEEDS[::20])
def test_random_programs(seed, sharing, monkeypatch):
    campaign.random_machine(seed, monkeypatch)
    assert not campaign.difference(campaign.random_program(seed), 3 + seed // 20 % 3)


def test_the_code_does_not_grow_with_the_mesh(monkeypatch):
    counts, generate = [], codegen.ThreadPrograms.generate

    def counted(source):
        counts.append([len(program.equations) for program in source.programs])
        return generate(source)

    monkeypatch.setenv("GRADMESH_CACHE_DIR", "")
    monkeypatch.setattr(codegen.ThreadPrograms, "generate", counted)
    for devices in (12, 200):
        x = RNG.normal(size=(8 * devices, 5))
        assert_same(gm.compile(stencil)(split(x, devices)), stencil(gm.asarray(x)))
    # The first device, the last, and all between them.
    assert len(counts[0]) == 3
    assert counts[0] == counts[1]
