"""Random tensors. They are drawn on the host, so that one seed gives the same numbers on every device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..engine.op import Inputs, Op, per_example
from ..engine.random import Generator, default_generator, sampler
from ..runtime.arrays import Backend, Layout, Shape, dense
from ..runtime.dtypes import DType
from ..runtime.host import HOST


class Draw(Op):
    """What `fill(sampler, out, *parameters)` draws. The first argument is the sampler's seed."""

    fill: Callable[..., None]
    layout: Layout

    @property
    def name(self) -> str:
        return self.fill.__name__

    def infer(self, *inputs: Layout) -> Layout:
        return self.layout

    def can_raise(self, inputs: Inputs) -> bool:
        return self.fill is choices

    def run(self, backend: Backend, out: np.ndarray, seed: int, *parameters: object) -> None:
        self.fill(sampler(seed), out, *parameters)


def draw(
    fill: Callable[..., None], shape: Shape, dtype: DType, generator: Generator | None, *parameters: object
) -> Any:
    """A tensor on the CPU, from the next draw of `generator` or of the default one."""
    return Draw(fill, dense(shape, dtype, HOST))(
        per_example((generator or default_generator)._next_word()), *parameters
    )


def normal(source: "np.random.Generator", out: np.ndarray, mean: float, std: float) -> None:
    """The normal distribution."""
    source.standard_normal(dtype=out.dtype, out=out)
    out *= std
    out += mean


def uniform(source: "np.random.Generator", out: np.ndarray, low: float, high: float, least: float, most: float) -> None:
    """The uniform distribution from `low` to `high`. No rounding takes a number outside `least` to `most`."""
    source.random(dtype=out.dtype, out=out)
    if high - low <= float(np.finfo(out.dtype).max):
        out *= high - low
        out += low
    else:
        out[...] = low * (1 - out) + high * out
    np.clip(out, least, most, out=out)


def exponential(source: "np.random.Generator", out: np.ndarray, rate: float, least: float) -> None:
    """The exponential distribution, from `least` on."""
    out[...] = np.maximum(source.standard_exponential(out.shape) / rate, least)


def stored_range(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest number of a dtype from `low` up to but without `high`; any, if there is none."""
    with np.errstate(over="ignore"):
        least, most, down, up = np.array([low, high, -np.inf, np.inf]).astype(dtype)
        least = float(least if float(least) >= low else np.nextafter(least, up))
        most = float(most if float(most) < high else np.nextafter(most, down))
    return (least, most) if least <= most else (-np.inf, np.inf)


def integers(source: "np.random.Generator", out: np.ndarray, low: int, high: int) -> None:
    """Integers from `low` up to but without `high`."""
    out[...] = source.integers(low, high, out.shape)


def permutation(source: "np.random.Generator", out: np.ndarray) -> None:
    """The positions in a random order."""
    out[...] = source.permutation(len(out))


def choices(source: "np.random.Generator", out: np.ndarray, weights: np.ndarray, replacement: bool) -> None:
    """For each row, positions in proportion to its weights."""
    drawn, weights = np.atleast_2d(out), np.atleast_2d(weights)
    top = weights.max(-1, initial=0, keepdims=True)
    if not (weights.min(initial=0) >= 0 and np.isfinite(top).all()):
        fault = weights[~((weights >= 0) & np.isfinite(weights))][0]
        raise ValueError(f"multinomial: the weights must be finite and not negative, but hold {fault}")
    needed = 1 if replacement else drawn.shape[1]
    if not top.all() or (needed > 1 and ((weights > 0).sum(-1) < needed).any()):
        raise ValueError(f"multinomial: a row has too few positive weights to draw {drawn.shape[1]} from")
    weights = weights / top  # or their sum might overflow
    if drawn.shape[1] == 1:  # what `choice` does, for all rows at once
        totals = weights.cumsum(-1)
        drawn[:, 0] = (totals > source.random(drawn.shape) * totals[:, -1:]).argmax(-1)
        return
    for positions, row in zip(drawn, weights):
        positions[...] = source.choice(len(row), len(positions), replacement, row / row.sum())
