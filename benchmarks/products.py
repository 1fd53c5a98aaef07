"""Compiled matrix products on two devices, beside NumPy's BLAS on both cores.

python benchmarks/products.py
"""

import time

import numpy as np

import gradmesh as gm

MESH = gm.Mesh({"d": 2})
FORMS = {
    "x @ y": lambda x, y: x @ y,
    "x @ y.T": lambda x, y: x @ y.T,
    "x.T @ y": lambda x, y: x.T @ y,
}


def best(function, *arguments):
    # BLAS's threads spin for a while after each call.
    time.sleep(0.15)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    print("| Product | gradmesh, GFLOP/s | BLAS, GFLOP/s | Share |\n| --- | ---: | ---: | ---: |")
    for size, dtype in ((768, "float32"), (2048, "float32"), (1111, "float64")):
        x, y = np.random.default_rng(0).normal(size=(2, size, size)).astype(dtype)
        for name, form in FORMS.items():
            specs = [None, "d"] if name.startswith("x.T") else ["d"]
            placed = gm.relayout(x, gm.Layout(specs, MESH)), gm.relayout(y, gm.Layout([], MESH))
            compiled = gm.compile(form)
            own, blas = np.min(
                [(best(compiled, *placed), best(form, x, y)) for _ in range(2)], axis=0
            )
            work = 2e-9 * size**3
            print(
                f"| `{name}`, {size} {dtype} | {work / own:.0f} | {work / blas:.0f} | "
                f"{blas / own:.0%} |"
            )


if __name__ == "__main__":
    main()
