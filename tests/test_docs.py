"""The examples in the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BEFORE_THE_README = """
import torch.nn.functional as F
from tqdm.auto import tqdm
model, loader = nn.Linear(2, 2), torch.utils.data.DataLoader([(torch.randn(2), 1)] * 8, 4, shuffle=True)
start = model.weight.clone()
def evaluate(trained): assert not torch.equal(trained.weight, start)
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)],
    ids=lambda page: page.name,
)
def test_examples(nb, page):
    nb.run(BEFORE_THE_README)
    for cell in examples(page):
        nb.run(cell)
    assert nb.get("nblaunch.last_run().done")
