"""NPBench's NumPy programs, unchanged under `gm.compile`, beside their ports to other libraries.

    python benchmarks/npbench.py NPBENCH --libraries gradmesh numpy numba jax --times times.json

NPBENCH is a checkout of https://github.com/spcl/npbench. Times accumulate in the JSON file, so a
library that needs another environment can be run from there. Every result is checked against
NumPy's, and a port that fails or disagrees is left out.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

# The endings of each library's modules. Numba's object mode is never its fastest.
PORTS = {
    "gradmesh": ["numpy"],
    "numpy": ["numpy"],
    "numba": ["numba_n", "numba_np", "numba_npr"],
    "jax": ["jax", "jax_lib"],
}
MOST_RUNS = 30


class Program:
    def __init__(self, folder, name, preset):
        self.info = info = json.loads((folder / f"bench_info/{name}.json").read_text())["benchmark"]
        path = f"npbench/benchmarks/{info['relative_path']}/{info['module_name']}"
        self._folder, self._path = folder, path
        self.values = dict(info["parameters"][preset])
        if init := info.get("init"):
            make = getattr(self.module(""), init["func_name"])
            made = make(*(self.values[name] for name in init["input_args"]))
            names = init["output_args"]
            self.values.update(zip(names, made if len(names) > 1 else [made], strict=True))
        self.arguments = [self.values[name] for name in info["input_args"]]

    def module(self, ending):
        return importlib.import_module(self._path.replace("/", ".") + ending)

    def ports(self, library):
        for ending in PORTS[library]:
            if (self._folder / f"{self._path}_{ending}.py").exists():
                yield ending

    def function(self, ending):
        return getattr(self.module(f"_{ending}"), self.info["func_name"])

    def outputs(self, result, arguments):
        """What a call returned, or if nothing, the arguments that it is meant to write."""
        if result is not None:
            return list(result) if isinstance(result, tuple | list) else [result]
        named = dict(zip(self.info["input_args"], arguments, strict=True))
        return [named[name] for name in self.info["output_args"] or self.info["array_args"][:1]]


def copy(x):
    return x.copy() if isinstance(x, np.ndarray) else x


def summaries(arrays):
    """A few thousand elements of each array, so that large results need not be kept."""
    return [np.ravel(x)[:: np.size(x) // 5000 | 1].copy() for x in map(np.asarray, arrays)]


def agrees(found, expected, tolerance):
    def is_close(x, y):
        x, y = (np.nan_to_num(np.asarray(z, complex), posinf=0, neginf=0) for z in (x, y))
        scale = np.abs(y).max(initial=0) or 1
        error = np.linalg.norm((x - y) / scale) if x.shape == y.shape else np.inf
        return error <= tolerance * np.linalg.norm(y / scale)

    return all(any(is_close(x, y) for x in found) for y in expected)


def measure(call, arguments, seconds, place=copy):
    """The times of the first call and of the best one, and what the first left behind."""
    given = list(map(place, arguments))
    start = time.perf_counter()
    result = call(*given)
    first, times = time.perf_counter() - start, []
    written = [x for x in given if np.ndim(x)]
    left = summaries([*(result if isinstance(result, tuple | list) else [result]), *written])
    left = left[result is None :]
    # Only what a call changes has to be copied for the next.
    originals = summaries(x for x in arguments if np.ndim(x))
    changed = {
        id(x)
        for x, now, before in zip(written, summaries(written), originals, strict=True)
        if not np.array_equal(now, before)
    }
    stale = [id(x) in changed for x in given]
    deadline = time.perf_counter() + seconds
    while not times or (time.perf_counter() < deadline and len(times) < MOST_RUNS):
        given = [place(a) if s else x for a, x, s in zip(arguments, given, stale, strict=True)]
        del result
        start = time.perf_counter()
        result = call(*given)
        times.append(time.perf_counter() - start)
    return first, min(times), left


def floats_of(arguments):
    return [p for p, x in enumerate(arguments) if np.ndim(x) and x.dtype.kind == "f"]


def gradient(library, function, program):
    """The gradient of the sum of a program's first output, for each of its real arrays."""
    arguments, positions = program.arguments, floats_of(program.arguments)

    def total(arrays):
        own = dict(zip(positions, arrays, strict=True))
        given = [own[p].copy() if p in own else x for p, x in enumerate(arguments)]
        return program.outputs(function(*given), given)[0].sum()

    return lambda *given: library.grad(total)([given[p] for p in positions])


