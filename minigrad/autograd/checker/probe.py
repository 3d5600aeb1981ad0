"""Finite differences that know their own error, and tell a kink from a wrong gradient.

The outputs are weighted by a random upstream gradient and summed, so that each variable has one gradient.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ...engine.mode import observing
from ...runtime.dtypes import float64
from ...tensors.tensor import Tensor
from .subject import Subject, host
from .trace import Trace, size_of

_RATIO = 16  # between one step and the next; powers of two keep x + step exact
Verdict = Literal["right", "wrong", "kink"]


class Settings(NamedTuple):
    """The arguments of `gradcheck`, the form that a functor is held to, and whether backward is recorded."""

    eps: float | None
    atol: float
    rtol: float | None
    fast_mode: bool | None
    form: str | None
    recorded: bool = False


class Slope(NamedTuple):
    """What one step to each side shows."""

    step: float
    left: float
    right: float
    central: float
    size: float  # of the terms that `central` sums, which may cancel
    bend: float  # how far the outputs' slopes to the left are from those to the right
    rounding: float  # a bound on the rounding error of `central`
    reach: int  # how many outputs moved


class Reading(NamedTuple):
    """Backward's slope in one direction, beside the measured one."""

    verdict: Verdict
    analytic: float
    slope: Slope
    #: By how much the two may differ and still count as the same.
    tolerance: float = 0.0


