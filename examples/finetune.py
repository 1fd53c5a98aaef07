"""Fine-tune a Hugging Face language model on a text file, fully sharded.

If it is stopped, the same command resumes it, on any number of devices. At the end,
`AutoModelForCausalLM.from_pretrained(OUTPUT)` loads the result.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradmesh as gm


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("output", type=Path, help="a folder for the checkpoint and the result")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="tokens in each example")
    parser.add_argument("--rate", type=float, default=5e-5)
    parser.add_argument("--save-every", type=int, default=50)
    options = parser.parse_args(arguments)

    mesh = gm.Mesh({"data": options.devices})
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer(options.text.read_text("utf-8-sig"), verbose=False).input_ids)
    rows = tokens[: len(tokens) - len(tokens) % options.length].reshape(-1, options.length)
    if len(rows) < options.batch:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --batch times --length")
    dataset = gm.data.Dataset.from_arrays(rows).shuffle(seed=0).repeat().batch(options.batch)
    batches = iter(gm.data.distribute(dataset, gm.Layout(["data"], mesh)))

    module = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = gm.from_torch(module.train())
    weights = model.parameters = gm.nn.shard(model.parameters, mesh, {"*": ["data"]})
    # The model now runs on these shards alone, so PyTorch's whole copy can go.
    module.to("meta")
    schedule = gm.optimizers.cosine(options.rate, options.steps, warmup=options.steps // 10)
    optimizer = gm.optimizers.adamw(schedule, max_norm=1.0)
    state, done, checkpoint = optimizer.init(weights), 0, options.output / "checkpoint"
    if (checkpoint / "index.json").exists():
        like = {"weights": weights, "state": state, "done": 0, "input": batches.state()}
        saved = gm.load(checkpoint, like=like)
        weights = model.parameters = saved["weights"]
        state, done = saved["state"], saved["done"]
        batches.restore(saved["input"])
        del like

    def loss(weights, ids, key):
        return model(weights, ids, labels=ids, use_cache=False, random_key=key).loss

    @gm.compile
    def train_step(weights, state, ids, key):
        value, gradients = gm.value_and_grad(loss)(weights, ids, key)
        optimizer.update(weights, gradients, state)
        return value

    is_first, steps = gm.process_index() == 0, range(done + 1, options.steps + 1)
    for step in (progress := tqdm(steps, initial=done, total=options.steps, disable=not is_first)):
        value = train_step(weights, state, next(batches), gm.random.key(step))
        progress.set_postfix(loss=f"{float(value):.3f}")
        if step % options.save_every == 0 or step == options.steps:
            gm.save(
                checkpoint,
                {"weights": weights, "state": state, "done": step, "input": batches.state()},
            )

    gm.save_safetensors(options.output / "model.safetensors", model.state_dict(weights))
    if is_first:
        for part in (module.config, module.generation_config, tokenizer):
            part.save_pretrained(options.output)


if __name__ == "__main__":
    main()
