import pytest

import minigrad as mg
from minigrad.models import BertConfig


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the 'reference' extra")


@pytest.fixture
def make():
    """Builds a small model in which every weight matters: BERT's own start has zero biases and tiny matrices."""

    def build(kind, **settings):
        sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = kind(BertConfig(**sizes, intermediate_size=24, max_position_embeddings=12, **settings))
        for parameter in model.parameters():
            parameter.detach().add_(0.3 * mg.randn_like(parameter))
        return model.eval()

    return build


@pytest.fixture
def batch():
    return {
        "input_ids": mg.tensor([[2, 7, 7, 31, 49, 3], [2, 11, 3, 0, 0, 0], [2, 5, 9, 3, 0, 0]]),
        "attention_mask": mg.tensor([[1] * 6, [1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0]]),
        "token_type_ids": mg.tensor([[0, 0, 0, 1, 1, 1], [0] * 6, [0, 0, 1, 1, 0, 0]]),
    }
