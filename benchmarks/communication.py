"""Each collective between two devices, against JAX, PyTorch's gloo and plain mpi4py.

    python benchmarks/communication.py --jax JAX_ENV/bin/python --torch TORCH_ENV/bin/python

A size is that of each rank's float32 input; where that is cut in two, it is at least 8 B. In a
compiled loop each result is the next input, so there a gather is followed by adding its halves,
and a scatter by joining two copies.
"""

import argparse
import sys

import numpy as np
from turns import median_time, report, show, take_turns, torchrun

SIZES = {
    "4 B": 4,
    "1 KiB": 1 << 10,
    "64 KiB": 1 << 16,
    "1 MiB": 1 << 20,
    "16 MiB": 1 << 24,
    "64 MiB": 1 << 26,
}
SWAP = [(0, 1), (1, 0)]
# What rank 0 must get, given both ranks' inputs.
KINDS = {
    "all_reduce": lambda a, b: a + b,
    "reduce_scatter": lambda a, b: np.split(a + b, 2)[0],
    "all_gather": lambda a, b: np.concatenate([a, b]),
    "all_to_all": lambda a, b: np.concatenate([np.split(a, 2)[0], np.split(b, 2)[0]]),
    "broadcast": lambda a, b: b,
    "permute": lambda a, b: b,
}


