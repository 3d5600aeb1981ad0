"""Real checkpoints for tests, which skip where they cannot be had."""

import os

import pytest

from minigrad.models import hub

TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BASE = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
GPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


large = pytest.mark.skipif(not os.environ.get("MINIGRAD_LARGE_MODELS"), reason="set MINIGRAD_LARGE_MODELS=1 (2 GB)")


def downloaded(name):
    for package in ("huggingface_hub", "tokenizers"):
        pytest.importorskip(package, reason="needs the 'pretrained' extra")
    try:
        for files in (["config.json"], ["vocab.txt", "tokenizer.json"], ["model.safetensors"]):
            hub.find(name, *files)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name
