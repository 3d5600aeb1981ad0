"""Data-parallel training over MPI. In a process that `mpiexec` did not start, all of it works as a job of one."""

import atexit
import enum
import hashlib
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from .engine.mode import replayed
from .engine.op import Op
from .formula.value import where
from .ops.checks import Refuse
from .ops.fused import fused
from .ops.inplace import edit
from .runtime import dtypes, threads
from .runtime.arrays import Array, Backend, Layout
from .runtime.cores import available_cores
from .tensors.creation import full
from .tensors.functions import cat
from .tensors.grad_mode import no_grad
from .tensors.tensor import Tensor

__all__ = [
    "ReduceOp", "all_reduce", "average_gradients", "barrier", "broadcast", "broadcast_parameters",
    "destroy_process_group", "get_local_rank", "get_rank", "get_world_size", "init_process_group", "is_available",
    "is_initialized",
]  # fmt: skip

_BUCKET_BYTES = 1 << 25
_MESSAGE_BYTES = 1 << 30  # Open MPI counts a message's elements in 32 bits
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # what MPICH's and Open MPI's launchers set

_mpi: Any = None  # the module mpi4py.MPI
_world: Any = None  # our own communicator; None in a job of one
_local_rank = 0
_initialized = False


class ReduceOp(enum.StrEnum):
    """PyTorch's names for the reductions of `all_reduce`."""

    SUM, AVG, MIN, MAX = "sum", "avg", "min", "max"


class Module(Protocol):
    def parameters(self) -> Iterable[Tensor]: ...
    def buffers(self) -> Iterable[Tensor]: ...


def init_process_group(
    backend: str | None = None, init_method: str | None = None, *, world_size: int = -1, rank: int = -1
) -> None:
    """Join the job that `mpiexec` started, and take a share of this machine's cores. A second call does nothing.

    From here on, a rank that raises an exception or exits early ends the whole job. A script that is started without
    `mpiexec` runs as a job of one process.

    Args:
        backend: Accepted for PyTorch's sake. MPI always does the work.
        init_method: Accepted for PyTorch's sake, and ignored.
        world_size: If given, it must match the job's.
        rank: If given, it must match this process's.
    """
    global _initialized
    if _world is None and _launched():
        _join()
    expected = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1)) if _world is None else _world.size
    if expected != get_world_size() or rank not in (-1, get_rank()):
        raise RuntimeError(
            f"init_process_group: {expected} processes are expected, but this is rank {get_rank()} of "
            f"{get_world_size()}; start the script with mpiexec -n {expected}, and not with torchrun or spawn"
        )
    _initialized = True


