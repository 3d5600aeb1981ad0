"""Layers, activations and losses as functions."""

from .activations import (
    elu, gelu, glu, hardshrink, hardswish, leaky_relu, log_softmax, logsigmoid, mish, prelu, relu, relu6, sigmoid,
    silu, softmax, softplus, swish, tanh, threshold,
)  # fmt: skip
from .attention import scaled_dot_product_attention
from .layers import dropout, embedding, layer_norm, linear, normalize, one_hot, rms_norm
from .losses import (
    binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, huber_loss, kl_div, l1_loss, mse_loss,
    nll_loss, smooth_l1_loss,
)  # fmt: skip

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "dropout", "elu",
    "embedding", "gelu", "glu", "hardshrink", "hardswish", "huber_loss", "kl_div", "l1_loss",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "mish", "mse_loss", "nll_loss",
    "normalize", "one_hot", "prelu", "relu", "relu6", "rms_norm", "scaled_dot_product_attention",
    "sigmoid", "silu", "smooth_l1_loss", "softmax", "softplus", "swish", "tanh", "threshold",
]  # fmt: skip
