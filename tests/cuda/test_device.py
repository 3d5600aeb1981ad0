"""Levels 3 and 4: moving between devices, not waiting for them, and the errors."""

import copy
import pickle
import subprocess
import sys
import weakref
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.runtime import cuda
from minigrad.runtime.cuda_jobs import KernelJob
from minigrad.runtime.devices import backend_for, backend_of
from minigrad.serialization import load, save
from minigrad.utils.checkpoint import checkpoint

from .workloads import FLOATS


@pytest.mark.parametrize("dtype", [*FLOATS, mg.int64, mg.uint8, mg.bool], ids=str)
def test_tensors_move_both_ways(dtype, gpu):
    x = mg.arange(6).reshape(2, 3).to(dtype).T
    there = x.to("cuda")
    assert (there.device, there.is_cuda, there.dtype) == ("cuda:0", True, dtype) and there.cuda() is there
    for each in (there, copy.deepcopy(there), pickle.loads(pickle.dumps(there))):
        assert each.is_cuda and each.cpu().tolist() == x.tolist()
    assert there[1, 1].item() == x[1, 1].item() and "device='cuda:0'" in repr(there)
    with pytest.raises(TypeError, match=r"call \.cpu\(\) first"):
        there.numpy()


def test_gradients_cross_devices(gpu):
    x = mg.tensor([1.0, 2.0], requires_grad=True)
    (x.to(gpu.name) ** 2).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == ("cpu", [2, 4])


def test_checkpoint_files_move_between_devices(gpu, tmp_path):
    saved = nn.Linear(3, 2).to(gpu.name, mg.bfloat16).state_dict()
    save(saved, tmp_path / "model.safetensors")
    for device in ("cpu", gpu.name):
        weight = load(tmp_path / "model.safetensors", map_location=device)["weight"]
        assert (weight.device, weight.dtype, weight.tolist()) == (device, mg.bfloat16, saved["weight"].tolist())


def test_anomaly_mode_sees_a_nan_on_the_gpu(gpu):
    x = mg.zeros(3, device=gpu.name, requires_grad=True)
    with pytest.raises(RuntimeError, match="sqrt"), mg.autograd.detect_anomaly():
        (x.sqrt() * 0).sum().backward()


def test_views_and_copies_are_told_apart(gpu):
    x = mg.zeros(2, 3, 4, device=gpu.name)
    x[:, 1:].view(2, 8).add_(1)
    x.mT.reshape(-1).add_(1)
    assert x.sum().item() == 16
    with pytest.raises(RuntimeError, match="use reshape"):
        x.mT.view(-1)
    with pytest.raises(RuntimeError, match="expanded"):
        x[:1].expand(2, 3, 4).add_(1)
    with pytest.raises(RuntimeError, match="expanded"):
        x[0, 0].expand(3, 4)[0] = 1


@contextmanager
def no_traffic(machine):
    if machine is None:
        with pytest.importorskip("cupyx").allow_synchronize(False):
            yield
    else:
        mg.zeros(1, device="cuda")[[0]]  # the first check of a process uploads the place where faults are noted
        machine.forget()
        yield
        assert set(machine.calls) <= {"kernel", "product", "upload"}
        assert all(upload.is_table for upload in machine.uploads)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_training_step_neither_waits_nor_copies(autocast, gpu):
    model = nn.Sequential(nn.Embedding(11, 16, padding_idx=0), nn.BertLayer(16, 2), nn.Linear(16, 11)).to(gpu.name)
    optimizer = mg.optim.AdamW(model.parameters(), lr=0.02)
    ids = mg.randint(11, (4, 8), device=gpu.name)
    losses = []
    with no_traffic(gpu.machine):
        for _ in range(8):
            with mg.autocast(enabled=autocast):
                loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.detach())
    assert losses[-1].item() < losses[0].item() / 2
    with pytest.raises(Exception, match=r"assert|synchronization was detected"), no_traffic(gpu.machine):
        loss.item()


def test_an_upload_of_data_counts_as_traffic(machine):
    weights = [mg.ones(4, device="cuda") for _ in range(8)]
    with no_traffic(machine):
        mg.cat(weights)
    assert machine.uploads
    with pytest.raises(AssertionError), no_traffic(machine):
        mg.cat([*weights, mg.tensor([1.0], device="cuda")])


