"""RMSprop, Adagrad and Adadelta, which scale each element's step by the size of its past gradients."""

from collections.abc import Sequence
from functools import cache
from typing import Unpack

from .._types import Settings, StateDict
from ..formula.value import Value
from ..ops.fused import Fused, fused
from ..tensors.tensor import Tensor
from .optimizer import Optimizer, Options, Params, count_step, settings, uphill


@cache
def _rmsprop(maximize: bool, decays: bool, centered: bool, momentum: bool) -> Fused:
    def rmsprop(p: Value, square: Value, *rest: Value) -> tuple[Value, ...]:
        *buffers, grad, lr, decay, fresh, eps, friction = rest
        grad = uphill(p, grad, decay, maximize, decays)
        variance = square = square * (1 - fresh) + fresh * grad * grad
        if centered:
            mean = buffers[0] = buffers[0] + fresh * (grad - buffers[0])
            variance = square - mean * mean
        change = grad / (variance.sqrt() + eps)
        if momentum:
            change = buffers[-1] = friction * buffers[-1] + change
        return p - lr * change, square, *buffers

    return fused(rmsprop)


class RMSprop(Optimizer):
    """RMSprop divides the gradient by its running root mean square, or if `centered` by its standard deviation."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, settings(self, lr, weight_decay, options) | own)

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        centered, momentum = bool(group["centered"]), bool(group["momentum"])
        names = ["square_avg", *["grad_avg"] * centered, *["momentum_buffer"] * momentum]
        return _rmsprop(bool(group["maximize"]), bool(group["weight_decay"]), centered, momentum), names

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        count_step(state)
        return group["lr"], group["weight_decay"], 1 - group["alpha"], group["eps"], group["momentum"]


@cache
def _adagrad(maximize: bool, decays: bool) -> Fused:
    def adagrad(p: Value, total: Value, grad: Value, lr: Value, decay: Value, eps: Value) -> tuple[Value, ...]:
        grad = uphill(p, grad, decay, maximize, decays)
        total = total + grad * grad
        return p - lr * grad / (total.sqrt() + eps), total

    return fused(adagrad)


class Adagrad(Optimizer):
    """Adagrad divides the gradient by the square root of the sum of all squared gradients so far."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
        super().__init__(params, settings(self, lr, weight_decay, options) | own)

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        return _adagrad(bool(group["maximize"]), bool(group["weight_decay"])), ["sum"]

    def _initial(self, p: Tensor, group: Settings, name: str) -> Tensor:
        return super()._initial(p, group, name).fill_(group["initial_accumulator_value"])

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        return group["lr"] / (1 + (count_step(state) - 1) * group["lr_decay"]), group["weight_decay"], group["eps"]


@cache
def _adadelta(maximize: bool, decays: bool) -> Fused:
    def adadelta(p: Value, square: Value, changes: Value, grad: Value, *numbers: Value) -> tuple[Value, ...]:
        lr, decay, fresh, eps = numbers
        grad = uphill(p, grad, decay, maximize, decays)
        square = square * (1 - fresh) + fresh * grad * grad
        change = (changes + eps).sqrt() / (square + eps).sqrt() * grad
        return p - lr * change, square, changes * (1 - fresh) + fresh * change * change

    return fused(adadelta)


class Adadelta(Optimizer):
    """Adadelta scales the gradient by the ratio of the root mean squares of past updates and past gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, settings(self, lr, weight_decay, options) | {"rho": rho, "eps": eps})

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        return _adadelta(bool(group["maximize"]), bool(group["weight_decay"])), ["square_avg", "acc_delta"]

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        count_step(state)
        return group["lr"], group["weight_decay"], 1 - group["rho"], group["eps"]
