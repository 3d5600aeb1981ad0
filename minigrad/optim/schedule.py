"""How a schedule steps, shares an optimizer with others, and is stored."""

import bisect
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from .._pickles import completed
from .._types import Settings, StateDict
from ..engine.mode import python_step
from .optimizer import Optimizer

_counts_steps = python_step("a schedule counts its steps")


@completed
class LRScheduler:
    """The base class of learning rate schedules. Call `step` after the optimizer's, for each batch or each epoch.

    A subclass defines `get_lr`. It can use `base_lrs`, the initial learning rate of each parameter group, and
    `last_epoch`, the number of steps so far.

    Args:
        optimizer: The optimizer whose learning rates it sets.
        last_epoch: -1 starts a new run. To resume one, use `load_state_dict`.

    Example:
        >>> class Harmonic(mg.optim.lr_scheduler.LRScheduler):
        ...     def get_lr(self):
        ...         return [lr / (1 + self.last_epoch) for lr in self.base_lrs]
        >>> schedule = Harmonic(mg.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0))
        >>> schedule.step()
        >>> schedule.get_last_lr()
        [0.5]
    """

    _step_count: int
    _last_lr: list[float] | None
    _guarded_by_name = True

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if inspect.isfunction(vars(cls).get("step")):
            cls.step = _counts_steps(cls.step)  # type: ignore[method-assign]

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self._start()

    def __post_init__(self) -> None:
        # A built-in schedule is a dataclass, whose fields are its shape.
        self._start()

    def _start(self) -> None:
        groups = self.optimizer.param_groups
        if self.last_epoch != -1 and not all("initial_lr" in group for group in groups):
            raise KeyError(f"last_epoch={self.last_epoch} resumes, which needs 'initial_lr': load the optimizer first")
        self.base_lrs = _initial_rates(groups)
        self._step_count = 0
        self.step()
        self._last_lr = self.get_last_lr()

    def get_lr(self) -> list[float]:
        """The learning rate of each group at `last_epoch`, under this schedule alone.

        In a subclass of a built-in schedule, `super().get_lr()` gives that schedule's learning rates.
        """
        return [self._rate(base, self.last_epoch) for base in self.base_lrs]

    def _rate(self, base: float, step: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def _advance(self) -> list[float]:
        """The rates for a step that follows the one before."""
        return self.get_lr()

    def _seek(self, step: int) -> None:
        self.last_epoch = step

    def _set(self, rates: Sequence[float]) -> None:
        groups = self.optimizer.param_groups
        if len(rates) != len(groups):
            raise ValueError(f"the schedule has {len(rates)} groups, the optimizer {len(groups)}; make a new one")
        for group, rate in zip(groups, rates):
            group["lr"] = rate
        self._last_lr = list(rates)

    @_counts_steps
    def step(self, epoch: int | None = None) -> None:
        """Advance one step and set the learning rates. With `epoch`, jump to this schedule's values at that step."""
        self._step_count += 1
        if epoch is None:
            self.last_epoch += 1
        else:
            self._seek(epoch)
        self._set(self._advance() if epoch is None else self.get_lr())

    def get_last_lr(self) -> list[float]:
        """The current learning rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _inner(self) -> list["LRScheduler"]:
        held = [x for value in vars(self).values() for x in (value if isinstance(value, list | tuple) else [value])]
        return [x for x in held if isinstance(x, LRScheduler)]

    def _is_state(self, name: str) -> bool:
        return name == "last_epoch" or name not in (*getattr(self, "__dataclass_fields__", ()), "_schedulers")

    def state_dict(self) -> StateDict:
        """The step count, the current learning rates, and a subclass's attributes that are numbers or strings.

        The constructor arguments of a built-in schedule are not saved, so pass them again when you resume.
        """
        own = {name: copy.deepcopy(x) for name, x in vars(self).items() if self._is_state(name) and _is_plain(x)}
        inner = [schedule.state_dict() for schedule in self._inner()]
        return own | {"base_lrs": list(self.base_lrs), "_last_lr": self.get_last_lr(), "_schedulers": inner}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Learning rates set since this schedule's last step are kept."""
        state_dict = _with_position(state_dict)
        bases, step = state_dict.get("base_lrs", self.base_lrs), state_dict["last_epoch"]
        if len(bases) != len(self.base_lrs) and len(bases) > len(self.optimizer.param_groups):
            raise ValueError(f"the saved schedule has {len(bases)} groups, but this one has {len(self.base_lrs)}")
        untouched = self._last_lr in (None, self.get_last_lr())
        vars(self).update({name: copy.deepcopy(x) for name, x in state_dict.items() if self._is_state(name)})
        self._seek(step)
        if untouched:
            self._set(state_dict.get("_last_lr") or self.get_lr())  # the first release stored no rates
        for schedule, state in zip(self._inner(), state_dict.get("_schedulers", ())):
            schedule.load_state_dict(state)


def _with_position(state: Mapping[str, Any]) -> StateDict:
    """PyTorch's schedules of schedules leave `base_lrs`, and one also `last_epoch`, to the state of their parts."""
    first = _with_position(state["_schedulers"][0]) if state.get("_schedulers") else {}
    return {name: first[name] for name in first.keys() & {"base_lrs", "last_epoch"}} | dict(state)


def _initial_rates(groups: Sequence[Settings]) -> list[Any]:
    return [group.setdefault("initial_lr", group["lr"]) for group in groups]


def _is_plain(x: object) -> bool:
    if isinstance(x, list | tuple | dict):
        return all(map(_is_plain, x.items() if isinstance(x, dict) else x))
    return isinstance(x, int | float | str | None)


class Chainable(LRScheduler):
    """A schedule that changes whatever rate it finds, so that others and the user may change it too."""

    #: Whether the step with which it resumes from a `last_epoch` leaves the rates as they are. PyTorch's differ.
    _resumes_in_place = True

    def _follow(self, rate: float, base: float, step: int) -> float:
        """`rate` after the change that this schedule makes at `step`."""
        before, now = self._rate(1, step - 1) if step else 1, self._rate(1, step)
        return rate if now == before else rate * now / before if before else base * now

    def _advance(self) -> list[float]:
        rates, step = self.get_last_lr(), self.last_epoch
        if type(self).get_lr is not LRScheduler.get_lr:
            return self.get_lr()
        if step and self._step_count == 1 and self._resumes_in_place:
            return rates
        # Left alone, a rate comes from the formula, so that no rounding builds up and a zero is no dead end.
        return [
            self._rate(base, step)
            if rate == (self._rate(base, step - 1) if step else base)
            else self._follow(rate, base, step)
            for rate, base in zip(rates, self.base_lrs + rates[len(self.base_lrs) :])
        ]


class _Group(LRScheduler):
    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], last_epoch: int) -> None:
        if not schedulers or any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError(f"{type(self).__name__}: expected one or more schedules, all of the same optimizer")
        self.optimizer, self._schedulers, self.last_epoch, self._step_count = optimizer, list(schedulers), last_epoch, 1
        self.base_lrs = _initial_rates(optimizer.param_groups)
        self._last_lr = self.get_last_lr()


