"""Adam and AdamW."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Unpack

from .._types import Settings, StateDict
from ..formula.value import Value
from ..ops.fused import Fused, fused
from .optimizer import Optimizer, Options, Params, count_step, settings, uphill


@cache
def _rule(maximize: bool, penalises: bool) -> Fused:
    def adam(p: Value, mean: Value, square: Value, *rest: Value) -> tuple[Value, ...]:
        # The numbers come ready from Python: 1 - beta in float32 would lose most of its digits.
        *peak, grad, step_size, correction, fresh1, fresh2, eps, penalty, shrink = rest
        grad = uphill(p, grad, penalty, maximize, penalises)
        mean = mean + fresh1 * (grad - mean)
        square = square * (1 - fresh2) + fresh2 * grad * grad
        squares = [square, *(each.maximum(square) for each in peak)]
        return p * shrink - step_size * mean / (squares[-1].sqrt() * correction + eps), mean, *squares

    return fused(adam)


class Adam(Optimizer):
    """The Adam optimizer. Half-precision parameters get float32 moments. The other keywords are those of `SGD`.

    Args:
        params: The parameters, or dicts that each describe a parameter group.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: An L2 penalty: this times the parameter is added to its gradient.
        amsgrad: Divide by the largest second moment so far.
        decoupled_weight_decay: Apply the weight decay as `AdamW` does.

    Example:
        >>> w = nn.Parameter(mg.tensor([1.0]))
        >>> optimizer = mg.optim.Adam([w], lr=0.1)
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.9])
    """

    _decoupled = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if weight_decay is None:
            weight_decay = 0.01 if self._decoupled else 0.0
        own = {"betas": tuple(betas), "eps": eps, "amsgrad": amsgrad}
        own["decoupled_weight_decay"] = decoupled_weight_decay or self._decoupled
        super().__init__(params, settings(self, lr, weight_decay, options) | own)

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers in [0, 1), got {group['betas']}")

    def _rule(self, group: Settings) -> tuple[Fused, Sequence[str]]:
        penalises = bool(group["weight_decay"]) and not group.get("decoupled_weight_decay", self._decoupled)
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group.get("amsgrad"))]
        return _rule(bool(group.get("maximize")), penalises), names

    def _numbers(self, group: Settings, state: StateDict) -> tuple[float, ...]:
        lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        step, decoupled = count_step(state), group.get("decoupled_weight_decay", self._decoupled)
        corrections = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return *corrections, 1 - beta1, 1 - beta2, group["eps"], decay, 1 - lr * decay if decoupled else 1


class AdamW(Adam):
    """Adam with decoupled weight decay. The other keywords are those of `SGD`.

    Args:
        params: The parameters, or dicts that each describe a parameter group.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Each step multiplies the parameters by 1 - lr · weight_decay.
        amsgrad: Divide by the largest second moment so far.
        decoupled_weight_decay: Must be True.

    Example:
        >>> w = nn.Parameter(mg.tensor([1.0]))
        >>> optimizer = mg.optim.AdamW([w], lr=0.1)
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.detach()
        tensor([0.899])
    """

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = 0.01,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        if decoupled_weight_decay not in (None, True):
            raise ValueError("AdamW: weight decay is always decoupled; for decoupled_weight_decay=False use Adam")
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def load_state_dict(self, state_dict: Mapping[str, Sequence[Settings]]) -> None:
        """Restore a copy of what `state_dict` returned. Weight decay stays decoupled, even if Adam saved it."""
        groups = [{**group, "decoupled_weight_decay": True} for group in state_dict["param_groups"]]
        super().load_state_dict({**state_dict, "param_groups": groups})