def _join() -> None:
    global _mpi, _world, _local_rank
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError('several processes need mpi4py: run pip install ".[mpi]" in the minigrad checkout') from error
    if MPI.COMM_WORLD.size < _launched_size():
        raise RuntimeError("mpi4py uses another MPI library than this mpiexec does, so each process would train alone")
    _mpi, _world = MPI, MPI.COMM_WORLD.Dup()
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        try:
            report(*exception)
        finally:
            _abort(f"it raised {exception[0].__name__}")

    sys.excepthook = report_and_abort
    atexit.register(_leave)
    machine = _world.Split_type(MPI.COMM_TYPE_SHARED)
    _local_rank = machine.rank
    # Ranks that the launcher has bound to cores of their own have nothing to share.
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    rivals = sum(bool(cores & others) for others in machine.allgather(cores))
    if "OMP_NUM_THREADS" not in os.environ:
        threads.set_num_threads(max(1, min(threads.get_num_threads(), available_cores() // rivals)))


def destroy_process_group() -> None:
    """Wait for the other ranks and leave the group. MPI is finalized when the process exits."""
    global _initialized
    barrier()
    _initialized = False


def is_available() -> bool:
    """Always True, since a single process works without MPI."""
    return True


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and `destroy_process_group` not since."""
    return _initialized


def get_rank() -> int:
    """This process's number, from 0."""
    return _world.rank if _joined() else 0


def get_local_rank() -> int:
    """This process's rank among those on the same machine, from 0. Use it to choose a GPU."""
    return _local_rank if _joined() else 0


def get_world_size() -> int:
    """The number of processes."""
    return _world.size if _joined() else 1


def barrier() -> None:
    """Wait until every rank has come here."""
    if _joined():
        _meet("barrier", b"", ())


@no_grad()
def all_reduce(tensor: Tensor, op: str = "sum") -> None:
    """Combine a tensor over all ranks, in place, so that every rank has the result.

    Args:
        tensor: It has the same shape and dtype on every rank.
        op: "sum", "avg", "min", "max" or a `ReduceOp`.

    Example:
        >>> count = mg.tensor([1])
        >>> mg.distributed.all_reduce(count)
        >>> count.item() == mg.distributed.get_world_size()
        True
    """
    if op not in ("sum", "avg", "min", "max"):
        raise ValueError(f"all_reduce: op must be 'sum', 'avg', 'min' or 'max', not {op!r}")
    if op == "avg" and not tensor.is_floating_point():
        raise TypeError(f"all_reduce: 'avg' needs a floating-point tensor, not {tensor.dtype}")
    if _joined():
        _meet(f"all_reduce with '{op}'", _digest([tensor]), ())
        # MPI has no arithmetic on 16-bit floats or booleans.
        wide = dtypes.int64 if tensor.dtype == dtypes.bool_ else dtypes.compute_dtype(tensor.dtype)
        total = edit(tensor.to(wide).clone(), _Exchange("sum" if op == "avg" else op))
        tensor.copy_(total / _world.size if op == "avg" else total)


@no_grad()
def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Overwrite `tensor`, in place, with that of rank `src`."""
    if not 0 <= src < get_world_size():
        raise ValueError(f"broadcast: there is no rank {src} among {get_world_size()}")
    if _joined():
        _meet(f"broadcast from rank {src}", _digest([tensor]), ())
        tensor.copy_(edit(tensor.clone(), _Exchange(src)))


def broadcast_parameters(module: Module, src: int = 0) -> None:
    """Copy one rank's parameters and buffers to all ranks. Call it once before training.

    Args:
        module: The model, which has the same structure on every rank.
        src: The rank to copy from.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> mg.distributed.broadcast_parameters(model)
    """
    for tensor in (*module.parameters(), *module.buffers()):
        broadcast(tensor, src)


@no_grad()
def average_gradients(parameters: Iterable[Tensor], weight: float | Tensor = 1.0) -> None:
    """Replace each `.grad` by its mean over the ranks. Call it between `backward` and the optimizer's step.

    A gradient that only some ranks have counts as zero on the others. One that no rank has stays None.

    Args:
        parameters: The same parameters on every rank, such as `model.parameters()`.
        weight: This rank's weight in the mean. If the ranks' losses are means over different numbers of items, pass
            that number; in a compiled step, pass it as a tensor. A rank with weight 0 adds nothing.

    Example:
        >>> model, batch = nn.Linear(4, 1), mg.ones(8, 4)
        >>> model(batch).mean().backward()
        >>> mg.distributed.average_gradients(model.parameters(), weight=len(batch))
        >>> model.bias.grad
        tensor([1.])
    """
    wrong = "average_gradients: weight must be a finite number of at least 0"
    if isinstance(weight, Tensor):
        Refuse(ValueError, wrong)(~(weight.isfinite() & (weight >= 0)))
    elif not 0 <= weight < math.inf:
        raise ValueError(f"{wrong}, not {weight}")
    if not _joined():
        return
    parameters = list(parameters)
    anywhere = _meet("average_gradients", _digest(parameters), tuple(p.grad is not None for p in parameters))
    _expect(anywhere, tuple(list(anywhere)))  # noqa: C414
    own = weight.double().cpu().reshape(()) if isinstance(weight, Tensor) else full((), weight, dtype=dtypes.float64)
    share = where(own == 0, 0, own / edit(own.clone(), _Exchange("sum")))
    for bucket in _buckets([p for p, found in zip(parameters, anywhere) if found]):
        wide = dtypes.compute_dtype(bucket[0].dtype)
        grads = [p.new_zeros(p.shape) if p.grad is None else p.grad for p in bucket]
        factor = share.to(bucket[0].device, wide)
        flat = cat([grad.to(wide).reshape(-1) for grad in grads])
        # A mean over no items has NaN gradients, and multiplying by zero would not remove them.
        edit(edit(flat, _WEIGH, factor), _Exchange("sum"))
        for p, grad, part in zip(bucket, grads, flat.split([p.numel() for p in bucket])):
            p.grad = grad.copy_(part.reshape(p.shape))


_WEIGH = fused(lambda x, factor: where(factor == 0, 0, x * factor), "weigh")


@replayed
def _expect(now: tuple[bool, ...], recorded: tuple[bool, ...]) -> None:
    if now != recorded:
        raise RuntimeError(
            "average_gradients: other ranks now have gradients for other parameters than when this step was "
            "compiled; call it outside the compiled function"
        )


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of like parameters: one message for many small tensors, without a second copy of all of them."""
    bucket: list[Tensor] = []
    size = 0
    for p in parameters:
        needs = p.numel() * dtypes.compute_dtype(p.dtype).itemsize
        if bucket and (size + needs > _BUCKET_BYTES or p.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(p)
        size += needs
    if bucket:
        yield bucket


class _Exchange(Op):
    """In place on a contiguous tensor: a reduction over the ranks, by its name, or a broadcast, by its source."""

    how: str | int

    def infer(self, x: Layout) -> Layout:
        return x

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        host = backend.to_host(out).reshape(-1)  # few MPIs can read a GPU
        step = _MESSAGE_BYTES // host.itemsize
        for piece in np.split(host, range(step, host.size, step)):
            if isinstance(self.how, str):
                _world.Allreduce(_mpi.IN_PLACE, piece, getattr(_mpi, self.how.upper()))
            else:
                _world.Bcast(piece.view(np.uint8), root=self.how)
        if not isinstance(out, np.ndarray):
            backend.receive(out, host.reshape(out.shape))


def _launched_size() -> int:
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def _launched() -> bool:
    # Asked of the environment, because merely importing MPI in a lone process is slow and may open ports.
    return _launched_size() > 1 or "PMIX_RANK" in os.environ


def _joined() -> bool:
    if _world is None and _launched():
        raise RuntimeError("this process is one of several; call minigrad.distributed.init_process_group() first")
    return _world is not None


def _digest(tensors: Iterable[Tensor]) -> bytes:
    return hashlib.sha256(repr([(x.shape, x.dtype.char) for x in tensors]).encode()).digest()


@replayed
def _meet(step: str, digest: bytes, flags: tuple[bool, ...]) -> tuple[bool, ...]:
    """Make sure that every rank is at the same step with like tensors, and tell which flags any of them has set.

    Left to itself, MPI would wait for ever or mix unrelated numbers.
    """
    steps, layouts, notes = zip(*_world.allgather((step, digest, flags)))
    for rank in range(1, _world.size):
        if steps[rank] != steps[0]:
            raise RuntimeError(f"the ranks are out of sync: rank 0 is at {steps[0]}, and rank {rank} at {steps[rank]}")
        if layouts[rank] != layouts[0]:
            raise RuntimeError(f"{step}: the tensors of ranks 0 and {rank} differ in number, shape or dtype")
    return tuple(map(any, zip(*notes)))


def _leave() -> None:
    """Exiting is a step too. Python calls no hook for `sys.exit`, so this is how the others learn of one."""
    if not _mpi.Is_finalized():
        try:
            _meet("its exit", b"", ())
        except RuntimeError as error:
            _abort(str(error))


def _abort(reason: str) -> NoReturn:
    try:
        print(f"rank {_world.rank} ends the job: {reason}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(0.1)  # the launcher drops the output that it has not yet passed on
    finally:  # even if the output is what broke
        _mpi.COMM_WORLD.Abort(1)
        os._exit(1)
