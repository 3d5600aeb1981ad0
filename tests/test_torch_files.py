"""Files that `torch.save` wrote: whole, damaged and past the limits."""

import argparse
import collections
import copy
import io
import itertools
import pickle
import pickletools
import random
import re
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest

import minigrad as mg
from minigrad import _torch_files, nn
from minigrad.runtime.dtypes import SUPPORTED


def saved(torch, value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def load(data, *args, **options):
    return mg.load(io.BytesIO(data), *args, **options)


def entries(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(files, folder="archive/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(folder + name), data, compression)
    return buffer.getvalue()


def described(value):
    """A form that is the same for equal values of either library."""
    kind = type(value).__name__
    if hasattr(value, "requires_grad"):
        steps = [step for step, size in zip(value.stride(), value.shape) if size > 1 and value.numel()]
        dtype = str(value.dtype).removeprefix("torch.")
        return kind, dtype, tuple(value.shape), steps, value.requires_grad, repr(value.tolist())
    if isinstance(value, dict):
        return kind, [described(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return kind, list(map(described, value))
    if isinstance(value, np.ndarray):
        return kind, value.dtype, value.tolist()
    return str(value).removeprefix("torch.") if "dtype" in kind.lower() or kind == "device" else repr(value)


@pytest.mark.parametrize("dtype", sorted(map(str, SUPPORTED)))
def test_views_of_every_dtype(torch, dtype):
    x = (torch.arange(24).reshape(2, 3, 4) % 5).to(getattr(torch, dtype))
    views = [x, x.permute(2, 0, 1), x[:, ::2, 1:], x[1, 2, 3], x[2:], x[0, 1].expand(3, 4), x.unfold(2, 2, 1)]
    views += [torch.zeros(0, 3, dtype=x.dtype), x.dtype]
    ours = load(saved(torch, views))
    assert described(ours) == described(views)
    assert [(x.float() * 2).tolist() for x in ours[:-1]] == [(x.float() * 2).tolist() for x in views[:-1]]


@pytest.mark.parametrize("protocol", [2, 4])
def test_containers_parameters_and_numpy(torch, protocol):
    noted, tagged = torch.nn.Parameter(torch.ones(2)), torch.ones(1)
    noted.note = tagged.note = "dropped"
    value = {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "tensors": [noted, tagged, torch.nn.Parameter(torch.ones(1), False), torch.ones(2, requires_grad=True)],
        "plain": (None, True, 2**70, -0.0, float("nan"), "naïve", b"\xff\0", b"", [], {}, {(1, 2): 3, 0.5: None}),
        "torch": [torch.Size([2, 3]), torch.device("cpu"), torch.device("cuda", 1)],
        "numpy": [
            np.float64(0.5),
            np.int32(3),
            np.True_,
            np.arange(6).reshape(2, 3).T,
            np.zeros((0, 2)),
            np.array("a"),
        ],
        "random": [np.random.RandomState(0).get_state(), random.Random(0).getstate()],
        "others": [collections.Counter([3, 3, 5]), argparse.Namespace(lr=0.1), {1, 2} if protocol == 2 else None],
    }
    assert described(load(saved(torch, value, pickle_protocol=protocol))) == described(value)


def test_what_was_shared_is_shared(torch):
    x, row = torch.zeros(300, 300), [1]
    whole, same, column, windows, first, second = load(saved(torch, [x, x, x[1:, 2], x[0].unfold(0, 2, 1), row, row]))
    assert whole is same and first is second
    product = (mg.ones(1, requires_grad=True) * whole).sum()
    column += 1
    assert whole.sum(0).nonzero().tolist() == [[2]] and whole.sum() == 299
    with pytest.raises(RuntimeError, match="in-place"):
        product.backward()
    with pytest.raises((RuntimeError, ValueError), match="read-only"):
        windows += 1


def test_paths_and_the_arguments_that_scripts_pass(torch, tmp_path):
    torch.save(x := torch.randn(400, 400), path := tmp_path / "naïve model.pth.tar")
    for options in [{}, {"map_location": lambda storage, _: storage}, {"weights_only": False, "mmap": True}]:
        assert mg.equal(mg.load(path, **options), mg.tensor(x.numpy()))
    code = "import sys, minigrad as mg; print(mg.load(sys.argv[1]).shape, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "(400, 400) False"


def test_files_from_a_gpu_zipped_again_or_without_checksums(torch):
    files = entries(saved(torch, x := torch.arange(5.0)))
    on_gpu = files | {"data.pkl": files["data.pkl"].replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:3")}
    assert on_gpu != files
    torch.serialization.set_crc32_options(False)
    try:
        unchecked = saved(torch, x)
    finally:
        torch.serialization.set_crc32_options(True)
    old = {name: files[name] for name in ("data.pkl", "data/0", "version")}
    for data in (zipped(on_gpu), zipped(files, "", zipfile.ZIP_DEFLATED), zipped(old, "a/b/"), unchecked):
        assert described(load(data)) == described(x)


class Writes:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_names_are_errors_and_nothing_runs(torch, tmp_path):
    for value, message in [
        (Writes(tmp_path / "made"), r"it needs _?io\.open"),
        ({"model": torch.nn.Linear(1, 1)}, r"torch\.nn\.modules\.linear\.Linear.*state_dict"),
        (torch.ones(2).to_sparse(), "_rebuild_sparse_tensor"),
        (torch.ones(2, dtype=torch.complex64), "ComplexFloatStorage"),
        (torch.ones(2, dtype=torch.uint32), r"torch\.uint32"),
        (torch.ones(2)._neg_view(), "_rebuild_tensor_v2 with arguments"),
        (np.array([None]), "dtype O8"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(saved(torch, value), weights_only=False)
    assert not list(tmp_path.iterdir())


def test_other_kinds_of_files_say_what_to_do(torch):
    files = entries(whole := saved(torch, torch.ones(2)))
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    for data, message in [
        (saved(torch, torch.ones(2), _use_new_zipfile_serialization=False), "before PyTorch 1.6.*convert it"),
        (tar.getvalue(), "before PyTorch 1.6.*convert it"),
        (zipped({"model.pt": whole}), "unpack it first"),
        (zipped(files | {"byteorder": b"big"}), "not little-endian"),
        (zipped(files, compression=zipfile.ZIP_BZIP2), "compression other than deflate"),
        (zipped(files | {"data/0": bytes(4)}), "data/0 has the wrong size"),
        (zipped({"data.pkl": files["data.pkl"]}), "no item named 'archive/data/0'"),
        (whole[:-1], "truncated"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(data)


def opcodes(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def tensor_file(start=0, shape=(4,), steps=(1,), count=4):
    storage = b"(" + opcodes("storage") + b"ctorch\nFloatStorage\n" + opcodes("0") + b"N" + opcodes(count) + b"tQ"
    arguments = storage + b"".join(map(opcodes, (start, shape, steps, False, None)))
    return zipped({"data.pkl": b"\x80\2ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR.", "data/0": bytes(16)})


def pickle_file(data):
    return zipped({"data.pkl": b"\x80\2" + data + b"."})


DOUBLED = b")" + b"q\0h\0\x86" * 60  # 60 tuples, each of which holds the one before twice
PAST_A_LIMIT = {
    "offset": (tensor_file(start=1), "beyond its storage"),
    "stride": (tensor_file(steps=(2,)), "beyond its storage"),
    "negative stride": (tensor_file(start=3, steps=(-1,)), "out of range"),
    "overflow": (tensor_file(shape=(5,), steps=(2**62,)), "out of range"),
    "axes": (tensor_file(shape=(1,) * 65, steps=(1,) * 65), "out of range"),
    "storage": (tensor_file(count=2**40), "wrong size"),
    "expanded": (tensor_file(shape=(2**20, 2**20), steps=(0, 0)), "expanded tensor"),
    "length": (pickle_file(b"\x96" + (2**40).to_bytes(8, "little")), "damaged"),
    "bytes": (pickle_file(b"c__builtin__\nbytes\n" + opcodes((2**40,)) + b"R"), "bytes with arguments"),
    "cycle": (pickle_file(b"]q\0h\0a"), "contains itself"),
    "deep": (pickle_file(b")" + b"\x85" * 100), "over 100 levels"),
    "deep key": (pickle_file(b"})" + b"\x85" * 5000 + b"Ns"), "over 100 levels"),
    "deep by sharing": (pickle_file(b"()" + b"2\x85" * 100 + b"l"), "over 100 levels"),
    "doubled key": (pickle_file(b"}" + DOUBLED + b"Ns"), "unfolds to over"),
    "doubled member": (pickle_file(b"(" + DOUBLED + b"\x91"), "opcode FROZENSET"),
    "extension": (pickle_file(b"\x82\1"), "opcode EXT1"),
    "inflated": (zipped({"data.pkl": bytes(10**6)}, compression=zipfile.ZIP_DEFLATED), "over 100 times"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_limits_are_checked_before_allocating(case):
    data, message = PAST_A_LIMIT[case]
    mg.load  # noqa: B018  # its import is not to be counted
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_just_within_the_limits(monkeypatch):
    assert load(tensor_file()).tolist() == [0] * 4
    assert load(tensor_file(shape=(2**16, 2**16), steps=(0, 0))).shape == (2**16, 2**16)
    assert repr(load(pickle_file(b")" + b"\x85" * 99))).count("(") == 100
    assert load(pickle_file(b"Nr\xff\xff\xff\x7f")) is None  # the native unpickler would allocate 32 GB
    monkeypatch.setattr(_torch_files, "MOST_OPCODES", 100)
    assert load(pickle_file(b"(" + b"N" * 96 + b"l")) == [None] * 96
    with pytest.raises(ValueError, match="over 100 opcodes"):
        load(pickle_file(b"(" + b"N" * 97 + b"l"))


def mutated(generator, data):
    data = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4])):
        at, other, length = *generator.choices(range(len(data)), k=2), generator.randrange(1, 9)
        edits = [
            (1, bytes([data[at] ^ 1 << generator.randrange(8)])),
            (1, bytes([generator.choice([0, 1, 2, 3, 127, 255])])),
            (1, generator.choice(pickletools.opcodes).code.encode("latin1")),
            (length, b""),
            (0, data[other : other + length]),
        ]
        removed, added = generator.choice(edits)
        data[at : at + removed] = added
    return bytes(data)


@pytest.fixture
def sample(torch):
    x = torch.arange(12.0).reshape(3, 4)
    return {"x": torch.nn.Parameter(x), "views": (x[1:, ::2], x.T), "half": x[0].bfloat16(), "lr": [0.5, None]}


def test_a_mutated_file_is_refused_or_unchanged(torch, sample):
    generator, whole, refused = random.Random(0), saved(torch, sample), 0
    for _ in range(600):
        try:
            value = load(mutated(generator, whole))
        except ValueError as error:
            refused += str(error).startswith("cannot load")
        else:
            assert described(value) == described(sample)
    assert 300 < refused < 600


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_pickle_is_refused_or_read_as_pytorch_reads_it(torch, sample):
    generator, files, agreed = random.Random(0), entries(saved(torch, sample)), 0
    for _ in range(3000):
        data = zipped(files | {"data.pkl": mutated(generator, files["data.pkl"])})  # with checksums that match
        try:
            ours = load(data)
        except ValueError:
            continue
        mine = described(ours)  # which reads every element
        try:
            theirs = torch.load(io.BytesIO(data), "cpu", weights_only=True)
        except Exception:
            continue
        if not re.search("<class|<function|Storage", str(described(theirs))):  # we give a name or a tensor for those
            assert mine == described(theirs)
            agreed += 1
    assert agreed > 50


def network(nn):
    return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).double()


OPTIMIZERS = {
    "Adam": {"weight_decay": 0.1, "amsgrad": True},
    "AdamW": {"betas": (0.8, 0.9)},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
}
SCHEDULES = {
    "StepLR": lambda s, o: s.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda s, o: s.MultiStepLR(o, [2, 6, 6]),
    "ExponentialLR": lambda s, o: s.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda s, o: s.PolynomialLR(o, 9, 2),
    "LambdaLR": lambda s, o: s.LambdaLR(o, lambda step: 1 / (step + 1)),
    "CosineAnnealingLR": lambda s, o: s.CosineAnnealingLR(o, 7, 1e-3),
    "OneCycleLR": lambda s, o: s.OneCycleLR(o, 0.1, 12),
    "CosineAnnealingWarmRestarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2),
    "ReduceLROnPlateau": lambda s, o: s.ReduceLROnPlateau(o, patience=2),
    "SequentialLR": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 2), s.CosineAnnealingLR(o, 9)], [2]),
    "SequentialLR, early": lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 1, 7), s.StepLR(o, 1)], [7]),
    "ChainedScheduler": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 6), s.ExponentialLR(o, 0.9)]),
}


