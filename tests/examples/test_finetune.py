import pytest

import gradmesh as gm

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers")

import finetune  # noqa: E402
import tokenizers  # noqa: E402

WORDS = ["one", "two", "three", "four", "five"]


class Killed(Exception):
    pass


def test_it_learns_resumes_and_writes_what_transformers_loads(tmp_path, monkeypatch):
    source, text = tmp_path / "source", tmp_path / "book.txt"
    text.write_text(" ".join(WORDS * 20), "utf-8")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=5, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(source)

    def train(name):
        options = "--steps 40 --save-every 15 --length 7 --rate 0.02"
        finetune.main([str(text), str(tmp_path / name), "--model", str(source), *options.split()])
        return hf.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    def save_and_die(*arguments, save=gm.save):
        save(*arguments)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(gm, "save", save_and_die)
        train("broken")
    resumed, whole = train("broken"), train("whole")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole(torch.tensor([[0, 1, 2, 3, 4]])).logits.argmax(-1).tolist() == [[1, 2, 3, 4, 0]]
