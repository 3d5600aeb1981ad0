"""A resumed loader must give what the run that saved its state went on to give."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.utils import data
from minigrad.utils.data import DataLoader

SIZE, EPOCHS = 10, 3


def noise():
    return [mg.rand(()).item(), np.random.rand(), random.random()]


class Noisy(data.Dataset):
    rng = None

    def __getitem__(self, index):
        return np.array([index, *noise(), self.rng.random() if self.rng else 0])

    def __len__(self):
        return SIZE


def give_generator(_):
    info = data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


class Stream(data.IterableDataset):
    """Of another length in each worker, and it counts its epochs."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(SIZE if worker is None else 2 + 6 * worker.id):
            yield np.array([self.epoch, index, *noise()])
        self.epoch += 1


class Drawing(data.Sampler):
    """Draws each index only when it is asked for it."""

    def __init__(self, source, draw):
        self.source, self.draw = source, draw

    def __iter__(self):
        return (int(self.draw(self.source)) for _ in range(SIZE))


class Counting(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(SIZE), SIZE)
        self.epoch += 1


class Reshuffling(data.Sampler):
    def __init__(self):
        self.order = list(range(SIZE))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class Stateful(Reshuffling):
    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


def new_seed():
    return random.getrandbits(32)


ONE, NUMBERS = {"batch_size": 1}, {"dataset": range(SIZE), "worker_init_fn": None}
ORDERS = {
    "in order": dict,
    "shuffle": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "generator": lambda: {"shuffle": True, "generator": mg.Generator().manual_seed(new_seed())},
    "permutations": lambda: {"sampler": data.RandomSampler(range(4), num_samples=21)},
    "replacement": lambda: {"sampler": data.RandomSampler(range(SIZE), True, 2600), "batch_size": 400} | NUMBERS,
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(SIZE), SIZE)},
    "batches": lambda: {"batch_sampler": data.BatchSampler(data.SubsetRandomSampler(range(SIZE)), 4, False)} | ONE,
    "distributed": lambda: {"sampler": data.DistributedSampler(range(2 * SIZE), 2, 1)},
    "lazy": lambda: {"sampler": Drawing(None, lambda _: mg.randint(SIZE, ())), "batch_size": 2},
    "numpy": lambda: {"sampler": Drawing(np.random.default_rng(new_seed()), lambda x: x.integers(SIZE))},
    "RandomState": lambda: {"sampler": Drawing(np.random.RandomState(new_seed()), lambda x: x.randint(SIZE))},
    "python": lambda: {"sampler": Drawing(random.Random(new_seed()), lambda x: x.randrange(SIZE))},
    "counting": lambda: {"sampler": Counting()},
    "state_dict": lambda: {"sampler": Stateful()},
    "stream": lambda: {"dataset": Stream(), "batch_size": 2},
}
WORKERS = {
    "none": {},
    "workers": {"num_workers": 2, "worker_init_fn": give_generator},
    "persistent": {"num_workers": 2, "worker_init_fn": give_generator, "persistent_workers": True},
}
CASES = [(order, "none") for order in ORDERS]
CASES += [(order, "workers") for order in ("in order", "generator", "replacement", "lazy", "counting", "stream")]
CASES += [(order, "persistent") for order in ("shuffle", "distributed", "stream")]


