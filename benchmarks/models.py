"""Published models through `from_torch`, beside PyTorch. The contenders take turns.

    python benchmarks/models.py [--bfloat16] [--torch-compile] [--onnx PYTHON] [words of rows]

It downloads the models from Hugging Face, and checks our outputs against PyTorch's as it goes.
`--onnx` names a Python that has onnxruntime, and needs onnxscript in this one.
"""

import argparse
import functools
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from turns import median_time, show

import gradmesh as gm
from gradmesh.interop.conversion import to_array

rng = np.random.default_rng(0)
IMAGES = {"pixel_values": rng.standard_normal((4, 3, 224, 224), np.float32), "labels": np.arange(4)}
IDS = rng.integers(1000, 20000, (2, 128))
TEXT = {"input_ids": IDS, "labels": IDS}
SPEECH = {"input_features": rng.standard_normal((1, 80, 3000), np.float32), "labels": IDS[:1, :32]}
MODELS = {
    "ResNet-50": ("microsoft/resnet-50", hf.AutoModelForImageClassification, IMAGES),
    "ViT": ("google/vit-base-patch16-224", hf.AutoModelForImageClassification, IMAGES),
    "BERT": ("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM, TEXT),
    "Whisper": ("openai/whisper-tiny", hf.AutoModelForSpeechSeq2Seq, SPEECH),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, TEXT),
}
PROMPT, NEW_TOKENS, TOP_K = 16, 32, 50
# Without bfloat16 instructions, PyTorch takes longer than this for a call, and makes only one.
SLOW_SECONDS = 5


def load(name, dtype):
    repository, loader, batch = MODELS[name]
    config = hf.AutoConfig.from_pretrained(repository)
    config.update({key: 0.0 for key, x in config.to_dict().items() if "dropout" in key and x})
    module = loader.from_pretrained(repository, config=config, dtype=dtype)
    tensors = {key: torch.tensor(x) for key, x in batch.items()}
    return module, {k: x.to(dtype) if x.is_floating_point() else x for k, x in tensors.items()}


class Outputs(torch.nn.Module):
    """Every contender computes both of these."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **batch):
        return (output := self.module(**batch)).logits, output.loss


def onnx_time(name, module, batch, python):
    """Exporting is slow, so its files are kept."""
    stem = Path(tempfile.gettempdir(), f"gradmesh-{name}")
    if not Path(f"{stem}.npz").exists():
        names, whole = list(batch), Outputs(module).eval()
        torch.onnx.export(whole, (), f"{stem}.onnx", kwargs=batch, input_names=names, verbose=False)
        np.savez(stem, **batch)
    script = Path(__file__).with_name("onnx_runtime.py")
    return float(subprocess.check_output([python, script, stem]))


def forward(module, batch, wrap):
    model, call = gm.from_torch(Outputs(module).eval()), Outputs(wrap(module))
    ours = gm.compile(lambda parameters, batch: model(parameters, **batch))
    theirs = torch.inference_mode()(lambda: call(**batch))
    return ours, (model.parameters, gm.tree.map(to_array, batch)), theirs


def training(module, batch, wrap):
    model, call = gm.from_torch(module.train()), wrap(module)
    parameters, optimizer = model.trainable, gm.optimizers.adamw(1e-5)
    their_optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)

    @gm.compile
    def ours(parameters, state, batch):
        loss, gradients = gm.value_and_grad(lambda own: model(own, **batch).loss)(parameters)
        optimizer.update(parameters, gradients, state)
        return [loss]

    def theirs():
        their_optimizer.zero_grad()
        (loss := call(**batch).loss).backward()
        their_optimizer.step()
        return [loss]

    return ours, (parameters, optimizer.init(parameters), gm.tree.map(to_array, batch)), theirs


def generation(module, batch, wrap):
    model, prompt = gm.from_torch(module.eval()), batch["input_ids"][:1, :PROMPT]

    def next_token(parameters, ids, cache, key):
        output = model(parameters, ids, cache=cache, logits_to_keep=1)
        scores, best = gm.top_k(output.logits[:, -1], TOP_K)
        choice = gm.random.categorical(key, scores)[:, None]
        return gm.take_along_axis(best, choice, 1), output.cache

    @gm.compile
    def ours(parameters, prompt, key):
        def step(state, key):
            state = next_token(parameters, *state, key)
            return state, state[0][:, 0]

        keys = gm.random.split(key, NEW_TOKENS)
        first = next_token(parameters, prompt, empty_cache(), keys[0])
        return gm.concat([first[0], gm.scan(step, first, keys[1:])[1].T], axis=1)

    def empty_cache():
        return hf.StaticCache(module.config, PROMPT + NEW_TOKENS)

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    theirs = functools.partial(module.generate, prompt, do_sample=True, top_k=TOP_K, **lengths)
    return ours, (model.parameters, to_array(prompt), gm.random.key(0)), theirs


def measure(name, task, options):
    module, batch = load(name, torch.bfloat16 if options.bfloat16 else torch.float32)
    ours, arguments, theirs = task(module, batch, lambda module: module)
    start = time.perf_counter()
    found = ours(*arguments)
    figures = {"First call": time.perf_counter() - start}
    if task is not generation:
        start = time.perf_counter()
        expected = np.asarray(to_array(theirs()[0]), np.float32)
        figures["PyTorch"] = time.perf_counter() - start
        error = np.abs(np.asarray(found[0], np.float32) - expected).max() / np.abs(expected).max()
        print(f"{name} {task.__name__}: the largest error is {error:.1e} of the largest value")
    calls = {"gradmesh": lambda: ours(*arguments), "PyTorch": theirs}
    if options.torch_compile and task is not generation:
        calls["torch.compile"] = task(module, batch, torch.compile)[2]
    for column, call in list(calls.items()) * options.rounds:
        if column == "PyTorch" and figures.get(column, 0) > SLOW_SECONDS and options.bfloat16:
            continue
        # The other's threads spin for a while after each call.
        time.sleep(0.05)
        figures[column] = min(figures.get(column, np.inf), median_time(call, count=1))
    if options.profile:
        print(ours.profile(*arguments))
    best = min(figures[column] for column in calls if column != "gradmesh")
    if options.onnx and task is forward:
        figures["ONNX Runtime"] = onnx_time(name, module, batch, options.onnx)
    return figures | {"Speed-up": best / figures["gradmesh"] / 1e3}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="a row's name must hold one of them")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--onnx")
    for flag in ("--bfloat16", "--torch-compile", "--profile"):
        parser.add_argument(flag, action="store_true")
    options, columns = parser.parse_args(), {}
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name, task in [*itertools.product(MODELS, (forward, training)), ("SmolLM2", generation)]:
        row = f"{name} {task.__name__}"
        if not options.words or any(word in row for word in options.words):
            for column, figure in measure(name, task, options).items():
                columns.setdefault(column, {})[row] = figure
    show("Milliseconds", columns, 1e3)


if __name__ == "__main__":
    main()
