import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
CODE = """
import runpy, sys
folder, required, *scripts = sys.argv[1:]
sys.path.insert(0, folder)

class OnlyRequired:
    def find_spec(self, name, path, target=None):
        if path is None and name not in {*required.split(), *sys.stdlib_module_names} and not name.startswith("_"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, OnlyRequired())
for script in scripts:
    sys.argv = [script, "--help"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        assert end.code == 0, script
"""


def test_every_example_shows_its_help_with_only_the_required_packages():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    files = sorted((ROOT / "examples").glob("*.py"))
    required = ["minigrad", *(re.match(r"\w+", each)[0] for each in dependencies), *(path.stem for path in files)]
    scripts = [path for path in files if "__main__" in path.read_text("utf-8")]
    command = [sys.executable, "-c", CODE, ROOT / "examples", " ".join(required), *scripts]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^usage: (\S+)", done.stdout) == [path.name for path in scripts]
