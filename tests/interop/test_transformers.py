"""Small configurations of transformers' models train as they do in PyTorch."""

import os

import numpy as np
import pytest
from helpers import assert_same, modes, passes_in_job, split

import gradmesh as gm

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

from gradmesh.interop.conversion import to_array, to_tensor  # noqa: E402

BATCH, LENGTH, WORDS = 4, 6, 23
rng = np.random.default_rng(0)
IDS = rng.integers(3, WORDS, (BATCH, LENGTH))
TEXT = {"input_ids": IDS, "labels": IDS}
PADDED = TEXT | {"attention_mask": (np.arange(LENGTH) < [[6], [3], [5], [6]]).astype(int)}
IMAGES = {"pixel_values": rng.normal(size=(BATCH, 3, 16, 16)), "labels": np.array([0, 1, 1, 0])}
SPEECH = {"input_features": rng.normal(size=(BATCH, 4, 12)), "labels": IDS}
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SEQ2SEQ = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
} | {"d_model": 16, "decoder_start_token_id": 1}
MODELS = {
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
        IMAGES,
    ),
    "vit": (
        "ViTForImageClassification",
        SIZES | STEADY | {"image_size": 16, "patch_size": 8},
        IMAGES,
    ),
    "bert": ("BertForMaskedLM", SIZES | STEADY | TOKENS, PADDED),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ
        | TOKENS
        | {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 8},
        SPEECH,
    ),
    "llama": (
        "LlamaForCausalLM",
        SIZES | TOKENS | {"num_key_value_heads": 2, "tie_word_embeddings": True},
        PADDED,
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        TOKENS
        | {"n_embd": 16, "n_layer": 1, "n_head": 2}
        | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        TEXT,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        | {"vocab_size": WORDS, "decoder_start_token_id": 0},
        PADDED,
    ),
}
# Compiling takes seconds for each case, so only GRADMESH_ALL_MODELS=1 runs every combination.
CASES = [("bert", 3)]
if IS_THOROUGH := "GRADMESH_ALL_MODELS" in os.environ:
    CASES = [(name, devices) for name in MODELS for devices in (1, 2, 3)]


def build(name):
    cls, options, batch = MODELS[name]
    cls = getattr(hf, cls)
    torch.manual_seed(0)
    return cls(cls.config_class(**options)).double().train(), batch


def trains_as_in_torch(name, devices, wrap=gm.compile):
    module, batch = build(name)
    model, mesh = gm.from_torch(module), gm.Mesh({"d": devices})
    parameters = gm.nn.shard(model.trainable, mesh, {"*": ["d"]})
    # A large eps keeps gradients that are only rounding errors from becoming whole steps.
    optimizer = gm.optimizers.adamw(1e-2, eps=1e-4)
    theirs = torch.optim.AdamW(module.parameters(), 1e-2, eps=1e-4)
    state = optimizer.init(parameters)

    def loss(parameters, batch):
        return (output := model(parameters, **batch)).loss, output.logits

    @wrap
    def step(parameters, state, batch):
        results, gradients = gm.value_and_grad(loss, has_aux=True)(parameters, batch)
        optimizer.update(parameters, gradients, state)
        return results, gradients

    def arrays(get):
        return {name: to_array(get(module.get_parameter(name))) for name in parameters}

    for _ in range(5):
        theirs.zero_grad()
        output = module(**gm.tree.map(to_tensor, batch))
        output.loss.backward()
        expected = (to_array(output.loss), to_array(output.logits)), arrays(lambda x: x.grad)
        theirs.step()
        found = step(parameters, state, {name: split(x, devices) for name, x in batch.items()})
        # The models compute parts in float32, whatever their own dtype.
        assert_same(found, expected, 1e-4)
    assert_same(parameters, arrays(lambda x: x), 1e-4)
    assert_same(model.buffers, {name: to_array(x) for name, x in module.named_buffers()}, 1e-4)


@pytest.mark.parametrize(("name", "devices"), CASES)
def test_five_steps(name, devices):
    trains_as_in_torch(name, devices)


@pytest.mark.parametrize("name", MODELS if IS_THOROUGH else ["resnet", "vit", "whisper", "gpt2"])
def test_five_eager_steps(name):
    trains_as_in_torch(name, 1, lambda step: step)


def train_in_job(names):
    for name in names:
        trains_as_in_torch(name, 2)


def test_five_steps_in_a_job():
    passes_in_job(train_in_job, list(MODELS) if IS_THOROUGH else ["llama"])


def test_outputs_and_caches_pass_through_compiled_functions():
    module = build("llama")[0].eval()
    model, expected = gm.from_torch(module), to_array(module(torch.tensor(IDS)).logits)
    for run in modes(model):
        first = run(model.parameters, IDS[:, :-1])
        assert isinstance(first, hf.utils.ModelOutput) and first.loss is None
        assert first[0] is first["logits"] is first.logits
        last = run(model.parameters, IDS[:, -1:], cache=first.cache)
        assert_same(gm.concat([first.logits, last.logits], axis=1), expected, 1e-6)


def test_generation_with_a_static_cache_is_one_loop():
    module = build("llama")[0].eval()
    model = gm.from_torch(module)

    def step(state, _):
        output = model(model.parameters, state[0], cache=state[1])
        token = gm.argmax(output.logits[:, -1:], axis=-1)
        return (token, output.cache), token[:, 0]

    @gm.compile
    def generate(prompt):
        state, _ = step((prompt, hf.StaticCache(module.config, LENGTH + 5)), None)
        return gm.scan(step, state, gm.arange(4))[1].T

    expected = torch.tensor(IDS)
    for _ in range(5):
        expected = torch.cat([expected, module(expected).logits[:, -1:].argmax(-1)], 1)
    assert generate(IDS).tolist() == expected[:, -4:].tolist()
