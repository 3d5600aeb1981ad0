"""Real checkpoints for tests, which skip where they cannot be had."""

import pytest

from minigrad.models import hub

TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BASE = "google-bert/bert-base-uncased"


def downloaded(name):
    for package in ("huggingface_hub", "tokenizers"):
        pytest.importorskip(package, reason="needs the 'pretrained' extra")
    try:
        for file in ("config.json", "vocab.txt", "model.safetensors"):
            hub.find(name, file)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name