@pytest.mark.parametrize(("optimizer", "schedule"), [*zip(itertools.cycle(OPTIMIZERS), SCHEDULES)])
def test_training_resumes_with_pytorchs_next_steps(torch, optimizer, schedule):
    def begin(library, lr):
        model = network(library.nn)
        groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": lr / 2}]
        updates = getattr(library.optim, optimizer)(groups, lr, **OPTIMIZERS[optimizer])
        return model, updates, SCHEDULES[schedule](library.optim.lr_scheduler, updates)

    def train(library, model, updates, rates):
        seen = []
        for x in np.random.default_rng(0).normal(size=(5, 8, 3)):
            updates.zero_grad()
            (model(library.tensor(x)) - 1).square().mean().backward()
            updates.step()
            rates.step(*[1.0] * (schedule == "ReduceLROnPlateau"))
            seen += [*rates.get_last_lr(), *(n for x in model.state_dict().values() for n in x.flatten().tolist())]
        return seen

    torch.manual_seed(0)
    train(torch, *(theirs := begin(torch, 0.05)))
    data = saved(torch, [part.state_dict() for part in theirs])
    wanted = train(torch, *theirs)
    for order, states in [(1, load(data)), (-1, torch.load(io.BytesIO(data)))]:
        ours = begin(mg, 0.7)
        for part, state in [*zip(ours, states)][::order]:
            part.load_state_dict(state)
        np.testing.assert_allclose(train(mg, *ours), wanted, rtol=1e-9, atol=1e-12)


def test_pytorchs_random_state_is_refused_by_name(torch):
    with pytest.raises(ValueError, match="PyTorch's cannot be loaded"):
        mg.set_rng_state(load(saved(torch, torch.get_rng_state())))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_load_state_dict_takes_pytorchs_tensors(torch, dtype, assign):
    theirs, ours = network(torch.nn).to(getattr(torch, dtype)), network(nn)
    wanted = copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict(keep_vars=True), assign=assign)
    theirs[0].weight.detach().zero_()
    assert {key: x.tolist() for key, x in ours.state_dict().items()} == {key: x.tolist() for key, x in wanted.items()}
    assert str(ours[0].weight.dtype) == (dtype if assign else "float64")
