"""Whole models, which load and save weights in the Hugging Face layout."""

from .bert import BertForMaskedLM, BertForSequenceClassification, BertModel, ModelOutput
from .config import BertConfig
from .tokenizer import load_tokenizer, save_tokenizer

__all__ = [
    "BertConfig", "BertForMaskedLM", "BertForSequenceClassification", "BertModel", "ModelOutput", "load_tokenizer",
    "save_tokenizer",
]  # fmt: skip
