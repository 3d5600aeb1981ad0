import errno
import gzip
import io
import json
import math
import os
import pickle
import random
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import minigrad as mg
from minigrad import nn, serialization
from minigrad.runtime.dtypes import SUPPORTED

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and modes")

# What each fixtures/checkpoint-v*.safetensors holds. They stand for the files that users have: never write them again.
VERSION_1 = {
    "model": {
        "weight": mg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]).T,
        "half": mg.tensor([0.5, -2.0], dtype=mg.bfloat16),
    },
    "model.half": mg.tensor(7),
    "optimizer": {"state": {0: {"step": 3, "exp_avg": mg.zeros(0, 2)}}, "param_groups": [{"betas": (0.9, 0.999)}]},
    "rng": (2**64 - 1, 12),
    "other": [None, True, "naïve", 1.0, math.inf, -math.inf, math.nan, np.array([True, False]), {"tensor": "x"}],
}


def described(value):
    """A form that is equal only for equal types, order, shapes and bits."""
    if isinstance(value, mg.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return dict, [(repr(key), described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return repr(value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def python(code, *args):
    return [sys.executable, "-c", code, *map(str, args)]


@pytest.mark.parametrize("version", "12")
def test_a_file_of_each_version_loads(version):
    fixture = Path(__file__).parent / f"fixtures/checkpoint-v{version}.safetensors"
    assert f'"minigrad.version":"{version}"'.encode() in fixture.read_bytes()
    assert described(mg.load(fixture)) == described(VERSION_1)


@pytest.mark.parametrize(
    "value",
    [
        VERSION_1,
        mg.tensor(1.5),
        {},
        None,
        [(), [], 10**40, -0.0, 5e-324, "\ud800\0"],
        {1: mg.tensor(1), "1": mg.tensor(2), None: 0, 0.5: 1, "": mg.tensor(3), "__metadata__": mg.tensor(4)},
    ],
)
def test_round_trip(path, value):
    mg.save(value, path)
    assert described(mg.load(path)) == described(value)


@pytest.mark.parametrize("dtype", sorted(SUPPORTED, key=str), ids=str)
def test_views_of_every_dtype(path, dtype):
    x = (mg.arange(24).reshape(2, 3, 4) % 5).to(dtype)
    views = [x, x.permute(2, 0, 1), x[:, ::2, 1:], x[1, 2, 3], x[:0], x[0, 0].expand(3, 4)]
    mg.save(views, path)
    assert described(mg.load(path)) == described(views)


def test_a_large_tensor_is_read_and_checked_to_its_end(path):
    x = mg.randn(1001, 301)
    mg.save(x, path)
    assert described(mg.load(path)) == described(x)
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="checksum"):
        mg.load(path)


@pytest.mark.parametrize("shape", [(300_000,), (700, 300), (3, 2, 150_000)], ids=str)
def test_large_views_are_saved_without_a_copy(path, shape):
    x = mg.randn(shape)
    views = [x, x.transpose(0, -1), x[..., ::2], x[None].expand(4, *shape)]
    tracemalloc.start()
    mg.save(views, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert described(mg.load(path)) == described(views)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_tensors_are_cast_as_they_are_read(torch, path, dtype):
    x = mg.randn(1001, 1001) * 30_000  # some overflow float16
    mg.save({"x": x, "same": x[0], "ids": mg.arange(3)}, path)
    tracemalloc.start()
    loaded = serialization.load_cast(path, dict.fromkeys(["x", "ids"], getattr(mg, dtype)))
    now, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - now < 1 << 20
    assert [each.dtype for each in loaded.values()] == [getattr(mg, dtype), mg.float32, mg.int64]
    expected = torch.from_numpy(x.numpy()).to(getattr(torch, dtype)).double()
    np.testing.assert_array_equal(loaded["x"].double().numpy(), expected.numpy())


def test_an_edit_during_a_save_is_reported_and_the_file_loads(path, monkeypatch):
    state, pieces = {"a": mg.zeros(3), "b": mg.zeros(3)}, serialization._pieces

    def edited_afterwards(array):
        yield from pieces(array)
        for x in state.values():
            x.numpy()[:] += 1

    monkeypatch.setattr(serialization, "_pieces", edited_afterwards)
    with pytest.warns(UserWarning, match="mixes values from different moments"):
        mg.save(state, path)
    whole = path.read_bytes()
    assert [x.tolist() for x in mg.load(path).values()] == [[0, 0, 0], [1, 1, 1]]
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        mg.save(state, path)
    assert path.read_bytes() == whole


def test_loaded_tensors_are_independent_of_the_file(path):
    mg.save(nn.Parameter(mg.ones(3)), path)
    first = mg.load(path).add_(1)
    assert mg.load(path).tolist() == [1, 1, 1]
    path.write_bytes(b"")
    assert first.tolist() == [2, 2, 2]
    assert not first.requires_grad


def test_numpy_scalars_become_numbers(path):
    mg.save({np.int64(1): np.float32(0.5)}, path)
    assert described(mg.load(path)) == described({1: 0.5})


def test_pytorch_reads_ours_and_we_read_its(torch, path):
    import safetensors.torch

    ours, theirs = nn.Linear(3, 2).bfloat16(), torch.nn.Linear(3, 2).bfloat16()
    mg.save(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert theirs.weight.tolist() == ours.weight.tolist()
    theirs.reset_parameters()
    safetensors.torch.save_file(theirs.state_dict(), path)
    ours.load_state_dict(mg.load(path))
    assert theirs.weight.tolist() == ours.weight.tolist()
    mg.save(VERSION_1, path)
    assert safetensors.torch.load_file(path)["model.weight"].tolist() == [[1, 4], [2, 5], [3, 6]]
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match="'w' has dtype F8_E4M3"):
        mg.load(path)
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.uint32)}, path)
    with pytest.raises(ValueError, match="'w' has dtype U32"):
        mg.load(path)


def test_file_objects_hold_the_same_bytes_as_files(path):
    mg.save(VERSION_1, path)
    buffer = io.BytesIO()
    buffer.write(b"before")
    mg.save(VERSION_1, buffer)
    assert buffer.getvalue() == b"before" + path.read_bytes()
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        mg.load(buffer)
    buffer.seek(6)
    assert described(mg.load(buffer)) == described(VERSION_1) and not buffer.closed
    with pytest.raises(ValueError, match="truncated"):
        mg.load(io.BytesIO(path.read_bytes()[:-1]))
    with gzip.open(path, "wb") as file:  # which cannot seek back
        mg.save(VERSION_1, file)
    with gzip.open(path) as file:
        assert described(mg.load(file)) == described(VERSION_1)


def test_a_failed_save_writes_nothing_to_a_file_object():
    with pytest.raises(TypeError, match="a set"):
        mg.save([mg.ones(2), {1}], buffer := io.BytesIO())
    assert not buffer.getvalue()


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_numpys_and_pythons_random_state_resumes(path, kind):
    old, new, python = np.random.RandomState(1), np.random.Generator(getattr(np.random, kind)(1)), random.Random(1)
    old.randn()  # leaves a second normal number in the state
    mg.save([old.get_state(), new.bit_generator.state, python.getstate()], path)
    wanted = old.randn(), new.random(), python.random()
    first, new.bit_generator.state, last = mg.load(path)
    old.set_state(first)
    python.setstate(last)
    assert (old.randn(), new.random(), python.random()) == wanted


def test_unsaveable_values_are_named_and_the_old_file_stays(path):
    mg.save(1, path)
    loop = []
    loop.append(loop)
    for value, error, message in [
        ({"a": [nn.Linear(1, 1)]}, TypeError, r"obj\['a'\]\[0\], a Linear; save its state_dict"),
        ({"a": {1, 2}}, TypeError, "a set"),
        ({(1, 2): 3}, TypeError, r"key \(1, 2\)"),
        (np.array(["x"]), TypeError, "an array of <U1"),
        (loop, ValueError, "contains itself"),
    ]:
        with pytest.raises(error, match=message):
            mg.save(value, path)
    assert mg.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


def test_every_truncation_is_refused(path):
    mg.save({"a": mg.ones(3), "b": [1]}, path)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            mg.load(path)


def test_every_flipped_bit_is_refused(path):
    state = {"step": 1234, "w": mg.tensor([[0.5, 2.0]]), "i": mg.tensor([1, 2], dtype=mg.int32), "on": mg.tensor(True)}
    mg.save(state, path)
    whole = path.read_bytes()
    assert len(whole) * 8 > 3000
    with path.open("r+b", buffering=0) as file:
        for bit in range(len(whole) * 8):
            file.seek(0)
            file.write((int.from_bytes(whole) ^ 1 << bit).to_bytes(len(whole)))
            with pytest.raises(ValueError, match=f"cannot load .*{path.name}: "):
                mg.load(path)


def test_the_checksum_is_as_documented(path):
    mg.save({"b": mg.tensor([[1, 2]], dtype=mg.int16), "a": mg.tensor(True)}, path)
    header = (
        r'[{"format":"pt","minigrad.tree":"{\"dict\":[[\"b\",{\"tensor\":\"b\"}],[\"a\",{\"tensor\":\"a\"}]]}",'
        r'"minigrad.version":"2"},{"a":["bool",[]],"b":["int16",[1,2]]}]'
    )
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["minigrad.checksum"] == xxhash.xxh3_64_hexdigest(header.encode() + b"\1\1\0\2\0")


@pytest.mark.parametrize(("character", "count"), [("x", 100_000_000), ('"', 25_000_000)], ids=["plain", "escaped"])
def test_a_header_too_long_to_load_is_not_saved(path, character, count):
    mg.save(1, path)
    with pytest.raises(ValueError, match=f"{path.name}: its header would be over 100 MB"):
        mg.save(character * count, path)
    assert mg.load(path) == 1


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}], ids=["list", "tuple", "dict"])
def test_what_is_not_too_deep_to_save_loads(path, wrap):
    value = None
    with pytest.raises(ValueError, match=r"cannot save .* nested this deeply"):
        for depth in range(10, 2000, 10):
            for _ in range(10):
                value = wrap(value)
            mg.save(value, path)
            loaded = mg.load(path)
            for _ in range(depth):
                loaded = loaded[0]
            assert loaded is None


