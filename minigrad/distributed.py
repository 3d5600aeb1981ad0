"""Data-parallel training over MPI. In a process that `mpiexec` did not start, all of it works as a job of one."""

import atexit
import hashlib
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from .backend import dtypes, threads
from .core.creation import from_numpy
from .core.functions import cat
from .core.grad_mode import no_grad
from .core.tensor import Tensor
from .nn.module import Module

__all__ = [
    "all_reduce", "average_gradients", "barrier", "broadcast", "broadcast_parameters",
    "get_local_rank", "get_rank", "get_world_size", "init_process_group",
]  # fmt: skip

_BUCKET_BYTES = 1 << 25
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # what MPICH's and Open MPI's launchers set

_mpi: Any = None  # the module mpi4py.MPI
_world: Any = None  # our own communicator; None in a job of one
_local_rank = 0


def init_process_group() -> None:
    """Join the job that `mpiexec` started, and take a share of this machine's cores. A second call does nothing.

    From here on, a rank that raises an exception or leaves early ends the whole job.
    """
    global _mpi, _world, _local_rank
    if _world is not None or not _launched():
        return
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
        threads.set_num_threads(max(1, min(threads.get_num_threads(), threads.available_cores() // rivals)))


def get_rank() -> int:
    """This process's number, from 0."""
    return _world.rank if _joined() else 0


def get_local_rank() -> int:
    """This process's number among those on its machine."""
    return _local_rank if _joined() else 0


def get_world_size() -> int:
    """The number of processes."""
    return _world.size if _joined() else 1


def barrier() -> None:
    """Wait until every rank has come here."""
    if _joined():
        _meet("barrier")


@no_grad()
def all_reduce(tensor: Tensor, op: str = "sum") -> None:
    """Replace `tensor` by its "sum", "avg", "min" or "max" over the ranks."""
    if op not in ("sum", "avg", "min", "max"):
        raise ValueError(f"all_reduce: op must be 'sum', 'avg', 'min' or 'max', not {op!r}")
    if op == "avg" and not tensor.is_floating_point():
        raise TypeError(f"all_reduce: 'avg' needs a floating-point tensor, not {tensor.dtype}")
    if _joined():
        _meet(f"all_reduce with {op!r}", [tensor])
        # MPI has no arithmetic on halves or booleans.
        wide = dtypes.int64 if tensor.dtype == dtypes.bool_ else dtypes.compute_dtype(tensor.dtype)
        total = _reduced(tensor.to(wide).clone(), "sum" if op == "avg" else op)
        tensor.copy_(total / _world.size if op == "avg" else total)


@no_grad()
def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Overwrite `tensor` with that of rank `src`."""
    if not 0 <= src < get_world_size():
        raise ValueError(f"broadcast: there is no rank {src} among {get_world_size()}")
    if _joined():
        _meet(f"broadcast from rank {src}", [tensor])
        host = np.array(tensor.numpy(force=True), order="C")
        _world.Bcast(host.reshape(-1).view(np.uint8), root=src)
        tensor.copy_(from_numpy(host))


def broadcast_parameters(module: Module, src: int = 0) -> None:
    """Give every rank the parameters and buffers of rank `src`."""
    for tensor in (*module.parameters(), *module.buffers()):
        broadcast(tensor, src)


@no_grad()
def average_gradients(parameters: Iterable[Tensor], weight: float = 1.0) -> None:
    """Replace each `.grad` by its mean over the ranks. Call it between `backward` and the optimizer's step.

    Where the ranks' losses are means over different numbers of items, give that number as `weight`.
    A gradient that only some ranks have counts as zero on the others; one that none has stays None.
    """
    if not 0 <= weight < math.inf:
        raise ValueError(f"average_gradients: weight must be a finite number of at least 0, not {weight}")
    if not _joined():
        return
    parameters = list(parameters)
    notes = _meet("average_gradients", parameters, (float(weight), [p.grad is not None for p in parameters]))
    weights, have = zip(*notes)
    share = float(weight) / sum(weights) if weight else 0.0
    for bucket in _buckets([p for p, *flags in zip(parameters, *have) if any(flags)]):
        wide = dtypes.compute_dtype(bucket[0].dtype)
        # A mean over no items has NaN gradients, and multiplying by zero would not remove them.
        grads = [p.new_zeros(p.shape) if p.grad is None or not share else p.grad for p in bucket]
        flat = _reduced(cat([grad.to(wide).reshape(-1) for grad in grads]).mul_(share), "sum")
        for p, grad, part in zip(bucket, grads, flat.split([p.numel() for p in bucket])):
            p.grad = grad.copy_(part.reshape(p.shape))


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


def _reduced(scratch: Tensor, op: str) -> Tensor:
    """Reduce a contiguous tensor that may be overwritten. It goes through the host, as few MPIs can read a GPU."""
    host = scratch.numpy(force=True)
    _world.Allreduce(_mpi.IN_PLACE, host.reshape(-1), getattr(_mpi, op.upper()))
    return from_numpy(host).to(scratch.device)


def _launched_size() -> int:
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def _launched() -> bool:
    # Asked of the environment, because merely importing MPI in a lone process is slow and may open ports.
    return _launched_size() > 1 or "PMIX_RANK" in os.environ


def _joined() -> bool:
    if _world is None and _launched():
        raise RuntimeError("this process is one of several; call minigrad.distributed.init_process_group() first")
    return _world is not None


def _meet(step: str, tensors: Iterable[Tensor] = (), note: Any = None) -> list[Any]:
    """Make sure that every rank is at the same step with like tensors, and return the `note` of each.

    Left to itself, MPI would wait for ever or mix unrelated numbers.
    """
    layout = hashlib.sha256(repr([(x.shape, x.dtype.char) for x in tensors]).encode()).digest()
    steps, layouts, notes = zip(*_world.allgather((step, layout, note)))
    for rank in range(1, _world.size):
        if steps[rank] != steps[0]:
            raise RuntimeError(f"the ranks are out of step: rank 0 is at {steps[0]}, and rank {rank} at {steps[rank]}")
        if layouts[rank] != layouts[0]:
            raise RuntimeError(f"{step}: the tensors of ranks 0 and {rank} differ in number, shape or dtype")
    return list(notes)


def _leave() -> None:
    """Exiting is a step too. Python calls no hook for `sys.exit`, so this is how the others learn of one."""
    if not _mpi.Is_finalized():
        try:
            _meet("its exit")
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
