"""The published model against the transformers library's results, and a tiny one for training."""

import json

import gpt2
import numpy as np
import pytest
from helpers import assert_same, vectors
from safetensors.numpy import save_file

import gradmesh as gm

(REFERENCE,) = vectors("gpt2")
PROMPT = np.array(REFERENCE["tokens"])
WORDS = "one two three four five six seven".split()  # noqa: SIM905


def published(devices):
    return gpt2.load("distilbert/distilgpt2", gm.Mesh({"model": devices}))


@pytest.mark.parametrize("devices", [1, 2, 5])
def test_logits_and_greedy_tokens(devices):
    weights, config, tokenizer = published(devices)
    assert tokenizer.encode(REFERENCE["prompt"]).ids == REFERENCE["tokens"]
    logits = gm.compile(gpt2.logits)(weights, PROMPT[None])[0]
    found = {"logits": logits[:, REFERENCE["columns"]], "logsumexp": gm.logsumexp(logits, axis=1)}
    for name, values in found.items():
        np.testing.assert_allclose(values, REFERENCE[name], rtol=0, atol=1e-3)
    generate = gm.compile(gpt2.generate, static="count", dynamic={"prompt": 0})
    assert generate(weights, PROMPT, 64, config["eos_token_id"]).tolist() == REFERENCE["greedy"]
    full_stop = REFERENCE["greedy"].index(13)
    stopped = generate(weights, PROMPT, 64, 13).tolist()
    assert stopped == REFERENCE["greedy"][:full_stop] + [13] * (len(stopped) - full_stop)
    moved = generate.explain(weights, PROMPT, 64, 13).collectives
    padded = 1 << (len(PROMPT) - 1).bit_length()
    assert all(step.nbytes <= padded * config["n_embd"] * 4 for step in moved)


@pytest.fixture
def folder(tmp_path):
    """A random model of one layer, and a text that counts to seven over and over."""
    rng, width = np.random.default_rng(0), 12
    shapes = {"wte.weight": (8, width), "wpe.weight": (16, width)}
    layers = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (rows, columns) in layers.items():
        shapes[f"h.0.{name}.weight"] = rows * width, columns * width
        shapes[f"h.0.{name}.bias"] = (columns * width,)
    tensors = {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"n_embd": width, "n_head": 3, "n_layer": 1, "n_positions": 16, "eos_token_id": 7}
    config |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary = {word: number for number, word in enumerate([*WORDS, "end"])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "end"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 20))
    return tmp_path


def test_fine_tuning_learns_and_resumes_on_another_mesh(folder):
    def run(name, steps, devices):
        options = {"model": folder, "train": folder / "text.txt", "checkpoint": folder / name}
        options |= {"steps": steps, "devices": devices, "context": 8, "rate": 0.02, "tokens": 5}
        text = gpt2.main(["two three", *(f"--{key}={value}" for key, value in options.items())])
        weights, state, _ = gm.load(folder / name)
        assert state["step"] == steps
        # A bias on the keys changes nothing, so Adam moves it by rounding errors alone.
        return text, weights["wte.weight"]

    text, straight = run("straight", 40, 2)
    assert text == "two three four five six seven one"
    for name in ("same", "other"):
        run(name, 13, 2)
    np.testing.assert_array_equal(run("same", 40, 2)[1], straight)
    assert_same(run("other", 40, 3)[1], straight, 1e-3)


def test_dropout_follows_the_key(folder):
    weights, _, _ = gpt2.load(folder, gm.Mesh({"model": 2}))
    tokens = gm.arange(8)[None]
    first, again, other = (float(gpt2.loss(weights, tokens, gm.random.key(n))) for n in (0, 0, 1))
    assert first == again != other
