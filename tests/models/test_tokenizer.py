"""The files beside a tokenizer change it as they do in transformers, or are refused."""

import json

import pytest

from minigrad import models

tokenizers = pytest.importorskip("tokenizers", reason="needs the 'pretrained' extra")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] paris Paris cafe café <s> <unk> <pad> 中文"
TEXTS = ["Paris café Covid [MASK] <e> 中文", "covid <E> xcovid <pad>", "paris " * 9 + "cafe " * 9]


def write(folder, **files):
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def assert_as_in_transformers(transformers, folder, side):
    theirs = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    wanted = theirs(TEXTS, padding=True, truncation=True, max_length=12)["input_ids"]
    for _ in range(2):
        ours = models.load_tokenizer(folder, max_length=12)
        assert [text.ids for text in ours.encode_batch(TEXTS)] == wanted
        assert ours.decode(wanted[1]).split() == theirs.backend_tokenizer.decode(wanted[1]).split()
        models.save_tokenizer(ours, folder)


@pytest.fixture(params=["vocab.txt", "tokenizer.json"])
def bert(request, make, tmp_path):
    make(models.BertModel).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text(WORDS.replace(" ", "\n"), encoding="utf-8")
    if request.param == "tokenizer.json":
        tokenizers.BertWordPieceTokenizer(str(tmp_path / "vocab.txt")).save(str(tmp_path / request.param))
    return tmp_path


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<e>": 14, "covid": 13}},
        {"added_tokens": {"<e>": 13}, "tokenizer_config": {"additional_special_tokens": ["<e>"]}},
        {"special_tokens_map": {"pad_token": {"content": "<pad>", "normalized": False}}},
        {"tokenizer_config": {"added_tokens_decoder": {"13": {"content": "covid", "single_word": True}}}},
        {"tokenizer_config": {"added_tokens_decoder": {}}, "added_tokens": {"covid": 13}},
        {"tokenizer_config": {"extra_special_tokens": {"entity_token": "<e>"}}},
        {"tokenizer_config": {"do_lower_case": False}},
        {"tokenizer_config": {"strip_accents": False, "tokenize_chinese_chars": False}},
        {"tokenizer_config": {"truncation_side": "left", "split_special_tokens": True}},
    ],
    ids=json.dumps,
)
def test_settings_of_bert(transformers, bert, files):
    write(bert, **files)
    assert_as_in_transformers(transformers, bert, "right")


@pytest.mark.parametrize("bert", ["vocab.txt"], indirect=True)
def test_other_marks_for_a_vocabulary(transformers, bert):
    write(bert, tokenizer_config={"unk_token": "<unk>", "cls_token": "<s>"})
    assert_as_in_transformers(transformers, bert, "right")


@pytest.mark.parametrize("settings", [{}, {"pad_token": None, "add_prefix_space": True}])
def test_settings_of_gpt2(transformers, make, tmp_path, settings):
    make(models.GPT2Model).save_pretrained(tmp_path)
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*TEXTS, "None", "None"], special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config=settings)
    assert trained.token_to_id("None")  # which a missing pad_token must not be taken for
    assert_as_in_transformers(transformers, tmp_path, "left")


@pytest.mark.parametrize("bert", ["vocab.txt"], indirect=True)
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"added_tokens": {"covid": 20}}, "'covid' cannot have the id 20"),
        ({"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapaneseTokenizer"),
    ],
)
def test_what_cannot_be_followed_is_refused(bert, files, message):
    write(bert, **files)
    with pytest.raises(ValueError, match=message):
        models.load_tokenizer(bert)


def test_a_prefix_space_that_cannot_be_switched_off_is_refused(make, tmp_path):
    make(models.LlamaModel).save_pretrained(tmp_path)
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(TEXTS, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False})
    with pytest.raises(ValueError, match="add_prefix_space"):
        models.load_tokenizer(tmp_path)
