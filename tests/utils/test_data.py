import gc
import inspect
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import pytest

import minigrad as mg
from minigrad.utils import data
from minigrad.utils.data import DataLoader, TensorDataset
from tests.utils.interrupted_loader import interrupt, workers_end


def test_the_loader_batches_shuffles_and_collates():
    dataset = TensorDataset(mg.arange(10), mg.arange(20.0).view(10, 2))
    loader = DataLoader(dataset, batch_size=4, shuffle=True)
    epochs = [[(ids.tolist(), rows[:, 0].tolist()) for ids, rows in loader] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert sorted(n for ids, _ in epochs[0] for n in ids) == list(range(10))
    assert all(rows == [2 * n for n in ids] for ids, rows in epochs[0])
    assert (len(loader), len(list(DataLoader(dataset, 4, drop_last=True)))) == (3, 2)
    (batch,) = DataLoader([{"text": "a", "label": 1}, {"text": "b", "label": 0}], 2)
    assert (batch["text"], batch["label"].tolist()) == (["a", "b"], [1, 0])


@pytest.mark.parametrize(
    "samples",
    [
        [1700000001.0, 1700000002.0],
        [1700000001.5, 2],
        [1, 2.5],
        [2**40, 1],
        [True, False],
        [np.float64(0.1), np.float64(1e300)],
        [np.float32(0.1), np.float32(2)],
        [np.int16(1), np.int16(2)],
    ],
)
@pytest.mark.parametrize("nest", [lambda x: (x,), lambda x: {0: x}], ids=["tuple", "dict"])
def test_numbers_collate_as_in_pytorch(samples, nest, torch):
    ours, theirs = (lib.utils.data.default_collate([nest(x) for x in samples])[0] for lib in (mg, torch))
    assert (ours.tolist(), ours.numpy().dtype) == (theirs.tolist(), theirs.numpy().dtype)


def listed(batches):
    return [[x.tolist() for x in batch] if isinstance(batch, list) else batch.tolist() for batch in batches]


def stream(lib):
    class Stream(lib.utils.data.IterableDataset):
        def __iter__(self):
            worker = lib.utils.data.get_worker_info()
            return iter(range(7) if worker is None else range(10 * worker.id, 3 + 15 * worker.id))

    return Stream()


def pairs(lib):
    return lib.utils.data.TensorDataset(lib.arange(7), lib.arange(14.0).view(2, 7).T)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib, d: d.DataLoader(pairs(lib), 3, pin_memory=True),
        lambda lib, d: d.DataLoader(d.Subset(d.Subset(pairs(lib), [6, 2, -3, 0]), lib.tensor([3, 2, 0])), 2),
        lambda lib, d: d.DataLoader(pairs(lib) + pairs(lib), 4, sampler=[13, 0, 7, 6, -1], drop_last=True),
        lambda lib, d: d.DataLoader(pairs(lib), batch_sampler=[[1], [5, 2]], num_workers=2),
        lambda lib, d: d.DataLoader(pairs(lib), None, sampler=d.BatchSampler(range(7), 4, False)),
        lambda lib, d: d.DataLoader(pairs(lib), sampler=d.BatchSampler(range(7), 4, False)),
        lambda lib, d: d.DataLoader(np.eye(3), None),
        lambda lib, d: d.DataLoader(stream(lib), 2),
        lambda lib, d: d.DataLoader(stream(lib), 2, num_workers=2, persistent_workers=True),
        lambda lib, d: d.DataLoader(stream(lib), 2, num_workers=2, drop_last=True),
        lambda lib, d: d.DataLoader(range(7), 2, sampler=d.DistributedSampler(range(7), 3, 2, shuffle=False)),
        lambda lib, d: d.DataLoader(range(7), sampler=d.DistributedSampler(range(7), 3, 1, False, drop_last=True)),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_two_epochs_match_pytorch(make, torch):
    ours, theirs = make(mg, data), make(torch, torch.utils.data)
    assert listed([*ours, *ours]) == listed([*theirs, *theirs])


def test_a_shuffle_is_one_permutation_with_any_number_of_workers():
    expected = [mg.randperm(9).tolist() for _ in range(2)]
    for workers in (0, 2):
        mg.manual_seed(0)
        loader = DataLoader(range(9), 2, True, num_workers=workers)
        assert [mg.cat(list(loader)).tolist() for _ in range(2)] == expected


def test_random_orders_cover_what_they_should():
    parts = data.random_split(range(10), [0.34, 0.33, 0.33], mg.Generator().manual_seed(1))
    assert ([len(part) for part in parts], sorted(itertools.chain(*parts))) == ([4, 3, 3], list(range(10)))
    assert sorted(data.SubsetRandomSampler([5, 3, 9])) == [3, 5, 9]
    assert sorted(np.bincount(list(data.RandomSampler(range(3), num_samples=7)))) == [2, 2, 3]
    assert set(itertools.islice(data.RandomSampler(range(3), True, 10**10), 2000)) == {0, 1, 2}
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 4000)))
    np.testing.assert_allclose(counts, [1000, 0, 3000], rtol=0.1)
    ranks = [data.DistributedSampler(range(10), 2, rank) for rank in range(2)]
    first = [*ranks[0], *ranks[1]]
    ranks[0].set_epoch(1)
    assert sorted(first) == list(range(10)) and list(ranks[0]) != first[:5]


