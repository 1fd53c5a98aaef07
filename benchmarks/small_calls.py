"""Small eager calls, against another revision of gradmesh.

    python benchmarks/small_calls.py OTHER_CHECKOUT/src [NAME ...]

It times the table of calls and some statements on 1,000 elements, with no layout and split over two
devices, and lists those that have become slower. The two revisions take turns.
"""

import argparse
import statistics
import sys
import timeit
import warnings
from pathlib import Path

from calls import CALLS, changed, host_inputs
from turns import report, show, take_turns

STATEMENTS = [
    "x + y", "x * 2", "x + v[:40]", "x ** 2", "-x", "x < y", "i + j", "i % 3", "p & q", "x @ y.T",
    "x.T", "x[3]", "x[3, 2]", "x[1:, :-1]", "x[r]", "x[:, r]", "x[p]", "x.reshape(-1)", "x.sum()",
    "x.mean(0)", "x.max(1)", "x.copy()", "x.astype('f4')", "float(x[0, 0])", "len(x)", "x.shape",
    "x[1:] + x[:-1]", "x.T * 2", "xp.sin(x[1])", "np.sin(x)", "np.sum(x)", "np.asarray(x)",
    "y[3] = x[2]", "y[3, 2] = 0.5", "y[p] = 0.5", "y[r] = x", "y += 0.0",
]  # fmt: skip
CALLS_IN_A_SAMPLE, SAMPLES = 8, 4
# Less than this is noise.
SLOWER = 1.1


def measure(source, names):
    sys.path.insert(0, source)
    import numpy as np

    import gradmesh as gm

    warnings.simplefilter("ignore")
    codes = CALLS | {code: code for code in STATEMENTS}
    for place, layout in {"whole": None, "split": gm.Layout(["d"], gm.Mesh({"d": 2}))}.items():
        hosts, figures = host_inputs(1000, "float64", order=5), {}
        given = {name: gm.asarray(x, device=layout) for name, x in hosts.items()}
        for name in names or codes:
            scope = {"xp": gm, "np": np, "changed": changed, **given}
            timer = timeit.Timer(codes[name], "y = globals()['y']", globals=scope)
            try:
                timer.timeit(1)
            except AttributeError, TypeError:
                continue
            seconds = min(timer.repeat(SAMPLES, CALLS_IN_A_SAMPLE))
            figures[f"`{name}`, {place}"] = seconds / CALLS_IN_A_SAMPLE
        report(source, figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", help="the src folder of the other revision")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        return measure(options.other, options.names)
    sources = [str(Path(__file__).parents[1] / "src"), options.other]
    commands = [[sys.executable, __file__, src, *options.names, "--alone"] for src in sources]
    own, other = take_turns(commands, options.rounds).values()
    ratios = {row: own[row] / other[row] for row in other if row in own}
    slower = sorted((row for row in ratios if ratios[row] > SLOWER), key=ratios.get, reverse=True)
    columns = {"This revision": own, "The other": other}
    show("Microseconds", {n: {row: x[row] for row in slower} for n, x in columns.items()}, 1e6)
    mean = statistics.geometric_mean(ratios.values())
    return print(f"{len(ratios)} calls take {mean:.2f} of the other's time (geometric mean)")


if __name__ == "__main__":
    main()
