"""Random programs on random meshes of a job, against the same with no mesh.

`JOB_PROGRAMS=100:400 GRADMESH_JOB_SIZES="1 2 3 5" pytest ...` tries other seeds and jobs.
"""

import os
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from backends.native.loop_nests import loop_nest
from backends.random_programs import INDICES, random_program
from helpers import layouts, passes_in_job, whole
from job_sizes import job_sizes

import gradmesh as gm
from gradmesh.backends import lowered
from gradmesh.backends.native import shared_programs
from gradmesh.runtime import courier, mpi_link, rings_and_trees, transfers
from gradmesh.transforms.collectives import across_processes, halos_last
from gradmesh.transforms.sharding import partition, transfer_order

SEEDS = range(*map(int, os.environ.get("JOB_PROGRAMS", "0:6").split(":")))
# With these, small arrays take the paths of large ones.
THRESHOLDS = {
    "INLINE_BYTES": (16, [mpi_link, transfers, courier]),
    "RING_PART_BYTES": (16, [rings_and_trees]),
    "PIECE_BYTES": (16, [rings_and_trees]),
    "KEPT_BYTES": (256, [courier, partition]),
    "OVERLAPPED_SIZE": (8, [across_processes]),
    "SEPARATE_BYTES": (64, [across_processes]),
    "LEAST_HALO_BYTES": (1, [halos_last]),
    "MOST_EDGE": (1, [halos_last]),
    "LARGE_BYTES": (64, [transfer_order]),
    "HEAD_START_BYTES": (64, [transfer_order]),
    "IN_PLACE_BYTES": (0, [lowered]),
}


def stencil(seed):
    """Lines like those of a loop nest, whose function shifts and writes slices."""
    rng = random.Random(seed)
    shape = [rng.choice([7, 12, 29, 61]) for _ in range(rng.randint(1, 3))]

    def term(trims):
        name, starts = rng.choice("uuv"), [rng.randint(0, trim) for trim in trims]
        axis = rng.randrange(len(shape))
        source = rng.choice([name, name, f"np.roll({name}, {rng.randint(-3, 3)}, {axis})"])
        if rng.random() < 0.2:
            source, starts = f"np.pad({name}, 2)", [start + rng.randint(0, 4) for start in starts]
        return source + key(starts, trims)

    def key(starts, trims):
        spans = zip(starts, shape, trims, strict=True)
        return f"[{', '.join(f'{start}:{start + n - trim}' for start, n, trim in spans)}]"

    lines = []
    for _ in range(rng.randint(1, 3)):
        trims = [rng.choice([0, 1, 2, 2, 4]) for _ in shape]
        terms = [term(trims) for _ in range(rng.randint(1, 4))]
        value = rng.choice(["{}", "np.tanh({})", "({}) / 4"]).format(" - ".join(terms))
        target = rng.choice("uv") + key([rng.randint(0, trim) for trim in trims], trims)
        lines.append(f"        {target} {rng.choice(['=', '=', '+='])} {value}")
    return [
        f"arguments = list(np.random.default_rng(0).normal(size={(2, *shape)}))",
        "def f(u, v):",
        f"    for _ in range({rng.choice([1, 2, 9])}):",
        *lines,
        "    return [np.tensordot(u, v, (0, 0))[:9]]" if len(shape) == 2 else "    return []",
    ]


def write_programs(folder, seeds):
    for seed in seeds:
        generate = [stencil, random_program, stencil, random_program, loop_nest][seed % 5]
        (folder / f"{seed}.py").write_text("\n".join(generate(seed)))


def outcome(path, place, wrap):
    names = runpy.run_path(str(path), {"gm": gm, "np": np, "indices": INDICES, "place": place})
    if "arguments" in names:
        arrays = arguments = [place(x, n) for n, x in enumerate(names["arguments"])]
    else:
        arrays, arguments = [names[name] for name in "abc"], [names["a"], names["b"], gm.asarray(3)]
    return [whole(gm.asarray(x)) for x in (*wrap(names["f"])(*arguments), *arrays)]


def check_program(seed, path):
    rng, count = random.Random(f"job {seed}"), gm.process_count()
    sizes = [count, *rng.choice([[], [2], [3], [2, 2], [5], [2, 3]])]
    if count == 1:
        sizes = rng.choice([[3], [5], [7], [12], [2, 3, 2], [3, 5], [64], [4, 4], [9]])
    rng.shuffle(sizes)
    mesh = gm.Mesh(dict(zip("pqr", sizes, strict=False)), timeout=60)

    def place(x, axis):
        options = list(layouts(x.ndim, mesh))
        return gm.relayout(x, options[hash((seed, axis or 0, x.shape)) % len(options)])

    expected = outcome(path, lambda x, _: gm.asarray(x).copy(), lambda f: f)
    is_eager = seed % 5 < 4 and rng.random() < 0.15
    with pytest.MonkeyPatch.context() as patch:
        for name, (value, modules) in THRESHOLDS.items() if rng.random() < 0.8 else ():
            for module in modules:
                patch.setattr(module, name, value)
        if rng.random() < 0.5:
            patch.setattr(shared_programs, "MOST_SEPARATE", 1)
        found = outcome(path, place, (lambda f: f) if is_eager else gm.compile)
    scale = max(np.abs(x.astype(float)).max(initial=0) for x in expected)
    for got, wanted in zip(found, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        tolerance = {"float32": 5e-4, "float64": 1e-10}.get(got.dtype.name, 0) * scale
        np.testing.assert_allclose(
            got.astype(float),
            wanted.astype(float),
            rtol=0,
            atol=tolerance,
            err_msg=path.read_text(),
        )


def check_programs(folder):
    os.environ["GRADMESH_CACHE_DIR"] = ""
    for seed in SEEDS:
        try:
            check_program(seed, Path(folder, f"{seed}.py"))
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.parametrize("processes", job_sizes(3))
def test_a_job_agrees_with_no_mesh(processes, tmp_path):
    write_programs(tmp_path, SEEDS)
    passes_in_job(check_programs, str(tmp_path), processes=processes)