def cases(options):
    """Each row's name, its collective, both ranks' inputs, and the calls in one sample."""
    for kind in options.kinds:
        for size in options.sizes:
            length = max(SIZES[size] // 4, 1 + (kind in ("reduce_scatter", "all_to_all")))
            inputs = np.arange(2 * length, dtype=np.float32).reshape(2, length)
            yield f"{kind}, {size}", kind, inputs, min(200, max(3, (1 << 24) // SIZES[size]))


def time_calls(call, trips):
    def sample():
        for _ in range(trips):
            call()

    return median_time(sample, count=3) / trips


def check(kind, inputs, found, rank=0):
    assert rank or np.array_equal(found, KINDS[kind](*inputs)), kind


def as_input(xp, y, length):
    if len(y) == length:
        return y
    return y[:length] + y[length:] if len(y) > length else xp.concat([y, y])


def check_trip(kind, inputs, found):
    assert np.array_equal(found, as_input(np, KINDS[kind](*inputs), len(found))), kind


def perform(comm, kind, x):
    return getattr(comm, kind)(x, *{"broadcast": [1], "permute": [SWAP]}.get(kind, []))


def gradmesh_compiled(gm, mesh, kind, inputs, trips):
    def loop(comm, x, trips):
        def trip(state):
            return state[0] + 1, as_input(gm, perform(comm, kind, state[1]), len(x))

        return gm.while_loop(lambda state: state[0] < trips, trip, (0, x))[1]

    rows = gm.Layout(["d"], mesh)
    compiled = gm.compile(gm.per_device(loop, [rows, gm.Layout([], mesh)], rows))
    x = gm.pack(inputs[list(mesh.local_device_ids)], rows)
    first = np.asarray(gm.unpack(compiled(x, 1))[0])
    if gm.process_index() == 0:
        check_trip(kind, inputs, first)
    # Enough trips to hide the copies into and out of the loop.
    trips *= 5
    return median_time(lambda: compiled(x, trips), count=3) / trips


def gradmesh_run(gm, mesh, kind, inputs, trips):
    def device(comm):
        x = gm.asarray(inputs[comm.rank])
        check(kind, inputs, perform(comm, kind, x), comm.rank)
        return time_calls(lambda: perform(comm, kind, x), trips)

    return gm.run(device, mesh)[0]


def mpi4py(kind, inputs, trips):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    x, peer, out = inputs[world.rank], 1 - world.rank, np.empty_like(KINDS[kind](*inputs))
    call = {
        "all_reduce": lambda: world.Allreduce(x, out),
        "reduce_scatter": lambda: world.Reduce_scatter_block(x, out),
        "all_gather": lambda: world.Allgather(x, out),
        "all_to_all": lambda: world.Alltoall(x, out),
        "broadcast": lambda: world.Bcast(x if world.rank else out, 1),
        "permute": lambda: world.Sendrecv(x, peer, 0, out, peer),
    }[kind]
    call()
    check(kind, inputs, out, world.rank)
    return time_calls(call, trips)


def gradmesh(options):
    import gradmesh as gm

    mesh = gm.Mesh({"d": 2})
    where = "threads" if mesh.is_local else "processes"
    for row, *case in cases(options):
        figures = {
            f"{where}, compiled": gradmesh_compiled(gm, mesh, *case),
            f"{where}, run": gradmesh_run(gm, mesh, *case),
        }
        figures |= {} if mesh.is_local else {"mpi4py": mpi4py(*case)}
        for column, seconds in figures.items() if gm.process_index() == 0 else ():
            report(column, {row: seconds})


def jax(options):
    import jax
    from jax import lax

    jax.config.update("jax_num_cpu_devices", 2)
    mesh, rows = jax.sharding.Mesh(jax.devices(), ["d"]), jax.P("d")
    calls = {
        "all_reduce": lambda x: lax.psum(x, "d"),
        "reduce_scatter": lambda x: lax.psum_scatter(x, "d", tiled=True),
        "all_gather": lambda x: lax.all_gather(x, "d", tiled=True),
        "all_to_all": lambda x: lax.all_to_all(x, "d", 0, 0, tiled=True),
        "broadcast": lambda x: lax.all_gather(x, "d")[1],
        "permute": lambda x: lax.ppermute(x, "d", SWAP),
    }

    def measure(kind, inputs, trips):
        def loop(x, trips):
            return lax.fori_loop(
                0, trips, lambda _, x: as_input(jax.numpy, calls[kind](x), len(x)), x
            )

        specs = {"in_specs": (rows, jax.P()), "out_specs": rows}
        compiled = jax.jit(jax.shard_map(loop, mesh=mesh, check_vma=False, **specs))
        x = jax.device_put(inputs.ravel(), jax.NamedSharding(mesh, rows))
        check_trip(kind, inputs, np.split(np.asarray(compiled(x, 1)), 2)[0])
        return median_time(lambda: compiled(x, 5 * trips).block_until_ready(), count=3) / 5 / trips

    report("JAX, compiled", {row: measure(*case) for row, *case in cases(options)})


def torch(options):
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()

    def measure(kind, inputs, trips):
        x = torch.tensor(inputs[rank])
        out = x if kind in ("all_reduce", "broadcast") else torch.tensor(KINDS[kind](*inputs)) * 0

        def swap():
            sending = distributed.isend(x, 1 - rank)
            distributed.recv(out, 1 - rank)
            sending.wait()

        call = {
            "all_reduce": lambda: distributed.all_reduce(x),
            "reduce_scatter": lambda: distributed.reduce_scatter_tensor(out, x),
            "all_gather": lambda: distributed.all_gather_into_tensor(out, x),
            "all_to_all": lambda: distributed.all_to_all_single(out, x),
            "broadcast": lambda: distributed.broadcast(x, 1),
            "permute": swap,
        }[kind]
        call()
        check(kind, inputs, out.numpy(), rank)
        return time_calls(call, min(trips, 50))

    figures = {row: measure(*case) for row, *case in cases(options)}
    if rank == 0:
        report("gloo", figures)
    distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", help="a Python with JAX")
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return {"gradmesh": gradmesh, "jax": jax, "torch": torch}[options.contender](options)
    starts = [
        ("gradmesh", [sys.executable]),
        ("jax", [options.jax]),
        ("gradmesh", [sys.executable, "-m", "gradmesh", "run", "-n", "2"]),
        ("torch", torchrun(options.torch)),
    ]
    chosen = ["--kinds", *options.kinds, "--sizes", *options.sizes]
    commands = [[*start, __file__, *chosen, "--as", name] for name, start in starts if start[0]]
    return show("Microseconds", take_turns(commands, options.rounds), 1e6)


if __name__ == "__main__":
    main()
