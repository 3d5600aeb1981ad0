"""Functors: formulas that compile to one kernel forward and one backward."""

from .functors.activations import (
    EluFunctor, ExpFunctor, GeluFunctor, GluFunctor, LogSigmoidFunctor, MishFunctor, ReluFunctor, SigmoidFunctor,
    SiluFunctor, SoftplusFunctor, SqrtFunctor, SwishFunctor, TanhFunctor,
)  # fmt: skip
from .functors.arithmetic import AddFunctor, DivFunctor, MulFunctor, PowFunctor, SubFunctor
from .functors.functor import Functor
from .functors.piecewise import (
    AbsFunctor, HardshrinkFunctor, HardswishFunctor, LeakyReluFunctor, PreluFunctor, Relu6Functor, RoundFunctor,
    ScaleFunctor, ThresholdFunctor,
)  # fmt: skip

__all__ = [
    "AbsFunctor", "AddFunctor", "DivFunctor", "EluFunctor", "ExpFunctor", "Functor", "GeluFunctor", "GluFunctor",
    "HardshrinkFunctor", "HardswishFunctor", "LeakyReluFunctor", "LogSigmoidFunctor", "MishFunctor", "MulFunctor",
    "PowFunctor", "PreluFunctor", "Relu6Functor", "ReluFunctor", "RoundFunctor", "ScaleFunctor", "SigmoidFunctor",
    "SiluFunctor", "SoftplusFunctor", "SqrtFunctor", "SubFunctor", "SwishFunctor", "TanhFunctor", "ThresholdFunctor",
]  # fmt: skip
