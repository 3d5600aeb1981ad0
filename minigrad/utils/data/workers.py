"""The processes in which a loader makes its batches."""

import contextlib
import itertools
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...engine.random import manual_seed
from ...runtime.threads import set_num_threads

_GRACE = 1.0  # seconds in which a worker may finish what it is doing


class WorkerInfo(NamedTuple):
    """Which worker this is, and its copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class Exhausted:
    """A worker's answer once its stream has ended."""


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`; elsewhere None."""
    return _info


def _serve(pipe: Any, info: WorkerInfo, fetch: Callable[[Any], Any], start: Callable[[int], object] | None) -> None:
    import multiprocessing.connection
    import random
    import signal
    import traceback
    from concurrent.futures import ThreadPoolExecutor

    global _info
    _info, parent = info, multiprocessing.parent_process()
    assert parent is not None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loader ends its workers
    set_num_threads(1)
    for seed in (manual_seed, random.seed, np.random.seed):
        seed(info.seed)
    sender = ThreadPoolExecutor(1)  # so that the next batch is made while this one waits to be read
    while parent.sentinel not in multiprocessing.connection.wait([pipe, parent.sentinel]) and (task := pipe.recv()):
        try:
            if start is not None:
                start(info.id)
                start = None
            answer = pickle.dumps((fetch(*task), None), protocol=5)
        except Exception as error:
            note = f"In DataLoader worker {info.id}:\n{traceback.format_exc()}"
            try:
                pickle.loads(answer := pickle.dumps((error, note)))
            except Exception:
                answer = pickle.dumps((RuntimeError(repr(error)), note))
        sender.submit(pipe.send_bytes, answer)
    if not parent.is_alive():
        os._exit(1)  # nobody will read what the sender holds


def _stop(owner: int, workers: list[tuple[Any, Any]]) -> None:
    if os.getpid() == owner:  # a fork inherits this duty
        for _, pipe in workers:
            with contextlib.suppress(OSError):
                pipe.send(())
        for process, pipe in workers:
            with contextlib.suppress(EOFError, OSError):
                while pipe.poll(_GRACE):  # it ends once its answers have been read
                    pipe.recv_bytes()
            process.kill()
            process.join()
            pipe.close()


class Workers:
    """Processes that each answer tasks with `fetch`, in the order in which they got them."""

    def __init__(self, loader: Any, fetch: Callable[[Any], Any], seed: int) -> None:
        import multiprocessing

        given = loader.multiprocessing_context
        context: Any = multiprocessing.get_context(given) if isinstance(given, str | None) else given
        self._workers: list[tuple[Any, Any]] = []
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._workers)
        for index in range(loader.num_workers):
            ours, theirs = context.Pipe()
            info = WorkerInfo(index, loader.num_workers, (seed + index) % 2**32, loader.dataset)
            process = context.Process(target=_serve, args=(theirs, info, fetch, loader.worker_init_fn), daemon=True)
            process.start()
            theirs.close()  # so that the pipe ends when the worker does
            self._workers.append((process, ours))

    def map(self, tasks: Iterator[Any], ahead: int, timeout: float) -> Iterator[Any]:
        """The answers in order. Each worker is `ahead` tasks in front, and gets no more once it is `Exhausted`."""
        waiting: deque[int] = deque()

        def submit(index: int) -> None:
            for task in itertools.islice(tasks, 1):
                with contextlib.suppress(OSError):  # reading will tell why
                    self._workers[index][1].send((task,))
                waiting.append(index)

        for index in [*range(len(self._workers))] * ahead:
            submit(index)
        while waiting:
            answer = self._receive(index := waiting.popleft(), timeout)
            if answer is not Exhausted:
                submit(index)
                yield answer

    def _receive(self, index: int, timeout: float) -> Any:
        from multiprocessing.connection import wait

        process, pipe = self._workers[index]
        if not wait([pipe, process.sentinel], timeout or None):
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds of waiting for worker {index}")
        try:
            message = pipe.recv_bytes() if pipe.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None:
            process.join(_GRACE)
            raise RuntimeError(
                f"DataLoader worker {index} exited unexpectedly with code {process.exitcode}; a negative code is a "
                "signal, and -9 often means too little memory. With num_workers=0 its work runs in this process"
            )
        answer, note = pickle.loads(message)
        if note is not None:
            answer.add_note(note)
            raise answer
        return answer
