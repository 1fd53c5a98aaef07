"""Hosts on links of 1 Gbit/s: training steps beside PyTorch's DDP, and collectives beside mpi4py.

    python benchmarks/slow_links.py steps [--torch PYTHON]
    python benchmarks/slow_links.py collectives --hosts 4

The hosts are network namespaces on a bridge, so this needs Linux and root. They are removed at the
end. A step's arithmetic is timed on one host alone, and its transfer with no arithmetic.
"""

import argparse
import contextlib
import functools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
from turns import median_time, report, show, take_turns

WIDTH, LAYERS = 640, 8
GRID = (48, 256, 256)
SIZES = {"1 MiB": 1 << 20, "4 MiB": 1 << 22, "16 MiB": 1 << 24}
KINDS = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "permute"]


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def address(host):
    return f"192.0.2.{host + 1}"


@contextlib.contextmanager
def network(count):
    """The names of some namespaces, whose one link each leads to a switch in another."""
    switch, *hosts = names = [f"gradmesh-{os.getpid()}-{n}" for n in ("switch", *range(count))]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(hosts):
            port = f"port{number}"
            ip("-n", switch, "link", "add", port, "type", "veth", "peer", "eth0", "netns", host)
            ip("-n", switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"{address(number)}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                ip("-n", host, "link", "set", device, "up")
            limit = "qdisc add dev eth0 root tbf rate 1gbit burst 256kb latency 100ms"
            subprocess.run(["tc", "-n", host, *limit.split()], check=True)
        # A link takes a moment to come up.
        time.sleep(1.2)
        yield hosts


def on_hosts(hosts, python, *arguments):
    from gradmesh.cli.launch import find_mpiexec

    # Without the first two, MPICH would find the shared memory.
    command = ["env", "MPIR_CVAR_NOLOCAL=1", "UCX_TLS=tcp,self", "GLOO_SOCKET_IFNAME=eth0"]
    command.append(find_mpiexec())
    cores = sorted(os.sched_getaffinity(0))
    for number, host in enumerate(hosts):
        pin = ["taskset", "-c", cores[number % len(cores)]]
        command += ["-n", "1", *pin, "ip", "netns", "exec", host, python, __file__, *arguments, ":"]
    return command[:-1]


def gradmesh_steps(options):
    import gradmesh as gm

    mesh, rng = gm.Mesh({"d": gm.process_count()}), np.random.default_rng(0)
    rows, copies = gm.Layout(["d"], mesh), gm.Layout([], mesh)
    shapes = [(WIDTH, WIDTH), (WIDTH,)] * LAYERS
    weights = [(rng.normal(size=shape) / WIDTH**0.5).astype("f4") for shape in shapes]

    def loss(weights, x):
        for w, b in zip(weights[::2], weights[1::2], strict=True):
            x = gm.tanh(x @ w + b)
        return gm.mean(x * x)

    def step(weights, x):
        return [w - 0.01 * g for w, g in zip(weights, gm.grad(loss)(weights, x), strict=True)]

    def smooth(u):
        for _ in range(4):
            p = gm.pad(u, 1)
            across = p[1:-1, 1:-1, :-2] + p[1:-1, 1:-1, 2:] + p[1:-1, :-2, 1:-1] + p[1:-1, 2:, 1:-1]
            u = gm.tanh(0.1 * (p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1] + across) + 0.4 * u)
        return u

    def relax(u):
        for _ in range(4):
            across = u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
            u[1:-1, 1:-1, 1:-1] = gm.tanh(0.2 * (u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + across))

    def timed(function, *cases):
        """The cases take turns."""
        calls = [functools.partial(gm.compile(function), *case) for case in cases]
        turns = [[median_time(call, count=1) for call in calls] for _ in range(options.samples)]
        return map(statistics.median, zip(*turns, strict=True))

    def alone(x):
        return gm.asarray(np.array_split(x, mesh.size)[0])

    figures = {}
    for row, batch, layout in [
        ("data parallel", options.batch, copies),
        ("fully sharded", options.batch, rows),
    ]:
        x = rng.normal(size=(batch * mesh.size, WIDTH)).astype("f4")
        placed = [gm.relayout(w, layout if w.ndim > 1 else copies) for w in weights]
        compiled, arguments = gm.compile(step), (placed, gm.relayout(x, rows))
        nbytes = sum(
            x.nbytes * (1 + (x.kind == "all_reduce")) * (mesh.size - 1) // mesh.size
            for x in compiled.explain(*arguments).collectives
        )
        figures[row] = nbytes, *timed(step, (weights, alone(x)), arguments)
    u = rng.normal(size=GRID)
    for row, stencil in {"padded stencil": smooth, "stencil in place": relax}.items():
        figures[row] = 4 * u[0].nbytes, *timed(stencil, [alone(u)], [gm.relayout(u, rows)])

    def transfer(comm, nbytes):
        x, ring = np.zeros(nbytes, np.uint8), [(r, (r + 1) % comm.size) for r in range(comm.size)]
        return median_time(lambda: comm.permute(x, ring), count=3)

    for row, (nbytes, arithmetic, whole) in figures.items():
        (wire,) = gm.run(lambda comm, nbytes=nbytes: transfer(comm, nbytes), mesh)
        for column, seconds in {"Arithmetic": arithmetic, "Transfer": wire, "Step": whole}.items():
            report(column, {row: seconds} if gm.process_index() == 0 else {})