@pytest.mark.parametrize("read", [lambda x: x.tolist(), lambda x: mg.cuda.synchronize()], ids=["read", "synchronize"])
@pytest.mark.parametrize(
    ("use", "bad", "message"),
    [
        (lambda x, n: F.embedding(n, x), 3, "embedding: index 3 is out of range for size 3"),
        (lambda x, n: F.embedding(n.int(), x), -1, "embedding: index -1 "),
        (lambda x, n: F.cross_entropy(x, n), 2**40, f"cross_entropy: index {2**40} is out of range for size 5"),
        (lambda x, n: x[:, n.repeat(400)[::2]], -6, "index: index -6 "),
    ],
    ids=["id", "negative id", "label", "index"],
)
def test_bad_ids_raise_at_the_next_read_and_only_once(use, bad, message, read, gpu):
    x, good = mg.ones(3, 5, device=gpu.name), mg.tensor([0, 2, 1], device=gpu.name)
    use(x, good)
    out = use(x, mg.tensor([0, bad, 1], device=gpu.name))
    F.one_hot(good + 7, 3)  # the first mistake is the one reported
    with pytest.raises(IndexError, match=message):
        read(out)
    read(use(x, good))


def test_ignored_labels_pass_and_an_empty_axis_has_no_index(gpu):
    labels = mg.tensor([-100, 1], device=gpu.name)
    assert F.cross_entropy(mg.zeros(2, 4, device=gpu.name), labels).item() == pytest.approx(np.log(4))
    with pytest.raises(IndexError, match="index -100 is out of range for size 0"):
        mg.zeros(0, device=gpu.name)[labels[:1]] = 1.0
        mg.cuda.synchronize()


@pytest.mark.parametrize("op", [mg.add, mg.matmul, F.linear, lambda x, y: mg.cat([x, y]), lambda x, y: x.add_(y)])
def test_mixed_devices(op, gpu):
    here, there = mg.ones(2, 2), mg.ones(2, 2, device=gpu.name)
    op(there, there.clone())
    with pytest.raises(RuntimeError, match=r"different devices, cuda:0 and cpu; move one with \.to\('cuda:0'\)"):
        op(there, here)
    with pytest.raises(RuntimeError, match="different devices, cpu and cuda:0"):
        op(here, there)


def test_two_gpus(machine):
    first, second = mg.ones(2, device="cuda:0"), mg.ones(2, device="cuda:1")
    with pytest.raises(RuntimeError, match="different devices, cuda:0 and cuda:1"):
        first + second
    total = first.to("cuda:1") + second
    assert (total.device, total.tolist()) == ("cuda:1", [2, 2])
    F.one_hot(mg.tensor([5], device="cuda:1"), 2)
    mg.cuda.synchronize(0)
    with pytest.raises(IndexError, match="one_hot: index 5"):
        mg.cuda.synchronize("cuda:1")


def test_devices_that_do_not_exist(gpu):
    count = mg.cuda.device_count()
    assert mg.cuda.is_available() and count > 0
    with pytest.raises(RuntimeError, match=f"no device cuda:{count}: CUDA finds {count}"):
        mg.ones(1, device=f"cuda:{count}")
    with pytest.raises(ValueError, match="expected a CUDA device, got cpu"):
        mg.cuda.synchronize("cpu")


def test_out_of_memory(gpu):
    with pytest.raises(MemoryError, match=r"allocating 4,398,046,511,104 bytes.*smaller batch"):
        mg.empty(1 << 40, device=gpu.name)
    assert mg.ones(2, device=gpu.name).sum().item() == 2


@pytest.mark.usefixtures("no_garbage")
def test_memory_is_counted_and_given_back(gpu):
    mg.cuda.reset_peak_memory_stats()
    before = mg.cuda.memory_allocated()
    x = mg.zeros(1 << 18, device=gpu.name).exp()
    assert (mg.cuda.memory_allocated() - before, mg.cuda.max_memory_allocated() - before) == (1 << 20, 2 << 20)
    del x
    assert mg.cuda.memory_allocated(gpu.name) == before <= mg.cuda.max_memory_allocated(0) - (2 << 20)
    mg.cuda.reset_peak_memory_stats()
    assert mg.cuda.max_memory_allocated() == before
    reserved = mg.cuda.memory_reserved()
    mg.cuda.empty_cache()
    assert before <= mg.cuda.memory_reserved() < reserved
    assert gpu.machine is None or "free pinned memory" in gpu.machine.calls


@pytest.mark.usefixtures("no_garbage")
def test_a_moved_tensor_takes_only_its_own_size(gpu):
    x = mg.ones(512, 512).T
    mg.cuda.reset_peak_memory_stats()
    before = mg.cuda.memory_allocated()
    x.to(gpu.name)
    assert mg.cuda.max_memory_allocated() - before == 1 << 20


