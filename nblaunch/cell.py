"""From the text of a cell to work for the ranks, and the variables that it needs."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from nblaunch import phrases
from nblaunch.errors import OptionError
from nblaunch.flags import MagicLine
from nblaunch.ranks import context
from nblaunch.shipping.names import CellReads, code_names, loop_temporaries
from nblaunch.shipping.shipment import Needs
from nblaunch.shipping.work import CONTEXT_NAMES, Cell

# The sizes of earlier launches, which a cell may have left behind as `world_size`.
_earlier_sizes = {1}


def analyse(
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
    options = flags.out, flags.gather, folds, loop_temporaries(tree)
    return Cell(statements, last_expression, context_names, device_as_text, *options), needs


def compile_setup(shell: Any, line: str, body: str) -> tuple[Cell, list[str]]:
    """A `--setup` cell, and the variables that it reads."""
    tree, statements, last_expression = _compile(shell, line, body)
    return Cell(statements, last_expression, (), False, None, ()), list(CellReads(tree).names)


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
    means_the_same = {"rank": {0}, "local_rank": {0, -1}, "world_size": {size, *_earlier_sizes}}
    names = []
    for name in CONTEXT_NAMES:
        value = namespace.get(name)
        if value is getattr(context, name):  # after `from nblaunch import rank`
            continue
        if value is None or name == "device" or (type(value) is int and value in means_the_same[name]):
            names.append(name)
        elif name in read_by_cell:
            raise OptionError(
                f"`{name}` is ambiguous: the notebook has a `{name}` of its own, and each rank has one too. "
                f"Write nblaunch.{name}() for the rank's, and give the notebook's another name."
            )
    return tuple(names)
