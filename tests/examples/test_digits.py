import json

import numpy as np
from digits import main


def test_reaches_95_percent():
    assert main([]) >= 0.95


def test_losses_agree_across_meshes(tmp_path):
    losses = []
    for devices in "123":
        main(["--devices", devices, "--epochs", "1", "--float64", "--losses", f"{tmp_path}/l"])
        losses.append(json.loads((tmp_path / "l").read_text()))
    assert len(losses[0]) == 23  # 1,437 examples: 22 whole batches and one of 29.
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, rtol=0, atol=1e-8)