def test_a_large_tensor_is_uploaded_in_parts_without_waiting(gpu, monkeypatch):
    monkeypatch.setattr(cuda, "_UPLOAD_BYTES", 16)
    x = mg.arange(22.0)[::2]
    there, expected = x.to(gpu.name), x.tolist()
    x.zero_()  # the copies may not have run yet
    assert gpu.machine is None or gpu.machine.calls == ["upload"] * 3
    assert there.tolist() == expected


@pytest.mark.usefixtures("no_garbage")
def test_a_failed_check_keeps_no_tensor_alive(gpu):
    def fail():
        picked = mg.ones(3, device=gpu.name)[mg.tensor([7], device=gpu.name)]
        with suppress(IndexError):
            picked.tolist()
            pytest.fail("the bad index was not reported")

    fail()  # the first check of a process allocates the place where faults are noted
    before = mg.cuda.memory_allocated()
    fail()
    assert mg.cuda.memory_allocated() == before


def test_only_recent_kernels_stay_loaded(machine, monkeypatch):
    monkeypatch.setattr(cuda, "_backends", {})
    backend = backend_for("cuda")

    def load(number):
        job = KernelJob(
            backend=backend, code=f"// {number}", grid=(1, 1), block=(1, 1), places=(), kinds=(), words=(0,)
        )
        return backend.function(job.source())

    first, second = weakref.ref(load(0)), weakref.ref(load(1))
    for number in range(2, 1025):
        assert load(0) is first()
        load(number)
    assert first() is not None and second() is None


def test_dlpack_exports_from_a_gpu_that_is_not_current(machine):
    x = mg.ones(2, device="cuda:1")
    assert x.__dlpack__(stream=1).data.ptr == x.data_ptr()


def test_first_use_may_be_under_another_allocator(machine, monkeypatch):
    sizes = []
    monkeypatch.setattr(cuda, "_backends", {})
    with machine.cupy.cuda.using_allocator(lambda size: sizes.append(size) or machine.allocate(size)):
        assert mg.ones(3, device="cuda").tolist() == [1, 1, 1]
    assert sizes == [12]


def test_nothing_but_set_device_changes_the_current_gpu(machine):
    x = mg.ones(2, 2, device="cuda:1")
    assert (x.device, (x @ x).cumsum(0).tolist(), machine.current) == ("cuda:1", [[2, 2], [4, 4]], 0)
    mg.cuda.set_device(1)
    try:
        assert (mg.ones(1, device="cuda").device, mg.ones(1, device="cuda:0").item(), machine.current) == (
            "cuda:1",
            1,
            1,
        )
    finally:
        mg.cuda.set_device(0)


def test_cupy_arrays_become_tensors(gpu):
    array = mg.arange(4.0, device=gpu.name)._array
    copied, shared, imported = mg.tensor(array), mg.as_tensor(array), mg.from_dlpack(array)
    shared[1:] += imported[:-1]
    assert [x.tolist() for x in (copied, shared, imported)] == [[0, 1, 2, 3], [0, 1, 3, 5], [0, 1, 3, 5]]
    assert copied.is_cuda and mg.as_tensor(array, mg.int32, "cpu").numpy().tolist() == [0, 1, 3, 5]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zero_keeps_its_sign(dtype, gpu):
    made = mg.tensor(-0.0, dtype, gpu.name), mg.full((), -0.0, dtype=dtype, device=gpu.name)
    assert [str(x.item()) for x in (*made, mg.tensor(-0.0, dtype).to(gpu.name))] == ["-0.0"] * 3


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.double(),
        lambda x: x.T.bool(),
        lambda x: x.expand(2, 2, 3).sum((0, 2)),
        lambda x: x.cumsum(1),
        lambda x: mg.stack([x.argmax(1), x.argmin(1)]),
        lambda x: x.argsort(descending=True),
        lambda x: mg.searchsorted(x[1], x[0]),
        lambda x: x[[1, 0]],
    ],
)
def test_denormals_are_not_flushed(function, dtype, gpu):
    x = mg.tensor([[2e-39, 4e-39, 1e-39], [0.0, 1.5e-39, 3e-39]], dtype)
    with cpu_target("numpy"):
        assert function(x.to(gpu.name)).tolist() == function(x).tolist()


