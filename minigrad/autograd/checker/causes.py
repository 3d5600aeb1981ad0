"""From the pattern of a wrong gradient to the mistake that usually makes it."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from .probe import Probe
from .survey import Finding, is_linear
from .trace import size_of

NOT_FINITE = (
    "{} in the gradient. Look for 0/0, 0 * inf or an overflow, also in the branch that a `where` does not take."
)


def likely_cause(probe: Probe, finding: Finding) -> str | None:
    """The first explanation that fits."""
    return next(_Evidence(probe, finding).causes(), None) if finding.having("wrong") else None


class _Evidence:
    def __init__(self, probe: Probe, finding: Finding) -> None:
        self.probe, self.name, self.value = probe, finding.name, finding.value
        readings = finding.having("right") | finding.having("wrong")
        self.gradient = probe.analytic[self.name]
        # The rest is only about the elements that were probed.
        self.indices = list(readings)
        self.analytic = self.gradient.flat[self.indices]
        self.numeric = np.array([reading.slope.central for reading in readings.values()])
        self.reach = np.array([reading.slope.reach for reading in readings.values()])
        self.wrong = np.array([reading.verdict == "wrong" for reading in readings.values()])

    def same(self, a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.isfinite(a - b).all()) and size_of(a - b) <= 10 * self.probe.rtol * size_of(b)

    def would_be_right(self, gradient: np.ndarray) -> bool:
        return gradient.size == self.gradient.size and self.same(gradient.flat[self.indices], self.numeric)

    def causes(self) -> Iterator[str]:
        if not np.isfinite(self.analytic).all():
            yield NOT_FINITE.format("NaN" if np.isnan(self.analytic).any() else "infinity")
        if not self.gradient.any():
            yield "no gradient. Backward gives zeros or None, although the output depends on this tensor."
        if not self.numeric.any():
            yield "a gradient where the function is flat. A straight-through estimator does that on purpose."
        yield from self.upstream_misused()
        yield from self.misscaled()
        yield from self.misplaced()
        yield from self.mixed_up()
        yield from self.partly_right()

    def upstream_misused(self) -> Iterator[str]:
        probe = self.probe
        if self.same(probe.backward(probe.upstream / 16)[self.name], self.gradient):
            yield "an ignored upstream gradient. The result is the same whatever backward is given; multiply by it."
        if not is_linear(probe):
            yield "backward is not linear in the upstream gradient. Multiply by it; do not add, clip or square it."
        shape = probe.outputs[0].shape
        if len(probe.outputs) == 1 and self.reach.max() > 1 and self.value.size < probe.centre.size:
            for axis, position in ((axis, p) for axis, size in enumerate(shape) if size > 1 for p in (0, size - 1)):
                one_slice = (
                    probe.upstream * (np.indices(shape, sparse=True)[axis] == position + np.zeros(shape)).ravel()
                )
                if self.same(probe.backward(one_slice)[self.name], self.gradient):
                    yield f"a missing broadcast sum. Backward reads one slice of dim {axis}; sum over that dim."

    def misscaled(self) -> Iterator[str]:
        if self.same(-self.analytic, self.numeric):
            yield "a wrong sign. The gradient is the negative of the true one."
        factor = self._multiple(self.analytic, self.numeric)
        if factor is not None:
            if self.reach.max() > 1 and self.same(np.array([factor * self.reach.max()]), np.ones(1)):
                yield (
                    f"a missing broadcast sum. The gradient is 1/{self.reach.max()} of the true one: "
                    "a mean where a sum belongs."
                )
            guess = " With one element to go by, any other mistake would look the same." * (len(self.wrong) == 1)
            yield f"a constant factor. The gradient is {_number(factor)} times the true one.{guess}"
        if self.probe.upstream.size == self.gradient.size and self.wrong.sum() > 1:
            term = self._multiple(self.numeric - self.analytic, self.probe.upstream[self.indices])
            if term is not None:
                yield f"a missing term. Adding {_number(term)} times the upstream gradient would make it right."

    def misplaced(self) -> Iterator[str]:
        gradient, probe = self.gradient, self.probe
        if gradient.ndim > 1:
            unscrambled = gradient.reshape(*gradient.shape[:-2], *gradient.shape[:-3:-1]).swapaxes(-1, -2)
            if self.would_be_right(gradient.swapaxes(-1, -2)) or self.would_be_right(unscrambled):
                yield "a transpose. The gradient has the right numbers, with the last two dims exchanged."
        for other, theirs in probe.analytic.items():
            if other != self.name and self.would_be_right(theirs):
                yield f"gradients in the wrong order. The one returned for {other} belongs to {self.name}."
        if probe.upstream.size == gradient.size:
            shift = probe.upstream.reshape(gradient.shape) * (step := next(probe.steps(np.ones(1))))
            pushed = (probe.change(self.name, shift) - probe.change(self.name, -shift)) / (2 * step)
            if self.same(gradient.ravel(), pushed):
                yield (
                    "a missing transpose. Backward applies the same linear map as forward, but needs its transpose: "
                    "W.T for W, the inverse of a permutation, a running sum from the other end."
                )

    def mixed_up(self) -> Iterator[str]:
        """For an elementwise op: the right formula, applied to the wrong one of input and output."""
        probe, name = self.probe, self.name
        if probe.centre.size != self.value.size or self.reach.max() > 1:
            return
        out, step = probe.centre.reshape(self.value.shape), next(probe.steps(np.ones(1)))
        there = probe.subject.pull_back(probe.subject.run({name: out}), probe.split(probe.upstream), False)
        if self.would_be_right(there[name]):
            yield "the input in place of the output. The formula would be right if it were applied to the output."
        ahead, behind = (probe.change(name, out - self.value + h) for h in (step, -step))
        if self.same(self.gradient.ravel(), probe.upstream * (ahead - behind) / (2 * step)):
            yield "the output in place of the input. The formula would be right if it were applied to the input."

    def partly_right(self) -> Iterator[str]:
        if size_of((self.analytic - self.numeric)[self.wrong]) < size_of(self.numeric[self.wrong]) / 100:
            yield "an approximation. The gradient is within 1%: look for a rounded constant, or a dropped epsilon."
        if self.wrong.all():
            return
        if self.reach[self.wrong].min() > 1 >= self.reach[~self.wrong].max():
            yield "overwriting instead of adding. Only elements that are used more than once are wrong."
        x = self.value.flat[self.indices]
        bad, good = x[self.wrong], x[~self.wrong]
        if min(len(set(bad)), len(good)) > 1 and not ((bad.min() <= good) & (good <= bad.max())).any():
            yield f"one branch of the formula. Only elements from {bad.min():.4g} to {bad.max():.4g} are wrong."
        if not self.analytic[self.wrong].any():
            yield "no gradient for some elements. An embedding's padding_idx does that on purpose; else check the mask."

    def _multiple(self, a: np.ndarray, b: np.ndarray) -> float | None:
        """The factor that turns `b` into `a`, if there is one."""
        factor = float(a[np.argmax(np.abs(b))] / b[np.argmax(np.abs(b))])
        return factor if self.same(a, factor * b) else None


def _number(x: float) -> str:
    fraction = Fraction(x).limit_denominator(64)
    return str(fraction) if abs(fraction - x) < 1e-6 * abs(x) and abs(x) < 1e6 else f"{x:.6g}"
