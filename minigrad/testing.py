"""Comparing tensors in tests."""

from collections.abc import Callable
from typing import NoReturn

from .engine import trees
from .engine.trees import Tree
from .runtime.dtypes import bfloat16, float16, float32, float64
from .tensors.creation import as_tensor

__all__ = ["assert_close"]
#: The default `rtol` and `atol`. Integers and bools must be equal.
_TOLERANCES = {float16: (1e-3, 1e-5), bfloat16: (1.6e-2, 1e-5), float32: (1.3e-6, 1e-5), float64: (1e-7, 1e-7)}


def assert_close(
    actual: Tree,
    expected: Tree,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless |actual - expected| <= atol + rtol · |expected| everywhere.

    It takes tensors, arrays, numbers and containers of them. The default tolerances depend on the dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")

    def fail(text: str) -> NoReturn:
        raise AssertionError(msg(text) if callable(msg) else msg or text)

    ours, theirs = (dict(trees.leaves_with_paths(tree, "actual")) for tree in (actual, expected))
    if ours.keys() != theirs.keys():
        fail(f"only one side has {min(ours.keys() ^ theirs.keys())}")
    for path in [path for path in ours if ours[path] is not None or theirs[path] is not None]:
        a, b = (as_tensor(x, float64 if isinstance(x, float) else None) for x in (ours[path], theirs[path]))
        for name in ["shape", *["dtype"] * check_dtype, *["device"] * check_device]:
            if getattr(a, name) != getattr(b, name):
                fail(f"{path} has the {name} {getattr(a, name)}, not {getattr(b, name)}")
        loosest = max(_TOLERANCES.get(x.dtype, (0.0, 0.0)) for x in (a, b))
        limits, a, b = loosest if rtol is None or atol is None else (rtol, atol), a.cpu(), b.cpu()
        # float64 cannot tell all integers apart.
        wrong = (~a.isclose(b, *limits, equal_nan) if any(limits + loosest) else a != b).nonzero()
        if len(wrong):
            at = tuple(wrong[0].tolist())
            first = f"the first, at {at}, is {a[at].item()} and not {b[at].item()}"
            fail(f"{len(wrong)} of {a.numel()} elements of {path} differ beyond (rtol, atol) = {limits}; {first}")
