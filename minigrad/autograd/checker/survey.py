"""Which directions to probe: every element of a small problem, a random direction for each variable of a large one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .probe import Probe, Reading, Verdict
from .trace import size_of

_SMALL_PROBLEM = 1000  # elements in all variables together
_SMALL_VARIABLE = 128  # a failed variable up to this size is probed in full
_SAMPLES = 24


class Finding(NamedTuple):
    """The readings of one variable's elements by flat index: all of them, or a sample."""

    name: str
    value: np.ndarray
    readings: dict[int, Reading]
    #: A random direction that failed, if no single element does.
    direction: Reading | None = None

    def having(self, verdict: Verdict) -> dict[int, Reading]:
        """The readings with one verdict."""
        return {index: reading for index, reading in self.readings.items() if reading.verdict == verdict}

    @property
    def failed(self) -> bool:
        """Whether the gradient is wrong."""
        return bool(self.having("wrong") or self.direction)


def survey(probe: Probe) -> list[Finding]:
    """A finding for each variable, from the first upstream gradient that shows a mistake."""
    for _ in _upstreams(probe):
        findings = [_examine(probe, name) for name in probe.subject.variables]
        if any(finding.failed for finding in findings):
            break
    return findings


def is_linear(probe: Probe) -> bool:
    """Whether the gradients scale with the upstream one, as all true gradients do."""
    scaled = probe.backward(-4 * probe.upstream)
    return all(size_of(scaled[name] / 4 + grad) <= probe.rtol * size_of(grad) for name, grad in probe.analytic.items())


def _upstreams(probe: Probe) -> Iterator[None]:
    upstream = probe.random(probe.centre.shape)
    if np.abs(probe.centre[probe.finite]).max(initial=0) > 1000:  # large outputs would drown the others' mistakes
        probe.weigh(upstream / np.maximum(np.abs(probe.centre), 1))
        yield
    probe.weigh(upstream)
    yield
    if not is_linear(probe):  # so it was right only by the luck of the signs or sizes
        probe.weigh(-4 * upstream)
        yield


def _examine(probe: Probe, name: str) -> Finding:
    value, fast = probe.subject.values[name], probe.settings.fast_mode
    if fast is None:
        fast = sum(x.size for x in probe.subject.values.values()) > _SMALL_PROBLEM
    indices, failure = np.flatnonzero(np.isfinite(value)), None
    if fast and indices.size:
        scales = np.where(np.isfinite(value), np.maximum(np.abs(value), 1), 0)
        direction = np.asarray(probe.random(value.shape) * scales)
        reading = probe.read(name, direction)
        if reading.verdict == "right":
            return Finding(name, value, {})
        failure = reading if reading.verdict == "wrong" else None
        if indices.size > _SMALL_VARIABLE:
            worst = _bisect(probe, name, direction, indices, reading)
            indices = np.union1d(probe.rng.choice(indices, _SAMPLES - 1, replace=False), [worst])
    readings = {int(index): probe.read(name, _only(np.broadcast_to(1.0, value.shape), index)) for index in indices}
    located = any(reading.verdict != "right" for reading in readings.values())
    return Finding(name, value, readings, None if located else failure)


def _only(direction: np.ndarray, indices: np.ndarray | np.integer) -> np.ndarray:
    part = np.zeros(direction.shape)
    part.flat[indices] = direction.flat[indices]
    return part


def _bisect(probe: Probe, name: str, direction: np.ndarray, indices: np.ndarray, whole: Reading) -> int:
    """An element that contributes to a direction's error, found by following the worse half."""
    analytic = probe.analytic[name]
    if not np.isfinite(analytic.flat[indices]).all():
        return indices[np.argmin(np.isfinite(analytic.flat[indices]))]
    error = whole.analytic - whole.slope.central
    while len(indices) > 1:
        first, second = np.array_split(indices, 2)
        part = _only(direction, first)
        share = (analytic.flat[first] * part.flat[first]).sum() - probe.slope(name, part, whole.slope.step).central
        indices, error = (second, error - share) if abs(share) < abs(error - share) else (first, share)
    return indices[0]
