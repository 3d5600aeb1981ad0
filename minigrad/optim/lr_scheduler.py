"""Learning-rate schedules. Call `step()` after the optimizer's."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

from .optimizer import Optimizer
from .schedule import Chainable, ChainedScheduler, LRScheduler, SequentialLR

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "OneCycleLR", "PolynomialLR", "ReduceLROnPlateau",
    "SequentialLR", "StepLR", "WarmupDecayLR",
]  # fmt: skip

_LRScheduler = LRScheduler  # what many programs derive from


def _for_each_group(schedule: LRScheduler, name: str) -> list[Any]:
    value, count = getattr(schedule, name), len(schedule.optimizer.param_groups)
    values = list(value) if hasattr(value, "__iter__") and not callable(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{type(schedule).__name__}: {name} has {len(values)} entries for {count} groups")
    return values


def _check_choice(schedule: LRScheduler, name: str, *choices: str) -> None:
    if (value := getattr(schedule, name)) not in choices:
        raise ValueError(f"{type(schedule).__name__}: {name} must be one of {choices}, not {value!r}")


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


# Schedules that change the rate they find


@dataclass(eq=False)
class LinearLR(Chainable):
    """Scale the learning rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps."""

    optimizer: Optimizer
    start_factor: float = 1 / 3
    end_factor: float = 1.0
    total_iters: int = 5
    last_epoch: int = -1

    def _rate(self, base: float, step: int) -> float:
        done = 1 if step >= self.total_iters else step / self.total_iters
        return base * (self.start_factor + (self.end_factor - self.start_factor) * done)


@dataclass(eq=False)
class ConstantLR(Chainable):
    """Scale the learning rate by `factor` for the first `total_iters` steps."""

    optimizer: Optimizer
    factor: float = 1 / 3
    total_iters: int = 5
    last_epoch: int = -1
    _resumes_in_place = False

    def _rate(self, base: float, step: int) -> float:
        return base * self.factor if step < self.total_iters else base


@dataclass(eq=False)
class PolynomialLR(Chainable):
    """Scale the learning rate by (1 - step / total_iters) ** power, which reaches zero at `total_iters`."""

    optimizer: Optimizer
    total_iters: int = 5
    power: float = 1.0
    last_epoch: int = -1

    def _rate(self, base: float, step: int) -> float:
        return base * max(0, 1 - step / self.total_iters) ** self.power


class _Geometric(Chainable):
    gamma: float

    def _drops(self, step: int) -> int:
        raise NotImplementedError

    def _rate(self, base: float, step: int) -> float:
        return base * self.gamma ** self._drops(step)

    def _follow(self, rate: float, base: float, step: int) -> float:
        return rate * self.gamma ** (self._drops(step) - (self._drops(step - 1) if step else 0))


@dataclass(eq=False)
class ExponentialLR(_Geometric):
    """Multiply the learning rate by `gamma` at every step."""

    optimizer: Optimizer
    gamma: float
    last_epoch: int = -1

    def _drops(self, step: int) -> int:
        return step


@dataclass(eq=False)
class StepLR(_Geometric):
    """Multiply the learning rate by `gamma` at regular intervals.

    Args:
        optimizer: The optimizer whose learning rates it sets.
        step_size: The number of steps in an interval.
        gamma: The factor.

    Example:
        >>> optimizer = mg.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> schedule = mg.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        >>> for _ in range(3):
        ...     print(schedule.get_last_lr())
        ...     schedule.step()
        [1.0]
        [1.0]
        [0.5]
    """

    optimizer: Optimizer
    step_size: int
    gamma: float = 0.1
    last_epoch: int = -1
    _resumes_in_place = False

    def _drops(self, step: int) -> int:
        return step // self.step_size


@dataclass(eq=False)
class MultiStepLR(_Geometric):
    """Multiply the learning rate by `gamma` at each of the `milestones`."""

    optimizer: Optimizer
    milestones: Sequence[int]
    gamma: float = 0.1
    last_epoch: int = -1
    _resumes_in_place = False

    def __post_init__(self) -> None:
        self.milestones = list(self.milestones)
        self._start()

    def _drops(self, step: int) -> int:
        return sum(milestone <= step for milestone in self.milestones)


@dataclass(eq=False)
class CosineAnnealingLR(Chainable):
    """Lower the learning rate from its initial value along half a cosine wave.

    Args:
        optimizer: The optimizer whose learning rates it sets.
        T_max: The step at which the minimum is reached.
        eta_min: The minimum learning rate.

    Example:
        >>> optimizer = mg.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> schedule = mg.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
        >>> for _ in range(3):
        ...     schedule.step()
        ...     print(round(schedule.get_last_lr()[0], 2))
        0.75
        0.25
        0.0
    """

    optimizer: Optimizer
    T_max: int
    eta_min: float = 0.0
    last_epoch: int = -1

    def _rate(self, base: float, step: int) -> float:
        return self.eta_min + (base - self.eta_min) * _cosine(step / self.T_max)

    def _follow(self, rate: float, base: float, step: int) -> float:
        if step == 0:
            return rate
        before, now = _cosine((step - 1) / self.T_max), _cosine(step / self.T_max)
        return self.eta_min + (rate - self.eta_min) * now / before if before else rate + (base - self.eta_min) * now


@dataclass(eq=False)
class ReduceLROnPlateau(LRScheduler):
    """Multiply the learning rate by `factor` when the metric passed to `step` stalls for over `patience` steps."""

    optimizer: Optimizer
    mode: str = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float | Sequence[float] = 0
    eps: float = 1e-8

    def __post_init__(self) -> None:
        _check_choice(self, "mode", "min", "max")
        _check_choice(self, "threshold_mode", "rel", "abs")
        if not self.factor < 1:
            raise ValueError(f"ReduceLROnPlateau: factor must be below 1, not {self.factor}")
        self.best = math.inf if self.mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self.base_lrs = self._last_lr = self.get_last_lr()

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        """Record the latest value of the metric, and lower the learning rates if it has stopped improving."""
        value, sign = float(metrics), 1 if self.mode == "max" else -1
        margin = sign * self.threshold
        if sign * value > sign * (self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self.get_last_lr()
        if self.num_bad_epochs > self.patience:
            lowered = [max(rate * self.factor, least) for rate, least in zip(rates, _for_each_group(self, "min_lr"))]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lowered)]
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self.last_epoch += 1
        self._set(rates)


# Schedules that set the rate, whatever it was


@dataclass(eq=False)
class LambdaLR(LRScheduler):
    """Set the learning rate to its initial value times a function of the step.

    Args:
        optimizer: The optimizer whose learning rates it sets.
        lr_lambda: A function from the step, counted from 0, to the factor. Or a list with one for each group.

    Example:
        >>> optimizer = mg.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> schedule = mg.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        >>> schedule.step()
        >>> schedule.get_last_lr()
        [0.5]
    """

    optimizer: Optimizer
    lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]]
    last_epoch: int = -1

    def __post_init__(self) -> None:
        self.lr_lambdas = _for_each_group(self, "lr_lambda")
        self._start()

    def _is_state(self, name: str) -> bool:
        return name != "lr_lambdas" and super()._is_state(name)

    def get_lr(self) -> list[float]:
        return [base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)]


@dataclass(eq=False)
class WarmupDecayLR(LRScheduler):
    """Raise the learning rate linearly to the optimizer's `lr`, then lower it to zero.

    Args:
        optimizer: The optimizer whose learning rates it sets.
        warmup_steps: The length of the warmup. The first step uses lr / warmup_steps.
        total_steps: The step at which the learning rate reaches zero, where it then stays.
        decay: "linear" or "cosine".

    Example:
        >>> optimizer = mg.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        >>> schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, warmup_steps=2, total_steps=6)
        >>> history = []
        >>> for _ in range(7):
        ...     history += schedule.get_last_lr()
        ...     schedule.step()
        >>> history
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]
    """

    optimizer: Optimizer
    warmup_steps: int
    total_steps: int
    decay: str = "linear"
    last_epoch: int = -1

    def __post_init__(self) -> None:
        _check_choice(self, "decay", "linear", "cosine")
        if not 0 <= self.warmup_steps <= self.total_steps:
            raise ValueError(
                f"WarmupDecayLR: expected 0 <= warmup_steps <= total_steps, got {self.warmup_steps}, {self.total_steps}"
            )
        self._start()

    def _rate(self, base: float, step: int) -> float:
        if step < self.warmup_steps:
            return base * (step + 1) / self.warmup_steps
        done = min(1, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return base * (1 - done if self.decay == "linear" else _cosine(done))


@dataclass(eq=False)
class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine decay to `eta_min` that restarts after `T_0` steps. Each cycle is `T_mult` times the last one."""

    optimizer: Optimizer
    T_0: int
    T_mult: int = 1
    eta_min: float = 0.0
    last_epoch: int = -1

    def _rate(self, base: float, step: int) -> float:
        period = self.T_0
        if period <= 0 or self.T_mult < 1:
            raise ValueError(f"CosineAnnealingWarmRestarts: T_0 {period} and T_mult {self.T_mult} must be at least 1")
        while self.T_mult > 1 and step >= period:
            step, period = step - period, period * self.T_mult
        return self.eta_min + (base - self.eta_min) * _cosine(step % period / period)