def test_any_tree_is_refused_or_gives_what_could_have_been_saved(path):
    generator, arrays = random.Random(0), {"w": np.ones(2, np.float32)}

    def grow(depth):
        kind = generator.randrange(5) if depth else 0
        if kind == 0:
            return generator.choice([None, True, 1, -2.5, 10**30, "w", "ab", "inf", "nan", "", [], {}])
        if kind == 1:
            return [grow(depth - 1) for _ in range(generator.randrange(3))]
        if kind == 2:
            return {"dict": [[grow(depth - 1), grow(depth - 1)] for _ in range(generator.randrange(3))]}
        return {
            tag: grow(depth - 1) for tag in generator.sample(["tuple", "dict", "float", "tensor", "array"], kind - 2)
        }

    loaded = 0
    for _ in range(1000):
        tree = json.dumps(grow(3))
        if generator.random() < 0.3:
            cut = generator.randrange(len(tree))
            tree = tree[:cut] + generator.choice(["", *'[]{}",:\\-e0']) + tree[cut + 1 :]
        safetensors.numpy.save_file(arrays, path, {"minigrad.version": "1", "minigrad.tree": tree})
        try:
            value = mg.load(path)
        except ValueError as error:
            assert f"{path.name}: its description of the contents is damaged" in str(error), tree
        else:
            loaded += 1
            mg.save(value, path)
            assert described(mg.load(path)) == described(value), tree
    assert 200 < loaded < 800


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def with_tree(tree, version="1"):
    return with_header({"__metadata__": {"minigrad.version": version, "minigrad.tree": tree}})


