import minigrad as mg
from minigrad.profiler import profile


def test_profile_waits_for_each_op_and_does_not_advise_compiling(gpu, monkeypatch):
    def step():
        for _ in range(12):
            x.exp()

    x, waits, synchronize = mg.ones(4, device=gpu.name), [], mg.cuda.synchronize
    monkeypatch.setattr(mg.cuda, "synchronize", lambda device: waits.append(synchronize(device)))
    step()
    with profile() as found:
        step()
    assert len(waits) == 12 and "mg.compile" not in found.key_averages().table()
    assert [(row.count, row.cpu_memory_usage) for row in found.key_averages() if row.key == "exp"] == [(12, 192)]