def contender(library, function, program, differentiates):
    """The function to time, and how it takes each argument."""
    if library == "gradmesh":
        gm = importlib.import_module("gradmesh")
        return gm.compile(gradient(gm, function, program) if differentiates else function), copy
    if library == "jax":
        jax = importlib.import_module("jax")
        function = jax.jit(gradient(jax, function, program)) if differentiates else function
        return (
            lambda *given: jax.block_until_ready(function(*given)),
            lambda x: jax.numpy.array(x) if isinstance(x, np.ndarray) else x,
        )
    if library == "numba" and hasattr(function, "enable_caching"):
        function.enable_caching()
    return function, copy


def expected_outputs(program):
    given = list(map(copy, program.arguments))
    return summaries(program.outputs(program.function("numpy")(*given), given))


def run(program, options, record):
    expected = None if options.gradients else expected_outputs(program)
    tolerance = program.info.get("norm_error", 1e-5)
    for library in options.libraries:
        found = []
        for ending in program.ports(library):
            try:
                if library == "jax":
                    importlib.import_module("jax").config.update("jax_enable_x64", True)
                function = program.function(ending)
                call, place = contender(library, function, program, options.gradients)
                first, best, left = measure(call, program.arguments, options.seconds, place)
            except Exception as error:
                print(f"  {library} ({ending}) fails: {str(error)[:300]!r}", file=sys.stderr)
                continue
            # NumPy has no gradients, so the first library's are those that the others must match.
            expected = expected or left[: len(floats_of(program.arguments))]
            if agrees(left, expected, 1e-3 if options.gradients else tolerance):
                found.append((best, first))
            else:
                print(f"  {library} ({ending}) disagrees", file=sys.stderr)
        record.pop(library, None)
        if found:
            record[library] = dict(zip(("seconds", "first"), min(found), strict=True))


def report(records):
    """A Markdown table of milliseconds, and of gradmesh's speed against the best of the others."""
    libraries = sorted({x for record in records.values() for x in record} - {"gradmesh"})
    print(f"| Program | {' | '.join(libraries)} | gradmesh | Speed-up |")
    print(f"| --- |{' ---: |' * (len(libraries) + 2)}")
    ratios = []
    for name, record in sorted(records.items()):
        times = {library: own["seconds"] * 1e3 for library, own in record.items()}
        cells = [f"{times[x]:.4g}" if x in times else "" for x in (*libraries, "gradmesh")]
        ours = times.pop("gradmesh", None)
        ratios += [min(times.values()) / ours] if ours and times else []
        print(f"| {name} | {' | '.join(cells)} | {f'{ratios[-1]:.2f}' if ours and times else ''} |")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of {len(ratios)}: {mean:.2f}. Lowest: {min(ratios):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a checkout of NPBench")
    parser.add_argument("programs", nargs="*", help="names; by default, all")
    parser.add_argument("--libraries", nargs="*", choices=PORTS, default=["gradmesh", "numpy"])
    parser.add_argument("--preset", choices=["S", "M", "L"], default="M")
    parser.add_argument("--gradients", action="store_true", help="time gradients (gradmesh, jax)")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to repeat each call")
    parser.add_argument("--times", type=Path, help="a JSON file in which times accumulate")
    options = parser.parse_args()
    # This file's own folder comes first, and its name would hide the package.
    sys.path[0] = str(options.folder)
    names = options.programs or sorted(x.stem for x in options.folder.glob("bench_info/*.json"))
    times = (
        json.loads(options.times.read_text()) if options.times and options.times.exists() else {}
    )
    records = times.setdefault(options.preset + " gradients" * options.gradients, {})
    for name in names if options.libraries else ():
        print(name, file=sys.stderr)
        run(Program(options.folder, name, options.preset), options, records.setdefault(name, {}))
        if options.times:
            options.times.write_text(json.dumps(times, indent=1))
    report({name: records[name] for name in names if name in records})


if __name__ == "__main__":
    main()
