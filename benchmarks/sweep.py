"""Time every array function: eager beside NumPy, and compiled beside JAX.

    python benchmarks/sweep.py [NAME ...] [--write FILE]

Arrays have their rows split over two devices. A ratio above 1 means that gradmesh is slower.
"""

import argparse
import functools
import math
import time
from pathlib import Path
from types import SimpleNamespace

import jax
from calls import CALLS, EAGER_ONLY, NUMPY, call, host_inputs, public, used_inputs

import gradmesh as gm

jax.config.update("jax_enable_x64", True)
ROWS = gm.Layout(["d"], gm.Mesh({"d": 2}))


JAX_NAMES = public(jax.scipy.special) | public(jax.numpy) | {"softmax": jax.nn.softmax}
JAX_NAMES["linalg"] = SimpleNamespace(**public(jax.scipy.linalg) | public(jax.numpy.linalg))
for writer in ("fill_diagonal", "place", "put", "put_along_axis"):
    JAX_NAMES[writer] = functools.partial(JAX_NAMES[writer], inplace=False)
JAX_NAMES["bincount"] = lambda x, weights, minlength: jax.numpy.bincount(
    x, weights, length=minlength
)
JAX = SimpleNamespace(
    **JAX_NAMES,
    lgamma=jax.lax.lgamma,
    random=SimpleNamespace(**public(jax.random), integers=jax.random.randint),
    special=jax.scipy.special,
    sigmoid=jax.nn.sigmoid,
    add_at=lambda x, indices, values: x.at[indices].add(values),
    dynamic_slice=jax.lax.dynamic_slice,
    dynamic_update_slice=jax.lax.dynamic_update_slice,
)


def inputs(size, dtype, is_whole):
    hosts = host_inputs(size, dtype, order=10)
    placed = {name: gm.asarray(x, device=None if is_whole else ROWS) for name, x in hosts.items()}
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


def compiled_by_jax(name, given):
    """None if JAX lacks the function, or cannot compile it."""
    try:
        return jax.jit(lambda given: call(name, JAX, given)).lower(given).compile()
    except AttributeError, IndexError, NotImplementedError, TypeError, ValueError:
        return None


def measure(name, arrays, seconds, compiles):
    hosts, placed, on_jax = (used_inputs(name, own) for own in arrays)
    found = [ratio(lambda: call(name, gm, placed), lambda: call(name, NUMPY, hosts), seconds)]
    if compiles and name not in EAGER_ONLY and (peer := compiled_by_jax(name, on_jax)):
        own = gm.compile(lambda given: call(name, gm, given))
        own(placed)
        found.append(
            ratio(lambda: own(placed), lambda: jax.block_until_ready(peer(on_jax)), seconds)
        )
    cells = [f"{quotient:.2f} ({best * 1e3:.3g})" for best, quotient in found]
    return [*cells, ""][:2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(CALLS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000_000])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--whole", action="store_true", help="give the arrays no layout")
    parser.add_argument("--eager", action="store_true", help="leave out the compiled calls")
    parser.add_argument("--write", type=Path, help="write the table to a file")
    options = parser.parse_args()
    cases = {
        f"{size:,} {d}": inputs(size, d, options.whole)
        for size in options.sizes
        for d in options.dtypes
    }
    lines = []

    def show(*cells):
        lines.append(f"| {' | '.join(cells)} |")
        print(lines[-1], flush=True)

    show("Ratio (ms)", *(f"{case}, {mode}" for case in cases for mode in ("eager", "compiled")))
    show("---", *["---:"] * (2 * len(cases)))
    for name in options.names:
        show(
            name,
            *(
                cell
                for arrays in cases.values()
                for cell in measure(name, arrays, 0.004, not options.eager)
            ),
        )
    if options.write:
        options.write.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
