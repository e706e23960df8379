"""The notebook's kept ranks: cells run on them, and what they hold comes back before anything else can read it."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

from nblaunch import phrases
from nblaunch.cell import analyse
from nblaunch.errors import PLAIN, RED, LaunchError, OptionError, shown_as
from nblaunch.flags import MagicLine
from nblaunch.launch import ask_kept, explaining_shortages, launch_on_kept, machines_for
from nblaunch.modules import running_shell
from nblaunch.planning.options import parse_options
from nblaunch.run.kept import KeptRanks
from nblaunch.shipping.names import CellReads
from nblaunch.shipping.work import Fetch

_EXPANDED = re.compile(r"\{[^}]*\}|\$\w+")  # by IPython, in a magic's line
_MOST_NAMED = 12

_kept: KeptRanks | None = None


def are_up() -> bool:
    return _kept is not None


def status() -> str:
    return _kept.describe() if _kept else "No ranks are being kept."


def run_cell(shell: Any, flags: MagicLine, line: str, body: str) -> Any:
    global _kept
    options = parse_options(flags.options)
    if flags.background or options.max_restarts or options.num_nodes > 1:
        raise OptionError("Kept ranks go with none of --background, --max-restarts and --nnodes.")
    if options.mode == "divide":
        raise OptionError("Code can't run once, divided, on kept ranks.")
    if not (kept := _kept):
        with machines_for(flags.options, shell.user_ns) as machines:
            kept = KeptRanks(machines, shell.user_ns)
    _guard.remove_from(shell)  # this cell's reads are the ranks' own
    try:
        plan = kept.plan_for(options)
        kept.refuse_if_broken()
        cell, needs = analyse(shell, flags, line, body, plan.world_size, kept.sync.names_in_ranks())
        with explaining_shortages():
            while isinstance(
                shipment := kept.sync.ship(cell._replace(out=cell.out or ()), needs, plan.world_size), Fetch
            ):
                ask_kept(kept, shipment)
            run = launch_on_kept(kept, plan, shipment)
        return run.wait()[0]
    finally:
        if kept.has_run:
            _kept = kept
            shell.ast_transformers.append(_guard)
        else:  # they never got as far as a cell, so there is nothing to keep
            kept.end()


def refresh(codes: Iterable[CodeType] = (), names: Iterable[str] = (), values: Iterable[Any] = ()) -> None:
    """Bring back all that this code may read, or that these variables and values hold."""
    asked = None  # what comes may be a function, which reads more
    while _kept and (fetch := _kept.sync.needed_by(codes, names, values)) and fetch != asked and _can_answer(_kept):
        with explaining_shortages():
            ask_kept(_kept, asked := fetch)


def _can_answer(kept: KeptRanks) -> bool:
    if kept.can_answer():
        return True
    lost = [*kept.sync.stale_variables(), *kept.sync.only_in_ranks()]
    what = f"its version of {phrases.listed(lost, _MOST_NAMED)} is lost" if lost else "nothing comes back"
    print(f"nblaunch: Rank 0 is gone, so {what}.", file=sys.stderr)
    kept.sync.record_unsent({}, 0)
    return False


def stop(discard: bool) -> None:
    """If anything goes wrong before all has come back, the ranks stay up."""
    global _kept
    if not (kept := _kept):
        return
    if not discard and _can_answer(kept):
        names = [*kept.sync.stale_variables(), *kept.sync.only_in_ranks()]
        with explaining_shortages():
            ask_kept(kept, Fetch(None))
        if names := [name for name in names if name in kept.sync.namespace]:
            print(f"nblaunch: Brought back {phrases.listed(names, _MOST_NAMED)}.")
    _kept = None
    _guard.remove_from(running_shell())
    try:
        if not discard and kept.can_answer():  # they end by themselves, so that exit hooks run and files are flushed
            ask_kept(kept, Fetch(frozenset()), last=True)
    finally:
        kept.end()


class _Guard(ast.NodeTransformer):
    """IPython shows it each cell that is about to run in the notebook. It changes none, but may reject one."""

    def remove_from(self, shell: Any) -> None:
        with contextlib.suppress(ValueError):
            shell.ast_transformers.remove(self)

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        from IPython.core.error import InputRejected

        try:
            _refresh_for(cell)
        except SyntaxError:  # IPython will report it
            pass
        except Exception as error:  # for any other kind, IPython would drop the guard and run the cell
            reason = str(error) if isinstance(error, (LaunchError, OptionError)) else repr(error)
            message = f"This cell wasn't run, because what it reads couldn't come back from the kept ranks. {reason}"
            raise shown_as(InputRejected(message), f"{RED}InputRejected{PLAIN}: {message}") from None
        return cell


def _refresh_for(cell: ast.Module) -> None:
    if not _kept:
        return
    if (line := _line_of_our_magic(cell)) is not None:
        refresh(names=re.findall(r"\w+", " ".join(_EXPANDED.findall(line))))
        return
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code, reads = compile(ast.fix_missing_locations(cell), "", "exec", flags, dont_inherit=True), CellReads(cell)
    refresh([code], reads.deleted.intersection(_kept.sync.stale_names))
    _kept.sync.expect_assignment(reads.surely_bound)


def _line_of_our_magic(cell: ast.Module) -> str | None:
    match cell.body:
        case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic" | "run_line_magic"), [name, line, *_]))]:
            if isinstance(name, ast.Constant) and name.value == "distributed" and isinstance(line, ast.Constant):
                return str(line.value)
    return None


_guard = _Guard()
