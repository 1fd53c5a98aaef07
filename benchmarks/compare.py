"""Time the same programs on gradmesh and its peers, after checking that their results agree.

    python benchmarks/compare.py --jax JAX_ENV/bin/python --torch TORCH_ENV/bin/python

Each contender has a process of its own. They take turns, and each keeps its best median.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from contenders import CONTENDERS
from programs import OTHERS, PROGRAMS
from workloads import WORKLOADS

PEERS = [name for name, (library, *_) in CONTENDERS.items() if library != "gradmesh"]


class Contender:
    def __init__(self, name, python):
        command = [python, Path(__file__).with_name("contenders.py"), name]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()


def check_agreement(files):
    (reference, expected), *others = [(name, np.load(file)) for name, file in files.items()]
    for name, found in others:
        for key, wanted in expected.items():
            error = np.linalg.norm(found[key] - wanted) / np.linalg.norm(wanted)
            if not error < 2e-3:
                sys.exit(f"{name} differs from {reference} by {error:.1e} in {key}")


def measure(contenders, workload, size, options):
    with tempfile.TemporaryDirectory() as folder:
        files = {name: f"{folder}/{name}.npz" for name in contenders}
        rows = {
            n: c.ask(workload=workload, size=size, results=files[n]) for n, c in contenders.items()
        }
        rows = {name: row for name, row in rows.items() if row}
        check_agreement({name: files[name] for name in rows})
    for _ in range(options.rounds):
        for name, row in rows.items():
            # The last contender's threads need a moment to stop spinning.
            time.sleep(0.02)
            row["time"] = min(
                row.get("time", np.inf), contenders[name].ask(seconds=options.seconds)
            )
    return rows


def speedup(rows):
    peers = [row["time"] for name, row in rows.items() if name in PEERS]
    return min(peers, default=np.nan) / rows["gradmesh"]["time"]


def draw(speedups, path):
    """A bar for each workload, as SVG."""
    scale, parts = 440 / max(speedups.values()), []
    for number, (name, ratio) in enumerate(speedups.items()):
        y = 34 + 26 * number
        parts += [
            f'<text x="150" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="160" y="{y}" width="{ratio * scale:.0f}" height="19" fill="#3b7dd8"/>',
            f'<text x="{166 + ratio * scale:.0f}" y="{y + 14}">{ratio:.1f}x</text>',
        ]
    height = 44 + 26 * len(speedups)
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 660 {height}" width="660" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>\n'
        '<text x="160" y="20">Speed on two devices; the line is the best peer</text>\n'
        + "\n".join(parts)
        + f'\n<path d="M{160 + scale:.0f} 28V{height - 10}" stroke="black"/></svg>\n'
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(PROGRAMS))
    parser.add_argument("--others", action="store_true", help="run the second set of programs")
    parser.add_argument("--jax", help="a Python with JAX and Equinox")
    parser.add_argument("--torch", help="a Python with PyTorch")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--sizes", type=int, default=3, help="how many of each workload's sizes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of one turn")
    parser.add_argument("--write", type=Path, help="write NAME.md and NAME.svg")
    options = parser.parse_args()
    pythons = {"gradmesh": sys.executable, "jax": options.jax, "torch": options.torch}
    names = [name for name in options.only if pythons[CONTENDERS[name][0]]]
    contenders = {name: Contender(name, pythons[CONTENDERS[name][0]]) for name in names}

    lines, speedups = [], {}

    def show(*cells):
        lines.append(f"| {' | '.join(cells)} |")
        print(lines[-1], flush=True)

    show("Milliseconds a call", *names, "Speed-up")
    show("---", *["---:"] * (len(names) + 1))
    for workload in options.workloads or (OTHERS if options.others else WORKLOADS):
        ratios = []
        for size in PROGRAMS[workload][1][: options.sizes]:
            rows = measure(contenders, workload, size, options)
            ratios.append(speedup(rows))
            times = [f"{rows[n]['time'] * 1e3:.4g}" if n in rows else "" for n in names]
            show(f"{workload}, {size}", *times, f"{ratios[-1]:.2f}")
        speedups[workload] = statistics.geometric_mean(ratios)
    mean = statistics.geometric_mean(speedups.values())
    show("Geometric mean", *[""] * len(names), f"**{mean:.2f}**")
    for contender in contenders.values():
        contender.close()
    if options.write:
        options.write.with_suffix(".md").write_text("\n".join(lines) + "\n")
        draw(speedups, options.write.with_suffix(".svg"))


if __name__ == "__main__":
    main()
