"""Probability distributions, with PyTorch's shapes: a sample has `sample_shape`, and then `batch_shape`."""

import math
from collections.abc import Sequence
from typing import Self

from .nn.functional import binary_cross_entropy_with_logits, logsigmoid
from .ops.checks import Refuse
from .runtime.dtypes import finfo
from .runtime.imports import add_module
from .tensors.combining import broadcast_tensors
from .tensors.creation import rand, randn, tensor
from .tensors.functions import stack
from .tensors.storage import Size
from .tensors.tensor import Tensor

__all__ = ["Bernoulli", "Categorical", "Distribution", "Normal", "Uniform", "kl_divergence"]
Parameter = Tensor | float


def _broadcast(*values: Parameter) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and device of the first tensor."""
    like = next((x._real() for x in values if isinstance(x, Tensor)), None)
    make = tensor if like is None else like.new_tensor
    return broadcast_tensors(*(x._real() if isinstance(x, Tensor) else make(float(x)) for x in values))


def _clamped(probs: Tensor) -> Tensor:
    """Probabilities whose logarithms and logits are finite."""
    return probs.clamp(finfo(probs.dtype).eps, 1 - finfo(probs.dtype).eps)


class Distribution:
    """The base class. Parameters and values outside their range raise `ValueError`, unless `validate_args=False`."""

    has_rsample = False
    stddev = property(lambda self: self.variance.sqrt())

    def __init__(
        self, batch_shape: Sequence[int] = (), event_shape: Sequence[int] = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape, self._validate_args = Size(batch_shape), Size(event_shape), validate_args

    def _require(self, rule: str, holds: Tensor, value: Tensor) -> None:
        if self._validate_args is not False:
            Refuse(ValueError, f"{type(self).__name__}: {rule}, not {{}}")(~holds, value.detach().expand_as(holds))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients flow to the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample; use sample and log_prob")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample without a gradient."""
        return self.rsample(sample_shape).detach()

    def _divergence(self, q: Self) -> Tensor:
        raise NotImplementedError(f"kl_divergence is not implemented for {type(self).__name__}")


class Normal(Distribution):
    """The normal distribution with the mean `loc` and the standard deviation `scale`."""

    has_rsample = True
    mean = mode = property(lambda self: self.loc)
    stddev, variance = property(lambda self: self.scale), property(lambda self: self.scale.square())

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _broadcast(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._require("loc must be a number", ~self.loc.isnan(), self.loc)
        self._require("scale must be positive", self.scale > 0, self.scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + randn((*sample_shape, *self.batch_shape), dtype=self.loc.dtype).to(self.loc) * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density."""
        self._require("a value must be a number", ~value.isnan(), value)
        return ((value - self.loc) / self.scale).square() / -2 - self.scale.log() - math.log(math.tau) / 2

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a sample below `value`."""
        return ((self.loc - value) / (self.scale * math.sqrt(2))).erfc() / 2

    def entropy(self) -> Tensor:
        """The entropy in nats."""
        return self.scale.log() + (1 + math.log(math.tau)) / 2

    def _divergence(self, q: Self) -> Tensor:
        ratio = self.scale / q.scale
        return (ratio.square() + ((self.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


class Uniform(Distribution):
    """The uniform distribution from `low` up to but without `high`."""

    has_rsample = True
    mean = property(lambda self: (self.low + self.high) / 2)
    variance = property(lambda self: (self.high - self.low).square() / 12)

    def __init__(self, low: Parameter, high: Parameter, validate_args: bool | None = None) -> None:
        self.low, self.high = _broadcast(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._require("low must be below high", self.low < self.high, self.low)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.low.lerp(self.high, rand((*sample_shape, *self.batch_shape), dtype=self.low.dtype).to(self.low))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density."""
        self._require("a value must be from low to high", (self.low <= value) & (value <= self.high), value)
        return ((self.low <= value) & (value < self.high)).to(self.low).log() - self.entropy()

    def entropy(self) -> Tensor:
        """The entropy in nats."""
        return (self.high - self.low).log()

    def _divergence(self, q: Self) -> Tensor:
        return (q.entropy() - self.entropy()).masked_fill((q.low > self.low) | (q.high < self.high), math.inf)


def _either(probs: Parameter | None, logits: Parameter | None) -> Tensor:
    if len(given := [x for x in (probs, logits) if x is not None]) != 1:
        raise ValueError("give either probs or logits, but not both")
    return _broadcast(*given)[0]


class Categorical(Distribution):
    """Indices along the last axis of `probs` or of `logits`, which need not be normalized."""

    mode = property(lambda self: self.probs.argmax(-1))

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        if not (given := _either(probs, logits)).ndim:
            raise ValueError("Categorical: probs or logits must have an axis for the categories")
        self.probs = given.softmax(-1) if probs is None else given / given.sum(-1, keepdim=True)
        self.logits = given.log_softmax(-1) if probs is None else _clamped(self.probs).log()
        super().__init__(given.shape[:-1], (), validate_args)
        self._require("probabilities must be from 0 to 1", self.probs >= 0, self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        drawn = self.probs.reshape(-1, self.probs.size(-1)).multinomial(math.prod(sample_shape), replacement=True)
        return drawn.T.reshape((*sample_shape, *self.batch_shape)).contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability."""
        self._require("a value must be an index", value == value.long().clamp(0, self.logits.size(-1) - 1), value)
        index, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        """The entropy in nats."""
        return -(self.probs * self.logits.masked_fill(self.probs == 0, 0)).sum(-1)

    def _divergence(self, q: Self) -> Tensor:
        terms = self.probs * (self.logits - q.logits).masked_fill(self.probs == 0, 0)
        return terms.masked_fill((q.probs == 0) & (self.probs > 0), math.inf).sum(-1)


class Bernoulli(Distribution):
    """1 with the probability `probs`, or the sigmoid of `logits`; else 0."""

    mean = property(lambda self: self.probs)
    variance = property(lambda self: self.probs * (1 - self.probs))

    def __init__(
        self, probs: Parameter | None = None, logits: Parameter | None = None, validate_args: bool | None = None
    ) -> None:
        given = _either(probs, logits)
        self.probs, self.logits = (given.sigmoid(), given) if probs is None else (given, _clamped(given).logit())
        super().__init__(given.shape, (), validate_args)
        self._require("probs must be from 0 to 1", (self.probs >= 0) & (self.probs <= 1), self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand((*sample_shape, *self.batch_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability."""
        self._require("a value must be 0 or 1", (value == 0) | (value == 1), value)
        return -binary_cross_entropy_with_logits(*_broadcast(self.logits, value), reduction="none")

    def entropy(self) -> Tensor:
        """The entropy in nats."""
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def _divergence(self, q: Self) -> Tensor:
        both = [Categorical(logits=stack([logsigmoid(x.logits), logsigmoid(-x.logits)], -1)) for x in (self, q)]
        return kl_divergence(*both).masked_fill((q.variance == 0) & (q.probs != self.probs), math.inf)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The Kullback-Leibler divergence KL(p ‖ q) of two distributions of one kind."""
    if type(p)._divergence is not type(q)._divergence:
        raise NotImplementedError(f"kl_divergence is not implemented from {type(p).__name__} to {type(q).__name__}")
    return p._divergence(q)


for _name in ("bernoulli", "categorical", "distribution", "kl", "normal", "uniform"):  # PyTorch's files
    add_module(f"{__name__}.{_name}", {name: globals()[name] for name in __all__})
