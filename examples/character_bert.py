"""Write the model of train_transformer.py as a Hugging Face folder: a `BertForMaskedLM` with its tokenizer."""

import minigrad as mg
from minigrad import nn

MARKS = ["[MASK]", "[UNK]", "[PAD]"]  # their ids follow the alphabet's


def character_tokenizer(alphabet):
    import tokenizers

    vocabulary = {token: number for number, token in enumerate([*alphabet, *MARKS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(MARKS)
    return tokenizer


@mg.no_grad()
def save_as_bert(model, alphabet, folder):
    """The saved model gives the same scores for the alphabet. It takes a character that it never saw as masked."""
    (length, width), first = model.positions.shape, model.layers[0]
    sizes = {"hidden_size": width, "intermediate_size": first.intermediate.dense.out_features}
    sizes |= {"num_hidden_layers": len(model.layers), "num_attention_heads": first.attention.num_heads}
    config = mg.models.BertConfig(vocab_size=len(alphabet) + len(MARKS), max_position_embeddings=length, **sizes)
    config.tie_word_embeddings, config.pad_token_id = False, config.vocab_size - 1
    masked_lm = mg.models.BertForMaskedLM(config)
    embeddings, layers, head = masked_lm.bert.embeddings, masked_lm.bert.encoder.layer, masked_lm.cls.predictions

    embeddings.word_embeddings.weight.copy_(
        model.characters.weight.cpu()[mg.arange(config.vocab_size).clamp(max=len(alphabet))]
    )
    embeddings.position_embeddings.weight.copy_(model.positions)
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.LayerNorm.load_state_dict(model.norm.state_dict())
    layers.load_state_dict(model.layers.state_dict())

    # BERT's head begins with Linear, GELU and LayerNorm, which ours lacks. The last layer's LayerNorm hands its
    # weights to that one; the Linear only shifts the values to where GELU changes nothing, and the norm undoes that.
    head.transform.LayerNorm, layers[-1].output.LayerNorm = layers[-1].output.LayerNorm, nn.LayerNorm(width)
    head.transform.dense.weight.copy_(mg.eye(width))
    head.transform.dense.bias.fill_(width**0.5 + 6)  # no normalised value is further from 0 than that root
    head.decoder.weight.zero_()[: len(alphabet)] = model.head.weight
    head.decoder.bias.fill_(-1e4)[: len(alphabet)] = model.head.bias  # a mark is never the answer

    masked_lm.save_pretrained(folder)
    mg.models.save_tokenizer(character_tokenizer(alphabet), folder)
