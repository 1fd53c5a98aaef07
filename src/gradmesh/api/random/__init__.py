"""Counter-based random numbers: a value depends on the key and its global index alone.

A key is a uint64 scalar array, so it passes through `compile`, loops, `vmap` and checkpoints as
any array does. Use each key for one draw, and get more with `split` or `fold_in`.
"""

from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.random.basic import (
    bernoulli,
    bits,
    categorical,
    fold_in,
    integers,
    key,
    normal,
    permutation,
    split,
    uniform,
)
from gradmesh.api.random.distributions import (
    beta,
    cauchy,
    chisquare,
    choice,
    dirichlet,
    exponential,
    gamma,
    gumbel,
    laplace,
    loggamma,
    logistic,
    multivariate_normal,
    poisson,
    t,
    truncated_normal,
)
from gradmesh.api.scope import invoke

__all__ = [
    "bernoulli", "beta", "bits", "categorical", "cauchy", "chisquare", "choice", "dirichlet",
    "exponential", "fold_in", "gamma", "gumbel", "integers", "key", "laplace", "loggamma",
    "logistic", "multivariate_normal", "normal", "permutation", "poisson", "split", "t",
    "truncated_normal", "uniform",
]  # fmt: skip

# For `import gradmesh as np`. NumPy's other names would take a key for their first parameter.
_NUMPYS = {
    "Generator", "MT19937", "PCG64", "Philox", "RandomState", "SeedSequence", "default_rng", "rand",
    "randint", "randn", "random", "random_sample", "seed", "standard_normal",
}  # fmt: skip


def shuffle(x: Any) -> None:
    """`np.random.shuffle`, as one operation and not a swap for each row."""
    if isinstance(x, Array):
        x[...] = x[invoke(np.random.permutation, len(x))]
    else:
        invoke(np.random.shuffle, x)


def __getattr__(name: str) -> Any:
    if name in _NUMPYS:
        return getattr(np.random, name)
    raise AttributeError(f"module 'gradmesh.random' has no attribute {name!r}")
