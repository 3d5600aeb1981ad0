"""The special functions, under the names that PyTorch gives them here."""

from .core.functions import erf, erfc, erfinv, exp2, expm1, log1p, log_softmax, logit, logsumexp, softmax, xlogy
from .core.functions import sigmoid as expit

__all__ = [
    "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "log1p", "log_softmax", "logit", "logsumexp", "softmax", "xlogy",
]  # fmt: skip
