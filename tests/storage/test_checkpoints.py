"""Checkpoints are whole, move between meshes, and refuse what is damaged."""

import collections
import dataclasses
import errno
import fcntl
import json
import math
import multiprocessing
import os
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from helpers import TESTS, assert_same, in_job, layouts, passes_in_job, split

import gradmesh as gm
from gradmesh.storage import index

Pair = collections.namedtuple("Pair", "first second")
VALUES = np.arange(35.0).reshape(5, 7)


@dataclasses.dataclass
class Model:
    weight: gm.Array
    scale: float


def sample():
    arrays = {
        name: split(VALUES.astype(name), 3)
        for name in ("bool", "i1", "u8", "bfloat16", "c8", "c16")
    }
    plain = [None, "text", 2**70, -0.5, math.inf, True, {}, (), {3: "int key"}]
    hosts = np.float32(2), np.zeros((0, 3)), gm.asarray(1.5)
    return {"arrays": arrays, "plain": plain, "pair": Pair(*hosts[:2]), "scalar": hosts[2]}


def check_sample(loaded):
    expected = sample()
    assert loaded.pop("plain") == expected.pop("plain")
    assert_same(loaded, expected)
    assert list(map(type, gm.tree.leaves(loaded))) == list(map(type, gm.tree.leaves(expected)))
    assert loaded["arrays"]["i1"].layout == expected["arrays"]["i1"].layout
    assert loaded["pair"].first == 2


def test_a_tree_comes_back_whole(tmp_path):
    gm.save(tmp_path, sample())
    check_sample(gm.load(tmp_path))


def test_version_1_still_opens():
    check_sample(gm.load(TESTS / "storage" / "checkpoint-v1"))


def check_between_meshes(folder):
    values, count = np.arange(700_007.0).reshape(7, -1), gm.process_count()
    targets = list(layouts(2, gm.Mesh({"a": 3, "b": count})))
    for number, source in enumerate(layouts(2, gm.Mesh({"a": count, "b": 2}))):
        gm.save(folder, {"x": gm.relayout(values, source), "step": number})
        files = [os.path.join(folder, name) for name in os.listdir(folder)]
        assert sum(map(os.path.getsize, files)) < 1.01 * values.nbytes
        for target in targets[number % 3 :: 3]:
            loaded = gm.load(folder, {"x": target})
            assert (loaded["x"].layout, loaded["step"]) == (target, number)
            assert_same(loaded["x"], values)


def test_any_layout_loads_onto_any_other(tmp_path):
    check_between_meshes(tmp_path)


def test_a_jobs_checkpoint_loads_anywhere(tmp_path):
    passes_in_job(check_between_meshes, str(tmp_path))
    assert_same(gm.load(tmp_path)["x"], np.arange(700_007.0).reshape(7, -1))


def test_like_gives_classes_and_layouts(tmp_path):
    gm.save(tmp_path, [Model(split(VALUES, 2), 0.5)])
    like = [Model(split(VALUES * 0, 3, axis=1), 0.0)]
    (loaded,) = gm.load(tmp_path, like=like)
    assert (type(loaded), loaded.scale, loaded.weight.layout) == (Model, 0.5, like[0].weight.layout)
    assert_same(gm.load(tmp_path), [{"weight": VALUES, "scale": 0.5}])
    with pytest.raises(gm.CheckpointError, match="weight"):
        gm.load(tmp_path, like=[Model(VALUES[1:], 0.0)])


def test_safetensors_files_go_both_ways(tmp_path):
    safetensors.numpy.save_file(
        {"w": VALUES, "b": VALUES[0, 0, ...]}, tmp_path / "plain.safetensors"
    )
    layout = split(VALUES, 2, axis=1).layout
    assert_same(gm.load(tmp_path / "plain.safetensors", layout), {"w": VALUES, "b": 0.0})
    gm.save(tmp_path / "own", VALUES)
    (shard,) = (tmp_path / "own").glob("*.safetensors")
    assert_same(safetensors.numpy.load_file(shard), [VALUES])


def test_every_damaged_byte_and_truncation_is_noticed(tmp_path):
    gm.save(tmp_path, {"x": split(VALUES[:2, :2], 2), "step": 7})
    for path in list(tmp_path.iterdir()):
        intact = path.read_bytes()
        for place in range(len(intact)):
            flipped = intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :]
            for damaged in (flipped, intact[:place]):
                path.write_bytes(damaged)
                with pytest.raises(gm.CheckpointError):
                    gm.load(tmp_path)
        path.unlink()
        with pytest.raises(gm.CheckpointError):
            gm.load(tmp_path)
        path.write_bytes(intact)


def test_newer_versions_and_paths_outside_are_refused(tmp_path):
    folder = tmp_path / "checkpoint"
    gm.save(folder, VALUES)
    stored, (shard,) = json.loads((folder / "index.json").read_text()), folder.glob("*.safetensors")
    (folder / "index.json").write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(gm.CheckpointError, match="newer"):
        gm.load(folder)
    shard.symlink_to(shard.rename(tmp_path / shard.name))
    for name in (shard.name, f"../{shard.name}", str(tmp_path / shard.name)):
        stored["content"]["arrays"][0]["shards"][0]["file"] = name
        index.commit(folder, "0" * 16, stored["content"])
        with pytest.raises(gm.CheckpointError, match=r"outside|no shard file"):
            gm.load(folder)


