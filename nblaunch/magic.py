"""Launching a cell."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.flags import MagicLine, parse_line
from nblaunch.launch import launch, launch_folds, launch_on_kept, machines_for
from nblaunch.planning.options import parse_options, split_fold_options
from nblaunch.run.kept import KeptRanks
from nblaunch.shipping.names import CellReads, code_names
from nblaunch.shipping.outbound import Needs
from nblaunch.shipping.work import CONTEXT_NAMES, Cell

# The sizes of earlier launches, which a cell may have left behind as `world_size`.
_earlier_sizes = {1}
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
        cell, needs = _analyse(shell, flags, line, body, machines.plan.world_size)
        run = launch(machines, cell, shell.user_ns, needs, flags.background)
    return run if flags.background else next((value for value in run.wait() if value is not None), None)


def _run_folds(shell: Any, flags: MagicLine, line: str, body: str) -> Any:
    options, rest = split_fold_options(flags.options)
    cell, needs = _analyse(shell, flags, line, body, options.ranks_per_fold)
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
        cell, needs = _analyse(shell, flags, line, body, plan.world_size, kept.ledger.names_in_ranks())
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


def _analyse(
    shell: Any, flags: MagicLine, line: str, body: str, size: int, in_ranks: Iterable[str] = ()
) -> tuple[Cell, Needs]:
    namespace = shell.user_ns
    tree, statements, last_expression = _compile(shell, line, body)
    reads, codes = CellReads(tree), [code for code in (statements, last_expression) if code]
    binds = {name for code in codes for name in code_names(code).binds}
    mentions = [name for code in codes for name in code_names(code).mentions]
    asked_for = (*(flags.out or ()), *flags.gather)
    context_names = _context_names(namespace, size, {*reads.required, *asked_for} - (binds - reads.required))
    context_names += ("fold",) if flags.folds else ()
    _refuse_unknown_names(asked_for, {*binds, *mentions, *namespace, *context_names, *in_ranks}, tree, namespace)

    wanted = {**dict.fromkeys((*mentions, *sorted(set(asked_for) - binds)), frozenset[str]()), **reads.names}
    needs = Needs(
        names={name: bound | set(context_names) for name, bound in wanted.items() if name not in context_names},
        required=reads.required,
        optional={*binds, *mentions},
        deleted=reads.deleted,
    )
    _earlier_sizes.add(size)
    folds, device_as_text = range(flags.folds) if flags.folds else None, isinstance(namespace.get("device"), str)
    return Cell(statements, last_expression, context_names, device_as_text, flags.out, flags.gather, folds), needs


def _compile(shell: Any, line: str, body: str) -> tuple[ast.Module, CodeType, CodeType | None]:
    # Padded, so that line numbers are those of the cell, whose first line is the magic.
    blank_lines = body[: len(body) - len(body.lstrip())].count("\n")
    source = "\n" * (1 + blank_lines) + shell.transform_cell(body)
    number = len(shell.history_manager.input_hist_parsed) - 1
    filename = shell.compile.cache(source, number, raw_code=f"%%distributed {line}\n{body}")
    tree = shell.transform_ast(ast.parse(source, filename))
    flags = shell.compile.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    statements, last = tree.body, None
    if statements and isinstance(final := statements[-1], ast.Expr) and not _ends_with_semicolon(source, final):
        statements = statements[:-1]
        last = compile(ast.Expression(final.value), filename, "eval", flags, dont_inherit=True)
    return tree, compile(ast.Module(statements, []), filename, "exec", flags, dont_inherit=True), last


def _ends_with_semicolon(source: str, statement: ast.stmt) -> bool:
    line = source.encode().splitlines()[(statement.end_lineno or 1) - 1]
    return line[statement.end_col_offset :].lstrip().startswith(b";")


def _refuse_unknown_names(names: tuple[str, ...], known: set[str], tree: ast.Module, namespace: dict[str, Any]) -> None:
    unknown = set(names) - known
    for helper in filter(inspect.isfunction, list(namespace.values())) if unknown else ():
        unknown -= code_names(helper.__code__).binds
    if unknown and not any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree)):
        raise OptionError(
            f"{phrases.quoted(sorted(unknown))} can't come back: the cell doesn't bind it, nor has the notebook."
        )


def _context_names(namespace: dict[str, Any], size: int, read_by_cell: set[str]) -> tuple[str, ...]:
    """Which of `rank` and its siblings the ranks define. The notebook's may mean something else, like a LoRA rank."""
    ours = sys.modules.get("nblaunch.ranks.context")
    means_the_same = {"rank": {0}, "local_rank": {0, -1}, "world_size": {size, *_earlier_sizes}}
    names = []
    for name in CONTEXT_NAMES:
        value = namespace.get(name)
        if value is getattr(ours, name):  # after `from nblaunch import rank`
            continue
        if value is None or name == "device" or (type(value) is int and value in means_the_same[name]):
            names.append(name)
        elif name in read_by_cell:
            raise OptionError(
                f"`{name}` is ambiguous: the notebook has a `{name}` of its own, and each rank has one too. "
                f"Write nblaunch.{name}() for the rank's, and give the notebook's another name."
            )
    return tuple(names)
