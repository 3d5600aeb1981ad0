"""Whatever is set on a config is used, saved, or refused by name."""

import json
import pickle
from pathlib import Path

import pytest

import minigrad as mg
from minigrad import models, nn
from minigrad.models import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel
from tests.models.test_loading import edit_config, same_weights
from tests.models.test_reference import LLAMA3, error

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:num_labels is 2")
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("name", "value", "labels"),
    [
        ("num_labels", 1, {0: "LABEL_0"}),
        ("id2label", {"0": "a", "1": "b", "2": "c"}, {0: "a", 1: "b", 2: "c"}),
        ("label2id", {"c": 2, "a": 0, "b": 1}, {0: "a", 1: "b", 2: "c"}),
    ],
)
def test_labels_set_after_the_config_was_made(make, tmp_path, name, value, labels):
    config = make(BertModel).config
    setattr(config, name, value)
    model = BertForSequenceClassification(config)
    model.save_pretrained(tmp_path)
    loaded = BertForSequenceClassification.from_pretrained(tmp_path)
    assert same_weights(loaded, model) and len(loaded.classifier.weight) == len(labels)
    assert (loaded.config.num_labels, loaded.config.id2label) == (len(labels), labels)
    assert BertConfig.from_pretrained(tmp_path, **{name: value}) == loaded.config


def test_other_settings_are_checked_and_saved_when_set(make, tmp_path):
    model = make(models.GPT2Model)
    for name, value in [("n_layer", "2"), ("activation_function", "xielu"), ("scale_attn_weights", False)]:
        with pytest.raises(ValueError, match=name):
            setattr(model.config, name, value)
    model.config.finetuning_task = "mine"
    model.save_pretrained(tmp_path)
    config = models.GPT2Config.from_pretrained(tmp_path, hidden_size=32)
    assert (config.finetuning_task, config.n_embd, config.hidden_size) == ("mine", 32, 32)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.config, "num_labels", 3),
        lambda model: model.config.id2label.update({2: "more"}),
        lambda model: setattr(model, "classifier", nn.Linear(16, 5)),
        lambda model: setattr(model, "classifier", nn.Sequential(model.classifier)),
    ],
)
def test_a_save_that_would_not_load_says_so_and_keeps_the_weights(make, tmp_path, edit):
    model = make(BertForSequenceClassification)
    edit(model)
    with pytest.warns(UserWarning, match="will not load .* classifier.weight"):
        model.save_pretrained(tmp_path)
    assert mg.load(tmp_path / "model.safetensors").keys() == model.state_dict().keys()


@pytest.mark.parametrize("kind", [BertForMaskedLM, models.GPT2LMHeadModel])
def test_an_output_layer_untied_by_hand_is_saved(make, tmp_path, kind):
    model = make(kind)
    words = model.get_input_embeddings()
    words.weight = nn.Parameter(words.weight + 1)
    model.save_pretrained(tmp_path)
    assert same_weights(kind.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_the_head_of_another_task_is_named(make, tmp_path, family):
    tokens, sequences = (getattr(models, f"{family}For{task}Classification") for task in ("Token", "Sequence"))
    make(sequences).save_pretrained(tmp_path)
    sequences.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"head of a {sequences.__name__}; in a {tokens.__name__}"):
        tokens.from_pretrained(tmp_path)
    for other in (tokens.__name__, f"{family}ForMultipleChoice"):
        edit_config(tmp_path, architectures=[other])
        with pytest.warns(UserWarning, match=f"head of a {other}; in a {sequences.__name__}"):
            sequences.from_pretrained(tmp_path)


def test_a_taggers_head_is_named_beside_the_layers_that_it_lacks(make, tmp_path):
    make(models.DistilBertForTokenClassification).save_pretrained(tmp_path)
    with pytest.warns(UserWarning) as caught:
        models.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert "pre_classifier" in str(caught[0].message) and "ForTokenClassification" in str(caught[1].message)