class Probe:
    """Compares backward with finite differences at one point, for the upstream gradient given to `weigh`."""

    def __init__(self, subject: Subject, settings: Settings) -> None:
        self.subject, self.settings, framework = subject, settings, subject.conditions.framework
        self.trace = Trace(framework.narrowest if framework else float64)
        with observing(self.trace):
            self.outputs = subject.run()
        self.centre = _flat(self.outputs)
        self.finite = np.isfinite(self.centre)
        self.rtol = max(1e-6, self.trace.precision**0.5) if settings.rtol is None else settings.rtol
        self.rng = np.random.default_rng(0)
        #: The readings that have agreed, for each upstream gradient by its size.
        self.agreed: dict[float, list[Reading]] = {}

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        """Numbers of either sign, none of them near zero."""
        uniform = self.rng.uniform(-1, 1, shape)
        return np.asarray(uniform + np.copysign(0.5, uniform))

    def split(self, flat: np.ndarray) -> list[np.ndarray]:
        """One number for each output element, in the shapes of the outputs."""
        pieces = np.split(flat, list(itertools.accumulate(y.numel() for y in self.outputs)))
        return [piece.reshape(y.shape) for piece, y in zip(pieces, self.outputs)]

    def backward(self, upstream: np.ndarray) -> dict[str, np.ndarray]:
        """The analytic gradients."""
        return self.subject.pull_back(self.outputs, self.split(upstream), self.settings.recorded)

    def weigh(self, upstream: np.ndarray) -> None:
        """Choose the upstream gradient. Infinite outputs, as under a mask, get none."""
        self.upstream, self.trace.exposure = np.where(self.finite, upstream, 0), []
        with observing(self.trace):
            self.analytic = self.backward(self.upstream)
        self._weight = float(np.abs(self.upstream).max(initial=0))
        # Outputs that are all zero tell no scale.
        self.exposure = math.hypot(*self.trace.exposure, size_of(self.upstream * self.centre) or size_of(self.upstream))

    def change(self, name: str, shift: np.ndarray | None) -> np.ndarray:
        """How the outputs change when a variable is shifted."""
        moved = _flat(
            self.subject.run(None if shift is None else {name: np.asarray(self.subject.values[name] + shift)})
        )
        if moved.shape != self.centre.shape:  # as when a mask selects other elements
            return np.full_like(self.centre, np.nan)
        return np.where(self.finite, moved - self.centre, 0)

    def slope(self, name: str, direction: np.ndarray, step: float) -> Slope:
        """Applied to both sides."""
        left, right = (self.upstream * self.change(name, h * direction) / h for h in (-step, step))
        central, size = (left + right) / 2, size_of(np.abs(left) + np.abs(right))
        bend = size_of(right - left) if np.isfinite(central).all() else math.inf
        rounding = 4 * self.trace.precision * (self.exposure / step + size)
        return Slope(
            step, left.sum(), right.sum(), central.sum(), size_of(central), bend, rounding, (central != 0).sum()
        )

    def steps(self, sizes: np.ndarray) -> Iterator[float]:
        """The steps for elements of these sizes: the usual one, ever smaller ones, and then two larger ones."""
        precision, scale = self.trace.precision, max(1.0, float(sizes.min()))
        step = first = self.settings.eps or 2.0 ** round(math.log2(scale * precision ** (1 / 3)))
        smallest = min(first / _RATIO, 2 * precision * (float(sizes.max()) or 1.0))
        while step >= smallest and step:
            yield step
            step /= _RATIO
        yield from (step for step in (first * _RATIO, first * _RATIO**2) if step < scale)

    def read(self, name: str, direction: np.ndarray) -> Reading:
        """Judge the gradient in one direction."""
        reading = self._read(name, direction)
        if reading.verdict == "right":
            if reading.tolerance > self._allowed(reading.slope, 1e-3 * max(reading.slope.size, 1e-3 * self._weight)):
                reading = self._sharpened(name, direction, reading)
            self.agreed.setdefault(self._weight, []).append(reading)
        return reading

    def doubt(self) -> tuple[float, float]:
        """How large an error the agreed readings could hide: as a share of the largest gradient, and as it is."""
        doubts = []
        for weight, readings in self.agreed.items():
            tolerance, largest = max(x.tolerance for x in readings), max(x.slope.size for x in readings)
            # In float64 a gradient that should be zero is known well enough even if all that was measured is noise.
            least = 1e-3 * weight * (self.trace.narrowest == float64)
            doubts.append((tolerance / (max(largest, least) or 1.0), tolerance / (weight or 1.0)))
        return min(doubts, default=(0.0, 0.0))

    def _sharpened(self, name: str, direction: np.ndarray, reading: Reading) -> Reading:
        """Where rounding has made an agreement mean little, a much larger step may show a closer one."""
        slope = self.slope(name, direction, reading.slope.step * _RATIO**2)
        allowed = self._allowed(slope, slope.rounding)
        return (
            Reading("right", reading.analytic, slope, allowed)
            if abs(reading.analytic - slope.central) <= allowed
            else reading
        )

    def _read(self, name: str, direction: np.ndarray) -> Reading:
        """More steps are tried only if the usual one disagrees."""
        moving = direction != 0
        analytic = float((self.analytic[name][moving] * direction[moving]).sum())
        slopes: list[Slope] = []
        for step in self.steps(np.abs(self.subject.values[name][moving] / direction[moving])):
            slopes.append(slope := self.slope(name, direction, step))
            if math.isnan(analytic):
                return Reading("wrong", analytic, slope)
            miss, usual = abs(analytic - slope.central), slopes[0]
            if slope is usual:
                if miss <= (allowed := self._allowed(slope, 4 * self.trace.precision * self.exposure / step)):
                    return Reading("right", analytic, slope, allowed)
            # Strictly and without rounding error: a step too small to move the outputs would excuse anything.
            elif miss < self._allowed(slope, 0):
                return Reading("right", analytic, slope, self._allowed(slope, 0))
            elif len(slopes) == 2 and miss < math.inf and _confirms(slope, usual, miss / 100):
                return Reading("wrong", analytic, usual, allowed)
        return self._settle(analytic, slopes)

    def _allowed(self, slope: Slope, error: float) -> float:
        return self.settings.atol + self.rtol * slope.size + error

    def _settle(self, analytic: float, slopes: list[Slope]) -> Reading:
        """The verdict when no step agrees with the gradient closely."""
        usual, slopes = slopes[0], sorted((s for s in slopes if s.bend < math.inf), reverse=True)
        # At the edge of the function's domain, or where it rises vertically.
        if len(slopes) < 2 or (math.isinf(analytic) and abs(slopes[-1].central) > _RATIO * abs(usual.central) > 0):
            return Reading("kink", analytic, usual)
        # At the smallest steps a bend is noise, which shows the rounding inside an op. A large one is a jump.
        noise = min(max(s.bend * s.step for s in slopes[-3:]), 1000 * self.trace.precision)
        if not noise and not usual.size:  # terms that cancel exactly in the output need not in its gradient
            noise = self.trace.precision
        slopes = [s._replace(rounding=s.rounding + 2 * noise / s.step) for s in slopes]
        if _kinked(slopes) and (math.isinf(analytic) or usual.bend > abs(analytic - usual.central) / 10):
            return Reading("kink", analytic, usual)
        # Each slope's error is judged by the next smaller step. Wide steps can agree on nothing but a slope near 0.
        estimates = [(4 * (abs(s.central - fine.central) + s.rounding), s) for s, fine in itertools.pairwise(slopes)]
        error, best = min([(error, s) for error, s in estimates if error < abs(s.central) / 25] or estimates)
        # Beside a kink only the smaller steps see the slope.
        rivals = [(e, s) for e, s in estimates if s.step < best.step and e < abs(analytic - best.central) / 10]
        for allowed, s in sorted((self._allowed(s, e), s) for e, s in [(error, best), *rivals]):
            if abs(analytic - s.central) <= allowed:
                return Reading("right", analytic, s, allowed)
        return Reading("wrong", analytic, best, self._allowed(best, error))


def _confirms(fine: Slope, wide: Slope, error: float) -> bool:
    """Whether two steps see a smooth function, and the same slope within `error`."""
    smooth = fine.bend <= wide.bend / 4 + fine.rounding < math.inf
    return smooth and fine.size > 0 and abs(fine.central - wide.central) + fine.rounding < error


def _kinked(slopes: list[Slope]) -> bool:
    """Whether a bend lasts until rounding hides it. That of a smooth function shrinks with the step."""
    last = max((index for index, s in enumerate(slopes) if s.bend > 4 * s.rounding), default=0)
    vanishes = any(s.rounding < slopes[last].bend / _RATIO for s in slopes[last + 1 :])
    return last > 0 and not vanishes and slopes[last].bend > slopes[last - 1].bend / 2


def _flat(outputs: list[Tensor]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(host(y).ravel() for y in outputs)])
