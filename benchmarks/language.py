"""Time the GPT-2 example against the transformers library, after checking that they agree.

    python benchmarks/language.py --torch TORCH_ENV/bin/python

Each has a process of its own. They take turns, and the table gives the medians.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MODEL, PROMPT, COUNT = "distilbert/distilgpt2", [464, 2106, 286, 14492, 2540, 618], 64
BATCH = np.random.default_rng(0).integers(50257, size=(4, 65))


def gradmesh_tasks(folder, devices):
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    import gpt2

    import gradmesh as gm

    weights, config, _ = gpt2.load(folder, gm.Mesh({"model": devices}))
    trained, prompt = gm.tree.map(gm.Array.copy, weights), np.array(PROMPT)
    train_step, state = gpt2.trainer(trained, 5e-5)
    generate = gm.compile(gpt2.generate, static="count")
    return {
        "logits": lambda: gm.compile(gpt2.logits)(weights, prompt[None]),
        "generate": lambda: generate(weights, prompt, COUNT, config["eos_token_id"]),
        "train": lambda: train_step(trained, state, BATCH),
    }


def transformers_tasks(folder):
    import torch
    from transformers import GPT2LMHeadModel

    model, trained = (GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0.0) for _ in range(2))
    adam = torch.optim.Adam(trained.train().parameters(), 5e-5, fused=True)
    prompt, batch = torch.tensor([PROMPT]), torch.tensor(BATCH)

    def train():
        adam.zero_grad()
        scores = trained(batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        adam.step()
        return loss

    return {
        "logits": lambda: model(prompt).logits,
        "generate": lambda: model.generate(prompt, max_new_tokens=COUNT, do_sample=False)[0],
        "train": train,
    }


def serve(folder, devices):
    tasks = gradmesh_tasks(folder, devices) if devices else transformers_tasks(folder)
    for line in sys.stdin:
        start = time.perf_counter()
        result = tasks[line.strip()]().tolist()
        print(json.dumps([time.perf_counter() - start, result]), flush=True)


def ask(process, task):
    # The last contender's threads need a moment to stop spinning.
    time.sleep(0.1)
    print(task, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def compare(theirs, ours, rounds):
    error = np.abs(np.subtract(*(ask(process, "logits")[1] for process in (theirs, ours)))).max()
    print(f"logits differ by at most {error:.1e}")
    for task, count in {"generate": COUNT, "train": 1}.items():
        (_, expected), (first, found) = ask(theirs, task), ask(ours, task)
        # Training losses differ, since the two draw other dropout masks.
        if error > 1e-3 or (task == "generate" and found != expected):
            sys.exit("gradmesh and transformers disagree")
        times = [[ask(process, task)[0] for process in (theirs, ours)] for _ in range(rounds)]
        peer, own = (statistics.median(column) / count * 1e3 for column in zip(*times, strict=True))
        print(
            f"{task}: transformers {peer:.1f} ms, gradmesh {own:.1f} ms, {peer / own:.2f}x; "
            f"first call, with compiling, {first:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default=sys.executable, help="a Python with transformers")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options.devices)
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    arguments = [__file__, "--serve", snapshot_download(MODEL, allow_patterns=files), "--devices"]

    def start(python, devices):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        # With no cache of machine code, first calls compile everything.
        environment = os.environ | {"GRADMESH_CACHE_DIR": ""}
        return subprocess.Popen([python, *arguments, str(devices)], env=environment, **pipes)

    with start(options.torch, 0) as theirs, start(sys.executable, options.devices) as ours:
        return compare(theirs, ours, options.rounds)


if __name__ == "__main__":
    main()
