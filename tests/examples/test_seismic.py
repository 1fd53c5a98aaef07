import numpy as np
import pytest
import seismic
from helpers import assert_same, split
from matplotlib.image import imread

import gradmesh as gm


def test_recovers_the_medium(tmp_path):
    picture = tmp_path / "medium.png"
    error, misfits = seismic.main(
        ["--size=80", "--shots=4", "--iterations=20", f"--picture={picture}"]
    )
    assert error < 0.6 and misfits[-1] < 0.1 * misfits[0]
    assert imread(picture).std() > 0.05


def test_the_gradient_from_checkpoints_matches_differences():
    truth = seismic.true_medium(50).astype(np.float64)
    sources, receivers = seismic.on_circle(2, 50), seismic.on_circle(9, 50)
    survey = gm.compile(lambda speed: seismic.survey(speed, sources, receivers))
    observed, guess = np.asarray(survey(truth)), np.full_like(truth, 0.5)
    both = gm.compile(seismic.misfit_and_gradient, static="checkpoints")
    misfit, gradient = both(split(guess, 3), sources, receivers, observed, 5)
    assert gradient.layout == split(guess, 3).layout
    assert_same((misfit, gradient), both(guess, sources, receivers, observed, None))
    nudge = 1e-7 * np.random.default_rng(0).normal(size=truth.shape)
    high, low = (float(gm.sum((survey(guess + d) - observed) ** 2)) for d in (nudge, -nudge))
    assert float(gm.sum(gradient * nudge)) == pytest.approx((high - low) / 2, rel=1e-5)
