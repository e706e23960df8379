"""Launching a cell."""

from __future__ import annotations

import sys
from typing import Any

from nblaunch import phrases
from nblaunch.cell import analyse
from nblaunch.errors import OptionError
from nblaunch.flags import MagicLine, parse_line
from nblaunch.launch import launch, launch_folds, launch_on_kept, machines_for
from nblaunch.planning.options import parse_options, split_fold_options
from nblaunch.run.kept import KeptRanks
from nblaunch.shipping.work import Cell

_kept: KeptRanks | None = None


def run_cell(shell: Any, line: str, body: str) -> Any:
    flags = parse_line(line)
    if body.lstrip().startswith("%%distributed"):
        raise OptionError("This cell has %%distributed twice. Put all of the flags on one line.")
    if flags.folds is not None:
        return _run_folds(shell, flags, line, body)
    if flags.keep or _kept:
        return _run_on_kept(shell, flags, line, body)
    with machines_for(flags.options, shell.user_ns) as machines:
        cell, needs = analyse(shell, flags, line, body, machines.plan.world_size)
        run = launch(machines, cell, shell.user_ns, needs, flags.background)
    return run if flags.background else next((value for value in run.wait() if value is not None), None)


def _run_folds(shell: Any, flags: MagicLine, line: str, body: str) -> Any:
    options, rest = split_fold_options(flags.options)
    cell, needs = analyse(shell, flags, line, body, options.ranks_per_fold)
    with machines_for(rest, shell.user_ns) as machines:
        run = launch_folds(machines, options, cell, shell.user_ns, needs, flags.background)
    if flags.background:
        return run
    run.wait()
    return run.values if any(value is not None for value in run.values) else None


def _run_on_kept(shell: Any, flags: MagicLine, line: str, body: str) -> Any:
    global _kept
    options = parse_options(flags.options)
    if flags.background or options.max_restarts or options.num_nodes > 1:
        raise OptionError("Kept ranks go with none of --background, --max-restarts and --nnodes.")
    if not (kept := _kept):
        with machines_for(flags.options, shell.user_ns) as machines:
            kept = KeptRanks(machines, shell.user_ns)
    try:
        plan = kept.plan_for(options)
        kept.refuse_if_broken()
        cell, needs = analyse(shell, flags, line, body, plan.world_size, kept.ledger.names_in_ranks())
        return launch_on_kept(kept, plan, cell._replace(out=cell.out or ()), needs).wait()[0]
    finally:
        if kept.has_run:
            _kept = kept
        else:  # they never got as far as a cell, so there is nothing to keep
            kept.end()


def run_command(line: str) -> None:
    words = line.partition("#")[0].lower().split()
    if words == ["status"]:
        print(_kept.describe() if _kept else "No ranks are being kept.")
    elif words in (["stop"], ["stop", "--discard"]):
        _stop_kept(discard=len(words) == 2)
    elif words[:1] == ["doctor"]:
        from nblaunch.doctor import doctor

        doctor(parse_line(line.strip()[len("doctor") :]).options)
    else:
        raise OptionError(
            "%distributed takes `status`, `stop`, `stop --discard` or `doctor`. "
            "To run a cell, write %%distributed on its very first line."
        )


def keeps_ranks() -> bool:
    return _kept is not None


def _stop_kept(discard: bool) -> None:
    global _kept
    if not _kept:
        return
    kept, _kept = _kept, None
    try:
        if not discard:
            _bring_back(kept)
    finally:
        kept.end()


def _bring_back(kept: KeptRanks) -> None:
    if not kept.can_answer():
        print("nblaunch: Rank 0 is gone, so nothing comes back.", file=sys.stderr)
        return
    if conflicts := kept.ledger.conflicts():
        print(
            f"nblaunch: {phrases.quoted(conflicts)} changed on both sides. The ranks' changes stand.", file=sys.stderr
        )
    cell = Cell(compile("", "<stop>", "exec"), None, (), False, None, (), skipped=frozenset(kept.ledger.redefined()))
    run = launch_on_kept(kept, kept.plan_for(parse_options({})), cell, None)
    run.wait()
