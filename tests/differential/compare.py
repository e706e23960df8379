"""One generated notebook, run both ways in this interpreter."""

import functools
import random
import warnings
from unittest import mock

from nblaunch.shipping import packer, sync, workspace
from tests.differential.notebooks import FIRST_LINE, STATE, WORLD, as_text, generate
from tests.differential.simulation import Keeping, Launching, Plain


@functools.cache
def _world():
    return compile(WORLD, "<world>", "exec")


def _outcome(notebook, steps, run):
    exec(_world(), notebook.namespace)
    exec(FIRST_LINE, notebook.namespace)
    errors = [run(step) for step in steps]
    return errors, eval(STATE, notebook.namespace)


def first_difference(one, other, path=""):
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)) and len(one) == len(other):
        pairs = enumerate(zip(one, other, strict=True))
        return next(first_difference(a, b, f"{path}[{index}]") for index, (a, b) in pairs if a != b)
    return f"at {path}: {str(one)[:300]} in a plain run, and {str(other)[:300]}"


def difference(kind, seed):
    """None, or a report with the shortest notebook that still differs."""
    if not (report := _difference(kind, seed, steps := generate(kind, seed))):
        return None
    for line in reversed([line for step in steps for line in step.code.splitlines() if line != "pass"]):
        shorter = [
            step._replace(code=f"\n{step.code}\n".replace(f"\n{line}\n", "\n").strip() or "pass") for step in steps
        ]
        if still := _difference(kind, seed, shorter):
            steps, report = shorter, still
    return f"{kind} {seed}: {report}\n{as_text(steps)}"


def _difference(kind, seed, steps):
    chance = random.Random(seed)
    plain, notebook = Plain(), Keeping(lambda: chance.random() < 0.15) if kind == "kept" else Launching()
    # Otherwise only large values would take these paths.
    offers = mock.patch.object(workspace, "WORTH_OFFERING_BYTES", chance.choice([0, 2**20]))
    sweeps = mock.patch.object(sync, "SWEEP_AFTER_BYTES", chance.choice([0, 2**20]))
    loggers = mock.patch.object(packer, "read_logger_setups", list)  # the ranks would set up this very process
    with warnings.catch_warnings(), offers, sweeps, loggers:
        warnings.simplefilter("ignore")
        expected = _outcome(plain, steps, lambda step: plain.plain(step.plainly()))
        found = _outcome(
            notebook, steps, lambda step: getattr(notebook, step.how)(step.code, *filter(None, [step.out]))
        )
        notes = [note for note in notebook.notes if not note.startswith(("The function changed", "Rank 0 didn't bind"))]
    if found == expected and not notes:
        return None
    return f"{first_difference(expected, found) if found != expected else ''} {notes}"