def test_a_failed_save_leaves_the_old_checkpoint_and_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    gm.save(tmp_path, {"step": 1, "x": VALUES})
    with pytest.raises(TypeError, match="'bad'"):
        gm.save(tmp_path, {"step": 2, "bad": object()})
    assert gm.load(tmp_path)["step"] == 1
    gm.save(tmp_path, {"step": 3})
    assert sorted(os.listdir(tmp_path)) == ["index.json", "notes.txt"]


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    gm.save(tmp_path, {"step": 1, "x": VALUES})
    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EINVAL:
        gm.save(tmp_path, {"step": 2, "x": VALUES})
    else:
        with pytest.raises(OSError, match="Input/output"):
            gm.save(tmp_path, {"step": 2, "x": VALUES})
    assert gm.load(tmp_path)["step"] == (2 if code == errno.EINVAL else 1)
    assert len(os.listdir(tmp_path)) == 2


def test_saves_take_turns_where_only_writable_files_lock(tmp_path, monkeypatch):
    flock, holders = fcntl.flock, []

    def as_on_nfs(file, operation):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "not open for writing")
        flock(file, operation)

    def commit(*arguments, commit=index.commit):
        holders.append(None)
        time.sleep(0.002)
        assert len(holders) == 1
        commit(*arguments)
        holders.pop()

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setattr(index, "commit", commit)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: gm.save(tmp_path, [step, VALUES + step]), range(24)))
    step, x = gm.load(tmp_path)
    assert_same(x, VALUES + step)
    assert len(os.listdir(tmp_path)) == 2


def kill_saves(folder):
    def save_for_ever(step):
        while step := step + 1:
            gm.save(folder, {"step": step, "x": [split(np.full(50_000, step), 2)] * 3})

    gm.save(folder, {"step": 0, "x": [np.zeros(50_000)]})
    rng, steps = np.random.default_rng(0), [0]
    for _ in range(100):
        saver = multiprocessing.get_context("fork").Process(target=save_for_ever, args=[steps[-1]])
        saver.start()
        time.sleep(rng.uniform(0.005, 0.06))
        saver.kill()
        saver.join()
        loaded = gm.load(folder)
        assert loaded["step"] >= steps[-1]
        assert all((np.asarray(x) == loaded["step"]).all() for x in loaded["x"])
        steps.append(loaded["step"])
    assert steps[-1] > 0


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    passes_in_job(kill_saves, str(tmp_path), processes=1)


def train(folder, devices, dies_at, stops_at=None):
    layout, rng = gm.Layout(["d"], gm.Mesh({"d": devices})), np.random.default_rng(0)
    dataset = gm.data.Dataset.from_arrays((np.arange(45), rng.normal(size=(45, 3))))
    batches = iter(gm.data.distribute(dataset.shuffle(0).repeat(2).batch(8), layout))
    state = {"w": gm.ones(3, device=layout.mesh), "seen": []}
    if os.path.exists(f"{folder}/index.json"):
        state = gm.load(folder, gm.Layout([], layout.mesh))
        batches.restore(state["input"])
    step = gm.compile(lambda w, x: w - 0.1 * gm.grad(lambda w: gm.mean(gm.sin(x @ w) ** 2))(w))
    for numbers, x in batches:
        seen = [*state["seen"], gm.relayout(numbers, gm.Layout([], layout.mesh)).tolist()]
        if (len(seen), gm.process_index(), os.environ["GRADMESH_RESTARTS"]) == (dies_at, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        state = {"w": step(state["w"], x), "seen": seen, "input": batches.state()}
        gm.save(folder, state)
        if len(seen) == stops_at:
            return


def test_a_restarted_job_ends_with_the_bits_of_an_unbroken_one(tmp_path):
    unbroken, killed, moved = (str(tmp_path / name) for name in ("unbroken", "killed", "moved"))
    passes_in_job(train, unbroken, 4, None)
    status, output = in_job(train, killed, 4, 7, options=["--max-restarts", "2"])
    assert (status, output.count("restart ")) == (0, 1), output
    passes_in_job(train, moved, 4, None, 5)
    passes_in_job(train, moved, 3, None, processes=1)
    expected, restarted, resumed = map(gm.load, (unbroken, killed, moved))
    assert np.asarray(restarted["w"]).tobytes() == np.asarray(expected["w"]).tobytes()
    assert restarted["seen"] == resumed["seen"] == expected["seen"]
    assert_same(resumed["w"], expected["w"])


def test_a_scalar_and_an_array_with_no_axes_come_back_as_what_they_were(tmp_path):
    gm.save(tmp_path, {"array": gm.zeros(()), "scalar": gm.zeros(3).sum()})
    saved = gm.load(tmp_path)
    for x in saved.values():
        x += 1
    assert saved == {"array": 1, "scalar": 0}
