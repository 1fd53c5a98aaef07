"""An XLA mesh that spans two processes."""

import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from backends.xla.meshes import split
from backends.xla.test_arrays import check_input_and_checkpoints
from backends.xla.test_collectives import check_per_device
from backends.xla.test_control_flow import X, decay
from helpers import assert_same, in_job, passes_in_job

import gradmesh as gm
from gradmesh.backends.xla import devices


@pytest.fixture(autouse=True)
def _enough_devices(monkeypatch):
    # Processes cannot share a GPU, and these jobs have up to six devices.
    gm.sum(split(X, 1))
    if jax.local_device_count() < 6:
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def check_a_late_callback():
    @gm.compile
    def late(x, seconds):
        gm.callback(lambda seconds: time.sleep(float(seconds) * gm.process_index()), seconds)
        return gm.sum(x)

    x = gm.relayout(X, gm.Layout(["d"], gm.Mesh({"d": 2}, backend="xla", timeout=2)))
    with pytest.raises(gm.CollectiveTimeout if gm.process_index() else gm.PeerFailure):
        late(x, 2.5)


def work_together(folder):
    x, seen = split(X, 4), []

    def loss(x):
        total = gm.callback(
            lambda x: seen.append(x) or gm.process_index() + 2.0, gm.stop_gradient(x), result=0.0
        )
        return decay(x, 0.004) * total

    # The loop is longer than the first tapes.
    assert_same(gm.compile(gm.grad(loss))(x), 2 * gm.grad(decay)(X, 0.004))
    assert_same(seen, [X])
    assert jax.process_count() == 2
    with pytest.raises(gm.LayoutError, match="relayout"):
        np.asarray(x + 1)
    with pytest.raises(IndexError, match="index 9"):
        gm.compile(lambda x, rows: gm.sum(x[rows]))(x, split(np.array([0, 1, 2, 9]), 4))
    sums = gm.sum(x, axis=0)
    if gm.process_index() == 1:
        assert float(sums[gm.asarray(1)]) == pytest.approx(X[:, 1].sum())
    assert_same(gm.run(lambda comm: comm.all_reduce(comm.rank), x.layout.mesh), [6, 6])
    check_a_late_callback()
    check_per_device("all_to_all")
    check_input_and_checkpoints(folder)


def test_two_processes_work_together(tmp_path):
    passes_in_job(work_together, str(tmp_path))


def test_processes_of_one_host_take_different_devices(monkeypatch):
    """Ranks 0 and 2 share one host, and ranks 1 and 3 another. Each has two accelerators."""
    monkeypatch.setattr(devices, "_start", lambda: (0, [0, 0, 1, 1]))
    monkeypatch.setattr(jax, "local_devices", lambda rank: [(rank % 2, 0), (rank % 2, 1)])
    mesh = SimpleNamespace(size=4, local_device_ids=[0], is_local=False, devices=None)
    assert devices._choose(mesh) == [(0, 0), (1, 0), (0, 1), (1, 1)]


def disagree(exits):
    x = split(X, 2)
    float(gm.sum(x))
    if gm.process_index() or not exits:
        float((gm.max if gm.process_index() else gm.sum)(x))


@pytest.mark.parametrize(
    ("exits", "words"), [(False, "must do the same thing"), (True, "which has exited")]
)
def test_processes_that_disagree_end_with_an_error(exits, words):
    status, output = in_job(disagree, exits)
    assert status != 0
    assert words in output
