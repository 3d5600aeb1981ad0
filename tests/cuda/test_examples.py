"""The language-model examples give the CPU's output on a GPU."""

import re

import pytest

from tests.examples.test_language_models import CONFIGS, example  # noqa: F401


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
