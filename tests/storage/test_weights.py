"""Weights in the plain safetensors files of other libraries."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same, passes_in_job, split

import gradmesh as gm

VALUES = np.arange(35.0).reshape(5, 7)
WEIGHTS = {
    "layers.0.weight": VALUES,
    "layers.0.bias": VALUES[0].astype("f2"),
    "head": VALUES.T.copy(),
}


def write_parts(folder):
    owners = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(WEIGHTS)}
    for file in set(owners.values()):
        part = {name: x for name, x in WEIGHTS.items() if owners[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": owners}))
    return path, owners


def test_a_sharded_model_loads_with_layouts_by_name(tmp_path):
    path, _ = write_parts(tmp_path)
    columns = gm.Layout([None, "d"], gm.Mesh({"d": 3}))
    for place in (tmp_path, path):
        loaded = gm.load(place, lambda name, shape: columns if shape == (5, 7) else None)
        assert_same(loaded, WEIGHTS)
        assert [name for name, x in loaded.items() if x.layout == columns] == ["layers.0.weight"]
    gm.save(tmp_path / "own", {"layers": [{"weight": gm.asarray(VALUES)}], "step": 1})
    loaded = gm.load(tmp_path / "own", lambda name, shape: {"layers.0.weight": columns}[name])
    assert loaded["layers"][0]["weight"].layout == columns


def test_a_model_with_a_part_missing_is_refused(tmp_path):
    path, owners = write_parts(tmp_path)
    for change, words in [
        ({"head": "../model.safetensors"}, "outside"),
        ({"head": "other.safetensors"}, "missing"),
        ({"tail": owners["head"]}, "no such tensor"),
    ]:
        path.write_text(json.dumps({"weight_map": owners | change}))
        with pytest.raises(gm.CheckpointError, match=words):
            gm.load(tmp_path)
    path.unlink()
    (tmp_path / owners["head"]).unlink()
    with pytest.raises(gm.CheckpointError, match="an index of its parts"):
        gm.load(tmp_path)


def check_export(folder):
    path, devices = f"{folder}/new/model.safetensors", 2 * gm.process_count()
    layer = {"weight": split(VALUES, devices), "bias": WEIGHTS["layers.0.bias"]}
    gm.save_safetensors(path, {"layers": [layer], "head": split(VALUES, devices).T}, {"by": "me"})
    assert_same(safetensors.numpy.load_file(path), WEIGHTS)
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"format": "pt", "by": "me"}
    for bad in ({"step": 1}, {"a.b": VALUES, "a": {"b": VALUES}}, {"z": VALUES + 1j}, VALUES):
        with pytest.raises((TypeError, ValueError), match="save_safetensors needs"):
            gm.save_safetensors(path, bad)
    assert_same(gm.load(f"{folder}/new"), WEIGHTS)
    assert os.listdir(f"{folder}/new") == ["model.safetensors"]
    odd = {"scalar": np.float32(2), "none": np.zeros((0, 2)), "half": VALUES.astype("bfloat16")}
    gm.save_safetensors(f"{folder}/odd.safetensors", odd)
    assert_same(gm.load(f"{folder}/odd.safetensors"), odd)


def test_weights_are_written_under_their_own_names(tmp_path):
    check_export(tmp_path)
    passes_in_job(check_export, str(tmp_path / "job"))
