"""From the pattern of a wrong gradient to the mistake that usually makes it."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import numpy as np

from .probe import Probe
from .subject import Subject
from .survey import Finding, is_linear
from .terms import terms
from .trace import size_of

NOT_FINITE = (
    "{} in the gradient. Look for 0/0, 0 * inf or an overflow, also in the branch that a `where` does not take."
)


def likely_cause(probe: Probe, finding: Finding, opened: Subject | None = None) -> str:
    """The first explanation that fits every element. `opened` is the same function with its gradient derived."""
    found = next(_Evidence(probe, finding, opened).causes(), None) if finding.having("wrong") else None
    return found or "unknown. The error has none of the usual patterns."


class _Evidence:
    def __init__(self, probe: Probe, finding: Finding, opened: Subject | None) -> None:
        self.probe, self.name, self.value, self.opened = probe, finding.name, finding.value, opened
        readings = finding.having("right") | finding.having("wrong")
        self.gradient = probe.analytic[self.name]
        # The rest is only about the elements that were probed.
        self.indices = list(readings)
        self.analytic = self.gradient.flat[self.indices]
        self.numeric = np.array([reading.slope.central for reading in readings.values()])
        self.reach = np.array([reading.slope.reach for reading in readings.values()])
        self.wrong = np.array([reading.verdict == "wrong" for reading in readings.values()])
        self.tolerance = 4 * np.array([reading.tolerance for reading in readings.values()])

    def same(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether two whole gradients agree in each element."""
        return bool((np.abs(a - b) <= 10 * self.probe.rtol * np.abs(b) + self.tolerance.min()).all())

    def would_be_right(self, gradient: np.ndarray) -> bool:
        """Whether it agrees in each element. With so loose a tolerance that backward does too, that says nothing."""
        return self._agrees(gradient) and not self._agrees(self.gradient)

    def _agrees(self, gradient: np.ndarray) -> bool:
        is_alike = gradient.size == self.gradient.size
        return is_alike and bool((np.abs(gradient.flat[self.indices] - self.numeric) <= self.tolerance).all())

    def excess(self, term: np.ndarray, among: np.ndarray | slice = slice(None)) -> float | None:
        """The number c for which backward gives the true gradient plus c · term, if there is one."""
        error, term, tolerance = (self.analytic - self.numeric)[among], term[among], self.tolerance[among] + 1e-300
        best = np.argmax(np.abs(term) / tolerance)
        factor, doubt = error[best] / term[best], tolerance[best] / abs(term[best])
        fits = np.abs(error - factor * term) <= (1 + abs(factor)) * (tolerance + doubt * np.abs(term))
        return float(factor) if fits.all() and doubt < min(abs(factor), 1) / 20 else None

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
        # A term that fades out looks like a branch, and what flows through a `where` is one.
        term = list(itertools.islice(self.one_term(), 1))
        yield from (text for text in term if "forward's where" not in text)
        yield from self.partly_right()
        yield from term
        if size_of((self.analytic - self.numeric)[self.wrong]) < size_of(self.numeric[self.wrong]) / 100:
            yield "an approximation. The gradient is within 1%: look for a rounded constant, or a dropped epsilon."
        if len(self.wrong) == 1:
            yield "unknown. One element shows no pattern."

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
        if self.would_be_right(-self.gradient):
            yield "a wrong sign. The gradient is the negative of the true one."
        if (excess := self.excess(self.numeric)) is not None:
            if self.reach.max() > 1 and self.would_be_right(self.gradient * self.reach.max()):
                yield (
                    f"a missing broadcast sum. The gradient is 1/{self.reach.max()} of the true one: "
                    "a mean where a sum belongs."
                )
            # One element says little, unless the factor is as simple as a forgotten 2.
            if self.wrong.sum() > 1 or _is_simple(1 + excess):
                yield f"a constant factor. The gradient is {_number(1 + excess)} times the true one."
        if (constant := self.added_constant(slice(None))) is not None:
            yield (
                f"a missing term, or a constant added to the slope. Adding {_number(-constant)} times the upstream "
                "gradient would make it right."
            )

    def added_constant(self, among: np.ndarray | slice) -> float | None:
        is_possible = self.probe.upstream.size == self.gradient.size and self.wrong.sum() > 1
        return self.excess(self.probe.upstream[self.indices], among) if is_possible else None

    def misplaced(self) -> Iterator[str]:
        gradient, probe = self.gradient, self.probe
        if gradient.ndim > 1:
            unscrambled = gradient.reshape(*gradient.shape[:-2], *gradient.shape[:-3:-1]).swapaxes(-1, -2)
            if self.would_be_right(gradient.swapaxes(-1, -2)) or self.would_be_right(unscrambled):
                yield "a transpose. The gradient has the right numbers, with the last two dims exchanged."
        for other, theirs in probe.analytic.items():
            if other != self.name and self.would_be_right(theirs):
                yield f"gradients in the wrong order. The one returned for {other} belongs to {self.name}."
        values = probe.subject.values
        for first, second in itertools.islice(itertools.combinations(values, 2), 28):
            if values[first].shape == values[second].shape:
                with suppress(Exception):  # the function may refuse such values
                    outputs = probe.subject.run({first: values[second], second: values[first]})
                    swapped = probe.subject.pull_back(outputs, probe.split(probe.upstream), False)
                    if self.would_be_right(swapped[self.name]):
                        yield f"swapped inputs. The formula would be right with {first} and {second} exchanged."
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
        if self.wrong.all():
            return
        is_gather = self.reach.sum() <= self.probe.centre.size
        if is_gather and self.reach[self.wrong].min() > 1 >= self.reach[~self.wrong].max():
            yield "overwriting instead of adding. Only elements that are used more than once are wrong."
        for what, values in self.conditions():
            bad, good = values.flat[self.indices][self.wrong], values.flat[self.indices][~self.wrong]
            if min(len(set(bad)), len(good)) > 1 and not ((bad.min() <= good) & (good <= bad.max())).any():
                span = f"from {bad.min():.4g} to {bad.max():.4g}"
                text = f"one branch of the formula. Only elements {what}{span} are wrong."
                if (excess := self.excess(self.numeric, self.wrong)) is not None:
                    text += f" There the gradient is {_number(1 + excess)} times the true one."
                elif (constant := self.added_constant(self.wrong)) is not None:
                    text += f" There the slope is too {'large' if constant > 0 else 'small'} by {abs(constant):.6g}."
                yield text
        if not self.analytic[self.wrong].any():
            yield "no gradient for some elements. An embedding's padding_idx does that on purpose; else check the mask."

    def conditions(self) -> Iterator[tuple[str, np.ndarray]]:
        """What a branch may depend on. The more are tried, the more elements it takes to rule out chance."""
        yield "", self.value
        if math.comb(len(self.wrong), self.wrong.sum()) > 50 * len(self.wrong):
            yield "of size ", np.abs(self.value)
            if self.probe.centre.size == self.value.size:
                yield "whose output is ", self.probe.centre
            for other, value in self.probe.subject.values.items():
                if other != self.name and value.shape in (self.value.shape, self.value.shape[-1:], ()):
                    yield f"at which {other} is ", np.broadcast_to(value, self.value.shape)
                    yield f"whose difference from {other} is ", self.value - value
                    yield f"whose distance from {other} is ", np.abs(self.value - value)

    def one_term(self) -> Iterator[str]:
        """Backward is right but for what flows through one op of `forward`."""
        if self.opened is None:
            return
        name = [*self.opened.variables][[*self.probe.subject.variables].index(self.name)]
        with suppress(Exception):  # `forward` need not be made of ops that the tape can record
            found = terms(Probe(self.opened, self.probe.settings), name, self.probe.upstream)
            for where, term in found if self.would_be_right(next(found)[1]) else ():
                part = f"the gradient that flows through forward's {where}"
                if self.would_be_right(self.gradient + term):
                    yield f"a missing term. Backward leaves out {part}."
                if self.would_be_right(self.gradient + 2 * term):
                    yield f"a wrong sign in one term: {part}."
                if self.wrong.sum() > 2 and (excess := self.excess(term.flat[self.indices])) is not None:
                    yield f"a constant factor in one term: {part} is {_number(1 + excess)} times the true one."


def _is_simple(x: float) -> bool:
    return 0 < abs(x) < 64 and abs(Fraction(x).limit_denominator(8) - x) < 1e-5 * abs(x)


def _number(x: float) -> str:
    fraction = Fraction(x).limit_denominator(64)
    return str(fraction) if abs(fraction - x) <= 1e-6 * abs(x) < 1 else f"{x:.6g}"
