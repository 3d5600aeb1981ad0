"""Stochastic gradient descent."""

from collections.abc import Sequence
from functools import cache
from typing import Unpack

from .._types import Settings, StateDict
from ..formula.value import Value
from ..ops.fused import Fused, fused
from .optimizer import Optimizer, Options, Params, settings, uphill


@cache
def _rule(maximize: bool, decays: bool, nesterov: bool) -> Fused:
    def sgd(p: Value, *rest: Value) -> tuple[Value, ...]:
        *buffer, grad, lr, decay, momentum, fresh = rest
        grad = uphill(p, grad, decay, maximize, decays)
        if not buffer:
            return (p - lr * grad,)
        velocity = momentum * buffer[0] + fresh * grad
        return p - lr * (grad + momentum * velocity if nesterov else velocity), velocity

    return fused(sgd)


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum.

    All values of `foreach`, `fused` and `capturable` give the same fused update. `differentiable` must be False.

    Args:
        params: The parameters, or dicts that each describe a parameter group.
        lr: The learning rate.
        momentum: The factor on the previous velocity.
        dampening: A new gradient enters the velocity with the factor 1 - dampening.
        weight_decay: An L2 penalty: this times the parameter is added to its gradient.
        nesterov: Use Nesterov momentum.
        maximize: Maximise the objective instead of minimising it.

    Example:
        >>> w = nn.Parameter(mg.tensor([1.0]))
        >>> optimizer = mg.optim.SGD([w], lr=0.25)
        >>> optimizer.zero_grad()
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.item()
        0.5
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, settings(self, lr, weight_decay, options) | own)

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum and no dampening")

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        names = ["momentum_buffer"] if group["momentum"] else []
        return _rule(bool(group.get("maximize")), bool(group["weight_decay"]), bool(group["nesterov"])), names

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        fresh = 1 - group["dampening"] if "momentum_buffer" in state else 1  # the first step is not dampened
        return group["lr"], group["weight_decay"], group["momentum"], fresh
