"""What compiling costs, against JAX: first calls, long programs, the import and a trivial call.

    python benchmarks/latency.py --jax JAX_ENV/bin/python

Every sample is a fresh process. The contenders take turns, and each keeps its best.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit


def _maker(library):
    import contenders

    return contenders.gradmesh_call if library == "gradmesh" else contenders.jax_call


def _once(call):
    return timeit.timeit(call, "gc.enable()", number=1)


def first_call(library, devices, name):
    """This includes whatever a library starts only when it first compiles."""
    from workloads import WORKLOADS

    if library == "jax" and name == "solver":
        import equinox.internal  # noqa: F401
    workload, sizes = WORKLOADS[name]
    return _once(_maker(library)(workload, sizes[0], devices))


def trivial(xp, size):
    import numpy as np

    return lambda x: x + 1, [np.ones((size, size), np.float32)], [0]


def chain(xp, size):
    """The gradient of `size` layers of five operations."""
    import numpy as np

    def loss(w, x):
        for layer in range(size):
            x = xp.tanh(x @ w + 1 / (layer + 2)) * 0.9 + x
        return xp.sum(x)

    return xp.grad(loss), [np.eye(16, dtype=np.float32), np.ones((8, 16), np.float32)], [None, 0]


def long_program(library, layers):
    _maker(library)(trivial, 4, 2)()
    return _once(_maker(library)(chain, layers, 2))


def trivial_call(library):
    call = _maker(library)(trivial, 32, 2)
    call()
    return min(timeit.repeat(call, number=500, repeat=8)) / 500


def importing(library):
    start = time.perf_counter()
    __import__(library)
    return time.perf_counter() - start


def sample(python, cache, function, *arguments):
    """Call a function of this file in a new process, with that folder of machine code."""
    request = json.dumps([function.__name__, *arguments])
    environment = os.environ | {"GRADMESH_CACHE_DIR": cache}
    command = [python, __file__, "--sample", request]
    return json.loads(subprocess.check_output(command, env=environment))


def best(rounds, *requests):
    """Each request's lowest time."""
    samples = [[sample(*request) for request in requests] for _ in range(rounds)]
    return list(map(min, zip(*samples, strict=True)))


def show(*cells):
    print(f"| {' | '.join(c if isinstance(c, str) else f'{c:.3g}' for c in cells)} |", flush=True)


def report_first_calls(options):
    from workloads import WORKLOADS

    show("First call, seconds", "Cold", "From disk", "JAX")
    show("---", *["---:"] * 3)
    rows = []
    for name in WORKLOADS:
        ours, theirs = (first_call, "gradmesh", 2, name), (first_call, "jax", 1, name)
        with tempfile.TemporaryDirectory() as cache:
            sample(sys.executable, cache, *ours)
            requests = [(sys.executable, folder, *ours) for folder in ("", cache)]
            rows.append(best(options.rounds, *requests, (options.jax, "", *theirs)))
        show(name, *rows[-1])
    show("Geometric mean", *map(statistics.geometric_mean, zip(*rows, strict=True)))


def report_scaling(options):
    requests = [(sys.executable, "", long_program, "gradmesh", layers) for layers in (40, 400)]
    short, long = best(options.rounds, *requests)
    print(f"First call of 40 layers {short:.2f} s, of 400 {long:.2f} s: {long / short:.1f}x")


def report_small_costs(options):
    for function, title, scale in ((importing, "Import, ms", 1e3), (trivial_call, "Call, us", 1e6)):
        requests = (sys.executable, "", function, "gradmesh"), (options.jax, "", function, "jax")
        ours, theirs = best(options.rounds, *requests)
        print(f"{title}: {ours * scale:.1f}, JAX {theirs * scale:.1f}: {ours / theirs:.2f}x")


PARTS = {"first": report_first_calls, "scaling": report_scaling, "small": report_small_costs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", help="a Python with JAX and Equinox")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sample", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sample:
        print(json.dumps(globals()[options.sample[0]](*options.sample[1:])))
    elif not options.jax and options.only != ["scaling"]:
        parser.error("--jax is needed for all but --only scaling")
    else:
        for part in options.only:
            PARTS[part](options)


if __name__ == "__main__":
    main()
