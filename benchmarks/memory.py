"""The peak memory of training steps, beside JAX's: how far a fresh process grows in three calls.

python benchmarks/memory.py --jax JAX_ENV/bin/python
"""

import argparse
import sys
import tempfile

from compare import Contender

CASES = [("large MLP", 2048), ("transformer", 768), ("GRU", 512), ("wave", 1024)]


def growth(name, python, workload, size):
    contender = Contender(name, python)
    with tempfile.TemporaryDirectory() as folder:
        # A small run first, so that loading the compiler does not count.
        for own in (24, size):
            answer = contender.ask(workload=workload, size=own, results=f"{folder}/results.npz")
    contender.close()
    return answer["bytes"] / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jax", required=True, help="a Python with JAX and Equinox")
    options = parser.parse_args()
    pythons = {"gradmesh": sys.executable, "no layouts": sys.executable}
    pythons |= {"JAX on 2": options.jax, "JAX": options.jax}
    print(f"| Megabytes | {' | '.join(pythons)} |\n| --- |{' ---: |' * len(pythons)}")
    for workload, size in CASES:
        cells = [f"{growth(*pair, workload, size):.0f}" for pair in pythons.items()]
        print(f"| {workload}, {size} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
