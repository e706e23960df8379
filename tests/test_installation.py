"""The quickstart's own install cell, in an environment that has everything but nblaunch."""

import json
import subprocess
import sys
import sysconfig
import venv
from contextlib import closing
from pathlib import Path

import pytest

from tests.jupyter import Notebook
from tests.test_notebooks import ROOT, run_notebook


def wheel(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_address(folder):
    """Of a repository with the files as they are now."""
    git = ["git", f"--git-dir={folder}/repository.git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for words in (["add", "nblaunch", "pyproject.toml", "README.md", ".gitignore"], ["commit", "--quiet", "-m", "."]):
        subprocess.run([*git, f"--work-tree={ROOT}", *words], cwd=ROOT, check=True)
    return f"git+file://{folder}/repository.git"


@pytest.mark.parametrize("source", [wheel, git_address])
def test_the_quickstart_runs_outside_the_checkout(tmp_path, source):
    venv.create(tmp_path / "env")
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "nblaunch" not in each.name:
            (packages / each.name).symlink_to(each)
    example = (ROOT / "notebooks/quickstart.ipynb").read_text()
    assert json.dumps('source = ".."')[1:-1] in example
    (tmp_path / "copy.ipynb").write_text(example.replace('\\"..\\"', f'\\"{source(tmp_path)}\\"'))
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # to pip, that 0 turns isolation off
    with closing(Notebook(tmp_path, python=str(tmp_path / "env/bin/python"), **offline)) as nb:
        assert nb.get("__import__('importlib.util').util.find_spec('nblaunch')") is None
        assert "Test accuracy" in run_notebook(nb, tmp_path / "copy.ipynb")
        assert nb.get("nblaunch.__file__").startswith(str(packages))
    assert (packages / "nblaunch/py.typed").exists() and (packages / "nblaunch/view/panel.css").exists()
    subprocess.run([tmp_path / "env/bin/nblaunch", "--help"], cwd=tmp_path, check=True)
