import subprocess
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributed as dist
from minigrad.runtime.cores import available_cores
from tests.mpi import run_ranks

START = """
import sys, time
import minigrad as mg
from minigrad import distributed as dist, nn
dist.init_process_group()
rank, size = dist.get_rank(), dist.get_world_size()
"""

JOB = (
    START
    + """
dist.init_process_group()
dist._BUCKET_BYTES = 1000  # several buckets, and tensors that are larger than one
dist._MESSAGE_BYTES = 400  # and messages that go in pieces
results = {"place": (rank, dist.get_local_rank(), size), "threads": mg.get_num_threads()}

for name, cut in {"halves": 4, "uneven": 7, "all on one": 8, "compiled": 3}.items():
    mg.manual_seed(rank)
    model = nn.Sequential(nn.BertLayer(16, 2, dropout=0.0), nn.Flatten(), nn.Linear(80, 3))
    dist.broadcast_parameters(model)
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        weight = {"halves": {}, "compiled": {"weight": (y >= 0).sum()}}.get(name, {"weight": len(x)})
        dist.average_gradients(model.parameters(), **weight)
        optimizer.step()

    # One rank replays while the other runs plainly.
    train = mg.compile(train, fullgraph=True, disable=name != "compiled" or rank == size - 1)
    mg.manual_seed(5)
    for step in range(5):
        x, y = mg.randn(8, 5, 16), mg.randint(3, (8,))
        if size > 1:
            x, y = (whole.split([cut, 8 - cut])[rank] for whole in (x, y))
        train(x, y)
    assert not hasattr(train, "_explain") or "exchange" in str(mg.autograd.explain(train))
    results[name] = mg.cat([p.flatten() for p in model.parameters()])

dtypes = [mg.bfloat16, mg.float16, mg.float64, mg.float32, mg.float32]
parameters = [nn.Parameter(mg.ones((), dtype=dtype)) for dtype in dtypes]
for p in parameters[: 3 + rank]:
    p.grad = mg.full_like(p, 60000 if p.dtype == mg.float16 else 1 + rank + 2**-40)
dist.average_gradients(parameters)
results["grads"] = [None if p.grad is None else p.grad.item() for p in parameters]

for op in ("sum", "avg", "min", "max"):
    x = mg.tensor([[1, 2], [3, 4]], dtype=mg.bfloat16).T.mul_(1 + rank)
    dist.all_reduce(x, op)
    results[op] = x.tolist()
flag, big = mg.tensor(rank == 1), mg.tensor([2**60 + rank])
dist.all_reduce(flag, "max")
dist.broadcast(big, size - 1)
dist.broadcast(mg.zeros(0))
dist.barrier()
mg.save(results | {"flag": flag.item(), "big": big.item()}, f"{rank}-of-{size}")
"""
)


def test_two_ranks_match_one_process(tmp_path):
    status, _, errors = run_ranks("-c", JOB, cwd=tmp_path)
    assert status == 0, errors
    subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, check=True)
    alone, *ranks = (mg.load(tmp_path / name) for name in ("0-of-1", "0-of-2", "1-of-2"))
    for name in ("halves", "uneven", "all on one", "compiled"):
        assert mg.equal(ranks[0][name], ranks[1][name])
        print(name, (ranks[0][name] - alone[name]).abs().max().item())
        np.testing.assert_allclose(ranks[0][name], alone[name], rtol=0, atol=2e-6)
    for rank, got in enumerate(ranks):
        assert got["place"] == (rank, rank, 2)
        assert got["threads"] == max(1, available_cores() // 2)
        assert got["grads"] == [1.5, 60000, 1.5 + 2**-40, 1.0, None]
        assert (got["sum"], got["avg"]) == ([[3, 9], [6, 12]], [[1.5, 4.5], [3, 6]])
        assert (got["min"], got["max"]) == ([[1, 3], [2, 4]], [[2, 6], [4, 8]])
        assert (got["flag"], got["big"]) == (True, 2**60 + 1)


FAILURES = {
    "exception": ("time.sleep(600) if rank == 0 else 1 / 0", "ZeroDivisionError"),
    "exit": ("dist.barrier() if rank == 0 else sys.exit('no data')", "no data"),
    "early finish": ("for _ in range(2 - rank): dist.barrier()", "rank 0 is at barrier, and rank 1 at its exit"),
    "no output left": ("dist.barrier() if rank == 0 else sys.stderr.close()", ""),
    "other shapes": ("dist.broadcast_parameters(nn.Linear(2 + rank, 3 - rank))", "differ in number, shape or dtype"),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failing_rank_ends_the_job(kind):
    code, message = FAILURES[kind]
    status, _, errors = run_ranks("-c", START + code)
    assert status != 0
    assert message in errors


def test_a_killed_rank_ends_the_job():
    # This launcher's status is 0 after a kill, so look at how far rank 0 came.
    code = "import signal; print('started', flush=True); dist.barrier()\n"
    code += "dist.barrier() if rank == 0 else signal.raise_signal(9); print('finished')"
    _, output, _ = run_ranks("-c", START + code)
    assert "started" in output
    assert "finished" not in output


def test_a_lone_process_imports_no_optional_package():
    code = "print(rank, size, {'mpi4py', 'huggingface_hub', 'tokenizers', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", START + code], text=True).strip() == "0 1 set()"


def test_a_launched_process_never_trains_alone(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RuntimeError, match="init_process_group"):
        dist.average_gradients([])
    with pytest.raises(ImportError, match=r"\.\[mpi\]"):
        dist.init_process_group()


def test_pytorchs_arguments(monkeypatch):
    dist.init_process_group("nccl", world_size=1, rank=0)
    assert dist.is_initialized()
    dist.all_reduce(mg.ones(1), op=dist.ReduceOp.AVG)
    dist.destroy_process_group()
    assert not dist.is_initialized()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="mpiexec -n 2"):
        dist.init_process_group("gloo")


def test_bad_arguments():
    with pytest.raises(ValueError, match="'mean'"):
        dist.all_reduce(mg.ones(1), "mean")
    with pytest.raises(TypeError, match="int64"):
        dist.all_reduce(mg.tensor(1), "avg")
    with pytest.raises(ValueError, match="no rank 1"):
        dist.broadcast(mg.ones(1), 1)
    with pytest.raises(ValueError, match="weight"):
        dist.average_gradients([], weight=-1)
