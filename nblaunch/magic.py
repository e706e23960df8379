"""Launching a cell."""

from __future__ import annotations

from typing import Any

from nblaunch import kept_ranks
from nblaunch.cell import analyse, compile_setup
from nblaunch.errors import OptionError
from nblaunch.flags import MagicLine, parse_line
from nblaunch.launch import launch, launch_folds, machines_for
from nblaunch.planning.options import split_fold_options
from nblaunch.shipping import setup_cells


def run_cell(shell: Any, line: str, body: str) -> Any:
    flags = parse_line(line)
    if body.lstrip().startswith("%%distributed"):
        raise OptionError("This cell has %%distributed twice. Put all of the flags on one line.")
    if flags.setup:
        return _run_setup(shell, line, body)
    if flags.folds is not None:
        return _run_folds(shell, flags, line, body)
    if flags.keep or kept_ranks.are_up():
        return kept_ranks.run_cell(shell, flags, line, body)
    with machines_for(flags.options, shell.user_ns) as machines:
        cell, needs = analyse(shell, flags, line, body, machines.plan.world_size)
        run = launch(machines, cell, shell.user_ns, needs, flags.background)
    return run if flags.background else next((value for value in run.wait() if value is not None), None)


def _run_setup(shell: Any, line: str, body: str) -> Any:
    # Front ends say which cell this is, so that an edited one replaces its earlier self.
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    metadata = request.get("metadata") or {}
    place = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return setup_cells.run_and_record(place or body, body, *compile_setup(shell, line, body), shell.user_ns)


def _run_folds(shell: Any, flags: MagicLine, line: str, body: str) -> Any:
    options, rest = split_fold_options(flags.options)
    cell, needs = analyse(shell, flags, line, body, options.ranks_per_fold)
    with machines_for(rest, shell.user_ns) as machines:
        run = launch_folds(machines, options, cell, shell.user_ns, needs, flags.background)
    if flags.background:
        return run
    run.wait()
    return run.values if any(value is not None for value in run.values) else None


def run_command(line: str) -> None:
    words = line.partition("#")[0].lower().split()
    if words == ["status"]:
        print(kept_ranks.status())
        for each in setup_cells.recorded.values():
            print(f"Setup cell: {each.source.strip().partition(chr(10))[0]}")
    elif words in (["stop"], ["stop", "--discard"]):
        kept_ranks.stop(discard=len(words) == 2)
    elif words == ["clear-setup"]:
        setup_cells.recorded.clear()
    elif words[:1] == ["doctor"]:
        from nblaunch.doctor import doctor

        doctor(parse_line(line.strip()[len("doctor") :]).options)
    else:
        raise OptionError(
            "%distributed takes `status`, `stop`, `stop --discard`, `clear-setup` or `doctor`. "
            "To run a cell, write %%distributed on its very first line."
        )
