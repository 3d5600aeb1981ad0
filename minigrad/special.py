"""The special functions, under the names that PyTorch gives them here."""

from .tensors.functions import erf, erfc, erfinv, exp2, expm1, log1p, log_softmax, logit, logsumexp, softmax, xlogy
from .tensors.functions import sigmoid as expit

__all__ = [
    "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "log1p", "log_softmax", "logit", "logsumexp", "softmax", "xlogy",
]  # fmt: skip
