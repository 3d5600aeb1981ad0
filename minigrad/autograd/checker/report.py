"""The text of a failure."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .probe import Reading
    from .survey import Finding

_MOST_ROWS = 4
_MOST_TABLES = 3
_WEIGHTED = "gradients of the outputs, summed with random weights."


class GradcheckError(RuntimeError):
    """A gradient is wrong. The message says where, and what the likely cause is."""


class KinkWarning(UserWarning):
    """Some elements could not be checked, because the function has no derivative there."""


class CoverageWarning(UserWarning):
    """The check passed, but did not cover a branch that no input took, or a tensor that the function captures."""


class Failure:
    """What a failed check returns if it does not raise: false, and the report when printed."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return self.text


def labelled(label: str, text: str) -> str:
    """A paragraph with its label in the margin. Lines after the first are code, and are not wrapped."""
    first, *code = text.split("\n")
    lines = textwrap.wrap(first, 86, break_long_words=False, break_on_hyphens=False) + code
    return f"{label + ':':<14}" + f"\n{'':<14}".join(lines)


def wrong_gradients(findings: list[Finding]) -> list[str]:
    """A table for each of the first failed variables, and the names of the others."""
    failed = [finding for finding in findings if finding.failed]
    others = {"Also wrong": failed[_MOST_TABLES:], "Right": [finding for finding in findings if not finding.failed]}
    lists = [labelled(label, ", ".join(each.name for each in listed)) for label, listed in others.items() if listed]
    return [*map(_wrong_elements, failed[:_MOST_TABLES]), "\n".join([labelled("Figures", _WEIGHTED), *lists])]


def kinks(findings: list[Finding]) -> list[str]:
    """A table for each variable that lies on a kink."""
    return [_kinked_elements(finding) for finding in findings if finding.having("kink")][:_MOST_TABLES]


def _wrong_elements(finding: Finding) -> str:
    if finding.direction is not None:
        analytic, numeric = finding.direction.analytic, finding.direction.slope.central
        return f"{finding.name}: along a random direction the slope is {numeric:.9g}, but backward gives {analytic:.9g}"
    wrong = finding.having("wrong")
    rows = {
        index: (reading.analytic, reading.slope.central, reading.analytic / reading.slope.central)
        for index, reading in sorted(wrong.items(), key=lambda item: -_error(item[1]))
    }
    on_kinks = f", {len(finding.having('kink'))} on a kink" if finding.having("kink") else ""
    return _table(finding, f"wrong{on_kinks}", ("analytic", "numeric", "ratio"), rows)


def _kinked_elements(finding: Finding) -> str:
    rows = {i: (each.analytic, each.slope.left, each.slope.right) for i, each in finding.having("kink").items()}
    return _table(finding, "on a kink", ("analytic", "left slope", "right slope"), rows)


def _error(reading: Reading) -> float:
    error = abs(reading.analytic - reading.slope.central)
    return math.inf if math.isnan(error) else error


def _table(finding: Finding, state: str, columns: tuple[str, ...], rows: Mapping[int, tuple[float, ...]]) -> str:
    value, probed = finding.value, len(finding.readings)
    among = f"{probed} element{'s' * (probed != 1)}" if probed == value.size else f"{probed} probed elements"
    cells = [["index", "value", *columns]]
    for index, numbers in list(rows.items())[:_MOST_ROWS]:
        position = [int(i) for i in np.unravel_index(index, value.shape)]
        cells.append([str(position), *(f"{x + 0.0:.6g}" for x in (value.flat[index], *numbers))])
    widths = [max(map(len, column)) + 3 for column in zip(*cells)]
    lines = [" " + "".join(map(str.rjust, row, widths)) for row in cells]
    more = [f"    and {len(rows) - _MOST_ROWS} more"] if len(rows) > _MOST_ROWS else []
    return "\n".join([f"{finding.name}, shape {value.shape}: {len(rows)} of {among} {state}", *lines, *more])
