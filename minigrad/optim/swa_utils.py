"""Running averages of a model's weights: equal ones (SWA), or exponential moving ones (EMA)."""

import copy
from functools import partial

from .._types import UserFunction
from ..engine.mode import python_step
from ..nn.module import Module
from ..runtime.devices import Device
from ..tensors.creation import tensor
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor

__all__ = ["AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn"]


def _average(decay: float | None, old: Tensor, new: Tensor, count: Tensor | int) -> Tensor:
    return old + (new - old) / (count + 1) if decay is None else old._real().lerp(new._real(), 1 - decay)


@no_grad()
def _update_each(average: UserFunction, olds: list[Tensor], news: list[Tensor], count: Tensor | int) -> None:
    for old, new in zip(olds, news, strict=True):
        old.copy_(average(old, new, count.to(old.device) if isinstance(count, Tensor) else count))


def get_ema_avg_fn(decay: float = 0.999) -> UserFunction:
    """An `avg_fn` for an exponential moving average: decay · average + (1 - decay) · new."""
    if not 0 <= decay <= 1:
        raise ValueError(f"the decay of a moving average must be from 0 to 1, not {decay}")
    return partial(_average, decay)


def get_swa_avg_fn() -> UserFunction:
    """An `avg_fn` that weighs all updates equally."""
    return partial(_average, None)


def get_ema_multi_avg_fn(decay: float = 0.999) -> UserFunction:
    """`get_ema_avg_fn` as a `multi_avg_fn`."""
    return partial(_update_each, get_ema_avg_fn(decay))


def get_swa_multi_avg_fn() -> UserFunction:
    """`get_swa_avg_fn` as a `multi_avg_fn`."""
    return partial(_update_each, get_swa_avg_fn())


class AveragedModel(Module):
    """A copy of `model`, as `module`, whose parameters are the average of those given to `update_parameters`.

    `avg_fn(average, new, count)` returns the next average of one tensor, and `multi_avg_fn` updates a list in place.
    Buffers are averaged too with `use_buffers`, and otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: Device = None,
        avg_fn: UserFunction | None = None,
        multi_avg_fn: UserFunction | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn and multi_avg_fn:
            raise ValueError("AveragedModel: give avg_fn or multi_avg_fn, but not both")
        self.module, self.use_buffers = copy.deepcopy(model).to(device=device), use_buffers
        self.multi_avg_fn = multi_avg_fn or partial(_update_each, avg_fn or get_swa_avg_fn())
        self.register_buffer("n_averaged", tensor(0, device=device))

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)

    @python_step("an averaged model counts its updates")
    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the model's current parameters to the average. The first call copies them."""
        olds, given = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        news = [new.to(old.device) for old, new in zip(olds, given, strict=True)]
        averaged = 0 if not self.n_averaged else len(olds if self.use_buffers else list(model.parameters()))
        if averaged:
            self.multi_avg_fn(olds[:averaged], news[:averaged], self.n_averaged.to(olds[0].device))
        for old, new in zip(olds[averaged:], news[averaged:]):
            old.copy_(new)
        self.n_averaged.add_(1)
