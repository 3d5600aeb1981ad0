"""Mixed precision: `autocast`, and the scaler that keeps float16 gradients from underflowing."""

import math
from collections.abc import Mapping
from typing import Any

from .engine.mode import python_step, replayed
from .formula.symbol import Symbol
from .formula.value import where
from .ops.autocast import autocast
from .ops.fused import PRIMITIVE_OPS, fused
from .ops.together import apply_to_each, total_of
from .runtime.dtypes import finfo, float16, float32
from .tensors.grad_mode import no_grad
from .tensors.tensor import Tensor

__all__ = ["GradScaler", "autocast"]
_decides = python_step("GradScaler asks whether the gradients are finite")


@fused
def _count_nonfinite(x: Symbol) -> Symbol:
    return where(x.isfinite(), 0.0, 1.0).sum(-1, keepdim=True)


class GradScaler:
    """Scale the loss up and the gradients down again, so that small float16 gradients do not underflow.

    A step whose gradients overflow is skipped, and lowers the scale.

    Args:
        device: Accepted for PyTorch's sake. The scaler works on whichever device the tensors are on.
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: How many steps in a row must have finite gradients before the scale grows.
        enabled: If False, nothing is scaled and `step` only calls the optimizer.

    Example:
        >>> w = nn.Parameter(mg.ones(1))
        >>> optimizer, scaler = mg.optim.SGD([w], lr=0.25), mg.GradScaler()
        >>> scaler.scale((w * w).sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> w.item()
        0.5
    """

    _guarded_by_name = True

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if isinstance(device, int | float) or (enabled and not 0 < backoff_factor < 1 < growth_factor):
            raise ValueError("GradScaler: expected a device first, and 0 < backoff_factor < 1 < growth_factor")
        self._enabled = enabled
        self._state = {"scale": float(init_scale), "growth_factor": growth_factor, "backoff_factor": backoff_factor}
        self._state |= {"growth_interval": growth_interval, "_growth_tracker": 0}
        # For each optimizer since the last update: whether its gradients overflowed, and whether it has had its turn.
        self._overflowed: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """A loss, or a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs._wide() * self._factor()[0]
        return (tuple if isinstance(outputs, tuple) else list)(map(self.scale, outputs))

    @replayed
    def _factor(self) -> tuple[float]:
        return (float(vars(self)["_state"]["scale"]),)  # by naming it, a compiled step would depend on all its values

    def unscale_(self, optimizer: Any) -> None:
        """Divide the gradients by the scale now, in order to clip or read them before `step`."""
        if self._enabled:
            self._unscale(optimizer)

    @_decides
    @no_grad()
    def _unscale(self, optimizer: Any) -> None:
        if id(optimizer) in self._overflowed:
            raise RuntimeError(
                "GradScaler: this optimizer's gradients are already unscaled; call update() after step()"
            )
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if any(grad.dtype == float16 for grad in grads):
            raise ValueError("GradScaler: float16 gradients would underflow; keep weights in float32 and use autocast")
        inverse = 1 / self._state["scale"] if self._state["scale"] else math.inf
        apply_to_each(PRIMITIVE_OPS["mul"], [(grad, inverse) for grad in grads], written=1)
        self._overflowed[id(optimizer)] = bool(grads and total_of(_count_nonfinite, grads))

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients unless `unscale_` has, and call `optimizer.step` if they are all finite."""
        return self._step(optimizer, *args, **kwargs) if self._enabled else optimizer.step(*args, **kwargs)

    @_decides
    def _step(self, optimizer: Any, *args: Any, **kwargs: Any) -> object:
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("GradScaler: a closure's gradients would not be unscaled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("GradScaler: step() was already called for this optimizer; call update() after it")
        try:
            if id(optimizer) not in self._overflowed:
                self.unscale_(optimizer)
            self._stepped.add(id(optimizer))
            return None if self._overflowed[id(optimizer)] else optimizer.step(*args, **kwargs)
        except KeyboardInterrupt:  # the next iteration's gradients are scaled again
            self._overflowed.pop(id(optimizer), None)
            self._stepped.discard(id(optimizer))
            raise

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration: lower the scale after an overflow, or raise it after `growth_interval` steps with none."""
        if self._enabled:
            self._update(new_scale)

    @_decides
    def _update(self, new_scale: float | Tensor | None) -> None:
        state, overflowed = self._state, self._overflowed
        self._overflowed, self._stepped = {}, set()
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif not overflowed:
            raise RuntimeError("GradScaler: update() must follow step()")
        elif any(overflowed.values()):
            if state["scale"] <= finfo(float16).tiny:  # from here on float16 gradients would vanish in silence
                raise FloatingPointError(
                    f"GradScaler: the gradients are NaN or infinite even at a scale of {state['scale']:.3g}, so the "
                    "cause is in the data or the model; detect_anomaly finds it. update(2.0**16) resets the scale"
                )
            state.update(scale=state["scale"] * state["backoff_factor"], _growth_tracker=0)
        else:
            state["_growth_tracker"] = (state["_growth_tracker"] + 1) % state["growth_interval"]
            if not state["_growth_tracker"] and state["scale"] * state["growth_factor"] <= finfo(float32).max:
                state["scale"] *= state["growth_factor"]

    def get_scale(self) -> float:
        """The factor on the loss."""
        return self._state["scale"] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._enabled

    def state_dict(self) -> dict[str, float]:
        """The scale and its settings. It is empty if the scaler is disabled."""
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        """Restore what `state_dict` returned."""
        if self._enabled:
            if missing := self._state.keys() - state_dict.keys():
                raise RuntimeError(f"GradScaler: the state lacks {sorted(missing)}; was its scaler disabled?")
            self._state = {name: state_dict[name] for name in self._state}
