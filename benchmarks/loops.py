"""What the gradient of a loop costs: against its forward run, against Equinox, and in memory.

    python benchmarks/loops.py --jax JAX_ENV/bin/python

Each library has a process of its own. The calls take turns, and each keeps its best time.
"""

import argparse
import functools
import json
import resource
import subprocess
import sys
import time

import numpy as np
from latency import show


def elementwise_step(xp, h, w):
    return h + 1e-5 * xp.sin(w * h)


def recurrent_step(xp, h, w):
    return 0.99 * h + 0.01 * xp.tanh(h @ w)


# For each program: its step from the state and a weight, their shapes, and the number of steps.
# The steps are short enough that no gradient decays to subnormal numbers, which are slower.
PROGRAMS = {
    "128 B, elementwise": (elementwise_step, (4, 8), (4, 8), 100_000),
    "8 kB, recurrent": (recurrent_step, (32, 64), (64, 64), 1000),
    "1 MB, elementwise": (elementwise_step, (512, 512), (512, 512), 100),
    "1 MB, recurrent": (recurrent_step, (4096, 64), (64, 64), 100),
}


def _loss(xp, while_loop, step):
    def loss(w, h, steps):
        final = while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, step(xp, s[1], w)), (0, h))
        return xp.sum(final[1] ** 2)

    return loss


def _gradmesh(step, gradient, checkpoints):
    import gradmesh as gm

    loss = _loss(gm, functools.partial(gm.while_loop, checkpoints=checkpoints), step)
    return gm.compile(gm.grad(loss) if gradient else loss), gm.asarray


def _equinox(step, gradient, checkpoints):
    import jax
    from equinox.internal import while_loop

    loop = functools.partial(while_loop, kind="checkpointed", checkpoints=checkpoints)
    return jax.jit(jax.grad(_loss(jax.numpy, loop, step))), jax.numpy.asarray


@functools.cache
def _prepared(library, name, gradient, checkpoints):
    step, state, weight, _ = PROGRAMS[name]
    function, place = {"gradmesh": _gradmesh, "equinox": _equinox}[library](
        step, gradient, checkpoints
    )
    rng = np.random.default_rng(0)
    arrays = [place(rng.normal(size=shape).astype(np.float32) / 4) for shape in (weight, state)]
    function(*arrays, 1)
    return functools.partial(function, *arrays)


def serve(library):
    """Answer each line with the call's time, its result's norm, and the most memory held yet."""
    for line in sys.stdin:
        *program, steps = json.loads(line)
        call = _prepared(library, *program)
        start = time.perf_counter()
        result = np.asarray(call(steps))
        seconds, kilobytes = time.perf_counter() - start, resource.getrusage(0).ru_maxrss
        print(json.dumps([seconds, float(np.linalg.norm(result)), kilobytes]), flush=True)


def server(python, library):
    command = [python, __file__, "--serve", library]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(process, *request):
    # The last call's threads need a moment to stop spinning.
    time.sleep(0.01)
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def best(rounds, *requests):
    """For each request, the answer with the lowest time."""
    return list(map(min, *[[ask(*request) for request in requests] for _ in range(rounds)]))


def report_cost(options):
    show("State and step", "Steps", "Forward, ms", "Gradient / forward", "10x steps / gradient")
    show("---", *["---:"] * 4)
    for name, (*_, steps) in PROGRAMS.items():
        with server(sys.executable, "gradmesh") as ours:
            cases = (False, None, steps), (True, None, steps), (True, None, steps // 10)
            rows = best(4 * options.rounds, *((ours, name, *case) for case in cases))
        forward, gradient, short = (row[0] for row in rows)
        show(name, f"{steps:,}", forward * 1e3, gradient / forward, gradient / short)


def report_equinox(options):
    show("State and step", "Checkpoints", "gradmesh, ms", "Equinox, ms", "Speed-up")
    show("---", *["---:"] * 4)
    with server(sys.executable, "gradmesh") as ours, server(options.jax, "equinox") as theirs:
        for name, (*_, steps) in PROGRAMS.items():
            for checkpoints in (10, 50):
                requests = [(own, name, True, checkpoints, steps) for own in (ours, theirs)]
                (time, norm, _), (other, expected, _) = best(options.rounds, *requests)
                np.testing.assert_allclose(norm, expected, rtol=1e-3)
                show(name, checkpoints, time * 1e3, other * 1e3, other / time)


def report_memory(options):
    with server(sys.executable, "gradmesh") as ours:
        seconds, norm, kilobytes = ask(ours, "1 MB, elementwise", True, 50, 100_000)
    assert np.isfinite(norm)
    print(f"100,000 steps over 1 MB, 50 checkpoints: {seconds:.0f} s, {kilobytes / 1e3:.0f} MB")


PARTS = {"cost": report_cost, "equinox": report_equinox, "memory": report_memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", help="a Python with JAX and Equinox")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve)
    elif "equinox" in options.only and not options.jax:
        parser.error("the comparison with Equinox needs --jax")
    else:
        for part in options.only:
            PARTS[part](options)


if __name__ == "__main__":
    main()
