"""finetune_lora.py and generate.py, on small models with a token for each byte."""

import importlib
import re
from pathlib import Path

import pytest

import minigrad as mg
from minigrad import models

tokenizers = pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
SIZES = {"vocab_size": 256, "initializer_range": 0.2, "eos_token_id": None}
LLAMA = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "gpt2": models.GPT2Config(n_embd=32, n_layer=1, n_head=2, **SIZES),
    "llama": models.LlamaConfig(**LLAMA, **SIZES),
}


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {token: number for number, token in enumerate(sorted(bytewise.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, tokenizers.decoders.ByteLevel()
    for name, config in CONFIGS.items():
        models.AutoModelForCausalLM.from_config(config).save_pretrained(name)
        models.save_tokenizer(tokenizer, name)
    Path("text.txt").write_text("zoë: 5€." * 100, encoding="utf-8")
    return importlib.import_module


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", CONFIGS)
def test_lora_learns_a_text_that_its_saved_model_goes_on_with(example, capsys, name):
    settings = ["--steps", "80", "--length", "24", "--lr", "0.02"]
    example("finetune_lora").main(["text.txt", "--model", name, "--save", "tuned", *settings])
    before, after = map(float, re.findall(r"held-out loss (\S+)", capsys.readouterr().out))
    assert before > 5 and after < 2.5
    tuned, original = map(models.AutoModel.from_pretrained, ("tuned", name))
    assert mg.equal(tuned.get_input_embeddings().weight, original.get_input_embeddings().weight)
    example("generate").main(["zo", "--model", "tuned", "--temperature", "0", "--max-new-tokens", "12"])
    assert capsys.readouterr().out == "zoë: 5€.zo\n"  # ë and € come as several tokens, and the last one is unfinished


def test_a_seed_repeats_a_sample(example, capsys):
    samples = []
    for seed in (["--seed", "1"], ["--seed", "1"], [], []):
        example("generate").main(["--model", "gpt2", "--max-new-tokens", "20", *seed])
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1] and len(set(samples)) == 3


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        ("generate", [""], "the prompt is empty"),
        ("generate", ["--max-new-tokens", "2000"], "context length is 1024"),
        ("generate", ["--temperature", "-1"], "temperature must be a number of at least 0"),
        ("generate", ["--model", "./nowhere"], "not a folder"),
        ("finetune_lora", ["nothing.txt"], "No such file"),
        ("finetune_lora", ["text.txt", "--length", "700"], "too short"),
        ("finetune_lora", ["text.txt", "--save", "llama"], "already holds a model"),
        ("finetune_lora", ["text.txt", "--rank", "0"], "--rank must be at least 1"),
    ],
)
def test_errors_take_one_line(example, script, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        example(script).main(["--model", "gpt2", *arguments])
