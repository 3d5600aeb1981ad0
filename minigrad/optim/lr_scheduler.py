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
    """A factor that moves from `start_factor` to `end_factor` in `total_iters` steps."""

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
    """The rate times `factor` for the first `total_iters` steps."""

    optimizer: Optimizer
    factor: float = 1 / 3
    total_iters: int = 5
    last_epoch: int = -1
    _resumes_in_place = False

    def _rate(self, base: float, step: int) -> float:
        return base * self.factor if step < self.total_iters else base


@dataclass(eq=False)
class PolynomialLR(Chainable):
    """A fall to zero in `total_iters` steps, along the share that is left to a `power`."""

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
    """The rate times `gamma` at every step."""

    optimizer: Optimizer
    gamma: float
    last_epoch: int = -1

    def _drops(self, step: int) -> int:
        return step


@dataclass(eq=False)
class StepLR(_Geometric):
    """The rate times `gamma` every `step_size` steps."""

    optimizer: Optimizer
    step_size: int
    gamma: float = 0.1
    last_epoch: int = -1
    _resumes_in_place = False

    def _drops(self, step: int) -> int:
        return step // self.step_size


@dataclass(eq=False)
class MultiStepLR(_Geometric):
    """The rate times `gamma` at each of the `milestones`."""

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
    """Half a cosine from the initial rate down to `eta_min` at step `T_max`."""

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
    """The rate times `factor` whenever the metric given to `step` has not improved for over `patience` steps."""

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
        """Note the latest value of the metric, and lower the rates if it is time."""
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
    """The initial rate times `lr_lambda(step)`: one function, or one for each group."""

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
    """A linear rise over `warmup_steps`, then a "linear" or "cosine" fall to zero at `total_steps`."""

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
    """Half cosines down to `eta_min`. The first takes `T_0` steps, and each other `T_mult` times the one before."""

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
    """A rise to `max_lr` and a fall far below the start, while the momentum does the opposite."""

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
