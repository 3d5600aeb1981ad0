"""The processes in which a loader makes its batches."""

import _thread
import contextlib
import itertools
import multiprocessing.connection
import pickle
import random
import signal
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from ...engine.random import manual_seed
from ...engine.trees import Tree
from ...runtime.interrupts import uninterrupted
from ...runtime.threads import set_num_threads
from .dataset import IterableDataset
from .snapshots import restore, snapshot

_GRACE = 1.0  # seconds in which a worker may finish what it is doing
States = dict[int, dict[str, Tree]]  # a snapshot for each worker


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


def _serve(pipe: Any, stop: Any, info: WorkerInfo, fetch: Callable[[Tree], Tree], init: Any, state: Tree) -> None:
    global _info
    _info, parent, answers, is_new = info, multiprocessing.parent_process(), SimpleQueue[bytes](), True
    assert parent is not None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loader ends its workers
    set_num_threads(1)
    for seed in (manual_seed, random.seed, np.random.seed):
        seed(info.seed)

    def send() -> None:
        with contextlib.suppress(OSError):
            while True:
                pipe.send_bytes(answers.get())

    _thread.start_new_thread(send, ())  # so that the next batch is made while this one waits to be read
    while multiprocessing.connection.wait([pipe, stop, parent.sentinel]) == [pipe]:
        task = pipe.recv()
        try:
            if is_new:
                if init is not None:
                    init(info.id)
                restore({"dataset": info.dataset}, state)
            batch, is_new = fetch(task), False
            midway = isinstance(info.dataset, IterableDataset) and batch is not Exhausted
            answer = pickle.dumps((batch, {} if midway else snapshot({"dataset": info.dataset}), None), protocol=5)
        except Exception as error:
            note = f"In DataLoader worker {info.id}:\n{traceback.format_exc()}"
            try:
                pickle.loads(answer := pickle.dumps((error, {}, note)))
            except Exception:
                answer = pickle.dumps((RuntimeError(repr(error)), {}, note))
        answers.put(answer)


class Workers:
    """Processes that each answer tasks with `fetch`, in the order in which they got them.

    Python loses a Ctrl-C that strikes a finalizer, but gives one only to the main thread. So another thread ends the
    processes when this object is stopped or dropped, and is the last to hold them and their pipes.
    """

    def __init__(self) -> None:
        workers: list[tuple[Any, Any, Any]] = []  # a process, and both ends of its pipe
        (theirs, ours), asked, ended = multiprocessing.Pipe(False), SimpleQueue[object](), SimpleQueue[None]()
        self._workers, self._stop, self._asked, self._ended = workers, theirs, asked, ended
        owner = weakref.ref(self, asked.put)  # a callback that runs no Python code

        def end() -> None:
            asked.get()
            with theirs, ours:
                ours.send(None)  # it is never read, so that all see it
                deadline = time.monotonic() + _GRACE
                for process in [process for process, *_ in workers if process.pid]:
                    process.join(max(deadline - time.monotonic(), 0))
                    process.kill()
                    process.join()
            ended.put(None)
            while owner():
                asked.get()

        _thread.start_new_thread(end, ())

    def stop(self) -> None:
        """End the processes, and wait for that."""
        self._asked.put(None)
        self._ended.get()

    def start(self, loader: Any, fetch: Callable[[Tree], Tree], seed: int, states: States) -> None:
        """Start the processes, unless they are running. Each goes on from its state, if it has one."""
        given = loader.multiprocessing_context
        context: Any = multiprocessing.get_context(given) if isinstance(given, str | None) else given
        for index in range(len(self._workers), loader.num_workers):
            ours, theirs = context.Pipe()
            info = WorkerInfo(index, loader.num_workers, (seed + index) % 2**32, loader.dataset)
            args = (theirs, self._stop, info, fetch, loader.worker_init_fn, states.get(index, {}))
            self._workers.append((process := context.Process(target=_serve, args=args, daemon=True), ours, theirs))
            # The hooks around a fork would lose a Ctrl-C too. A spawn has none, and may block until it gets one.
            with uninterrupted() if context.get_start_method() == "fork" else contextlib.nullcontext():
                process.start()
            theirs.close()  # so that the pipe ends when the worker does

    def map(self, tasks: Iterator[Tree], states: States, first: int, ahead: int, timeout: float) -> Iterator[Tree]:
        """The answers in order, from worker `first` on. `states` gets each worker's state after its latest answer.

        Each worker is `ahead` tasks in front, and gets no more once it is `Exhausted`.
        """
        waiting: deque[int] = deque()

        def submit(index: int) -> None:
            for task in itertools.islice(tasks, 1):
                with contextlib.suppress(OSError):  # reading will tell why
                    self._workers[index][1].send(task)
                waiting.append(index)

        for turn in range(first, first + len(self._workers) * ahead):
            submit(turn % len(self._workers))
        while waiting:
            index = waiting.popleft()
            answer, states[index] = self._receive(index, timeout)
            if answer is not Exhausted:
                submit(index)
                yield answer

    def _receive(self, index: int, timeout: float) -> tuple[Tree, Tree]:
        process, pipe, _ = self._workers[index]
        if not multiprocessing.connection.wait([pipe, process.sentinel], timeout or None):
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
        answer, state, note = pickle.loads(message)
        if note is not None:
            answer.add_note(note)
            raise answer
        return answer, state
