"""The global switches that scripts set. Each is honoured, or asks for what minigrad always does, or raises."""

from math import inf

from .._types import Settings
from ..ops.autocast import autocast_state
from ..runtime import cublas, cuda, naming
from ..runtime.devices import Device
from ..runtime.dtypes import DType, as_dtype, bfloat16, float32

__all__ = [
    "get_autocast_dtype", "get_default_dtype", "get_float32_matmul_precision", "is_autocast_enabled",
    "set_default_device", "set_default_dtype", "set_float32_matmul_precision", "set_printoptions",
    "use_deterministic_algorithms",
]  # fmt: skip

_PROFILES: dict[str, Settings] = {"default": {}, "short": {"precision": 2, "edgeitems": 2}, "full": {"threshold": inf}}
#: The keywords of `np.array2string` with which tensors print.
print_options: Settings = {"precision": 4}


def get_default_dtype() -> DType:
    """The dtype that Python floats become, which is always float32."""
    return float32


def set_default_dtype(d: DType) -> None:
    """Accept float32, which is always the default dtype. Any other raises an error."""
    if as_dtype(d) != float32:
        raise NotImplementedError(f"the default dtype is always float32; pass dtype={d}, or call model.to({d})")


def set_default_device(device: Device) -> None:
    """Accept the CPU, which is always the default device. Any other raises an error."""
    if device is not None and naming.device(device).type != "cpu":
        raise NotImplementedError(f"the default device is always the CPU; pass device='{device}', or call .to")


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", let float32 products on GPUs use tensor cores. "highest" is the default."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"the precision must be 'highest', 'high' or 'medium', not {precision!r}")
    cublas.allow_tf32 = precision != "highest"


def get_float32_matmul_precision() -> str:
    """Which precision float32 products on GPUs have: "high" or "highest"."""
    return "high" if cublas.allow_tf32 else "highest"


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ask for repeatable results, which the CPU always gives.

    A GPU adds at repeated indices in no fixed order. So if there is one, this raises an error unless `warn_only`.
    """
    if mode and not warn_only and cuda.device_count():
        raise NotImplementedError("on a GPU the gradients of embeddings and indexing vary in their last bits")


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether `autocast` is on for a type of device."""
    return autocast_state.dtypes.get(device_type) is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype that `autocast` uses, or would by default."""
    dtype = autocast_state.dtypes.get(device_type)
    return bfloat16 if dtype is None else dtype


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Set how tensors print. A `profile` ("default", "short" or "full") resets all the options first."""
    if profile not in (None, *_PROFILES):
        raise ValueError(f"set_printoptions: profile must be one of {', '.join(_PROFILES)}, not {profile!r}")
    if profile is not None:
        print_options.clear()
        print_options.update({"precision": 4} | _PROFILES[profile])
    given = {"precision": precision, "threshold": threshold, "edgeitems": edgeitems, "max_line_width": linewidth}
    print_options.update({name: value for name, value in given.items() if value is not None})
    if sci_mode is not None:
        print_options["formatter"] = {"float_kind": lambda x: f"{x:.{print_options['precision']}{'fe'[sci_mode]}}"}