BAD_FILES = {
    "text": (b"epoch,loss\n1,0.5\n", "not a safetensors file"),
    "pickle": (pickle.dumps({"a": 1}), "pickle"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "oversized header": ((2**60).to_bytes(8, "little") + b"{}", f"header claims {2**60} bytes"),
    "oversized tensor": (with_header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}), "damaged"),
    "newer": (with_tree("?", version="3"), "format version 3, and this minigrad reads 1 and 2"),
    "no checksum": (with_tree("1", version="2"), "checksum"),
    "no tree": (with_header({"__metadata__": {"minigrad.version": "1"}}), "damaged"),
    "broken tree": (with_tree("[1,"), "damaged"),
    "deep tree": (with_tree("[" * 100_000), "damaged"),
    "absent tensor": (with_tree('{"tensor":"gone"}'), "gone"),
    "unknown entry": (with_tree('{"object":"Model"}'), "unknown entry"),
    "two entries in one": (with_tree('{"tuple":[],"float":"inf"}'), "unknown entry"),
    "text for a pair": (with_tree('{"dict":["ab"]}'), "unknown entry"),
    "tuple for a key": (with_tree('{"dict":[[{"tuple":[]},1]]}'), "a key is neither"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(path, kind):
    contents, message = BAD_FILES[kind]
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"cannot load .*{path.name}: .*{message}"):
        mg.load(path)


