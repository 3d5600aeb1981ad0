"""L-BFGS and its line search, after Nocedal and Wright's algorithms 7.4, 3.5 and 3.6, with PyTorch's constants."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._types import Settings, StateDict, UserFunction
from ..engine.mode import python_step
from ..tensors.functions import cat
from ..tensors.grad_mode import enable_grad, no_grad
from ..tensors.tensor import Tensor
from .optimizer import Optimizer, Params


class _Point(NamedTuple):
    """A place on the line that is searched."""

    loss: float
    step: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: _Point, b: _Point, low: float, high: float) -> float:
    """The step from `low` to `high` that is nearest to the minimum of the cubic through two points."""
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.step - a.step)
    if not 0 <= (square := bend * bend - a.slope * b.slope) < math.inf:
        return (low + high) / 2
    root = math.copysign(math.sqrt(square), b.step - a.step)
    share = (b.slope + root - bend) / (b.slope - a.slope + 2 * root or math.ulp(0))  # a straight line has no minimum
    return min(max(b.step - (b.step - a.step) * share, low), high)


def _strong_wolfe(evaluate: Callable[[float], _Point], start: _Point, step: float, scale: float, tries: int) -> _Point:
    """A point where the loss has fallen enough and the slope is flat enough, or else the best one found."""
    best, bound, was_near = start, None, False  # once there is a `bound`, a minimum lies between it and `best`
    for count in range(tries):
        before, new = best, evaluate(step)
        if bound is None and count == tries - 1:  # as in PyTorch, only the two ends count then
            return new if new.loss < start.loss else start
        if not new.loss <= start.loss + 1e-4 * step * start.slope or (new.loss >= best.loss and (bound or count > 1)):
            best, bound = (new, best) if new.loss < best.loss else (best, new)
        elif abs(new.slope) <= -0.9 * start.slope:
            return new
        else:
            best, bound = new, best if new.slope * (bound.step - best.step if bound else 1) >= 0 else bound
        if bound is None:
            step = _cubic_minimum(before, new, step + 0.01 * (step - before.step), 10 * step)
            continue
        low, high = sorted((best.step, bound.step))
        if (high - low) * scale < 1e-9:
            break
        # Steps near an end shrink the interval little, so only one in a row is allowed.
        step = _cubic_minimum(best, bound, low, high)
        inside = min(max(step, low + 0.1 * (high - low)), high - 0.1 * (high - low))
        step, was_near = (inside, False) if was_near or step in (low, high) else (step, step != inside)
    return best


def _direction(grad: Tensor, state: StateDict, history_size: int) -> Tensor:
    """Note the last step in the history, and multiply -`grad` by the inverse Hessian that it suggests."""
    history = [state.setdefault(name, []) for name in ("old_stps", "old_dirs", "ro")]
    if "d" in state:
        moved, change = state["d"] * state["t"], grad - state["prev_flat_grad"]
        if (curvature := change.dot(moved)) > 1e-10:
            for entries, entry in zip(history, (moved, change, 1 / curvature)):
                entries[:] = [*entries, entry][-history_size:]
            state["H_diag"] = curvature / change.dot(change)
    direction, shares = -grad, []
    for moved, change, inverse in reversed(list(zip(*history))):
        shares.append(moved.dot(direction) * inverse)
        direction.addcmul_(change, shares[-1], value=-1)
    direction *= state.setdefault("H_diag", 1)
    for moved, change, inverse in zip(*history):
        direction.addcmul_(moved, shares.pop() - change.dot(direction) * inverse)
    return direction


class LBFGS(Optimizer):
    """Limited-memory BFGS over all parameters at once. Each `step` runs up to `max_iter` iterations."""

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        counts = {"max_iter": max_iter, "max_eval": max_eval or max_iter * 5 // 4, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, {"lr": lr, **counts, **tolerances, "line_search_fn": line_search_fn})

    def _check(self, group: Settings) -> None:
        if not group["lr"] >= 0 or group["history_size"] < 1 or group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError("LBFGS: expected lr >= 0, history_size >= 1, and line_search_fn None or 'strong_wolfe'")

    @python_step("L-BFGS reads the loss to choose its steps")
    @no_grad()
    def step(self, closure: UserFunction | None = None) -> object:
        """Run up to `max_iter` iterations, and return the loss before the first.

        `closure` must clear the gradients, compute the loss, call backward and return the loss.
        """
        if closure is None or len(self.param_groups) != 1:
            raise ValueError("LBFGS: step needs a closure that computes the loss, and one parameter group")
        group, params = self.param_groups[0], self._parameters()
        state, losses = self.state[params[0]], []

        def move(step: float) -> None:
            for p, values in zip(params, origin.add(direction, alpha=step).split([p.numel() for p in params])):
                p.copy_(values.view_as(p))

        def evaluate(step: float) -> _Point:
            if step:
                move(step)
            losses.append(enable_grad(closure)())
            state["func_evals"] = state.get("func_evals", 0) + 1
            grad = cat([(p.new_zeros(p.shape) if p.grad is None else p.grad).flatten() for p in params])
            return _Point(float(losses[-1]), step, float(grad.dot(direction)) if step else 0, grad)

        point = evaluate(0)
        for iteration in range(1, group["max_iter"] + 1):
            if point.grad.abs().max() <= group["tolerance_grad"]:
                break
            direction = _direction(point.grad, state, group["history_size"])
            origin, scale = cat([p.flatten() for p in params]), float(direction.abs().max())
            step = float(group["lr"]) * (1 if "d" in state else min(1, 1 / float(point.grad.abs().sum())))
            start = point._replace(step=0, slope=float(point.grad.dot(direction)))
            state.update(n_iter=state.get("n_iter", 0) + 1, d=direction, t=step, prev_flat_grad=point.grad)
            if start.slope > -group["tolerance_change"] or not step:
                break
            if group["line_search_fn"]:
                point = _strong_wolfe(evaluate, start, step, scale, group["max_eval"] - len(losses) + 1)
                state["t"] = step = point.step
            elif iteration < group["max_iter"]:  # after the last one, the next call evaluates
                point = evaluate(step)
            move(step)
            is_stuck = min(step * scale, abs(point.loss - start.loss)) < group["tolerance_change"]
            if is_stuck or len(losses) >= group["max_eval"]:
                break
        return losses[0]
