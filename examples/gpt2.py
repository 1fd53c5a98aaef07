"""GPT-2 (Radford et al., 2019), tensor parallel: continue a prompt, or fine-tune on a text file.

Attention heads, hidden units and the vocabulary are split over the devices, as in Megatron-LM
(Shoeybi et al., 2019). Only `load` mentions layouts.
"""

import argparse
import itertools
import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

import gradmesh as gm

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
EPSILON, DROPOUT = 1e-5, 0.1


def load(model, mesh):
    """The weights, configuration and tokenizer in a folder, or of a model on the hub."""
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
    config = json.loads((folder / "config.json").read_text("utf-8"))
    expected = {"activation_function": "gelu_new", "layer_norm_epsilon": EPSILON}
    if not expected.items() <= config.items():
        raise ValueError(f"{model} is not a GPT-2 model with {expected}")
    saved = gm.load(folder / "model.safetensors")
    saved = {name.removeprefix("transformer."): x for name, x in saved.items()}
    width, heads = config["n_embd"], config["n_head"]

    def take(name, *specs, shape=None):
        x = saved[name].astype(gm.float32)
        return gm.relayout(x.reshape(shape or x.shape), gm.Layout(specs, mesh))

    def norm(name):
        return take(f"{name}.weight"), take(f"{name}.bias")

    def block(h):
        return {
            "norm1": norm(f"{h}.ln_1"),
            "qkv": take(
                f"{h}.attn.c_attn.weight", None, None, "model", shape=(width, 3, heads, -1)
            ),
            "qkv_bias": take(f"{h}.attn.c_attn.bias", None, "model", shape=(3, heads, -1)),
            "mix": take(f"{h}.attn.c_proj.weight", "model", shape=(heads, -1, width)),
            "mix_bias": take(f"{h}.attn.c_proj.bias"),
            "norm2": norm(f"{h}.ln_2"),
            "up": take(f"{h}.mlp.c_fc.weight", None, "model"),
            "up_bias": take(f"{h}.mlp.c_fc.bias", "model"),
            "down": take(f"{h}.mlp.c_proj.weight", "model"),
            "down_bias": take(f"{h}.mlp.c_proj.bias"),
        }

    weights = {
        "words": take("wte.weight", "model"),
        "positions": take("wpe.weight"),
        "blocks": [block(f"h.{layer}") for layer in range(config["n_layer"])],
        "norm": norm("ln_f"),
    }
    return weights, config, Tokenizer.from_file(folder / "tokenizer.json").compile()


def normalized(x, scale, shift):
    centred = x - gm.mean(x, axis=-1, keepdims=True)
    return centred / gm.sqrt(gm.mean(centred**2, axis=-1, keepdims=True) + EPSILON) * scale + shift


