"""Norms and dropout for inputs of (batch, channels, ...), as modules."""

from typing import ClassVar

from ..runtime.checks import ShapeError
from ..runtime.devices import Device
from ..runtime.dtypes import DType, int64
from ..tensors.creation import ones, zeros
from ..tensors.tensor import Tensor
from . import functional as F
from .layers import Affine, Dropout

__all__ = ["BatchNorm1d", "BatchNorm2d", "Dropout2d", "GroupNorm"]


class _BatchNorm(Affine):
    _ndims: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum, self.affine = num_features, eps, momentum, affine
        self.track_running_stats = track_running_stats
        for name, initial in {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=int64),
        }.items():
            self.register_buffer(name, initial if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Reset the running mean, the running variance and the count of batches."""
        for buffer, initial in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.fill_(initial)

    def reset_parameters(self) -> None:
        """Return to the state of a new layer."""
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ndims:
            raise ShapeError(f"{type(self).__name__}: expected input.ndim in {self._ndims}, got {input.shape}")
        mean, variance, momentum = self.running_mean, self.running_var, self.momentum or 0.0
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
            momentum = 1 / self.num_batches_tracked.to(mean._wide().dtype) if self.momentum is None else momentum
        elif self.training:
            mean = variance = None
        training = self.training or mean is None
        return F.batch_norm(input, mean, variance, self.weight, self.bias, training, momentum, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}"


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for inputs of shape (batch, channels) or (batch, channels, length)."""

    _ndims = 2, 3


class BatchNorm2d(_BatchNorm):
    """Normalise each channel of (batch, channels, height, width), then scale and shift it.

    Training mode uses the batch's mean and variance, and updates their running averages. Evaluation mode uses those.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of each new batch in the running averages. None weighs all batches equally.
        affine: Whether to learn a `weight` and a `bias`, both of shape (num_features,).
        track_running_stats: If False, evaluation mode uses the batch's statistics too.
        bias: False leaves out the bias.

    Example:
        >>> norm = nn.BatchNorm2d(3)
        >>> norm(mg.full((8, 3, 4, 4), 10.0)).shape
        (8, 3, 4, 4)
        >>> norm.running_mean
        tensor([1., 1., 1.])
    """

    _ndims = (4,)


class GroupNorm(Affine):
    """`functional.group_norm` with a learned weight and bias."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class Dropout2d(Dropout):
    """`Dropout` of whole channels."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)
