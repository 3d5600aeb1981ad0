import pytest

import minigrad as mg

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 12}
SMALL = {
    "bert": _SIZES | {"intermediate_size": 24},
    "roberta": _SIZES | {"intermediate_size": 24, "pad_token_id": 0},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 12},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 48, "eos_token_id": None},
    "llama": _SIZES | {"intermediate_size": 24, "max_position_embeddings": 48, "eos_token_id": None},
}
SMALL["llama"] |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"qwen2": SMALL["llama"], "qwen3": SMALL["llama"] | {"head_dim": 6}}


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers", reason="needs the 'reference' extra")


@pytest.fixture
def make():
    """Builds a small model in which every weight matters: BERT's own start has zero biases and tiny matrices."""

    def build(kind, **settings):
        model = kind(kind.config_class(**{"vocab_size": 50} | SMALL[kind.config_class.model_type] | settings))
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
