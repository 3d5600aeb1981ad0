"""`save` and `load`: tensors and nested state in one safetensors file. docs/checkpoints.md gives the format.

`load` hands PyTorch's files to `_torch_files`.
"""

import io
import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
import xxhash

from . import _torch_files
from ._files import File, writing
from ._types import Settings, UserFunction
from .runtime import dtypes, naming, threads
from .runtime.devices import Device, backend_for
from .runtime.host import HOST
from .tensors.tensor import Tensor

__all__ = ["load", "save"]

_VERSION = "2"
_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "minigrad.version", "minigrad.tree", "minigrad.checksum"
_HEADER_LIMIT = 100_000_000  # bytes; safetensors reads no longer header
_PIECE = 1 << 18  # bytes that are read or written at once, and are still in the cache when they are hashed
_DTYPES = {
    "F64": dtypes.float64, "F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16, "BOOL": dtypes.bool_,
    "I64": dtypes.int64, "I32": dtypes.int32, "I16": dtypes.int16, "I8": dtypes.int8, "U8": dtypes.uint8,
    "U16": dtypes.uint16, "U32": np.dtype(np.uint32), "U64": np.dtype(np.uint64),  # the last two only in NumPy arrays
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def save(obj: object, f: File) -> None:
    """Save a checkpoint as a safetensors file.

    For a path, it writes a temporary file beside the target, syncs it and renames it. So whatever goes wrong, the file
    holds either the old contents or the new. If another thread modifies the tensors meanwhile, the file still loads,
    and a warning says that it mixes old and new values.

    Args:
        obj: Tensors, numbers, strings and None, nested in dicts, lists and tuples.
        f: A path, or a binary file object.

    Raises:
        OSError: The file cannot be written, for example because the disk is full.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> mg.save({"model": model.state_dict(), "epoch": 3}, "run.safetensors")
        >>> mg.load("run.safetensors")["epoch"]
        3
    """
    arrays: dict[str, Tensor | np.ndarray] = {}
    try:
        tree = json.dumps(_encode(obj, (), arrays), separators=(",", ":"))
    except RecursionError:
        raise ValueError("cannot save a container that contains itself, or is nested this deeply") from None
    # transformers looks for "format" to learn whose weight layouts these are.
    metadata, entries, end = {"format": "pt", _VERSION_KEY: _VERSION, _TREE_KEY: tree}, {}, 0
    places: dict[str, int] = {}
    for name, x in sorted(arrays.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):  # so all are aligned
        places[name], end = end, end + math.prod(x.shape) * x.dtype.itemsize
        entries[name] = {"dtype": _CODES[x.dtype], "shape": x.shape, "data_offsets": (places[name], end)}

    def header(checksum: str) -> bytes:
        whole = {"__metadata__": {_CHECKSUM_KEY: checksum, **metadata}, **entries}
        text = json.dumps(whole, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text := text + b" " * (-len(text) % 8)) > _HEADER_LIMIT:
            raise ValueError(f"cannot save {f}: its header would be over 100 MB; keep long lists of numbers in tensors")
        return len(text).to_bytes(8, "little") + text

    # The safetensors library cannot write this file: the checksum must be of the very bytes that are written.
    start, written, after = len(header("0" * 16)), _digest(metadata, entries), _digest(metadata, entries)
    with writing(f) as file:
        for name in sorted(arrays):
            file.seek(start + places[name])
            pieces = _pieces(_on_host(arrays[name]))
            with threads.pool.lock:  # so that no kernel is halfway through the tensor
                for piece in pieces:
                    written.update(piece)
                    file.write(piece)
        file.seek(0)
        file.write(header(written.hexdigest()))
        for name in sorted(arrays):
            for piece in _pieces(_on_host(arrays[name])):
                after.update(piece)
        if after.digest() != written.digest():
            warnings.warn(
                f"save: tensors changed while {f} was written, so it mixes values from different moments; to save in "
                "the background, first take copy.deepcopy(state) in the thread that trains",
                stacklevel=2,
            )


def load(f: File, map_location: Device | UserFunction = None, *, weights_only: bool = True, mmap: bool = False) -> Any:
    """Load a file from `save` or `torch.save`, or any other safetensors file. It never runs code from the file.

    The format is found from the contents, whatever the extension. PyTorch's files must be in its zip format, so not
    written with `_use_new_zipfile_serialization=False`. PyTorch's random state loads as a tensor of bytes.

    Args:
        f: A path, or a binary file object.
        map_location: The device for all tensors. By default it is the CPU, even for a file saved from a GPU. A function
            such as `lambda storage, location: storage` is called once, to find the device.
        weights_only: Accepted for PyTorch's sake. Loading always behaves as with True.
        mmap: Accepted for PyTorch's sake, and ignored.

    Returns:
        The object that was saved. Another program's safetensors file gives a dict of its tensors.

    Raises:
        ValueError: The file is damaged, has an unknown format or an unsupported dtype, or is a Git LFS pointer.

    Example:
        >>> mg.save(nn.Linear(2, 1).state_dict(), "weights.safetensors")
        >>> state = mg.load("weights.safetensors")
        >>> state["weight"].shape
        (1, 2)
    """
    if callable(map_location):  # usually `lambda storage, location: storage`
        map_location = getattr(map_location(Tensor([]), "cpu"), "device", None)
    return load_cast(f, {}, map_location)


def load_cast(f: File, casts: Mapping[str, dtypes.DType], map_location: Device = None) -> Any:
    """`load`, where the floating-point tensors that `casts` names take those dtypes, each in memory of its own."""
    device = backend_for(map_location).device
    with open(f, "rb") if isinstance(f, str | os.PathLike) else io.BytesIO(f.read()) as file:
        start, size, _ = file.read(512), file.seek(0, io.SEEK_END), file.seek(0)
        try:
            if start.startswith(b"PK\x03\x04") and start[8:9] != b"{":  # a header's length may begin like that too
                return _cast(_torch_files.read(file, size, device), casts)
            if isinstance(file, io.BytesIO):  # either call checks the header against the file's size
                safetensors.deserialize(file.getvalue())
            else:
                safetensors.safe_open(file.name, "np")
            return _read(file, casts, device)
        except safetensors.SafetensorError as error:
            raise ValueError(f"cannot load {f}: {_diagnose(start, size, error)}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {f}: {error}") from None


def _cast(state: object, casts: Mapping[str, dtypes.DType]) -> object:
    for name in casts:  # one at a time, so that each storage is freed before the next is copied
        if isinstance(state, dict) and isinstance(x := state.get(name), Tensor) and x.is_floating_point():
            state[name] = x.detach().to(casts[name], copy=True).contiguous()
    return state


def _encode(value: object, path: tuple[object, ...], arrays: dict[str, Tensor | np.ndarray]) -> Any:
    """`value` as JSON data. Its tensors go into `arrays`, named after their path."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str | int | float | np.number | None):
                raise TypeError(f"cannot save {_place(path)}: its key {key!r} is neither a string nor a number")
        return {"dict": [[_encode(k, path, arrays), _encode(v, (*path, k), arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*path, index), arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype in _CODES):
        name = ".".join(map(str, path)) or "tensor"
        while name in arrays or name == "__metadata__":
            name += "_"
        # A new tensor or array keeps its shape and dtype, whatever is assigned to the original's `data` or `shape`.
        arrays[name] = value.detach() if isinstance(value, Tensor) else np.asarray(value).view()
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    advice = "save its state_dict()" if hasattr(value, "state_dict") else "use tensors, numbers, strings and containers"
    raise TypeError(f"cannot save {_place(path)}, {kind}; {advice}")


def _place(path: tuple[object, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)


def _digest(metadata: dict[str, str], entries: Mapping[str, Settings]) -> xxhash.xxh3_64:
    """The start of the checksum. The bytes of the arrays follow, in the order of their names."""
    layouts = {name: [_DTYPES[entry["dtype"]].name, entry["shape"]] for name, entry in entries.items()}
    return xxhash.xxh3_64(json.dumps([metadata, layouts], sort_keys=True, separators=(",", ":")).encode())


def _on_host(x: Tensor | np.ndarray) -> np.ndarray:
    return x._on_host() if isinstance(x, Tensor) else x


def _pieces(array: np.ndarray) -> Iterator[bytes]:
    """Copies of the elements in row-major order, a few at a time."""
    if array.nbytes <= _PIECE:
        yield np.ascontiguousarray(array).tobytes()
    else:
        rows = _PIECE * len(array) // array.nbytes
        for start in range(0, len(array), rows or 1):
            yield from _pieces(array[start : start + rows] if rows else array[start])


def _read(file: io.BufferedIOBase, casts: Mapping[str, dtypes.DType], device: naming.device) -> Any:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata, start = header.pop("__metadata__", None) or {}, file.tell()
    version, checksum = metadata.get(_VERSION_KEY), metadata.pop(_CHECKSUM_KEY, None)
    if version not in (None, "1", _VERSION):
        raise ValueError(f"it has format version {version}, and this minigrad reads 1 and 2; it is newer, or damaged")
    arrays = {}
    for name, entry in sorted(header.items()):
        if entry["dtype"] not in _DTYPES or (version is None and _DTYPES[entry["dtype"]] not in dtypes.SUPPORTED):
            raise ValueError(f"the tensor {name!r} has dtype {entry['dtype']}, which minigrad does not support")
        # safetensors would copy into fresh pages, which takes several times as long as filling those of our pool.
        dtype = _DTYPES[entry["dtype"]]
        dtype = casts.get(name, dtype) if dtype in dtypes.FLOATS else dtype
        arrays[name] = HOST.allocator(tuple(entry["shape"]), dtype)()
    found = _digest(metadata, header)
    for name, array in arrays.items():
        file.seek(start + header[name]["data_offsets"][0])
        dtype, whole = _DTYPES[header[name]["dtype"]], array.reshape(-1)
        for offset in range(0, len(whole), count := _PIECE // dtype.itemsize):
            part = whole[offset : offset + count]
            stored = part if part.dtype == dtype else np.empty(len(part), dtype)
            if file.readinto(piece := stored.view(np.uint8).data) != len(piece):
                raise ValueError("it was truncated while it was being read")
            found.update(piece)
            if stored is not part:
                HOST.store(part, stored)
    # Either sign is enough, as the damage may be in the other.
    if (checksum is not None or version == _VERSION) and checksum != found.hexdigest():
        raise ValueError("it is damaged, or another program has changed it: its checksum does not match")
    if version is None:
        return {name: _owning(array).to(device) for name, array in arrays.items()}
    try:
        return _decode(json.loads(metadata[_TREE_KEY]), arrays, device)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"its description of the contents is damaged ({type(error).__name__}: {error})") from None


def _owning(array: np.ndarray) -> Tensor:
    """The only tensor in an array, which therefore needs no checks for overlap with others."""
    x = Tensor._wrap(array)
    x._memory.foreign = False
    return x


def _decode(node: object, arrays: dict[str, np.ndarray], device: naming.device) -> Any:
    match node:
        case list():
            return [_decode(item, arrays, device) for item in node]
        case dict() if len(node) != 1:
            raise ValueError(f"unknown entry {list(node)}")
        case {"tuple": list(items)}:
            return tuple([_decode(item, arrays, device) for item in items])
        case {"dict": list(pairs)} if all(isinstance(pair, list) for pair in pairs):
            # No more calls for each level than `_encode` takes, so that whatever was saved is not too deep to load.
            mapping = {_decode(key, arrays, device): _decode(value, arrays, device) for key, value in pairs}
            if not all(isinstance(key, str | int | float | None) for key in mapping):
                raise ValueError("a key is neither a string nor a number")
            return mapping
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"tensor": str(name)} if arrays[name].dtype in dtypes.SUPPORTED:
            return Tensor._wrap(arrays[name]).to(device)
        case {"array": str(name)}:
            return arrays[name]
        case dict():
            raise ValueError(f"unknown entry {list(node)}")
    return node


def _diagnose(start: bytes, size: int, error: Exception) -> str:
    """Why safetensors refused a file of `size` bytes that begins with `start`."""
    header = int.from_bytes(start[:8], "little")
    if size <= 8:
        return f"it is empty or truncated ({size} bytes), or is a file object that needs seek(0)"
    if start[8:9] == b"{":
        if header > size - 8:
            return f"it is truncated or damaged: its header claims {header} bytes, and the whole file has {size}"
        return f"it is truncated or damaged ({error})"
    if start.startswith(b"\x80") or start[257:262] == b"ustar":
        advice = "convert it with a newer PyTorch: torch.save(torch.load(path, map_location='cpu'), new_path)"
        return f"it is a pickle or tar file, as torch.save wrote before PyTorch 1.6, and only zip files load; {advice}"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    return "it is not a safetensors file, nor one from torch.save"
