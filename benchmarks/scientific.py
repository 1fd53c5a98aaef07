"""Transforms, factorisations, sorts, special functions, draws and sparse products, beside peers.

python benchmarks/scientific.py [a regular expression for the rows]

Each row is one text for all three libraries. Its results are checked, and the libraries take turns.
"""

import re
import sys
import time
from functools import partial
from types import SimpleNamespace

import jax
import jax.experimental.sparse
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.special
from turns import median_time, show

import gradmesh as gm

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(0)
SIZE = 1_000_000


def python_scan(body, carry, rows):
    for row in rows:
        carry, _ = body(carry, row)
    return carry, None


def keyed(name, module, generator=np.random.default_rng(0)):  # noqa: B008
    if module is None:
        return getattr(generator, name)
    return lambda x: getattr(module, name)(module.key(0), x)


def library(xp, scan, special, linalg, random):
    draws = {name: keyed(name, random) for name in ("gamma", "poisson")}
    return SimpleNamespace(xp=xp, scan=scan, special=special, linalg=linalg, **draws)


OWN = library(gm, gm.scan, gm.special, gm.linalg, gm.random)
JAX = library(jnp, jax.lax.scan, jax.scipy.special, jax.scipy.linalg, jax.random)
NUMPY = library(np, python_scan, scipy.special, scipy.linalg, None)


def round_trips(lib, x):
    def trip(x, _):
        return lib.xp.fft.irfftn(lib.xp.fft.rfftn(x) * 0.99), None

    return lib.scan(trip, x, lib.xp.arange(20))[0]


def kalman(lib, observations):
    xp, move, see = lib.xp, np.eye(4) + 0.1 * np.eye(4, k=2), np.eye(2, 4)

    def step(state, observed):
        mean, spread, surprise = (
            move @ state[0],
            move @ state[1] @ move.T + 0.01 * np.eye(4),
            state[2],
        )
        root = xp.linalg.cholesky(see @ spread @ see.T + np.eye(2))
        gain, error = (
            xp.linalg.solve(root, see @ spread),
            xp.linalg.solve(root, observed - see @ mean),
        )
        surprise = surprise + error @ error / 2 + xp.sum(xp.log(xp.diagonal(root)))
        return (mean + error @ gain, spread - gain.T @ gain, surprise), None

    return lib.scan(step, (np.zeros(4), np.eye(4), np.zeros(())), observations)[0][2]


def normal(*shape, dtype=np.float64):
    values = RNG.normal(size=(2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def positive(*shape):
    root = normal(*shape, shape[-1])
    return root @ root.mT / shape[-1] + np.eye(shape[-1])


def grid_matrix(side):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def gradient(function):
    def differentiated(lib, x):
        return {id(OWN): gm, id(JAX): jax}[id(lib)].grad(lambda x: function(lib, x).sum())(x)

    return differentiated


def calling(text):
    return eval(f"lambda lib, x: (lambda xp: {text})(lib.xp)")


def rows():
    """Each is a name, a function, and what makes its input."""
    for dtype in ("float64", "float32"):
        for n in (32, 128, 512):
            make = partial(normal, n, n, dtype=dtype)
            yield f"20 round trips of rfftn, {n} x {n} {dtype}", round_trips, make
    yield "Kalman filter, 2,000 steps", kalman, partial(normal, 2000, 2)
    yield "Its gradient (Kalman)", gradient(kalman), partial(normal, 2000, 2)
    uniform = partial(RNG.uniform, 0.01, 0.99, SIZE)
    for text, size, make in [
        ("xp.fft.fft(x)", "2**20", partial(normal, 2**20, dtype=complex)),
        ("xp.fft.rfft(x)", "1,000,000", partial(normal, SIZE)),
        ("xp.fft.fft(x)", "1,000 x 1,009", partial(normal, 1000, 1009, dtype=complex)),
        ("xp.fft.fftn(x)", "96 cubed", partial(normal, 96, 96, 96, dtype=complex)),
        *(
            (text, " x ".join(map(str, (*shape, shape[-1]))), partial(positive, *shape))
            for shape in ((100_000, 3), (4000, 16), (100, 100), (1000,))
            for text in ("xp.linalg.cholesky(x)", "xp.linalg.inv(x)", "xp.linalg.eigvalsh(x)")
        ),
        ("lib.linalg.expm(x)", "2000 x 8 x 8", partial(normal, 2000, 8, 8)),
        ("x @ x", "600 x 600 complex", partial(normal, 600, 600, dtype=complex)),
        ("xp.log(x) * xp.sqrt(x)", "1,000,000 complex", partial(normal, SIZE, dtype=complex)),
        *(
            (text, " x ".join(map(str, shape)), partial(normal, *shape))
            for shape in ((SIZE,), (1000, 1000), (100_000, 10))
            for text in ("xp.sort(x)", "xp.argsort(x, stable=True)")
        ),
        ("xp.searchsorted(xp.arange(1e5), x * 1e5)", "1,000,000", uniform),
        *(
            (f"lib.{name}", "1,000,000", uniform)
            for name in ("special.gammaln(x * 20)", "special.erfinv(x)", "special.i0e(x * 20)")
        ),
        *((f"lib.{name}(x * 20)", "1,000,000", uniform) for name in ("gamma", "poisson")),
    ]:
        yield f"`{re.sub(r'(xp|lib)[.]', '', text)}`, {size}", calling(text), make
    yield "Sparse `x @ v`, 5 entries in each of 1,000,000 rows", None, partial(grid_matrix, 1000)


def contenders(function, x):
    if function is None:
        v = normal(x.shape[1])
        theirs = jax.experimental.sparse.BCSR.from_scipy_sparse(x), jnp.asarray(v)
        own = gm.SparseArray(x), gm.asarray(v)
        product, jitted = gm.compile(lambda a, v: a @ v), jax.jit(lambda a, v: a @ v)
        return [lambda: product(*own), lambda: jitted(*theirs).block_until_ready(), lambda: x @ v]
    own, theirs = gm.asarray(x), jnp.asarray(x)
    compiled, jitted = gm.compile(partial(function, OWN)), jax.jit(partial(function, JAX))
    runs = [lambda: compiled(own), lambda: jitted(theirs).block_until_ready()]
    return runs + [partial(function, NUMPY, x)] * (function.__name__ != "differentiated")


def main():
    figures = {"gradmesh": {}, "JAX": {}, "NumPy, SciPy": {}}
    for name, function, make in rows():
        if not re.search(sys.argv[1] if sys.argv[1:] else "", name):
            continue
        runs = contenders(function, make())
        found, wanted = np.asarray(runs[0]()), np.asarray(runs[-1]())
        if name.startswith(("`gamma(", "`poisson(")):
            found, wanted = found.mean() / 100, wanted.mean() / 100
        np.testing.assert_allclose(found, wanted, 1e-3, 1e-3)
        for _ in range(2):
            for column, run in zip(figures.values(), runs, strict=False):
                # BLAS's threads spin for a while after each call.
                time.sleep(0.12 * ("linalg" in name or "@" in name))
                slow = name in column and column[name] > 0.1
                column[name] = min(
                    column.get(name, np.inf), np.inf if slow else median_time(run, 0.04)
                )
    show("Milliseconds", figures, 1e3)


if __name__ == "__main__":
    main()
