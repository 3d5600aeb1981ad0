"""The op table's rows for convolution, pooling and the norms over channels."""

import numpy as np

from minigrad.nn import functional as F


def windows(x, size, stride=1, margin=0, value=0):
    x = np.pad(x, [(0, 0), (0, 0), (margin, margin), (margin, margin)], constant_values=value)
    return np.lib.stride_tricks.sliding_window_view(x, size, (2, 3))[:, :, ::stride, ::stride]


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


ROWS = [
    (
        "conv2d",
        lambda x, w, b: F.conv2d(x, w, b, 2, 1),
        lambda x, w, b: np.einsum("nchwij,ocij->nohw", windows(x, (3, 2), 2, 1), w) + b[:, None, None],
        *((2, 2, 3, 3), (2, 2, 3, 2), (2,)),
    ),
    (
        "conv1d in groups",
        lambda x, w: F.conv1d(x, w, None, 1, 0, 2, 2),
        lambda x, w: x[..., :-2] * w[..., 0] + x[..., 2:] * w[..., 1],
        *((2, 2, 4), (2, 1, 2)),
    ),
    (
        "conv_transpose1d",
        lambda x, w: F.conv_transpose1d(x, w, None, 2, 1),
        lambda x, w: sum(np.convolve(np.kron(x[c], [1, 0])[:-1], w[c, 0]) for c in (0, 1))[None, 1:-1],
        *((2, 3), (2, 1, 3)),
    ),
    ("max_pool2d", lambda x: F.max_pool2d(x, 2), lambda x: windows(x, (2, 2), 2).max((4, 5)), (1, 2, 4, 5)),
    (
        "avg_pool2d",
        lambda x: F.avg_pool2d(x * 0.5, 2, 1, 1),
        lambda x: windows(x * 0.5, (2, 2), 1, 1).mean((4, 5)),
        (1, 2, 2, 3),
    ),
    (
        "batch_norm",
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        lambda x, w, b: standardised(x, (0, 2)) * w[:, None] + b[:, None],
        *((3, 2, 2), (2,), (2,)),
    ),
    ("batch_norm of rows", lambda x: F.batch_norm(x, None, None, training=True), lambda x: standardised(x, 0), (4, 3)),
    (
        "group_norm",
        lambda x, w: F.group_norm(x, 1, w),
        lambda x, w: standardised(x, (1, 2)) * w[:, None],
        (2, 2, 3),
        (2,),
    ),
]
