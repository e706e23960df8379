"""`python -m tests.differential` runs any number of further seeds."""

import textwrap

import pytest

from tests.differential.compare import difference, first_difference
from tests.differential.notebooks import FIRST_LINE, KINDS, STATE, WORLD, as_text, generate

# Each of these once differed.
FOUND = [("background", 3003754)] + [
    ("kept", seed)
    for seed in (
        16,
        18,
        103,
        153,
        174,
        179,
        191,
        212,
        215,
        223,
        288,
        346,
        741,
        972,
        1309,
        2238,
        2240,
        2771,
        4496,
        1000358,
        2003458,
    )
]


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_in_one_interpreter(kind):
    seeds = [*range(30), *(seed for each, seed in FOUND if each == kind)]
    assert not "\n\n".join(filter(None, (difference(kind, seed) for seed in seeds)))


def as_cell(step, kind):
    if step.how in ("same", "split"):
        flags = " --keep" * (kind == "kept") + f" --out {step.out}" * bool(step.out)
        return f"%%distributed 2{flags}\n{step.code.replace('worker', 'rank')}"
    work = f"def work(worker):\n{textwrap.indent(step.code, '    ')}\n"
    return {
        "plain": step.code,
        "function": work + "notebook_launcher(lambda rank: work(rank), 2)",
        "folds": work + "nblaunch.run_folds(work, 2)",
        "start": f"%%distributed 2 --background\n{step.code}",
        "wait": "nblaunch.last_run().wait()",
        "stop": "%distributed stop",
    }[step.how]


@pytest.mark.parametrize("kind", KINDS)
def test_in_a_kernel(nb, kind):
    for seed in range(10_000, 10_008):
        steps, outcomes = generate(kind, seed), []
        for cells in ([step.plainly() for step in steps], [as_cell(step, kind) for step in steps]):
            nb.run(f"x = y = None\ndel x, y\n{WORLD}\n{FIRST_LINE}")
            failures = [nb.start(cell).finish().error is not None for cell in cells]
            outcomes.append((failures, nb.get(STATE)))
        assert outcomes[0] == outcomes[1], f"seed {seed} {first_difference(*outcomes)}\n{as_text(steps)}"
