import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, folder, *args):
    return subprocess.run([sys.executable, EXAMPLES / name, *args], cwd=folder, capture_output=True, text=True)


def test_custom_layers_learn_the_spirals(tmp_path):
    result = run("custom_layer.py", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "the gradients of all 16 parameters are right" in result.stdout
    assert "LowRank backward" in result.stdout and "Sequential.1 (Block)" in result.stdout and not result.stderr
    low, high = map(float, re.search(r"widths went from 1 to between (\S+) and (\S+)", result.stdout).groups())
    assert low < 0.9 and high > 1.1
    assert float(re.search(r"accuracy on new points: (\S+)%", result.stdout)[1]) > 97


def test_bug_is_found_explained_and_fixed(tmp_path):
    result = run("gradient_check.py", tmp_path)
    assert result.returncode == 0, result.stderr
    for text in ("parameter embed.weight", "Mix.backward", "a missing transpose", "gradcheck returns True"):
        assert text in result.stdout


@pytest.mark.parametrize("args", [("--steps", "0"), ("--device", "tpu")])
def test_bad_option_gives_one_line(tmp_path, args):
    result = run("custom_layer.py", tmp_path, *args)
    assert result.returncode and "error:" in result.stderr and "Traceback" not in result.stderr