class Calling(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return 4


def test_each_worker_and_epoch_draws_other_numbers():
    def epochs():
        mg.manual_seed(3)
        dataset = Calling(lambda _: np.array([mg.rand(()).item(), np.random.rand(), random.random()]))
        loader = DataLoader(dataset, num_workers=2)
        return mg.cat([*loader, *loader]).flatten().tolist()

    drawn = epochs()
    assert len(set(drawn)) == 24 and drawn == epochs()


def seed_by_number(worker):
    np.random.seed(worker)


def test_a_seed_from_worker_init_fn_gives_pytorchs_numbers(torch):
    options = {"num_workers": 2, "worker_init_fn": seed_by_number, "persistent_workers": True}
    ours, theirs = (lib.utils.data.DataLoader(Calling(lambda _: np.random.rand()), **options) for lib in (mg, torch))
    assert listed([*ours, *ours]) == listed([*theirs, *theirs])


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)


def fail(_):
    raise Awkward("no", "pe")


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda index: {}[index], {}, KeyError, "In DataLoader worker 0"),
        (fail, {}, RuntimeError, "nope"),
        (int, {"worker_init_fn": lambda _: 1 / 0}, ZeroDivisionError, "division"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), {}, RuntimeError, "exited unexpectedly with code -9"),
        (lambda _: os._exit(3), {}, RuntimeError, "code 3"),
        (lambda _: time.sleep(0.2) or 1, {"timeout": 0.05}, RuntimeError, "timed out"),
    ],
)
def test_a_worker_that_fails_raises(function, options, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(Calling(function), num_workers=2, **options))
    assert not multiprocessing.active_children()


def test_leaving_early_ends_the_workers():
    batches = iter(DataLoader(Calling(lambda _: mg.ones(500, 500) @ mg.ones(500, 500)), num_workers=2))
    assert next(batches).mean() == 500 and len(multiprocessing.active_children()) == 2
    del batches
    assert workers_end()


def test_leaving_early_makes_no_call_that_could_swallow_a_ctrl_c():
    batches, events = iter(DataLoader(range(9), shuffle=True, num_workers=1)), []
    next(batches)
    gc.collect()
    sys.setprofile(lambda frame, event, function: events.append((event, frame.f_code, function)))
    del batches
    sys.setprofile(None)
    assert [function for event, _, function in events if event == "c_call"] == [sys.setprofile]
    assert all(code.co_flags & inspect.CO_GENERATOR for event, code, _ in events if event == "call")
    assert workers_end()


def test_a_stuck_worker_is_killed():
    batches = iter(DataLoader(Calling(lambda index: time.sleep(600) if index else 0), num_workers=2))
    next(batches)
    del batches
    assert workers_end()


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_every_ctrl_c_is_delivered_and_the_loader_stays_usable():
    interrupt(20)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_ctrl_c_in_the_hooks_around_a_fork_is_delivered():
    armed = [signal.SIGINT]
    os.register_at_fork(after_in_parent=lambda: armed and signal.raise_signal(armed.pop()))
    loader = DataLoader(range(4), 2, num_workers=2, multiprocessing_context="fork")
    with pytest.raises(KeyboardInterrupt):
        next(iter(loader))
    assert not multiprocessing.active_children() and listed(loader) == [[0, 1], [2, 3]]


def test_spawned_workers():
    loader = DataLoader(TensorDataset(mg.arange(3)), 2, num_workers=1, multiprocessing_context="spawn")
    assert listed(itertools.islice(loader, 1)) == [[[0, 1]]]
    loader.load_state_dict(loader.state_dict())
    assert listed(loader) == [[[2]]]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "exclude each other"),
        (lambda: DataLoader(stream(mg), shuffle=True), "exclude each other"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), "batch_size"),
        (lambda: DataLoader([1], 0), "positive"),
        (lambda: data.random_split(range(5), [2, 2]), "5 samples"),
    ],
)
def test_contradictions_are_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
