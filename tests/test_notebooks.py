"""The example notebooks run from top to bottom. Each asserts its own result."""

import json
from pathlib import Path

import pytest

KERNEL_VARIABLES = {"PIP_NO_INDEX": "1"}  # the install cells find everything there
ROOT = Path(__file__).parents[1]
NOTEBOOKS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.xla] * (path.stem == "tpu"))
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


def run_notebook(nb, path):
    """Returns all that it showed."""
    shown = ""
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            run = nb.fail if "raises-exception" in cell["metadata"].get("tags", ()) else nb.run
            done = run("".join(cell["source"]), answers=["p text", "q"])
            shown += f"{done.text}\n{done.error or ''}\n"
    return shown


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_example(nb, path):
    shown = run_notebook(nb, path)
    expected = {
        "cross_validation": ["Reused from"],
        "debugging": ["rank 1 raised ValueError", "[rank 1] 'n/a'", "time.sleep(600)"],
        "kept_and_sharded": ["[ranks 0-1] rows of the first layer here: 64", "Brought back `model`"],
        "quickstart": ["once, divided", "Test accuracy"],
        "tpu": ["8 ranks on TPU"],
    }
    assert all(text in shown for text in expected.get(path.stem, ["2 ranks"])), shown
    assert "ERROR" not in shown and "Couldn't come back" not in shown, shown
