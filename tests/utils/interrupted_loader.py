"""Ctrl-C at random moments, for a process that loops over loaders. For a long run: `python THIS_FILE COUNT`."""

import faulthandler
import itertools
import multiprocessing
import os
import random
import select
import signal
import subprocess
import sys
import time

from minigrad.utils.data import DataLoader, IterableDataset, get_worker_info

PATIENCE = 60  # seconds, after which it is a hang


def workers_end():
    deadline = time.monotonic() + PATIENCE
    while multiprocessing.active_children() and time.monotonic() < deadline:
        time.sleep(0.001)
    return not multiprocessing.active_children()


class Halves(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 8, 2))


def padded(batch):
    """More than a pipe holds. It has no tensors, which leaves the loader as the only thing under test."""
    return batch, bytes(300_000)


def loop(count):
    options = {"batch_size": 2, "collate_fn": padded}
    loaders = [
        DataLoader(range(8), **options),
        DataLoader(range(8), num_workers=2, **options),
        DataLoader(range(8), num_workers=2, persistent_workers=True, **options),
        DataLoader(Halves(), num_workers=2, **options),
    ]

    def numbers(loader, batches=None):
        return [number for batch, _ in itertools.islice(loader, batches) for number in batch]

    def check(loader):
        head = numbers(loader, 1)  # leaves the loop early
        loader.load_state_dict(loader.state_dict())
        assert sorted(head + numbers(loader)) == sorted(numbers(loader)) == list(range(8))

    for loader in loaders:  # so that all imports are done: Python's own import locks can lose a signal
        check(loader)
    for turn in range(count):
        try:
            faulthandler.dump_traceback_later(PATIENCE / 2)
            os.write(1, b".")
            while True:
                check(loaders[turn % len(loaders)])
        except KeyboardInterrupt:
            pass
        numbers(loaders[turn % len(loaders)])
        check(loaders[turn % len(loaders)])
    del loaders, loader
    assert workers_end()


def interrupt(count):
    """Send each signal to the whole process group, as a terminal does, once the one before it has been caught."""
    command, pauses = [sys.executable, __file__, str(count), "child"], random.Random(0)
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    sent = 0
    while sent < count and select.select([child.stdout], [], [], PATIENCE)[0] and os.read(child.stdout.fileno(), 1):
        time.sleep(pauses.uniform(0, 0.06))
        os.killpg(child.pid, signal.SIGINT)
        sent += 1
    try:
        errors = child.communicate(timeout=PATIENCE)[1]
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        errors = child.communicate()[1]
    assert (sent, child.returncode) == (count, 0) and b"Traceback" not in errors, (sent, errors.decode())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    (loop if sys.argv[2:] else interrupt)(int(sys.argv[1]))
