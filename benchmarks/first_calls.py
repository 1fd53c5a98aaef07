"""The processor time that NPBench's programs take to compile, at preset S and with no caches.

    python benchmarks/first_calls.py NPBENCH gradmesh times.json
    NUMBA_ENV/bin/python benchmarks/first_calls.py NPBENCH numba times.json

It is that of a first call, less that of a second. Numba compiles its plain `nopython` ports, which
it does fastest.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from in_turns import copy
from npbench import Program


def seconds_to_compile(call, arguments):
    times = []
    for _ in range(2):
        given, start = list(map(copy, arguments)), time.process_time()
        call(*given)
        times.append(time.process_time() - start)
    return times[0] - times[1]


def compiler(library):
    """Its decorator, once it has imported all that it needs."""
    os.environ["GRADMESH_CACHE_DIR"] = ""
    decorator = __import__(library).compile if library == "gradmesh" else __import__(library).njit
    decorator(lambda x: np.sin(x).sum())(np.ones(3))
    return decorator


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a checkout of NPBench")
    parser.add_argument("library", choices=["gradmesh", "numba"])
    parser.add_argument("times", type=Path, help="a JSON file in which times accumulate")
    options = parser.parse_args()
    # The suite's package has the name of the module beside this one.
    del sys.modules["npbench"]
    sys.path[0] = str(options.folder)
    times = json.loads(options.times.read_text()) if options.times.exists() else {}
    own, decorator = times.setdefault(options.library, {}), compiler(options.library)
    for name in sorted(x.stem for x in options.folder.glob("bench_info/*.json")):
        try:
            program = Program(options.folder, name, "S")
            is_ours = options.library == "gradmesh"
            call = decorator(program.function("numpy")) if is_ours else program.function("numba_n")
            own[name] = seconds_to_compile(call, program.arguments)
        except Exception as error:
            print(f"{name} fails: {str(error)[:100]!r}", file=sys.stderr)
        options.times.write_text(json.dumps(times, indent=1))
    names = sorted(times.get("gradmesh", {}).keys() & times.get("numba", {}).keys())
    for library in times if names else ():
        mean = statistics.geometric_mean(times[library][name] for name in names)
        print(f"{library}: {mean:.3f} s, the geometric mean of {len(names)} programs")


if __name__ == "__main__":
    main()
