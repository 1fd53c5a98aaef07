"""GPT-2 (Radford et al., 2019), tensor parallel: continue a prompt, or fine-tune on a text file.

Attention heads, hidden units and the vocabulary are split over the devices, as in Megatron-LM
(Shoeybi et al., 2019). Only `SPLITS` mentions layouts.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from tqdm import tqdm

import gradmesh as gm
from gradmesh import nn

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
EPSILON, DROPOUT = 1e-5, 0.1
SPLITS = {
    "*.c_attn.weight": [None, None, "model"],
    "*.c_attn.bias": [None, "model"],
    "*.c_fc.weight": [None, "model"],
    "*.c_fc.bias": ["model"],
    "*.c_proj.weight": ["model"],
    "wte.weight": ["model"],
}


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
    shapes = {
        "attn.c_attn.weight": (width, 3, heads, -1),
        "attn.c_attn.bias": (3, heads, 1, -1),
        "attn.c_proj.weight": (heads, -1, width),
    }
    weights = {
        name: x.astype(gm.float32).reshape(shapes.get(name.split(".", 2)[-1], x.shape))
        for name, x in saved.items()
        if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight"))
    }
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return nn.shard(weights, mesh, SPLITS), config, tokenizer


def features(weights, tokens, start=0, cache=None, dropout=lambda x: x):
    """The last layer for a batch of tokens from position `start`. It writes to `cache`."""

    def norm(name, x):
        return nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], eps=EPSILON)

    def dense(name, x, pattern="btd,de->bte"):
        return gm.einsum(pattern, x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    positions = start + gm.arange(tokens.shape[1])
    x = dropout(weights["wte.weight"][tokens] + weights["wpe.weight"][positions])
    for h in blocks(weights):
        q, k, v = gm.unstack(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x), "btd,dshe->bshte"), 1)
        if cache is not None:
            k, v = cache[h] = [
                gm.dynamic_update_slice(old, new, (0, 0, start, 0))
                for old, new in zip(cache[h], (k, v), strict=True)
            ]
        mixed = nn.attention(q, k, v, mask=gm.arange(k.shape[2]) <= positions[:, None])
        x += dropout(dense(f"{h}.attn.c_proj", mixed, "bhte,hed->btd"))
        hidden = nn.gelu(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)), "tanh")
        x += dropout(dense(f"{h}.mlp.c_proj", hidden))
    return norm("ln_f", x)


def blocks(weights):
    return [f"h.{layer}" for layer in range(sum(".ln_1.bias" in name for name in weights))]


def logits(weights, tokens, **options):
    return nn.linear(features(weights, tokens, **options), weights["wte.weight"])


def generate(weights, prompt, count, end, report=None):
    """The prompt and up to `count` likeliest tokens, then `end` as padding. One loop."""
    text = gm.concat([prompt, gm.full(count, end)])
    heads, size, _ = weights["h.0.attn.c_proj.weight"].shape
    cache = {h: [gm.zeros((1, heads, len(text), size), gm.float32)] * 2 for h in blocks(weights)}

    def extend(tokens, length):
        last = features(weights, tokens[None], length - len(tokens), cache)[0, -1]
        text[length] = gm.argmax(weights["wte.weight"] @ last)
        if report:
            gm.callback(report)
        return length + 1

    length = extend(prompt, len(prompt))
    while length < len(text) and text[length - 1] != end:
        length = extend(text[length - 1][None], length)
    return text


def loss(weights, tokens, key):
    keys = (gm.random.fold_in(key, site) for site in itertools.count())
    scores = logits(weights, tokens[:, :-1], dropout=lambda x: nn.dropout(next(keys), x, DROPOUT))
    return nn.cross_entropy(scores, tokens[:, 1:])


def trainer(weights, rate):
    """A function that takes one step of Adam in place, and the state that it takes."""
    optimizer = gm.optimizers.adamw(rate, weight_decay=0)

    @gm.compile
    def train_step(weights, state, tokens):
        key = gm.random.fold_in(gm.random.key(0), state["step"])
        value, gradient = gm.value_and_grad(loss)(weights, tokens, key)
        optimizer.update(weights, gradient, state)
        return value

    return train_step, optimizer.init(weights)


def fine_tune(weights, tokens, options):
    """The trained weights. A run goes on from its checkpoint, on any number of devices."""
    window, mesh = options.context + 1, weights["wte.weight"].device
    rows = np.array(tokens[: len(tokens) // window * window]).reshape(-1, window)
    if len(rows) < options.batch:
        raise ValueError(f"a batch needs {options.batch * window} tokens, got {len(tokens)}")
    dataset = gm.data.Dataset.from_arrays(rows).shuffle(seed=0).repeat().batch(options.batch)
    batches = iter(gm.data.distribute(dataset, gm.Layout([], mesh)))
    train_step, state = trainer(weights, options.rate)
    if options.checkpoint.exists():
        weights, state, at = gm.load(options.checkpoint, like=(weights, state, batches.state()))
        batches.restore(at)
    steps = range(int(state["step"]) + 1, options.steps + 1)
    for step in (bar := progress(steps, initial=steps.start - 1, total=options.steps, unit="step")):
        bar.set_postfix(loss=f"{train_step(weights, state, next(batches)):.3f}")
        if step % options.save_every == 0 or step == options.steps:
            gm.save(options.checkpoint, (weights, state, batches.state()))
    return weights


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
        compiled = gm.compile(generate, static=["count", "report"], dynamic={"prompt": 0})
        result = compiled(weights, prompt, options.tokens, end, bar.update)
    text = tokenizer.decode([token for token in result.tolist() if token != end])
    if gm.process_index() == 0:
        print(text)
    return text


if __name__ == "__main__":
    main()