def torch_steps(options):
    import torch
    from torch import distributed, nn

    rank, size = (int(os.environ[name]) for name in ("PMI_RANK", "PMI_SIZE"))
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{options.store}", rank=rank, world_size=size)
    layers = [layer for _ in range(LAYERS) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    # Buckets of one layer let DDP overlap too; its default would hold this whole model.
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=1)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(options.batch, WIDTH)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    report("DDP", {"data parallel": median_time(step, count=7)})
    distributed.destroy_process_group()


def collectives(options):
    from mpi4py import MPI

    import gradmesh as gm

    size, rank, world = gm.process_count(), gm.process_index(), MPI.COMM_WORLD
    mesh, ring = gm.Mesh({"d": size}), [(r, (r + 1) % size) for r in range(size)]
    rows = gm.Layout(["d"], mesh)

    def slowest(call, nbytes):
        count = max(1, SIZES["4 MiB"] // nbytes)
        world.Barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        world.Barrier()
        return (time.perf_counter() - start) / count

    def measure(kind, nbytes):
        whole = np.ones(nbytes // 4 // size * size, np.float32)
        part, out = whole[: len(whole) // size], np.empty_like(whole)
        x = part if kind == "all_gather" else whole
        plain = {
            "all_reduce": lambda: world.Allreduce(x, out),
            "reduce_scatter": lambda: world.Reduce_scatter_block(x, out[: len(part)]),
            "all_gather": lambda: world.Allgather(x, out),
            "all_to_all": lambda: world.Alltoall(x, out),
            "broadcast": lambda: world.Bcast(x),
            "permute": lambda: world.Sendrecv(x, (rank + 1) % size, 0, out, (rank - 1) % size),
        }[kind]

        def perform(comm, x):
            return getattr(comm, kind)(x, *[ring] * (kind == "permute"))

        compiled = gm.compile(gm.per_device(perform, [rows], rows))
        placed, own = gm.pack([x], rows), gm.asarray(x)
        samplers = {
            "mpi4py": lambda: slowest(plain, nbytes),
            "run": lambda: gm.run(lambda c: slowest(lambda: perform(c, own), nbytes), mesh)[0],
            "compiled": lambda: slowest(lambda: compiled(placed), nbytes),
        }
        turns = [[sample() for sample in samplers.values()] for _ in range(1 + options.samples)]
        return dict(
            zip(samplers, map(statistics.median, zip(*turns[1:], strict=True)), strict=True)
        )

    for kind in options.kinds:
        for name in options.sizes:
            for column, seconds in measure(kind, SIZES[name]).items():
                report(column, {f"{kind}, {name}": seconds} if rank == 0 else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "collectives"])
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--batch", type=int, default=512, help="examples on each host")
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--samples", type=int, default=5, help="of each figure")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    contenders = {"steps": gradmesh_steps, "torch": torch_steps, "collectives": collectives}
    if options.contender:
        return contenders[options.contender](options)
    starts = [(sys.executable, options.what), (options.torch, "torch")]
    with network(options.hosts) as hosts, tempfile.TemporaryDirectory() as folder:
        words = [*sys.argv[1:], "--store", f"{folder}/store", "--as"]
        commands = [on_hosts(hosts, python, *words, name) for python, name in starts if python]
        return show("Milliseconds", take_turns(commands, options.rounds), 1e3)


if __name__ == "__main__":
    main()
