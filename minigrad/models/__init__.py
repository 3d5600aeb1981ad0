"""Whole models, which load and save weights in the Hugging Face layout."""

from .auto import (
    AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)  # fmt: skip
from .bert import BertForMaskedLM, BertForSequenceClassification, BertForTokenClassification, BertModel
from .blocks import ModelOutput
from .config import BertConfig
from .distilbert import (
    DistilBertConfig, DistilBertForMaskedLM, DistilBertForSequenceClassification, DistilBertForTokenClassification,
    DistilBertModel,
)  # fmt: skip
from .gpt2 import GPT2Config, GPT2LMHeadModel, GPT2Model
from .llama import LlamaConfig, LlamaForCausalLM, LlamaModel
from .roberta import (
    RobertaConfig, RobertaForMaskedLM, RobertaForSequenceClassification, RobertaForTokenClassification, RobertaModel,
)  # fmt: skip
from .tokenizer import load_tokenizer, save_tokenizer

__all__ = [
    "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification", "BertConfig", "BertForMaskedLM", "BertForSequenceClassification",
    "BertForTokenClassification", "BertModel", "DistilBertConfig", "DistilBertForMaskedLM",
    "DistilBertForSequenceClassification", "DistilBertForTokenClassification", "DistilBertModel", "GPT2Config",
    "GPT2LMHeadModel", "GPT2Model", "LlamaConfig", "LlamaForCausalLM", "LlamaModel", "ModelOutput", "RobertaConfig",
    "RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaForTokenClassification", "RobertaModel",
    "load_tokenizer", "save_tokenizer",
]  # fmt: skip
