"""Recurrent layers. Each is the step of its cell under `scan`, with PyTorch's weights, names and order of gates."""

import itertools
import math
from collections.abc import Callable

from ..engine.trees import Tree
from ..formula.value import where
from ..runtime.checks import ShapeError
from ..runtime.devices import Device
from ..runtime.dtypes import DType
from ..tensors.creation import arange, empty
from ..tensors.functions import cat, stack
from ..tensors.tensor import Tensor
from . import functional as F
from . import init
from .module import Module, Parameter
from .utils.rnn import PackedSequence, pad_packed_sequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

#: The hidden state, and for an LSTM the cell state.
State = tuple[Tensor, ...]
#: The settings that `repr` shows if they differ from these.
_USUAL = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}


def _lstm(state: State, from_input: Tensor, from_hidden: Tensor) -> State:
    i, f, g, o = (from_input + from_hidden).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru(state: State, from_input: Tensor, from_hidden: Tensor) -> State:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    new = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (new + (x_z + h_z).sigmoid() * (state[0] - new),)


#: For each mode: the number of gates, and the next state from the state and the two products.
_CELLS: dict[str, tuple[int, Callable[[State, Tensor, Tensor], State]]] = {
    "RNN_TANH": (1, lambda state, x, h: ((x + h).tanh(),)),
    "RNN_RELU": (1, lambda state, x, h: ((x + h).relu(),)),
    "LSTM": (4, _lstm),
    "GRU": (3, _gru),
}


def _mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(Module):
    """What the layers and the cells share. The weights of one layer and direction have a suffix such as "_l0"."""

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        super().__init__()
        if hidden_size < 1 or not 0 <= proj_size < hidden_size or (proj_size and mode != "LSTM"):
            raise ValueError(
                f"{type(self).__name__}: hidden_size must be positive, and only an LSTM takes a proj_size, which must "
                f"be smaller; got {hidden_size} and {proj_size}"
            )
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.bias, self.proj_size = bias, proj_size

    def _add_weights(self, suffix: str, inputs: int, device: Device, dtype: DType | None) -> None:
        rows = _CELLS[self.mode][0] * self.hidden_size
        shapes = {"weight_ih": (rows, inputs), "weight_hh": (rows, self.proj_size or self.hidden_size)}
        biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        projection = {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        for name, shape in {**shapes, **biases, **projection}.items():
            setattr(self, name + suffix, Parameter(empty(*shape, device=device, dtype=dtype)))

    def reset_parameters(self) -> None:
        """Draw all weights and biases uniformly from ±1/√hidden_size."""
        for weight in self.parameters():
            init.uniform_(weight, -1 / math.sqrt(self.hidden_size), 1 / math.sqrt(self.hidden_size))

    def _first_state(self, x: Tensor, hx: Tree, ranks: tuple[int, int], leading: tuple[int, ...]) -> State:
        """`hx` or zeros, after a check of the input, which may have either of two numbers of axes."""
        name, sizes = type(self).__name__, [self.proj_size or self.hidden_size, self.hidden_size]
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            wanted = f"{ranks[0]} or {ranks[1]} dimensions, the last of size {self.input_size}"
            raise ShapeError(f"{name}: expected an input with {wanted}, got shape {x.shape}")
        shapes = [(*leading, size) for size in sizes[: 1 + (self.mode == "LSTM")]]
        state = tuple(hx) if isinstance(hx, tuple | list) else tuple(map(x.new_zeros, shapes)) if hx is None else (hx,)
        if (given := [each.shape for each in state]) != shapes:
            wanted, got = (" and ".join(map(str, each)) for each in (shapes, given))
            raise ShapeError(f"{name}: for an input of shape {x.shape} the state must have shape {wanted}, not {got}")
        return state

    def _stepping(self, suffix: str, x: Tensor) -> tuple[Tensor, Callable[[State, Tensor], State]]:
        """The input's product, and the function that takes a state and a slice of that to the next state."""
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"
        w_ih, w_hh, b_ih, b_hh, w_hr = (getattr(self, name + suffix, None) for name in names)
        assert w_ih is not None and w_hh is not None
        if b_ih is not None and self.mode != "GRU":  # one bias less to add and to differentiate in each step
            b_ih, b_hh = b_ih + b_hh, None
        cell = _CELLS[self.mode][1]

        def step(state: State, from_input: Tensor) -> State:
            h, *rest = cell(state, from_input, F.linear(state[0], w_hh, b_hh))
            return h if w_hr is None else F.linear(h, w_hr), *rest

        return F.linear(x, w_ih, b_ih), step

    def extra_repr(self) -> str:
        shown = [f"{name}={x}" for name, usual in _USUAL.items() if (x := getattr(self, name, usual)) != usual]
        relu = ["nonlinearity=relu"] * (self.mode == "RNN_RELU")
        return ", ".join([str(self.input_size), str(self.hidden_size), *shown, *relu])


class RNNCellBase(_Recurrent):
    """The base of `RNNCell`, `LSTMCell` and `GRUCell`."""

    mode: str

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Device = None, dtype: DType | None = None
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        if not bias:
            self.bias_ih = self.bias_hh = None
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Tree = None) -> Tree:
        state = self._first_state(input, hx, (1, 2), input.shape[:-1])
        from_input, step = self._stepping("", input)
        return step(state, from_input)[slice(None) if self.mode == "LSTM" else 0]


