"""Compiled Fourier transforms of random lengths, batches and strides, against SciPy.

`TRANSFORMS=1000` runs a long campaign.
"""

import os

import numpy as np
import pytest
import scipy.fft
from api.standard.cases import draw

import gradmesh as gm

KINDS = ["fft", "ifft", "rfft", "irfft"]
# One pass, several, primes, too large a prime, and lengths for four steps.
LENGTHS = [1, 2, 3, 8, 12, 16, 31, 35, 37, 64, 74, 105, 256, 360, 875, 1009, 8200, 9216, 16384]


def check(kind, length, batch, axis, is_single, norm, rng, is_real=False):
    shape = list(batch)
    shape.insert(axis, length // 2 + 1 if kind == "irfft" else length)
    dtype = np.dtype(np.complex64 if is_single else np.complex128)
    x = draw(rng, *shape, dtype=np.finfo(dtype).dtype if is_real or kind == "rfft" else dtype)
    found = gm.compile(lambda x: getattr(gm.fft, kind)(x[::-1], length, axis, norm))(x)
    wanted = getattr(scipy.fft, kind)(x[::-1], length, axis, norm)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert np.abs(np.asarray(found) - wanted).max() <= 8 * np.finfo(dtype).eps * abs(wanted).max()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TRANSFORMS", 19))))
def test_random_transforms(seed, run_by_numpy, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setenv("GRADMESH_TARGET", rng.choice(["", "", "sse2", "avx512"]))
    batch = rng.choice([1, 2, 3, 5, 9, 19], rng.integers(3)).tolist()
    length, axis = LENGTHS[seed % len(LENGTHS)], rng.integers(len(batch) + 1)
    norm = str(rng.choice(["backward", "forward", "ortho"]))
    batch = batch if length < 2000 else [min(n, 3) for n in batch]
    check(KINDS[seed % 4], length, batch, axis, rng.random() < 0.5, norm, rng, rng.random() < 0.2)
    assert not run_by_numpy


@pytest.mark.parametrize("kind", ["rfft", "irfft"])
def test_a_long_real_line_with_a_large_prime_factor(kind):
    check(kind, 2 * 43 * 93, [9], 1, False, "backward", np.random.default_rng(0))


def test_lines_do_not_mix():
    x = draw(np.random.default_rng(0), 9, 32)
    x[2, 5], x[3] = np.nan, x[3] * 1e200
    found = np.asarray(gm.compile(gm.fft.rfft)(x))
    np.testing.assert_allclose(np.delete(found, 2, 0), np.delete(np.fft.rfft(x), 2, 0), 1e-12)
