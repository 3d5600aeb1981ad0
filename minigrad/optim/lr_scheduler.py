"""Learning-rate schedules. Each is a function of the step count; call `step()` after the optimizer's."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR", "StepLR", "WarmupDecayLR"]


class LRScheduler:
    """The base class. Define `get_lr` from `base_lrs` and `last_epoch`, the number of steps so far."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self._go_to(0)

    def get_lr(self) -> list[float]:
        """The learning rate of each group at `last_epoch`."""
        return [self._rate(base, self.last_epoch) for base in self.base_lrs]

    def _rate(self, base: float, step: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def _go_to(self, step: int) -> None:
        self.last_epoch = step
        if len(self.base_lrs) != len(self.optimizer.param_groups):
            raise ValueError("the optimizer has gained a parameter group; make the schedule again")
        for group, rate in zip(self.optimizer.param_groups, self.get_lr()):
            group["lr"] = rate

    def step(self) -> None:
        """Set the learning rates of the next step."""
        self._go_to(self.last_epoch + 1)

    def get_last_lr(self) -> list[float]:
        """The learning rates in force."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule. Its shape comes from the constructor, and is not stored."""
        return {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a position that `state_dict` returned."""
        rates, step = list(state_dict["base_lrs"]), state_dict["last_epoch"]
        if len(rates) != len(self.base_lrs):
            raise ValueError(f"the saved schedule has {len(rates)} groups, but this one has {len(self.base_lrs)}")
        self.base_lrs = rates
        self._go_to(step)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(step)`: one function, or one for each group."""

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    ) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != count:
            raise ValueError(f"LambdaLR: {len(self.lr_lambdas)} functions for {count} groups")
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)]


class LinearLR(LRScheduler):
    """A factor that moves from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        done = 1 if step >= self.total_iters else step / self.total_iters
        return base * (self.start_factor + (self.end_factor - self.start_factor) * done)


class StepLR(LRScheduler):
    """The rate times `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        return base * self.gamma ** (step // self.step_size)


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the initial rate down to `eta_min` at step `T_max`."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        return self.eta_min + (base - self.eta_min) * _cosine(step / self.T_max)


class WarmupDecayLR(LRScheduler):
    """A linear rise over `warmup_steps`, then a "linear" or "cosine" fall to zero at `total_steps`."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, total_steps: int, decay: str = "linear") -> None:
        if decay not in ("linear", "cosine") or not 0 <= warmup_steps <= total_steps:
            raise ValueError(
                "WarmupDecayLR: expected 0 <= warmup_steps <= total_steps and decay 'linear' or 'cosine', "
                f"got {warmup_steps}, {total_steps} and {decay!r}"
            )
        self.warmup_steps, self.total_steps, self.decay = warmup_steps, total_steps, decay
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        if step < self.warmup_steps:
            return base * (step + 1) / self.warmup_steps
        done = min(1, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return base * (1 - done if self.decay == "linear" else _cosine(done))


class SequentialLR(LRScheduler):
    """Several schedules, each starting afresh at its milestone."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedules need {len(schedulers) - 1} milestones")
        self._schedulers, self._starts = schedulers, [0, *milestones]
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        index = bisect.bisect_right(self._starts, self.last_epoch) - 1
        current = self._schedulers[index]
        current.base_lrs, current.last_epoch = self.base_lrs, self.last_epoch - self._starts[index]
        return current.get_lr()