class RNNCell(RNNCellBase):
    """One step of an `RNN`: takes an input of shape (batch, input_size) and the hidden state, and gives the next."""

    mode = "RNN_TANH"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.mode, self.nonlinearity = _mode(nonlinearity), nonlinearity


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`: takes an input of shape (batch, input_size) and the pair (h, c), and gives the next."""

    mode = "LSTM"


class GRUCell(RNNCellBase):
    """One step of a `GRU`: takes an input of shape (batch, input_size) and the hidden state, and gives the next."""

    mode = "GRU"


class RNNBase(_Recurrent):
    """The base of `RNN`, `LSTM` and `GRU`, which return the last layer's outputs and every layer's last state.

    The input has shape (length, batch, input_size), or with `batch_first` (batch, length, input_size). It may lack the
    batch, or be a `PackedSequence`. A state has shape (num_layers · directions, batch, hidden_size).
    """

    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias, proj_size)
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(f"num_layers must be positive and dropout in [0, 1], got {num_layers} and {dropout}")
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional = bidirectional
        for layer, reverse in itertools.product(range(num_layers), range(1 + bidirectional)):
            inputs = (proj_size or hidden_size) * (1 + bidirectional) if layer else input_size
            self._add_weights(f"_l{layer}{'_reverse' * reverse}", inputs, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Do nothing. It exists for PyTorch's sake; here the weights need not be contiguous."""

    def forward(self, input: Tensor | PackedSequence, hx: Tree = None) -> tuple[Tree, Tree]:
        from ..compiler.loops.scan import scan  # most programs never need it, and it takes a while to load

        x, lengths = (input, None) if isinstance(input, Tensor) else pad_packed_sequence(input, self.batch_first)
        dim, directions = int(self.batch_first and x.ndim == 3), 1 + self.bidirectional
        batch = x.shape[1 - dim : 2 - dim] if x.ndim == 3 else ()
        first, lasts = self._first_state(x, hx, (2, 3), (self.num_layers * directions, *batch)), list[State]()
        is_real = None if lengths is None else (arange(x.shape[dim])[:, None] < lengths).movedim(0, dim)[..., None]
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training) if layer and self.dropout else x, []
            for reverse in (False, True)[:directions]:
                from_input, step = self._stepping(f"_l{layer}{'_reverse' * reverse}", x)
                xs = from_input, None if is_real is None else is_real.to(x.device)
                last, output = scan(_within_lengths(step), tuple(each[len(lasts)] for each in first), xs, dim, reverse)
                lasts.append(last)
                outputs.append(output)
            x = cat(outputs, -1) if self.bidirectional else outputs[0]
        state = tuple(map(stack, zip(*lasts)))[slice(None) if self.mode == "LSTM" else 0]
        return x if isinstance(input, Tensor) else input._with_data_of(x.movedim(dim, 0)), state


def _within_lengths(step: Callable[[State, Tensor], State]) -> Callable[[State, Tree], tuple[State, Tensor]]:
    """Padding leaves the state as it is."""

    def masked(state: State, x: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new = step(state, x[0])
        new = new if x[1] is None else tuple(where(x[1], *pair) for pair in zip(new, state))
        return new, new[0]

    return masked


class RNN(RNNBase):
    """An Elman network: h = tanh(W_ih x + b_ih + W_hh h + b_hh), or the same with ReLU."""

    mode = "RNN_TANH"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.mode, self.nonlinearity = _mode(nonlinearity), nonlinearity


class LSTM(RNNBase):
    """A long short-term memory network.

    Call it as `output, (h, c) = lstm(input, (h0, c0))`; the first state defaults to zeros. `input` has shape (length,
    batch, input_size), or lacks the batch, or is a `PackedSequence`. `output` is the last layer's h at every step, of
    shape (length, batch, directions · hidden_size). `h` and `c` are each layer's last state, of shape (num_layers ·
    directions, batch, hidden_size).

    Args:
        input_size: The number of features in the input.
        hidden_size: The number of features in the state.
        num_layers: How many layers are stacked.
        bias: Whether the layers have biases.
        batch_first: `input` and `output` have shape (batch, length, features). The states do not change.
        dropout: The dropout probability between layers.
        bidirectional: Also run backwards in time, so that there are two directions.
        proj_size: If positive, h and the output are projected to this size.

    Example:
        >>> lstm = nn.LSTM(4, 8, num_layers=2, batch_first=True)
        >>> output, (h, c) = lstm(mg.ones(3, 5, 4))
        >>> output.shape, h.shape
        ((3, 5, 8), (2, 3, 8))
    """

    mode = "LSTM"


class GRU(RNNBase):
    """A network of gated recurrent units.

    Call it as `output, h = gru(input, h0)`. The arguments and shapes are those of `LSTM`, but the state is the one
    tensor h, and `proj_size` must be 0.

    Example:
        >>> output, h = nn.GRU(4, 8)(mg.ones(5, 3, 4))
        >>> output.shape, h.shape
        ((5, 3, 8), (1, 3, 8))
    """

    mode = "GRU"
