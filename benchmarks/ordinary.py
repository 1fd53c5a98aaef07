"""Twelve everyday NumPy programs, unchanged under `gm.compile`, beside ports to Numba and JAX.

python benchmarks/ordinary.py --numba NUMBA_ENV/bin/python [programs]
"""

import argparse
import importlib
import inspect
import sys

from everyday import with_numpy
from in_turns import Runs, Server, for_jax, race, report, serve

NAMES = [name for name, _ in inspect.getmembers(with_numpy, inspect.isfunction) if name != "inputs"]


def prepare(library, name):
    arguments = with_numpy.inputs(name)
    if library == "gradmesh":
        return Runs(arguments, importlib.import_module(library).compile(getattr(with_numpy, name)))
    function = getattr(importlib.import_module(f"everyday.with_{library}"), name)
    if library == "jax":
        return Runs(arguments, *for_jax(sys.modules["jax"].jit(function)))
    return Runs(arguments, function)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="*", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--numba", default=sys.executable, help="a Python that has Numba")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    servers = {
        library: Server(options.numba if library == "numba" else sys.executable, __file__)
        for library in ("numpy", "gradmesh", "numba", "jax")
    }
    records = {}
    for name in options.programs:
        entries = {library: (server, [library, name]) for library, server in servers.items()}
        records[name] = race(entries, 1e-4, options.rounds)
    report(records)


if __name__ == "__main__":
    serve(prepare) if "--serve" in sys.argv else main()
