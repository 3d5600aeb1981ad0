"""The basic layers. Their weights have PyTorch's layouts, names and initial distributions."""

from collections.abc import Sequence
from typing import Any, Self

from .._pickles import completed
from ..ops.layers import draw_dropout
from ..runtime.checks import ShapeError
from ..runtime.devices import Device
from ..runtime.dtypes import DType
from ..tensors.creation import empty, ones, zeros
from ..tensors.tensor import Tensor
from . import functional as F
from . import init
from .module import Module, Parameter
from .stateless import Stateless, refuse_input

__all__ = ["Dropout", "Embedding", "Flatten", "Identity", "LayerNorm", "Linear", "RMSNorm", "Unflatten"]


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Stateless, function=Tensor.flatten):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(start_dim=start_dim, end_dim=end_dim)


class Unflatten(Stateless, function=Tensor.unflatten):
    """Splits the axis `dim` into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__(dim=dim, sizes=tuple(unflattened_size))


class Linear(Module):
    """A fully connected layer: x · weightᵀ + bias.

    It maps (..., in_features) to (..., out_features). `weight` has shape (out_features, in_features).

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether to learn a bias, of shape (out_features,).
        device: The device of the parameters.
        dtype: The dtype of the parameters, by default float32.

    Example:
        >>> layer = nn.Linear(4, 2)
        >>> layer(mg.ones(8, 4)).shape, layer.weight.shape
        ((8, 2), (2, 4))
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Device = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(empty(out_features, in_features, device=device, dtype=dtype))
        self.bias = Parameter(empty(out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly from ±1/√in_features."""
        init._reset_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


@completed
class Embedding(Module):
    """A table of learned vectors, looked up by index.

    It maps integers of any shape (...) to (..., embedding_dim). `weight` has shape (num_embeddings, embedding_dim).

    Args:
        num_embeddings: The number of rows, such as the size of the vocabulary.
        embedding_dim: The size of each vector.
        padding_idx: A row that starts as zeros and gets no gradient.
        max_norm: Rows that are looked up and have a larger norm are scaled down to this, in place.
        norm_type: The p of that p-norm.
        scale_grad_by_freq: Divide each row's gradient by how often the row occurs in the input.
        sparse: Must be False, since there are no sparse gradients.

    Example:
        >>> embedding = nn.Embedding(100, 8)
        >>> embedding(mg.tensor([[5, 0, 99], [1, 1, 2]])).shape
        (2, 3, 8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse, shape = scale_grad_by_freq, sparse, (num_embeddings, embedding_dim)
        self.weight = Parameter(empty(shape, device=device, dtype=dtype) if _weight is None else _weight, not _freeze)
        if self.weight.shape != shape:
            raise ShapeError(f"Embedding: the weight has shape {self.weight.shape}, not {shape}")
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *options: Any, **named: Any) -> Self:
        """Make an embedding that shares a matrix's memory. The other arguments start at `padding_idx`."""
        if embeddings.ndim != 2:
            raise ShapeError(f"Embedding.from_pretrained: expected a matrix, got shape {embeddings.shape}")
        named |= {"_weight": embeddings, "_freeze": freeze}
        return cls(len(embeddings), embeddings.shape[1], *options, **named)

    def reset_parameters(self) -> None:
        """Draw the table from the standard normal distribution."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class Affine(Module):
    """The base of the norms: a weight of ones and a bias of zeros, either of which may be None."""

    def __init__(self, shape: Sequence[int], affine: bool, bias: bool, device: Device, dtype: DType | None) -> None:
        super().__init__()
        self.weight = Parameter(ones(shape, device=device, dtype=dtype)) if affine else None
        self.bias = Parameter(zeros(shape, device=device, dtype=dtype)) if affine and bias else None

    def reset_parameters(self) -> None:
        """Set the weight to ones and the bias to zeros."""
        for name, parameter in self._members(Parameter):
            if name in ("weight", "bias"):
                init.constant_(parameter, float(name == "weight"))


class _Norm(Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class LayerNorm(_Norm):
    """Normalise the last dimensions to mean 0 and variance 1, then scale and shift.

    The input and the output have shape (..., *normalized_shape).

    Args:
        normalized_shape: The size of the last dimension, or the sizes of the last several.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a `weight` and a `bias`, both of shape `normalized_shape`.
        bias: False leaves out the bias.

    Example:
        >>> nn.LayerNorm(2)(mg.tensor([[10.0, 30.0]])).round(decimals=3).tolist()
        [[-1.0, 1.0]]
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divide by the root mean square over the last dimensions, then scale.

    The input and the output have shape (..., *normalized_shape).

    Args:
        normalized_shape: The size of the last dimension, or the sizes of the last several.
        eps: Added to the mean square. None means the machine epsilon.
        elementwise_affine: Whether to learn a `weight`, of shape `normalized_shape`.

    Example:
        >>> nn.RMSNorm(2)(mg.tensor([[-3.0, 3.0]])).round(decimals=3).tolist()
        [[-1.0, 1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class Dropout(Module):
    """In training mode, zero random elements and scale the rest by 1 / (1 - p). In evaluation mode, do nothing.

    Args:
        p: The probability that an element is zeroed.
        inplace: Overwrite the input.

    Example:
        >>> dropout = nn.Dropout(0.5)
        >>> dropout(mg.ones(100)).unique()
        tensor([0., 2.])
        >>> dropout.eval()(mg.ones(3))
        tensor([1., 1., 1.])
    """

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        refuse_input(self, "p", p if getattr(p, "ndim", 0) else None)
        draw_dropout("Dropout", p, training=False)  # only checks p
        self.p, self.inplace = p, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"
