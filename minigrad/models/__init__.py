"""Whole models, which load and save weights in the Hugging Face layout."""

from .auto import (
    AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification,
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
from .qwen import Qwen2Config, Qwen2ForCausalLM, Qwen2Model, Qwen3Config, Qwen3ForCausalLM, Qwen3Model
from .roberta import (
    RobertaConfig, RobertaForMaskedLM, RobertaForSequenceClassification, RobertaForTokenClassification, RobertaModel,
)  # fmt: skip
from .tokenizer import load_tokenizer, save_tokenizer

__all__ = [
    "AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification", "BertConfig", "BertForMaskedLM", "BertForSequenceClassification",
    "BertForTokenClassification", "BertModel", "DistilBertConfig", "DistilBertForMaskedLM",
    "DistilBertForSequenceClassification", "DistilBertForTokenClassification", "DistilBertModel", "GPT2Config",
    "GPT2LMHeadModel", "GPT2Model", "LlamaConfig", "LlamaForCausalLM", "LlamaModel", "ModelOutput", "Qwen2Config",
    "Qwen2ForCausalLM", "Qwen2Model", "Qwen3Config", "Qwen3ForCausalLM", "Qwen3Model", "RobertaConfig",
    "RobertaForMaskedLM", "RobertaForSequenceClassification", "RobertaForTokenClassification", "RobertaModel",
    "load_tokenizer", "save_tokenizer",
]  # fmt: skip
