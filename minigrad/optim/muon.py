"""Muon: momentum whose update is made nearly orthogonal."""

from collections.abc import Callable

from .._types import Settings
from ..tensors.grad_mode import enable_grad, no_grad
from ..tensors.tensor import Tensor
from .optimizer import Optimizer, Params


def _orthogonalized(x: Tensor, group: Settings) -> Tensor:
    """A matrix with its singular values brought near 1 by Newton-Schulz steps. As in PyTorch they run in bfloat16."""
    if x.size(0) > x.size(1):
        return _orthogonalized(x.T, group).T
    x, (a, b, c) = x.bfloat16(), group["ns_coefficients"]
    x = x / x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(Optimizer):
    """Muon, for the weight matrices of hidden layers. Give the other parameters to another optimizer."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        own = {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov, **own))

    def _is_built_in(self) -> bool:
        return True

    def _check(self, group: Settings) -> None:
        super()._check(group)
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"Muon: adjust_lr_fn is {group['adjust_lr_fn']!r}, not 'original' or 'match_rms_adamw'")
        if shapes := [p.shape for p in group["params"] if isinstance(p, Tensor) and p.ndim != 2]:
            raise ValueError(f"Muon: a parameter of shape {shapes[0]} is not a matrix; use another optimizer for it")

    @no_grad()
    def step(self, closure: Callable[[], object] | None = None) -> object:
        loss = None if closure is None else enable_grad(closure)()
        for group in self.param_groups:
            lr, momentum, matches_adamw = group["lr"], group["momentum"], group["adjust_lr_fn"] == "match_rms_adamw"
            for p in [p for p in group["params"] if p.grad is not None]:
                (average,) = self._buffers(p, group, ["momentum_buffer"])
                average.lerp_(grad := p.grad.to(average), 1 - momentum)
                update = _orthogonalized(grad.lerp(average, momentum) if group["nesterov"] else average, group)
                scale = 0.2 * max(p.shape) ** 0.5 if matches_adamw else max(1, p.size(0) / p.size(1)) ** 0.5
                p.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=lr * scale)
        return loss
