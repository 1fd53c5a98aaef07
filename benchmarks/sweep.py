"""Time every array function: eager beside NumPy, and compiled beside JAX.

    python benchmarks/sweep.py [NAME ...] [--write FILE]

Arrays have their rows split over two devices. A ratio above 1 means that gradmesh is slower.
"""

import argparse
import math
import time
from pathlib import Path
from types import SimpleNamespace

import jax
from calls import CALLS, EAGER_ONLY, NUMPY, call, host_inputs

import gradmesh as gm

jax.config.update("jax_enable_x64", True)
ROWS = gm.Layout(["d"], gm.Mesh({"d": 2}))


JAX = SimpleNamespace(
    **{name: getattr(jax.numpy, name) for name in dir(jax.numpy) if not name.startswith("_")},
    erf=jax.scipy.special.erf,
    sigmoid=jax.nn.sigmoid,
    logsumexp=jax.nn.logsumexp,
    softmax=jax.nn.softmax,
    add_at=lambda x, indices, values: x.at[indices].add(values),
    dynamic_slice=jax.lax.dynamic_slice,
    dynamic_update_slice=jax.lax.dynamic_update_slice,
)


def inputs(size, dtype):
    hosts = host_inputs(size, dtype, order=10)
    placed = {name: gm.relayout(array, ROWS) for name, array in hosts.items()}
    return hosts, placed, jax.device_put(hosts)


def ratio(own, peer, seconds):
    """The best times of two functions that take turns, and their quotient."""
    best, end = [math.inf, math.inf], time.perf_counter() + seconds
    for turn in range(1000):
        for side, function in enumerate((own, peer)):
            # A peer that is far behind need not run again.
            if not (side and turn and best[1] > 0.25):
                start = time.perf_counter()
                function()
                best[side] = min(best[side], time.perf_counter() - start)
        if time.perf_counter() > end and turn >= (1 if best[0] > 0.25 else 2):
            break
    return best[0], best[0] / best[1]


def measure(name, arrays, seconds):
    hosts, placed, on_jax = arrays
    found = [ratio(lambda: call(name, gm, placed), lambda: call(name, NUMPY, hosts), seconds)]
    if name not in EAGER_ONLY:
        own, peer = (
            gm.compile(lambda given: call(name, gm, given)),
            jax.jit(lambda given: call(name, JAX, given)),
        )
        own(placed), (peer := peer.lower(on_jax).compile())
        found.append(
            ratio(lambda: own(placed), lambda: jax.block_until_ready(peer(on_jax)), seconds)
        )
    return [f"{quotient:.2f} ({best * 1e3:.3g})" for best, quotient in found] + [""] * (
        2 - len(found)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(CALLS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000_000])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--write", type=Path, help="write the table to a file")
    options = parser.parse_args()
    cases = {f"{size:,} {d}": inputs(size, d) for size in options.sizes for d in options.dtypes}
    lines = []

    def show(*cells):
        lines.append(f"| {' | '.join(cells)} |")
        print(lines[-1], flush=True)

    show("Ratio (ms)", *(f"{case}, {mode}" for case in cases for mode in ("eager", "compiled")))
    show("---", *["---:"] * (2 * len(cases)))
    for name in options.names:
        show(name, *(cell for arrays in cases.values() for cell in measure(name, arrays, 0.004)))
    if options.write:
        options.write.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