def test_bad_paths_and_arguments(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        mg.load(path)
    with pytest.raises(FileNotFoundError, match=path.name):
        mg.save(1, path.parent / "nowhere" / path.name)
    with pytest.raises(OSError, match="folder"):
        mg.save(1, path.parent)
    mg.save(1, path)
    with pytest.raises(ValueError, match=r"^unknown device 'mps'"):
        mg.load(path, "mps")


def test_a_file_for_another_model_changes_nothing(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = described(model.state_dict())
    mg.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)).state_dict(), path)
    with pytest.raises(RuntimeError, match=r"1\.weight"):
        model.load_state_dict(mg.load(path))
    assert described(model.state_dict()) == before


@posix
def test_links_and_modes_are_kept(path):
    link, plain = path.with_name("latest"), path.with_name("plain")
    plain.touch()
    mg.save(1, path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    mg.save(2, link)
    assert (link.is_symlink(), mg.load(path), path.stat().st_mode & 0o777) == (True, 2, 0o640)


@posix
def test_no_room_leaves_the_previous_file_whole(path):
    mg.save(VERSION_1, path)
    # The limit fails a write part of the way through, as a full disk does.
    code = """
import resource, sys, minigrad as mg
state = mg.ones(100_000)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    mg.save(state, sys.argv[1])
except OSError as error:
    print(error.errno, error.filename)
"""
    assert subprocess.check_output(python(code, path), text=True).strip() == f"{errno.EFBIG} {path}"
    assert described(mg.load(path)) == described(VERSION_1)
    assert list(path.parent.iterdir()) == [path]


@posix
def test_a_kill_in_mid_write_leaves_the_previous_file_and_a_draft_that_goes_later(path):
    mg.save(VERSION_1, path)
    # With this signal's default action, the system kills the process inside the write that passes the limit.
    code = """
import resource, signal, sys, minigrad as mg
state = mg.ones(100_000)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
mg.save(state, sys.argv[1])
"""
    assert subprocess.run(python(code, path)).returncode < 0
    assert described(mg.load(path)) == described(VERSION_1)
    (draft,) = set(path.parent.iterdir()) - {path}
    mg.save(1, path)
    assert draft.exists()  # for all that we know, its writer is still at work
    os.utime(draft, (0, time.time() - 7200))
    mg.save(2, path)
    assert list(path.parent.iterdir()) == [path]


TRAINING = """
import sys, minigrad as mg
from minigrad import nn
steps, source, target = sys.argv[1:]
mg.manual_seed(1 if source else 0)
model = nn.Sequential(nn.BertLayer(8, 2, dropout=0.3), nn.Linear(8, 1))
optimizer = mg.optim.AdamW(model.parameters(), lr=0.1)
parts = {"model": model, "optimizer": optimizer, "schedule": mg.optim.lr_scheduler.WarmupDecayLR(optimizer, 2, 8)}
if source:
    state = mg.load(source)
    for name, part in parts.items():
        part.load_state_dict(state[name])
    mg.set_rng_state(state["rng"])
for _ in range(int(steps)):
    optimizer.zero_grad()
    model(mg.randn(4, 5, 8)).square().mean().backward()
    optimizer.step()
    parts["schedule"].step()
mg.save({name: part.state_dict() for name, part in parts.items()} | {"rng": mg.get_rng_state()}, target)
"""


def test_three_steps_and_three_more_in_a_new_process_are_six_steps(tmp_path):
    for args in [(6, "", "six"), (3, "", "three"), (3, "three", "resumed")]:
        subprocess.run(python(TRAINING, *args), cwd=tmp_path, check=True)
    six, three, resumed = (described(mg.load(tmp_path / name)) for name in ("six", "three", "resumed"))
    assert resumed == six != three
