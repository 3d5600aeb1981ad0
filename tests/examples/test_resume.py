"""The transformer example: killed, interrupted, resumed, and on two ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from tests.mpi import run_ranks

SCRIPT = Path(__file__).parents[2] / "examples/train_transformer.py"
STEPS = 30
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def arguments(path, *more):
    return [str(argument) for argument in (SCRIPT, "--steps", STEPS, "--checkpoint", path, *more)]


def start(path, *more):
    command = [sys.executable, *arguments(path, *more)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(path, *more):
    process = start(path, *more)
    output, errors = process.communicate()
    assert process.returncode == 0 and "Warning" not in errors, errors  # as there is when a step is not replayed
    return output


def steps_done(path):
    return len(mg.load(path)["losses"]) if path.exists() else -1


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)


def weights(path):
    return mg.cat([weight.flatten() for weight in mg.load(path)["model"].values()]).numpy()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The checkpoint and the output of a run that nothing disturbed."""
    path = tmp_path_factory.mktemp("unbroken") / "run.safetensors"
    return path, finish(path)


@posix
def test_killed_and_interrupted_runs_end_with_the_same_bits(tmp_path, unbroken):
    path, resume = tmp_path / "run.safetensors", []
    for number, saving in [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGINT, 0), (signal.SIGTERM, 0)]:
        before, drafts = max(steps_done(path), 0), set(tmp_path.glob(".*"))
        process = start(path, "--save-every", 2, *resume)
        wait_until(lambda before=before: steps_done(path) > before, process)
        if saving:
            wait_until(lambda drafts=drafts: set(tmp_path.glob(".*")) - drafts, process)
        process.send_signal(number)
        errors, resume = process.communicate()[1], ["--resume"]
        assert before < steps_done(path) < STEPS
        if number != signal.SIGKILL:
            assert process.returncode == 130
            assert errors.splitlines()[-1] == f"interrupted after step {steps_done(path)}; go on with --resume"
    assert finish(path, "--resume") == unbroken[1]
    assert weights(path).tobytes() == weights(unbroken[0]).tobytes()
    assert mg.equal(mg.load(path)["losses"], mg.load(unbroken[0])["losses"])


def test_two_ranks_match_one_process_and_report_once(tmp_path, unbroken):
    status, output, errors = run_ranks(*arguments(tmp_path / "run.safetensors"))
    assert status == 0 and "Warning" not in errors, errors
    assert output.count("held-out loss") == 1
    assert output.splitlines()[-1] == unbroken[1].splitlines()[-1]
    two, one = (mg.load(path)["model"] for path in (tmp_path / "run.safetensors", unbroken[0]))
    for name in one:
        # A key bias has no true gradient, and Adam blows its rounding errors up to whole steps.
        if not name.endswith("key.bias"):
            np.testing.assert_allclose(two[name], one[name], rtol=0, atol=1e-4, err_msg=name)


@posix
def test_interrupting_one_rank_stops_and_saves_the_job(tmp_path):
    path = tmp_path / "run.safetensors"
    code = f"""
import signal, sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
import train_transformer as example
draw, calls = example.masked_batch, []
def masked_batch(*args):
    calls.append(args)
    if len(calls) == 3 and example.distributed.get_rank() == 1:
        signal.raise_signal(signal.SIGINT)
    return draw(*args)
example.masked_batch = masked_batch
example.main(sys.argv[2:])
"""
    status, _, errors = run_ranks("-c", code, *arguments(path))
    assert (status, errors.count("interrupted after step 3"), steps_done(path)) == (130, 1, 3), errors


def test_refusals_leave_the_file_alone(tmp_path, unbroken, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    from train_transformer import main

    path, whole = tmp_path / "run.safetensors", unbroken[0].read_bytes()
    (tmp_path / "other.txt").write_text("to be or not to be " * 100)
    mg.save({"weight": mg.ones(1)}, path)
    for contents, more, message in [
        (path.read_bytes(), ["--resume"], "not a checkpoint of this example"),
        (whole, [], "exists: add --resume"),
        (whole, ["--resume", "--steps", 31], "--steps 30, but this one has 31"),
        (whole, ["--resume", "--length", 40], "--length 32, but this one has 40"),
        (whole, ["--resume", "--text", tmp_path / "other.txt"], "text checksum"),
        (whole[:-1], ["--resume"], "truncated"),
        (whole, ["--resume", "--checkpoint", tmp_path / "none"], "No such file"),
        (whole, ["--checkpoint", tmp_path / "no/folder"], "No such file"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
            main(arguments(path, *more)[1:])
        assert path.read_bytes() == contents


@pytest.mark.parametrize("flags", [[], ["--no-compile"]])
def test_a_run_that_the_first_release_began_ends_as_it_did_there(tmp_path, monkeypatch, flags):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    import train_transformer as example

    monkeypatch.setattr(example, "LAYERS", 1)  # the fixture's, to keep it small
    monkeypatch.setattr(example, "WIDTH", 8)
    path, text = tmp_path / "run.safetensors", tmp_path / "text.txt"
    path.write_bytes((SCRIPT.parents[1] / "tests/fixtures/transformer-example-v1.safetensors").read_bytes())
    text.write_text("to be or not to be " * 100)
    assert steps_done(path) == 10
    example.main(["--steps", "20", "--text", str(text), "--checkpoint", str(path), "--resume", *flags])
    assert mg.load(path)["losses"][-3:].tolist() == pytest.approx([1.913925, 1.929718, 1.921669], abs=1e-5)
