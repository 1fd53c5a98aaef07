"""Eager operations on two devices, against PyTorch's DTensor, JAX and NumPy.

python benchmarks/eager.py --jax JAX_ENV/bin/python --torch TORCH_ENV/bin/python
"""

import argparse
import sys

import numpy as np
from turns import median_time, report, show, take_turns, torchrun

SMALL, LARGE = (32, 32), (5000, 5000)
# Each takes a namespace and two arrays that are split by rows.
SMALL_CASES = {
    "x + y": lambda xp, x, y: x + y,
    "x * 2": lambda xp, x, y: x * 2,
    "tanh(x)": lambda xp, x, y: xp.tanh(x),
    "x @ y": lambda xp, x, y: x @ y,
    "float(sum(x))": lambda xp, x, y: float(xp.sum(x)),
}
LARGE_CASES = {
    "x + y": lambda xp, x, y: x + y,
    "x * y + 1": lambda xp, x, y: x * y + 1,
    "exp(x)": lambda xp, x, y: xp.exp(x),
    "sum(x)": lambda xp, x, y: xp.sum(x),
    "sum(x, axis=0)": lambda xp, x, y: xp.sum(x, axis=0),
    "max(x, axis=1)": lambda xp, x, y: xp.max(x, axis=1),
}


def operands(shape):
    return [np.random.default_rng(seed).random(shape, np.float32) for seed in (0, 1)]


def small(xp, place, finish=lambda x: x, read=np.asarray):
    """One sample is a hundred calls, so that the clock costs nothing."""
    hosts, figures = operands(SMALL), {}
    x, y = map(place, hosts)
    for name, case in SMALL_CASES.items():
        found = case(xp, x, y)
        found = found if isinstance(found, float) else read(found)
        np.testing.assert_allclose(found, case(np, *hosts), rtol=1e-4)

        def hundred(case=case):
            for _ in range(100):
                result = case(xp, x, y)
            finish(result)

        figures[f"{name}, 32x32"] = median_time(hundred, count=5) / 100
    return figures


def gradmesh():
    import gradmesh as gm

    rows = gm.Layout(["d"], gm.Mesh({"d": 2}))
    report("gradmesh", small(gm, lambda x: gm.relayout(x, rows)))
    hosts = operands(LARGE)
    placed = [gm.relayout(x, rows) for x in hosts]
    for name, case in LARGE_CASES.items():
        np.testing.assert_allclose(case(gm, *placed)[...], case(np, *hosts), rtol=1e-4)
        for column, arguments in {"gradmesh": (gm, *placed), "NumPy": (np, *hosts)}.items():
            seconds = median_time(lambda case=case, given=arguments: case(*given))
            report(column, {f"{name}, 100 MB": seconds})


def jax():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["d"]), jax.P("d"))
    report("JAX", small(jax.numpy, lambda x: jax.device_put(x, rows), jax.block_until_ready))


def torch():
    import types

    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    # Without `full_tensor`, float() would give this rank's part of the sum.
    xp = types.SimpleNamespace(tanh=torch.tanh, sum=lambda x: x.sum().full_tensor())
    figures = small(
        xp,
        lambda x: distribute_tensor(torch.from_numpy(x), mesh, [Shard(0)]),
        read=lambda x: x.full_tensor().numpy(),
    )
    if mesh.get_rank() == 0:
        report("DTensor", figures)
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", help="a Python with JAX")
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return {"gradmesh": gradmesh, "jax": jax, "torch": torch}[options.contender]()
    starts = {"gradmesh": [sys.executable], "jax": [options.jax], "torch": torchrun(options.torch)}
    commands = [[*start, __file__, "--as", name] for name, start in starts.items() if start[0]]
    return show("Microseconds", take_turns(commands, options.rounds), 1e6)


if __name__ == "__main__":
    main()
