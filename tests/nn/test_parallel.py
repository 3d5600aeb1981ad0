from tests.mpi import run_ranks

PROGRAM = """
import contextlib, copy
import minigrad as mg
from minigrad import distributed, nn

class Model(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean(), "other": x}

distributed.init_process_group("gloo")
rank = distributed.get_rank()
mg.manual_seed(rank)
model = Model(3, 2).double()
model.register_buffer("rank", mg.zeros(1))
model.unused = nn.Parameter(mg.ones(1))
wrapped, alone = nn.parallel.DistributedDataParallel(model), copy.deepcopy(model)
optimizers = [mg.optim.SGD(each.parameters(), lr=0.1) for each in (wrapped, alone)]
mg.manual_seed(5)
for batch in mg.randn(3, 2, 2, 4, 3, dtype=mg.float64):  # step, rank, part
    for part, x in enumerate(batch[rank]):
        model.rank.fill_(rank)
        with contextlib.nullcontext() if part else wrapped.no_sync():
            (wrapped(x)["loss"] / 2).backward()
        assert model.rank == rank * part
    alone(batch)["loss"].backward()
    assert model.unused.grad is None and mg.allclose(model.weight.grad, alone.weight.grad, 1e-12, 0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
print(next(iter(wrapped.state_dict())))
"""


def test_two_ranks_train_as_one_process_does():
    status, output, errors = run_ranks("-c", PROGRAM)
    assert (status, output.count("module.weight")) == (0, 2), errors