@dataclass(eq=False)
class OneCycleLR(LRScheduler):
    """Raise the learning rate to `max_lr`, then lower it far below its start. The momentum moves the opposite way."""

    optimizer: Optimizer
    max_lr: float | Sequence[float]
    total_steps: int | None = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    pct_start: float = 0.3
    anneal_strategy: str = "cos"
    cycle_momentum: bool = True
    base_momentum: float | Sequence[float] = 0.85
    max_momentum: float | Sequence[float] = 0.95
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False
    last_epoch: int = -1

    def __post_init__(self) -> None:
        _check_choice(self, "anneal_strategy", "cos", "linear")
        self.total_steps = self.total_steps or (self.epochs or 0) * (self.steps_per_epoch or 0)
        if self.total_steps < 1 or not 0 <= self.pct_start <= 1:
            raise ValueError("OneCycleLR: needs total_steps, or epochs and steps_per_epoch, and pct_start in [0, 1]")
        if self.cycle_momentum and not self.optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError("OneCycleLR: the optimizer has no momentum; pass cycle_momentum=False")
        if self.last_epoch == -1:
            settings = [_for_each_group(self, name) for name in ("max_lr", "max_momentum", "base_momentum")]
            for group, peak, most, least in zip(self.optimizer.param_groups, *settings):
                start = peak / self.div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / self.final_div_factor)
                group.update(max_momentum=most, base_momentum=least)
        self._start()

    def _along(self, start: float, peak: float, end: float) -> float:
        total, step = self.total_steps or 0, self.last_epoch
        if step > total:
            raise ValueError(f"OneCycleLR: step {step} is beyond total_steps={total}")
        rise = self.pct_start * total - 1
        corners = [(0, start), (rise, peak), *[(2 * rise, start)] * self.three_phase, (total - 1, end)]
        phases = list(itertools.pairwise(corners))
        (first, old), (last, new) = next((phase for phase in phases if step <= phase[1][0]), phases[-1])
        done = (step - first) / (last - first) if last != first else 1
        return new + (old - new) * (_cosine(done) if self.anneal_strategy == "cos" else 1 - done)

    def get_lr(self) -> list[float]:
        return [self._along(g["initial_lr"], g["max_lr"], g["min_lr"]) for g in self.optimizer.param_groups]

    def _set(self, rates: Sequence[float]) -> None:
        super()._set(rates)
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            momentum = self._along(group["max_momentum"], group["base_momentum"], group["max_momentum"])
            group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