def gelu(x):
    return x / 2 * (1 + gm.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def features(weights, tokens, start=0, cache=None, dropout=lambda x: x):
    """The last layer for a batch of tokens from position `start`. It writes to `cache`."""
    positions = start + gm.arange(tokens.shape[1])
    x = dropout(weights["words"][tokens] + weights["positions"][positions])
    for layer, w in enumerate(weights["blocks"]):
        qkv = gm.einsum("btd,dshe->sbhte", normalized(x, *w["norm1"]), w["qkv"])
        q, k, v = qkv + w["qkv_bias"][:, None, :, None]
        if cache is not None:
            k, v = cache[layer] = [
                gm.dynamic_update_slice(old, new, (0, 0, start, 0))
                for old, new in zip(cache[layer], (k, v), strict=True)
            ]
        is_past = gm.arange(k.shape[2]) <= positions[:, None]
        attention = gm.softmax(gm.where(is_past, q @ k.mT / math.sqrt(k.shape[3]), -gm.inf))
        x += dropout(gm.einsum("bhte,hed->btd", dropout(attention) @ v, w["mix"]) + w["mix_bias"])
        hidden = gelu(normalized(x, *w["norm2"]) @ w["up"] + w["up_bias"])
        x += dropout(hidden @ w["down"] + w["down_bias"])
    return normalized(x, *weights["norm"])


def logits(weights, tokens, **options):
    return features(weights, tokens, **options) @ weights["words"].T


def generate(weights, prompt, count, end, report=None):
    """The prompt and up to `count` likeliest tokens, then `end` as padding. One loop."""
    text = gm.concat([prompt, gm.full(count, end)])
    heads, size, _ = weights["blocks"][0]["mix"].shape
    cache = [[gm.zeros((1, heads, len(text), size), gm.float32)] * 2 for _ in weights["blocks"]]

    def extend(text, cache, tokens, length):
        last = features(weights, tokens[None], length - len(tokens), cache)[0, -1]
        text[length] = gm.argmax(weights["words"] @ last)
        if report:
            gm.callback(report)
        return text, cache, text[length][None], length + 1

    def goes_on(state):
        _, _, token, length = state
        return (length < len(text)) & (token[0] != end)

    first = extend(text, cache, prompt, len(prompt))
    return gm.while_loop(goes_on, lambda state: extend(*state), first)[0]


def loss(weights, tokens, key):
    sites = itertools.count()

    def dropout(x):
        is_kept = gm.random.bernoulli(gm.random.fold_in(key, next(sites)), 1 - DROPOUT, x.shape)
        return gm.where(is_kept, x / (1 - DROPOUT), 0)

    scores = logits(weights, tokens[:, :-1], dropout=dropout)
    chosen = gm.take_along_axis(scores, tokens[:, 1:, None], axis=2)
    return gm.mean(gm.logsumexp(scores, axis=2) - chosen[..., 0])


@gm.compile
def train_step(state, tokens, step, rate):
    """One step of Adam (Kingma and Ba, 2015), in place. Steps count from 1."""
    key = gm.random.fold_in(gm.random.key(0), step)
    value, gradient = gm.value_and_grad(loss)(state["weights"], tokens, key)

    def update(w, mean, square, g):
        mean += 0.1 * (g - mean)
        square += 0.001 * (g * g - square)
        w -= rate / (1 - 0.9**step) * mean / (gm.sqrt(square / (1 - 0.999**step)) + 1e-8)

    gm.tree.map(update, state["weights"], state["mean"], state["square"], gradient)
    return value


def fine_tune(weights, tokens, options):
    """The trained weights. A run goes on from its checkpoint, on any number of devices."""
    window, mesh = options.context + 1, weights["words"].device
    rows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)
    if len(rows) < options.batch:
        raise ValueError(f"a batch needs {options.batch * window} tokens, got {len(tokens)}")
    dataset = gm.data.Dataset.from_arrays(rows).shuffle(seed=0).repeat().batch(options.batch)
    batches = iter(gm.data.distribute(dataset, gm.Layout([], mesh)))
    state = {name: gm.tree.map(gm.zeros_like, weights) for name in ("mean", "square")}
    state, done = state | {"weights": weights}, 0
    if options.checkpoint.exists():
        state, done, position = gm.load(options.checkpoint, like=(state, 0, batches.state()))
        batches.restore(position)
    steps = range(done + 1, options.steps + 1)
    for step in (bar := progress(steps, initial=done, total=options.steps, unit="step")):
        bar.set_postfix(loss=f"{train_step(state, next(batches), step, options.rate):.3f}")
        if step % options.save_every == 0 or step == options.steps:
            gm.save(options.checkpoint, (state, step, batches.state()))
    return state["weights"]


def progress(*args, **options):
    return tqdm(*args, disable=gm.process_index() > 0, **options)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The history of computing began when")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--train", type=Path, help="a text file to fine-tune on first")
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt2-checkpoint"))
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--rate", type=float, default=5e-5)
    options = parser.parse_args(arguments)

    weights, config, tokenizer = load(options.model, gm.Mesh({"model": options.devices}))
    end = config["eos_token_id"]
    prompt = np.array(tokenizer.encode(options.prompt).ids or [end])
    if not 0 < options.tokens <= (room := config["n_positions"] - len(prompt)):
        parser.error(f"after this prompt, --tokens must be from 1 to {room}")
    if options.train:
        tokens = tokenizer.encode(options.train.read_text("utf-8")).ids
        weights = fine_tune(weights, tokens, options)

    with progress(total=options.tokens, unit="token") as bar:
        compiled = gm.compile(generate, static=["count", "report"])
        result = compiled(weights, prompt, options.tokens, end, bar.update)
    text = tokenizer.decode([token for token in result.tolist() if token != end])
    if gm.process_index() == 0:
        print(text)
    return text


if __name__ == "__main__":
    main()