def test_one_integer_is_waited_for_only_where_a_view_needs_it(gpu):
    x, here, there = mg.zeros(3, 2, device=gpu.name), mg.tensor(1), mg.tensor(-1, device=gpu.name)
    with no_traffic(gpu.machine):
        x[here].add_(1)
        x[there] = x[here] * 2
        copy = x[there[None]]
    x[there].add_(1)
    assert (x.tolist(), copy.tolist()) == ([[0, 0], [1, 1], [3, 3]], [[2, 2]])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x, n: n // (n - 2), ZeroDivisionError, "by zero"),
        (lambda x, n: n % 0, ZeroDivisionError, "by zero"),
        (lambda x, n: n**-n, ValueError, "negative power"),
        (lambda x, n: F.binary_cross_entropy(x, x * 0), ValueError, "holds 1.5"),
        (lambda x, n: F.binary_cross_entropy(x.half(), x.half() * 0), ValueError, "holds 1.5"),
        (lambda x, n: x.repeat_interleave(n - 2), ValueError, "cannot repeat -1 times"),
    ],
)
def test_other_bad_values_raise_at_the_next_read(use, error, message, gpu):
    with pytest.raises(error, match=message):
        use(mg.tensor([0.5, 1.5], device=gpu.name), mg.tensor([1, 2], device=gpu.name)).tolist()


def test_a_python_integer_that_does_not_fit(gpu):
    with pytest.raises(OverflowError):
        mg.ones(2, dtype=mg.int64, device=gpu.name) + 2**70


def test_other_objects_are_not_taken_for_gpu_arrays():
    with pytest.raises(TypeError, match=r"NumPy or CuPy array, got builtins\.list"):
        backend_of([1.0])


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cuda, "_backends", {})
    assert (mg.cuda.is_available(), mg.cuda.device_count(), mg.cuda.max_memory_allocated()) == (False, 0, 0)
    with pytest.raises(ImportError, match=r'pip install "\.\[cuda13\]"'):
        mg.ones(1).to("cuda")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_without_a_usable_gpu(cupy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = python("import minigrad as mg, minigrad.cuda; print(mg.cuda.is_available()); mg.ones(1, device='cuda')")
    assert done.stdout == "False\n"
    assert "RuntimeError: CUDA finds no usable GPU" in done.stderr and "nvidia-smi" in done.stderr


def test_cupy_is_not_imported_until_a_gpu_is_asked_for():
    done = python("import sys, minigrad as mg, minigrad.cuda; mg.ones(2).exp(); print('cupy' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_the_stand_in_is_strict(machine):
    x, xp = mg.ones(2, device="cuda")._array, machine.cupy
    for refused in (lambda: np.asarray(x), lambda: xp.add(x, np.ones(2)), lambda: xp.sum(x, initial=0)):
        with pytest.raises(TypeError):
            refused()
    with pytest.raises(AttributeError):
        machine.expose("errstate", np.errstate)
    with pytest.raises(TypeError):
        xp.cuda.Stream().begin_capture(1, 2)


@pytest.mark.parametrize(("atomic", "harmless", "wrong"), [(False, 1, 1 + 1e-6), (True, 1 + 1e-6, 1.02)])
def test_a_checkpoint_does_not_wait_and_allows_rounding_only_after_atomic_sums(atomic, harmless, wrong, gpu):
    x, factors = mg.randn(64, 8, device=gpu.name, requires_grad=True), [1, harmless, 1, wrong]

    def function(x):
        x = x.index_add(0, mg.arange(64, device=gpu.name) // 2, x) if atomic else x
        return (x * mg.full((), float(factors.pop(0)), device=gpu.name)).sin()

    with no_traffic(gpu.machine):
        checkpoint(function, x).sum().backward()
    x.grad.tolist()
    with pytest.raises(RuntimeError, match="checkpoint: mul has different values"):
        checkpoint(function, x).sum().backward()
        x.grad.tolist()


@pytest.mark.parametrize("export", [mg.from_dlpack, mg.Tensor.data_ptr])
def test_a_bad_index_raises_before_another_library_sees_its_result(export, gpu):
    picked = mg.ones(3, device=gpu.name)[mg.tensor([0, 7], device=gpu.name)]
    with pytest.raises(IndexError, match="index 7"):
        export(picked)


def test_pytorchs_file_loads_onto_a_gpu_with_its_views(torch, gpu, tmp_path):
    x = torch.arange(12.0).reshape(3, 4)
    torch.save([x, x.T[1:], x[3:], x.bfloat16()[1]], tmp_path / "x.pt")
    whole, part, empty, half = mg.load(tmp_path / "x.pt", map_location=gpu.name)
    part += 1
    x.T[1:] += 1
    assert whole.is_cuda and (whole.tolist(), empty.shape, half.tolist()) == (x.tolist(), (0, 4), [4, 5, 6, 7])
