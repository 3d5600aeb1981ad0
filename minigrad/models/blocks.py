"""Pieces that the families of models share."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from ..nn import Embedding, Module, Parameter
from ..nn import functional as F
from ..ops.matmul import autocasted
from ..runtime.checks import ShapeError
from ..tensors.creation import arange, empty, zeros
from ..tensors.tensor import Tensor

#: Pairs of keys and values, or all of them stacked in one tensor.
Pairs: TypeAlias = tuple[tuple[Tensor, ...], ...] | Tensor


@dataclasses.dataclass
class Cache:
    """A decoder's `past_key_values`: the keys and values of the first `length` tokens. A forward pass adds to it."""

    #: A pair for each use of an attention layer, in order, so that a shared layer has several.
    layers: Pairs = ()
    length: int = 0
    #: How many of the pairs belong to each of the decoder's layers.
    uses: tuple[int, ...] = ()

    def get_seq_length(self) -> int:
        """`length`, as transformers' caches give it."""
        return self.length


@dataclasses.dataclass
class ModelOutput:
    """What a model returns. Unused fields are None. Indexing by position skips those, and `past_key_values`."""

    loss: Any = None
    logits: Any = None
    last_hidden_state: Any = None
    pooler_output: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    if TYPE_CHECKING:
        past_key_values: Cache | None = None
    else:  # no field, so that transforms and backward hooks do not take it for a result
        past_key_values: dataclasses.InitVar[Cache | None] = None

        def __post_init__(self, past_key_values: Cache | None) -> None:
            self.past_key_values = past_key_values

    def __getitem__(self, key: int | slice | str) -> Any:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given[key] if isinstance(key, str) else tuple(x for x in given.values() if not isinstance(x, Cache))[key]


class Conv1D(Module):
    """A linear layer whose weight is (in_features, out_features), as GPT-2 stores it. The model initialises it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = Parameter(empty(in_features, out_features)), Parameter(zeros(out_features))

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = autocasted(self.weight, self.bias)  # a GPU casts parameters together, but not their views
        return F.linear(input, weight.T, bias)


def check_ids(input_ids: object) -> None:
    """Refuse what is no batch of tokens."""
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor, not {type(input_ids).__name__}; use minigrad.tensor")
    if input_ids.ndim != 2 or not input_ids.shape[1]:
        raise ShapeError(f"input_ids must have shape (batch, tokens), not {input_ids.shape}")


def embed(words: Embedding, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """The tokens' vectors, from whichever of the two was given."""
    if (input_ids is None) == (inputs_embeds is None):
        raise ValueError("give either input_ids or inputs_embeds")
    if inputs_embeds is None:
        check_ids(input_ids)
        return words(input_ids)  # type: ignore[arg-type]
    if inputs_embeds.shape[2:] != (words.embedding_dim,):
        raise ShapeError(f"inputs_embeds must be (batch, tokens, {words.embedding_dim}), not {inputs_embeds.shape}")
    return inputs_embeds


def default_positions(x: Tensor, most: int, start: int = 0) -> Tensor:
    """The positions of the tokens of `x`, which come after `start` others. There may be `most` in all."""
    if (stop := start + x.shape[1]) > most:
        raise ShapeError(f"the input has {stop} tokens, but the model takes at most {most}; truncate it")
    return arange(start, stop, device=x.device)


def run_layers(layers: Iterable[Callable[..., Tensor]], x: Tensor, *args: object, keep: bool) -> ModelOutput:
    """`x` through each layer in turn. With `keep`, `hidden_states` has it before and after each."""
    states = [x]
    for layer in layers:
        states = [*(states if keep else ()), layer(states[-1], *args)]
    return ModelOutput(last_hidden_state=states[-1], hidden_states=tuple(states) if keep else None)
