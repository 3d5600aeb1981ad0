"""The examples give the CPU's output on a GPU."""

import re

import pytest

from minigrad import models
from tests.examples.test_finetune import data  # noqa: F401
from tests.examples.test_language_models import CONFIGS, example  # noqa: F401
from tests.models.downloads import TINY, downloaded


@pytest.mark.filterwarnings("error:compile")
@pytest.mark.parametrize("name", CONFIGS)
def test_lora_and_generation(name, example, gpu, replays, capsys):  # noqa: F811
    losses, texts = [], []
    for device in ("cpu", gpu.name):
        replays.clear()
        settings = ["--steps", "6", "--length", "8", "--lr", "0.02", "--device", device]
        example("finetune_lora").main(["text.txt", "--model", name, "--save", f"on {device[:3]}", *settings])
        losses.append([float(x) for x in re.findall(r"held-out loss (\S+)", capsys.readouterr().out)])
        assert replays
        greedy = ["--temperature", "0", "--max-new-tokens", "4", "--device", device]
        example("generate").main(["zo", "--model", f"on {device[:3]}", *greedy])
        texts.append(capsys.readouterr().out)
    assert losses[1] == pytest.approx(losses[0], abs=0.011) and losses[0][1] < losses[0][0]  # they print two decimals
    assert texts[0] == texts[1]


def numbers(text):
    return [float(x) for x in re.findall(r"\d+\.\d+", text)]


def test_custom_layers(example, gpu, replays, capsys):  # noqa: F811
    results = []
    for device in ("cpu", gpu.name):
        replays.clear()
        example("custom_layer").main(["--steps", "8", "--device", device])
        results.append(numbers(capsys.readouterr().out.partition("step    1")[2]))
        assert replays
    (loss, *widths, percent_right), expected = results[1], results[0]
    assert loss == pytest.approx(expected[0], abs=1.1e-4) and percent_right == pytest.approx(expected[-1], abs=0.11)
    assert widths == pytest.approx(expected[1:-1], abs=0.011)


@pytest.mark.filterwarnings("error:compile")
def test_a_classifier_and_filling_masks(example, data, gpu, replays, capsys, monkeypatch):  # noqa: F811
    tokenizer = models.load_tokenizer(downloaded(TINY))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    models.BertForMaskedLM(models.BertConfig(**sizes, initializer_range=0.5)).save_pretrained("bert")
    models.save_tokenizer(tokenizer, "bert")
    printed = []
    for device in ("cpu", gpu.name):
        replays.clear()
        common = ["--model", "bert", "--device", device]
        example("finetune_classifier").main(
            [data, "--epochs", "3", "--lr", "1e-2", "--predict", "It was superb", *common]
        )
        assert replays
        example("fill_mask").main(common)
        printed.append(capsys.readouterr().out)
    assert numbers(printed[1]) == pytest.approx(numbers(printed[0]), abs=2e-3)
    assert re.sub(r"[\d.]", "", printed[1]) == re.sub(r"[\d.]", "", printed[0])