class ChainedScheduler(_Group):
    """Apply several schedules at once. Each `step` steps them all, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer or schedulers[0].optimizer, schedulers, 0)

    def _seek(self, step: int) -> None:
        if step != self.last_epoch:
            for schedule in self._schedulers:
                schedule._seek(step)
        self.last_epoch = step

    def _advance(self) -> list[float]:
        for schedule in self._schedulers:
            schedule.step()
        return self.get_last_lr()


class SequentialLR(_Group):
    """Apply several schedules one after another. At each milestone the next starts from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, schedulers, last_epoch)
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"SequentialLR: {len(schedulers)} schedules need {len(schedulers) - 1} milestones")
        self._starts = [0, *milestones]
        self.step(None if last_epoch == -1 else last_epoch + 1)

    def _is_state(self, name: str) -> bool:
        return name != "_starts" and super()._is_state(name)

    def _current(self) -> tuple[LRScheduler, int]:
        index = bisect.bisect_right(self._starts, self.last_epoch) - 1
        self._schedulers[index].base_lrs = self.base_lrs
        return self._schedulers[index], self.last_epoch - self._starts[index]

    def get_lr(self) -> list[float]:
        current, step = self._current()
        current._seek(step)
        return current.get_lr()

    def _advance(self) -> list[float]:
        current, step = self._current()
        if step == 0:
            self._set(self.base_lrs)
        current._seek(step - 1)
        current.step()
        return self.get_last_lr()
