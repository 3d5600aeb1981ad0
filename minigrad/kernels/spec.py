"""What a target is asked to run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..runtime.arrays import Layout, Shape
from ..runtime.dtypes import DType
from ..runtime.jobs import Jobs
from .program import Program


class Output(NamedTuple):
    """A result. It has a value for each element (`wide`) or each row, and is summed down to `shape`."""

    shape: Shape
    dtype: DType
    wide: bool


@dataclass(slots=True)
class Spec:
    """A program, the `shape` of its domain, the `dtype` that it computes in, and its outputs."""

    program: Program
    shape: Shape
    dtype: DType
    outputs: tuple[Output, ...]

    def natural_shape(self, output: Output) -> Shape:
        """The shape of an output before any summing."""
        return self.shape if output.wide or not self.shape else (*self.shape[:-1], 1)

    def is_summed(self, output: Output) -> bool:
        """Whether several computed values go into each element of an output."""
        return math.prod(output.shape) != math.prod(self.natural_shape(output))

    def is_column_sum(self, output: Output) -> bool:
        """Whether an output is summed over all rows, as the gradient of a bias is."""
        return output.wide and self.is_summed(output) and math.prod(output.shape[:-1]) == 1


@dataclass(eq=False, kw_only=True)
class KernelJobs(Jobs):
    """The jobs of one kernel, with what they were prepared from. By that `compile` can fuse it with others."""

    spec: Spec
    args: Sequence[Layout]
    outs: Sequence[Layout]
