"""Reading the zip files that `torch.save` writes, without PyTorch and without running code from them.

The pickle in such a file is first read into records of the calls that it asks for. Those are measured, and only then
turned into tensors and containers. docs/checkpoints.md states the limits.
"""

import argparse
import io
import math
import pickle
import pickletools
import sys
import zipfile
from collections import Counter, OrderedDict
from typing import IO, Any

import numpy as np

from .engine.operand import wrap
from .nn.parameter import Parameter
from .runtime import arrays, dtypes, host, naming
from .tensors.storage import Size
from .tensors.tensor import Tensor

MOST_OPCODES, MOST_LEVELS, MOST_BYTES, MOST_INFLATION, MOST_EXPANDED = 5_000_000, 100, 1 << 30, 100, 1 << 32
_PIECE = 1 << 18  # bytes that are read at once

_STORAGES = {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bfloat16", "Bool": "?", "Long": "i8"}
_STORAGES |= {"Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "storage.Untyped": "u1"}
_DTYPES = {f"torch.{name}Storage": np.dtype(code) for name, code in _STORAGES.items()}
_DTYPES |= {f"torch.{dtype}": dtype for dtype in dtypes.SUPPORTED}
_NAMES = {
    *_DTYPES, "torch.Size", "torch.device", "torch.Tensor", "torch._tensor._rebuild_from_type_v2", "_codecs.encode",
    *(f"torch._utils._rebuild_{kind}" for kind in ("tensor_v2", "tensor_v3", "parameter", "parameter_with_state")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.ndarray", "numpy.dtype", "collections.OrderedDict", "collections.Counter", "argparse.Namespace",
    "__builtin__.set", "__builtin__.bytes",
}  # fmt: skip


class _Refused(ValueError):
    """Why a file that may well be whole is not loaded."""


class _Record:
    """A name in a pickle, or a call of it. `parts` has the arguments, the state, and then keys and values in turn."""

    def __init__(self, name: str, args: tuple[object, ...] | None = None) -> None:
        self.name = name
        self.parts: list[object] = [args, None]

    def __call__(self, *args: object) -> "_Record":
        if len(args) > 8:  # a file could have one long tuple copied again and again
            raise TypeError(f"{self.name} is given {len(args)} arguments")
        return _Record(self.name, args)

    def __setstate__(self, state: object) -> None:
        self.parts[1] = state

    def __setitem__(self, key: object, value: object) -> None:
        self.parts += key, value


class _Unpickler(pickle._Unpickler):
    """The unpickler that is written in Python. The native one allocates whatever a damaged index asks for."""

    dispatch = pickle._Unpickler.dispatch | {
        pickle.EMPTY_DICT[0]: lambda self: self.append(_Record("dict", ())),  # hashing a deep key would crash Python
        pickle.NEWOBJ[0]: pickle._Unpickler.dispatch[pickle.REDUCE[0]],
    }

    def find_class(self, module: str, name: str) -> _Record:
        if (name := f"{module}.{name}") not in _NAMES:
            advice = "in PyTorch, save only dense, real tensors and plain values, such as model.state_dict()"
            raise _Refused(f"it needs {name}, which minigrad does not load; {advice}")
        return _Record(name)

    def persistent_load(self, pid: tuple[object, ...]) -> _Record:
        return _Record("storage", pid)


def read(file: IO[bytes], size: int, device: naming.device) -> object:
    """What `torch.save` wrote to a file of `size` bytes, with its tensors on `device`."""
    try:
        with zipfile.ZipFile(file) as archive:
            reader = _Reader(archive, size, device)
            return reader.build(_unpickle(reader.open("data.pkl").read(MOST_BYTES + 1)))
    except (_Refused, MemoryError):
        raise
    except Exception as error:  # zipfile and pickle raise nothing narrower
        raise ValueError(f"it is truncated or damaged ({type(error).__name__}: {error})") from None


def _unpickle(data: bytes) -> object:
    for count, (opcode, _, _) in enumerate(pickletools.genops(data)):  # which checks each length against the data
        if count >= MOST_OPCODES or len(data) > MOST_BYTES:
            raise _Refused(f"its pickle is over {MOST_OPCODES:,} opcodes or {MOST_BYTES:,} bytes; put lists in tensors")
        if opcode.name.startswith(("DICT", "EMPTY_SET", "FROZENSET", "EXT")):  # they hash, or bypass `find_class`
            raise _Refused(f"its pickle has the opcode {opcode.name}; save it with the default pickle_protocol")
    levels, size = _measure(root := _Unpickler(io.BytesIO(data)).load(), {}, 0)
    if levels > MOST_LEVELS or size > MOST_BYTES:
        raise _Refused(f"it contains itself, nests over {MOST_LEVELS} levels, or unfolds to over {MOST_BYTES:,} bytes")
    return root


def _measure(node: object, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The levels of nesting in `node`, and its bytes if nothing in it were shared."""
    if isinstance(node, list | tuple | _Record) and id(node) not in known:
        known[id(node)] = MOST_LEVELS + 1, 0  # the answer beyond that depth, and for a container inside itself
        if depth <= MOST_LEVELS:
            inner = [_measure(x, known, depth + 1) for x in (node.parts if isinstance(node, _Record) else node)]
            known[id(node)] = 1 + max(inner, default=[0])[0], sys.getsizeof(node) + sum(size for _, size in inner)
    return known.get(id(node), (0, sys.getsizeof(node)))


class _Reader:
    """Makes the values that records stand for, from the entries of a zip file."""

    def __init__(self, archive: zipfile.ZipFile, size: int, device: naming.device) -> None:
        pickles = [name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise _Refused("it is a zip file, but not one from torch.save; if it holds a checkpoint, unpack it first")
        if sum(entry.file_size for entry in archive.infolist()) > MOST_INFLATION * size:
            raise _Refused(f"it is damaged, or would unpack to over {MOST_INFLATION} times its size")
        self.archive, self.folder, self.device = archive, pickles[0].removesuffix("data.pkl"), device
        self.built: dict[int, object] = {}
        self.storages: dict[tuple[str, dtypes.DType], Tensor] = {}
        if self.folder + "byteorder" in archive.namelist() and self.open("byteorder").read(7) != b"little":
            raise _Refused("it is not little-endian; load it and save it again with PyTorch on this machine")

    def open(self, name: str, size: int | None = None) -> IO[bytes]:
        entry = self.archive.getinfo(self.folder + name)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or size not in (None, entry.file_size):
            raise ValueError(f"the entry {name} has the wrong size, or a compression other than deflate")
        entry.CRC = entry.CRC or None  # type: ignore[assignment]  # PyTorch writes 0 if its checksums are turned off
        return self.archive.open(entry)

    def build(self, node: object) -> object:
        """The value for a part of the pickle. What is shared there is shared here."""
        if isinstance(node, _Record) and id(node) not in self.built:
            self.built[id(node)] = self._call(node.name, *map(self.build, node.parts))
        elif isinstance(node, list | tuple) and id(node) not in self.built:
            self.built[id(node)] = type(node)(map(self.build, node))
        return self.built.get(id(node), node)

    def _call(self, name: str, args: Any, state: object = None, *items: object) -> object:
        match kind := name.rpartition(".")[2], args, state:
            case _, None, _:
                return _DTYPES.get(name, name)
            case "storage", ("storage", np.dtype() as dtype, str(key), _, int(count)), _ if dtype in dtypes.SUPPORTED:
                return self._storage(key, dtype, count)
            case "_rebuild_tensor_v2", (Tensor() as storage, start, tuple(shape), tuple(steps), bool(grad), _), _:
                return _view(storage, storage.dtype, start, shape, steps).requires_grad_(grad)
            case "_rebuild_tensor_v3", (Tensor() as storage, start, tuple(shape), tuple(steps), False, _, dtype), _:
                return _view(storage, dtypes.as_dtype(dtype), start, shape, steps)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (Tensor() as x, bool(grad), *_), _:
                return Parameter(x, grad)
            case "_rebuild_from_type_v2", (str(rebuild), "torch.Tensor", tuple(inner), _), _:
                return self._call(rebuild, inner)
            case "dict" | "OrderedDict", (), _:
                return (dict if kind == "dict" else OrderedDict)(zip(items[::2], items[1::2]))
            case "Namespace", (), dict() | None:
                return argparse.Namespace(**state or {})
            case "set" | "Counter" | "Size", [list() | dict() | tuple() as members], _:
                return {"set": set, "Counter": Counter, "Size": Size}[kind](members)
            case ("bytes", [], _) | ("encode", [str(), "latin1"], _):
                return bytes(*args)
            case "device", [str()] | [str(), int()], _:
                return naming.device(*args)
            case "dtype", (str(code), _, _), (3, "<" | ">" | "|" as order, *_):
                if code[0] not in "biufU" or not code[1:].isdecimal():
                    raise _Refused(f"it holds NumPy data of dtype {code}; minigrad loads only real numbers and text")
                return np.dtype(order + code)
            case "scalar", (np.dtype() as dtype, bytes(data)), _:
                return np.frombuffer(data, dtype).reshape(())[()]
            case "_reconstruct", _, (1, tuple(shape), np.dtype() as dtype, bool(by_columns), bytes(data)):
                return np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C").copy("K")
        raise _Refused(f"it calls {name} with arguments that minigrad does not take; it may be damaged")

    def _storage(self, key: str, dtype: dtypes.DType, count: int) -> Tensor:
        if (key, dtype) not in self.storages:
            entry, array = self.open(f"data/{key}", count * dtype.itemsize), host.HOST.allocator((count,), dtype)()
            for start in range(0, len(raw := array.view(np.uint8).data), _PIECE):
                raw[start : start + _PIECE] = entry.read(_PIECE)
            self.storages[key, dtype] = Tensor._wrap(array).to(self.device)
        return self.storages[key, dtype]


def _view(storage: Tensor, dtype: dtypes.DType, start: int, shape: arrays.Shape, steps: arrays.Shape) -> Tensor:
    """A tensor over the memory of `storage`. `start` and `steps` count elements."""
    if len(shape) > 64 or not all(type(n) is int and 0 <= n < 1 << 56 for n in (start, *shape, *steps)):
        raise ValueError("a tensor's offset, shape or strides are out of range")
    width, whole, size, span, writeable = dtype.itemsize, storage._layout, math.prod(shape), 1, True
    for step, length in sorted(zip(steps, shape, strict=True)) if size else ():
        writeable &= length == 1 or step >= span  # else two elements may have one address
        span += step * (length - 1)
    if size and not (whole.contiguous and (start + span) * width <= whole.nbytes):
        raise ValueError(f"a tensor of shape {shape} reaches beyond its storage")
    if size > max(span, MOST_EXPANDED):
        raise _Refused(f"it holds an expanded tensor of shape {shape}, which is over {MOST_EXPANDED:,} elements")
    layout = arrays.make_layout(shape, dtype, tuple(step * width for step in steps), whole.backend, writeable)
    return wrap(layout.window(storage._array, start * width if size else 0), layout, storage._memory, None)
