"""Two ranks, each on a GPU of its own."""

from pathlib import Path

import pytest

import minigrad as mg
from tests.mpi import run_ranks

STAND_IN = """
import pathlib, sys, tempfile
import cupy
from minigrad.runtime import cublas
from tests.cuda.conftest import new_machine
machine = new_machine(cupy, pathlib.Path(tempfile.mkdtemp(dir=sys.argv[1])))
sys.modules["cupy"], cublas.library = machine.cupy, lambda name="cublas": machine.cublas
"""

JOB = """
import minigrad as mg
from minigrad import distributed as dist, nn
dist.init_process_group()
mg.cuda.set_device(dist.get_local_rank())
results = []
for device in ("cpu", "cuda"):
    mg.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    dist.broadcast_parameters(model)
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1)

    @mg.compile(fullgraph=True, mode="reduce-overhead", disable=device == "cpu")
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        dist.average_gradients(model.parameters())
        optimizer.step()

    for _ in range(6):
        step(mg.randn(3, 4, device=device))
    results.append(mg.cat([p.detach().flatten() for p in model.parameters()]))
print(results[1].device, mg.allclose(results[0], results[1].cpu(), atol=1e-6))
"""


def test_two_ranks_train_as_on_the_cpu(gpu, tmp_path):
    if mg.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    status, output, errors = run_ranks(
        "-c", STAND_IN * bool(gpu.machine) + JOB, tmp_path, cwd=Path(__file__).parents[2]
    )
    assert status == 0, errors
    assert output.count("True") == 2 and "cuda:0" in output and "cuda:1" in output
