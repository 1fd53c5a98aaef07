"""Random chains of factorisations, transforms and sorts, on random strides, targets and meshes.

`ROUTINES=1000` runs a long campaign.
"""

import os

import numpy as np
import pytest
from api.standard.cases import draw, placed
from helpers import assert_same

import gradmesh as gm


def shifted(x):
    """Far from singular."""
    return x / (1 + abs(x).max()) + 2 * x.shape[-1] * np.eye(x.shape[-1], dtype=x.dtype)


def positive(x):
    return shifted(x @ x.mT.conj())


# Each maps square matrices to others of the same type.
STEPS = [
    lambda x: np.linalg.cholesky(positive(x)).mT,
    lambda x: np.linalg.solve(shifted(x), x[..., ::-1]),
    lambda x: np.linalg.solve(shifted(x[(0,) * (x.ndim - 2)]).T[::-1], x),
    lambda x: np.linalg.inv(shifted(x)[..., ::-1, :]) * x.shape[-1],
    lambda x: np.linalg.qr(shifted(x).mT).Q + x,
    lambda x: x * np.linalg.slogdet(shifted(x)).logabsdet[..., None, None],
    lambda x: x + np.linalg.eigvalsh(x)[..., None, :],
    lambda x: x * np.linalg.svdvals(x[..., ::2, :])[..., :1, None],
    lambda x: np.linalg.pinv(shifted(x)),
    lambda x: x + np.fft.fft(x, axis=0).real,
    lambda x: x + np.fft.irfft2(np.fft.rfft2(x.imag + x.real) * 1j, x.shape[-2:]),
    lambda x: x + np.sort(x.real, axis=0),
    lambda x: x @ x.mT,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROUTINES", 4))))
def test_random_chains(seed, monkeypatch, run_by_numpy):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("GRADMESH_TARGET", rng.choice(["", "", "sse2", "avx512"]))
    batch = rng.choice([1, 2, 3, 5, 11], rng.integers(3)).tolist()
    order, dtype = rng.choice([1, 2, 3, 5, 6, 9, 13, 43]), rng.choice([np.float64, np.complex128])
    chain = [STEPS[n] for n in rng.integers(len(STEPS), size=2)]

    def program(x, trips):
        for _ in range(trips):
            x = chain[1](chain[0](x))
            x /= 1 + abs(x).max()
        return x

    x = draw(rng, *batch, order, order, dtype=dtype)
    given = placed(rng, [x])[0] if seed % 4 == 0 else x
    assert_same(gm.compile(program)(given, np.array(2)), program(x, 2), 1e-8)
    assert not run_by_numpy
