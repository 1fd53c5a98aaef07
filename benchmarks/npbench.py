"""NPBench's NumPy programs, unchanged under `gm.compile`, beside their ports to other libraries.

    python benchmarks/npbench.py NPBENCH --numba NUMBA_ENV/bin/python --times times.json

NPBENCH is a checkout of https://github.com/spcl/npbench. Each port runs in a process of its own,
and they take turns. A port that fails, or disagrees with the first of the list, is left out.
"""

import argparse
import importlib
import inspect
import json
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
from in_turns import Runs, Server, for_jax, race, report, serve

# Numba's object mode is never its fastest.
PORTS = ["numpy", "gradmesh", "numba_n", "numba_np", "numba_npr", "jax", "jax_lib"]


class Program:
    """With `kept`, its inputs are made once, in a folder from which all processes map them."""

    def __init__(self, folder, name, preset, kept=None):
        self.info = json.loads(Path(folder, f"bench_info/{name}.json").read_text())["benchmark"]
        path = f"npbench/benchmarks/{self.info['relative_path']}/{self.info['module_name']}"
        self._folder, self._path, self._kept = folder, path, kept and Path(kept, f"{preset}_{name}")
        self.parameters = self.info["parameters"][preset]
        # This file's own folder is on the path, and its name would hide the package.
        sys.path.insert(0, str(folder))

    def _module(self, ending):
        return importlib.import_module(self._path.replace("/", ".") + ending)

    def has(self, port):
        return port == "gradmesh" or Path(self._folder, f"{self._path}_{port}.py").exists()

    def function(self, port):
        ending = "numpy" if port == "gradmesh" else port
        return getattr(self._module(f"_{ending}"), self.info["func_name"])

    def _made(self):
        if not (init := self.info.get("init")):
            return {}
        make, names = getattr(self._module(""), init["func_name"]), init["output_args"]
        made = make(*(self.parameters[name] for name in init["input_args"]))
        return dict(zip(names, made if len(names) > 1 else [made], strict=True))

    def keep_inputs(self):
        self._kept.mkdir(exist_ok=True)
        for name, x in () if any(self._kept.iterdir()) else self._made().items():
            if type(x) in (int, float):
                (self._kept / f"{name}.json").write_text(json.dumps(x))
            else:
                np.save(self._kept / name, x)

    @property
    def arguments(self):
        values = dict(self.parameters)
        if self._kept:
            values |= {x.stem: json.loads(x.read_text()) for x in self._kept.glob("*.json")}
            for path in self._kept.glob("*.npy"):
                values[path.stem] = np.asarray(np.load(path, mmap_mode="c"))[()]
        else:
            values |= self._made()
        return [values[name] for name in self.info["input_args"]]

    def outputs(self, result, arguments):
        """What a call returned, or if nothing, the arguments that it is meant to write."""
        if result is not None:
            return list(result) if isinstance(result, tuple | list) else [result]
        named = dict(zip(self.info["input_args"], arguments, strict=True))
        return [named[name] for name in self.info["output_args"] or self.info["array_args"][:1]]


def gradient(library, function, program, arguments):
    """The gradient of the sum of a program's first output, for each of its real arrays."""
    positions = [p for p, x in enumerate(arguments) if np.ndim(x) and x.dtype.kind == "f"]

    def total(arrays):
        own = dict(zip(positions, arrays, strict=True))
        given = [own[p].copy() if p in own else x for p, x in enumerate(arguments)]
        return program.outputs(function(*given), given)[0].sum()

    return lambda *given: library.grad(total)([given[p] for p in positions])


def prepare(port, differentiates, *place):
    program, library = Program(*place), importlib.import_module(port.split("_")[0])
    if port.startswith("jax"):
        library.config.update("jax_enable_x64", True)
    function, arguments = program.function(port), program.arguments
    if differentiates:
        # Under its own `jit`, a JAX port's loops have traced counts, and so no reverse mode.
        function = gradient(library, inspect.unwrap(function), program, arguments)
    if port.startswith("jax"):
        return Runs(arguments, *for_jax(library.jit(function) if differentiates else function))
    if hasattr(function, "enable_caching"):
        function.enable_caching()
    function = library.compile(function) if port == "gradmesh" else function
    return Runs(arguments, function, outputs=program.outputs)


def by_library(record):
    best = {}
    for port, own in sorted(record.items(), key=lambda item: -item[1]["seconds"]):
        best[port.split("_")[0]] = own
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("folder", type=Path, help="a checkout of NPBench")
    option("programs", nargs="*", help="names; by default, all")
    option("--ports", nargs="*", default=PORTS, help=", ".join(PORTS))
    option("--numba", default=sys.executable, help="a Python that has Numba")
    option("--server", nargs=2, default=(), metavar=("PORT", "COMMAND"), help="see in_turns.serve")
    option("--preset", choices=["S", "M", "L"], default="M")
    option("--gradients", action="store_true", help="time gradients (gradmesh, jax)")
    option("--rounds", type=int, default=3, help="with 0, only the first call is timed")
    option("--inputs", type=Path, help="a folder in which inputs are kept between runs")
    option("--times", type=Path, help="a JSON file in which times accumulate")
    option("--within", type=float, help="only peers within this factor of the best, by --screened")
    option("--screened", type=Path, help="the times of an earlier run at preset M")
    options = parser.parse_args()
    names = options.programs or sorted(x.stem for x in options.folder.glob("bench_info/*.json"))
    has_times = options.times and options.times.exists()
    times = json.loads(options.times.read_text()) if has_times else {}
    records = times.setdefault(options.preset + " gradients" * options.gradients, {})
    commands = {
        port: [options.numba if port.startswith("numba") else sys.executable, __file__]
        for port in options.ports
    }
    commands |= {options.server[0]: shlex.split(options.server[1])} if options.server else {}
    servers = {port: Server(*command) for port, command in commands.items()}
    for name in names if servers else ():
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            place = [str(options.folder), name, options.preset, str(options.inputs or folder)]
            (program := Program(*place)).keep_inputs()
            ports = [port for port in servers if program.has(port)]
            if options.within:
                earlier = json.loads(options.screened.read_text())["M"][name]
                seconds = {x: own["seconds"] for x, own in earlier.items() if x != "gradmesh"}
                near = [x for x in seconds if seconds[x] <= options.within * min(seconds.values())]
                ports = [port for port in ports if port in ("gradmesh", *near)]
            entries = {port: (servers[port], [port, options.gradients, *place]) for port in ports}
            tolerance = 1e-3 if options.gradients else program.info.get("norm_error", 1e-5)
            records[name] = race(entries, tolerance, options.rounds)
        if options.times:
            options.times.write_text(json.dumps(times, indent=1))
    report({name: by_library(records[name]) for name in names if name in records})


if __name__ == "__main__":
    serve(prepare) if "--serve" in sys.argv else main()