def make(order, workers, seed):
    for set_seed in (mg.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    return DataLoader(**{"dataset": Noisy(), "batch_size": 3} | WORKERS[workers] | ORDERS[order]())


def run(loader, start=0):
    """Each batch and each end of an epoch, with a checkpoint from just after it."""
    for epoch in range(start, EPOCHS):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            values = np.asarray(batch).tolist()
            dropout = [mg.rand(()).item() for _ in range(1 + int(np.sum(values)) % 3)]
            yield [values, dropout], {"epoch": epoch, "loader": loader.state_dict()}
        yield "end", {"epoch": epoch + 1, "loader": loader.state_dict()}


def resumed(order, workers, checkpoint):
    loader = make(order, workers, seed=2)
    loader.load_state_dict(checkpoint["loader"])
    return run(loader, checkpoint["epoch"])


@pytest.mark.parametrize(("order", "workers"), CASES)
def test_a_run_goes_on_as_if_it_had_not_stopped(order, workers, tmp_path):
    seen, checkpoints = zip(*run(make(order, workers, seed=1)))
    end, last = [step for step, each in enumerate(seen) if each == "end"][:2]
    for step in range(len(seen)) if workers == "none" else (0, end, end + 3, last - 1):
        mg.save(checkpoints[step], tmp_path / "run.safetensors")
        rest = list(resumed(order, workers, mg.load(tmp_path / "run.safetensors")))
        assert [each for each, _ in rest] == list(seen[step + 1 :]), step
        assert [each for _, each in rest] == list(checkpoints[step + 1 :]), step  # so it can be resumed once more


def test_in_a_new_process(tmp_path):
    cases = [("shuffle", "none"), ("distributed", "persistent"), ("stream", "workers")]
    runs = [list(zip(*run(make(*case, seed=1)))) for case in cases]
    mg.save([(*case, checkpoints[7]) for case, (_, checkpoints) in zip(cases, runs)], tmp_path / "run")
    code = """
import sys
from tests.utils.test_data_resume import mg, resumed
mg.save([tuple(each for each, _ in resumed(*case)) for case in mg.load(sys.argv[1])], sys.argv[1])"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "run"], check=True, cwd=Path(__file__).parents[2])
    assert mg.load(tmp_path / "run") == [seen[8:] for seen, _ in runs]


def after(loader, count):
    """The state of a loop that was left after so many batches."""
    list(zip(range(count), loader))
    return loader.state_dict()


def test_skipped_samples_are_not_loaded_and_the_number_of_workers_may_change():
    class Logged(Noisy):
        def __getitem__(self, index):
            return loaded.append(index) or index

    expected, loaded = mg.randperm(SIZE).tolist()[4:], []
    mg.manual_seed(0)
    state = after(DataLoader(Logged(), 2, True, num_workers=2), 2)
    for workers in (0, 1):
        loader = DataLoader(Logged(), 2, True, num_workers=workers)
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert mg.cat(list(loader)).tolist() == loaded == expected
        assert len(list(loader)) == 5
        del loaded[6:]


def test_the_state_of_rank_0_serves_all_ranks_and_leaves_their_seeds():
    def rank(number):
        return DataLoader(range(20), 2, sampler=data.DistributedSampler(range(20), 2, number))

    first, unbroken, other = rank(0), rank(1), rank(1)
    for loader in (first, unbroken):
        loader.sampler.set_epoch(3)
    state = after(first, 2)
    mg.manual_seed(7)
    other.load_state_dict(state)
    assert mg.cat(list(other)).tolist() == list(unbroken.sampler)[4:]
    assert mg.get_rng_state() == (7, 0)


def test_another_ranks_own_order_is_refused(monkeypatch):
    loader = DataLoader(range(SIZE), shuffle=True)
    state = after(loader, 2)
    monkeypatch.setattr(mg.distributed, "get_rank", lambda: 1)
    with pytest.raises(ValueError, match="saved with rank 0, but this loader has 1"):
        loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        ({}, {"dataset": range(11)}, "dataset length 10, but this loader has 11"),
        ({}, {"batch_size": 3}, "batch_size 2, but this loader has 3"),
        ({}, {"batch_size": None}, "batch_size 2, but this loader has None"),
        ({}, {"drop_last": True}, "drop_last False"),
        ({"shuffle": True}, {}, "sampler RandomSampler, but this loader has SequentialSampler"),
        ({"generator": mg.Generator()}, {}, "generator True"),
        (*({"sampler": data.DistributedSampler(range(10), n, 0)} for n in (2, 3)), "num_replicas 2"),
        ({"dataset": Stream()}, {"dataset": Stream(), "num_workers": 1}, "num_workers 0"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(saved, given, message):
    first, second = (DataLoader(**{"dataset": range(SIZE), "batch_size": 2} | each) for each in (saved, given))
    state = after(first, 1)
    mg.manual_seed(5)
    before = second.state_dict()
    with pytest.raises(ValueError, match=message):
        second.load_state_dict(state)
    with pytest.raises(ValueError, match=r"expected what DataLoader.state_dict\(\) returned"):
        second.load_state_dict({"loader": state})
    assert second.state_dict() == before


class Listed(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_an_order_that_does_not_repeat_is_an_error():
    random.seed(0)
    shuffled = DataLoader(range(SIZE), 2, sampler=Reshuffling())
    list(shuffled)
    for state, loader, batch in [
        (after(shuffled, 3), DataLoader(range(SIZE), 2, sampler=Reshuffling()), 1),
        (after(DataLoader(Listed("abcdef")), 5), DataLoader(Listed("abdef")), 4),
        (after(DataLoader(Listed("abcdef")), 5), DataLoader(Listed("abcd")), 5),
    ]:
        loader.load_state_dict(state)
        with pytest.raises(ValueError, match=f"cannot resume, since batch {batch} is not what it was"):
            list(loader)


def test_a_stored_state_still_loads():
    source = mg.Generator().manual_seed(4)  # the fixture's run had this seed, and had got two batches
    first, second = (mg.randperm(SIZE, generator=source).tolist() for _ in range(2))
    loader = DataLoader(range(SIZE), 2, shuffle=True)
    loader.load_state_dict(mg.load(Path(__file__).parents[1] / "fixtures/loader-v1.safetensors"))
    assert mg.cat([*loader, *loader]).tolist() == first[4:] + second