@pytest.mark.parametrize(
    "changes",
    [
        {"pad_token_id": -1},
        {"pad_token_id": None},
        {"id2label": {"1": "a", "2": "b"}},
        {"id2label": {"-1": "a", "1": "b"}},
        {"id2label": {"0": 0, "1": 1}},
        {"id2label": {"0": "same", "1": "same"}},
        {"id2label": {"0": "a", "1": "b", "2": "c"}, "num_labels": 2},
        {"id2label": {"0": "a"}, "num_labels": 2},
        {"id2label": None, "label2id": None},
        {"hidden_dropout_prob": 0, "is_decoder": False, "pruned_heads": {}, "position_embedding_type": None},
    ],
    ids=json.dumps,
)
def test_configs_that_transformers_takes(transformers, make, tmp_path, changes):
    model = make(BertForSequenceClassification)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    ours, theirs = (
        BertForSequenceClassification.from_pretrained(tmp_path),
        transformers.BertConfig.from_pretrained(tmp_path),
    )
    assert (ours.config.id2label, ours.config.pad_token_id) == (theirs.id2label, theirs.pad_token_id)
    ours.save_pretrained(tmp_path)
    assert same_weights(BertForSequenceClassification.from_pretrained(tmp_path), model)


def test_names_of_labels_are_not_dropped_silently():
    with pytest.warns(UserWarning, match="num_labels is 3, so the names in id2label are dropped"):
        assert BertConfig(num_labels=3, id2label={0: "no", 1: "yes"}).num_labels == 3


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (models.GPT2Model, "scale_attn_by_inverse_layer_idx", True),
        (models.GPT2Model, "add_cross_attention", True),
        (models.LlamaModel, "rope_scaling", {"type": "linear", "factor": 2.0}),
        (models.LlamaModel, "rope_parameters", {"rope_type": "yarn", "factor": 2.0}),
        (models.LlamaModel, "partial_rotary_factor", 0.5),
        (models.LlamaModel, "quantization_config", {"bits": 4}),
        (models.LlamaModel, "num_key_value_heads", 3),
        (models.LlamaModel, "per_layer_config", {"0": {"intermediate_size": 8}}),
        (models.LlamaModel, "transformers_weights", "other.safetensors"),
        (models.RobertaModel, "is_decoder", True),
        (models.BertModel, "is_causal", True),
        (models.DistilBertModel, "sinusoidal_pos_embds", True),
    ],
)
def test_what_is_not_implemented_raises_by_name(make, tmp_path, kind, name, value):
    make(kind).save_pretrained(tmp_path)
    edit_config(tmp_path, **{name: value})
    with pytest.raises(ValueError, match=name):
        models.AutoModel.from_pretrained(tmp_path)


def test_auto_classes_choose_by_the_config(make, tmp_path):
    make(models.RobertaForMaskedLM).save_pretrained(tmp_path)
    assert type(models.AutoModel.from_config(models.RobertaConfig.from_pretrained(tmp_path))) is models.RobertaModel
    assert type(models.AutoModelForMaskedLM.from_pretrained(tmp_path)) is models.RobertaForMaskedLM
    with pytest.raises(ValueError, match=r"'roberta', which is none of GPT2LMHeadModel, LlamaForCausalLM"):
        models.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(TypeError, match="takes a BertConfig, not a RobertaConfig"):
        BertModel(models.RobertaConfig())


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": LLAMA3, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": None, "rope_parameters": LLAMA3 | {"rope_theta": 50.0}},
        {"rope_scaling": {"rope_type": "default"}, "rope_parameters": LLAMA3},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 40},
    ],
)
def test_rotary_settings_that_disagree_are_read_as_in_transformers(torch, transformers, make, tmp_path, changes):
    make(models.LlamaModel, head_dim=12).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    ids, theirs = mg.randint(50, (1, 48)), transformers.AutoModel.from_pretrained(tmp_path)
    models.LlamaModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    for folder in (tmp_path, tmp_path / "again"):
        assert error(models.LlamaModel.from_pretrained(folder)(ids)[0], theirs(torch.tensor(ids.numpy()))[0]) < 1e-4


def test_what_the_first_release_stored_and_drew():
    pickled, ids, logits = pickle.loads((FIXTURES / "bert-v1.pickle").read_bytes())
    mg.manual_seed(0)
    seeded = [type(model)(model.config).eval() for model in pickled]
    for model, wanted in [
        *zip(pickled + seeded, logits * 2),
        (BertForMaskedLM.from_pretrained(FIXTURES / "bert-v1"), logits[0]),
    ]:
        assert mg.allclose(model(ids).logits, wanted, atol=1e-5)
