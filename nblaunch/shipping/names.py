"""Which global names a piece of code reads and binds."""

from __future__ import annotations

import ast
import dis
import functools
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

_IDENTIFIER = re.compile(r"[^\W\d]\w*")
# Code that uses one of these finds variables through strings.
_EVALUATES_TEXT = frozenset(
    {"eval", "exec", "query", "globals", "locals", "vars", "run_line_magic", "run_cell_magic", "system", "getoutput"}
)
# DuckDB, Polars and pandasql take a table's name for that of a variable.
_SQL_START = re.compile(r"\s*\(?\s*(select|with|from|create|insert|describe|summarize|pivot|copy|explain|--)", re.I)
_SQL_TABLES = re.compile(
    r'\b(?:from|join|describe|summarize|pivot)\s+((?:"?\w+"?(?:\s+(?:as\s+)?\w+)?\s*,\s*)*"?\w+)', re.I
)
_MAGICS_THAT_SEE_ALL = frozenset({"who", "whos", "who_ls", "run"})
_LOOKS_UP_DATA = frozenset({"eval", "exec", "globals", "locals"})


class CodeNames(NamedTuple):
    reads: tuple[str, ...]
    binds: frozenset[str]
    mentions: tuple[str, ...]  # words in strings that may be evaluated
    imports: frozenset[str]
    looks_up_data: bool  # as in globals()[config.model_name]
    identifiers: frozenset[str]  # of globals and attributes alike
    texts: frozenset[str]  # constants, and the names of keyword arguments
    chains: frozenset[str]  # as `a.b.c`, from a variable on
    aliases: dict[str, str]  # what the names that its imports bind stand for

    @property
    def sees_all(self) -> bool:
        """Through IPython, as `%whos` does."""
        is_magic = "run_line_magic" in self.identifiers and not _MAGICS_THAT_SEE_ALL.isdisjoint(self.mentions)
        return is_magic or "user_ns" in self.identifiers


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)


@functools.lru_cache(maxsize=4096)
def code_names(code: CodeType) -> CodeNames:
    reads, binds, mentions, imports = [], set(), [], set()
    chains, aliases = set[str](), dict[str, str]()
    for scope in _nested(code):
        _follow_names(instructions := list(dis.get_instructions(scope)), chains, aliases)
        for instruction in instructions:
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
                reads.append(name)
            elif operation == "STORE_GLOBAL" or (operation == "STORE_NAME" and scope is code):
                binds.add(name)
            elif operation == "IMPORT_NAME":
                imports.add(name)
    identifiers = frozenset(name for scope in _nested(code) for name in scope.co_names)
    texts = [text for scope in _nested(code) for text in _strings(scope.co_consts)]
    if _EVALUATES_TEXT & identifiers:
        mentions = _IDENTIFIER.findall(" ".join(texts))
    elif any(map(_SQL_START.match, texts)):  # an f-string comes in pieces
        mentions = sql_tables("select " + " ".join(texts))
    return CodeNames(
        tuple(dict.fromkeys(reads)),
        frozenset(binds),
        tuple(dict.fromkeys(mentions)),
        frozenset(imports),
        not _LOOKS_UP_DATA.isdisjoint(reads),
        identifiers,
        frozenset(texts),
        frozenset(chains),
        aliases,
    )


def _follow_names(instructions: list[dis.Instruction], chains: set[str], aliases: dict[str, str]) -> None:
    chain = module = imported = ""
    for instruction in (each for each in instructions if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain = f"{chain}.{name}"
        else:
            name = name[-1] if "LOAD_FAST" in operation and isinstance(name, tuple) else name
            is_variable = operation.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"))
            chain = name if is_variable else ""
        chains.update([chain] if chain else [])
        if operation == "IMPORT_NAME":
            module, imported = name, name.partition(".")[0]
        elif operation == "IMPORT_FROM":  # which `import a.b as c` uses too
            imported = module if module.endswith(f".{name}") else f"{module}.{name}"
        elif operation.startswith("STORE_") and imported and isinstance(name, str):
            aliases[name], imported = imported, ""


def sql_tables(text: str) -> list[str]:
    return _IDENTIFIER.findall(" ".join(_SQL_TABLES.findall(text))) if _SQL_START.match(text) else []


def loop_temporaries(cell: ast.Module) -> frozenset[str]:
    """The names that hold only one turn's value: loop variables, and what an innermost loop merely assigns."""
    loops = [node for node in ast.walk(cell) if isinstance(node, (ast.For, ast.While))]
    innermost = [loop for loop in loops if sum(isinstance(each, (ast.For, ast.While)) for each in ast.walk(loop)) == 1]
    scopes = [*(loop.target for loop in loops if isinstance(loop, ast.For)), *innermost]
    inside = {id(node) for scope in scopes for node in ast.walk(scope)}
    stores = [node for node in ast.walk(cell) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    carried = {name for loop in innermost for name in CellReads(ast.Module(_one_turn(loop), [])).names}
    return frozenset({node.id for node in stores} - {node.id for node in stores if id(node) not in inside} - carried)


def _one_turn(loop: ast.For | ast.While) -> list[ast.stmt]:
    return [ast.Assign([loop.target], ast.Constant(None)), *loop.body] if isinstance(loop, ast.For) else loop.body


class CellReads(ast.NodeVisitor):
    """Follows a cell in the order it runs, to find the reads that may meet a value from before the cell."""

    def __init__(self, cell: ast.Module) -> None:
        # Each such name, with the names surely bound by then: helpers that it leads to won't need those.
        self.names: dict[str, frozenset[str]] = {}
        # Read before the cell could have bound them.
        self.required: set[str] = set()
        self.deleted: set[str] = set()
        self.surely_bound: set[str] = set()
        self._maybe: set[str] = set()
        for statement in cell.body:
            self._before_statement = frozenset(self.surely_bound)
            self.visit(statement)

    def _read(self, name: str, *, now: bool = True) -> None:
        if name not in self.surely_bound:
            self.names.setdefault(name, self._before_statement)
            if now and name not in self._maybe:
                self.required.add(name)

    def _bind(self, name: str) -> None:
        self.surely_bound.add(name)
        self._maybe.add(name)

    def _in_order(self, *nodes: ast.AST | None) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _one_of(self, *branches: Iterable[ast.AST | None]) -> None:
        before, outcomes = self.surely_bound, []
        for branch in branches:
            self.surely_bound = set(before)
            self._in_order(*branch)
            outcomes.append(self.surely_bound)
        self.surely_bound = set.intersection(*outcomes)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._read(node.id)
        elif isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        else:
            self.deleted.add(node.id)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._in_order(node.value, *node.targets)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._in_order(node.annotation, node.value, node.value and node.target)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.target, ast.Name):
            self._read(node.target.id)
        self._in_order(node.value, node.target)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        self._maybe.add(node.target.id)  # `and`, `or` and `if` may skip it

    def visit_alias(self, node: ast.alias) -> None:
        self._bind(node.asname or node.name.partition(".")[0])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._one_of(node.body, node.orelse)

    def visit_While(self, node: ast.While) -> None:
        self.visit(node.test)
        self._one_of(node.body, node.orelse, ())

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self.visit(node.iter)
        self._one_of([node.target, *node.body], node.orelse, ())

    def visit_Try(self, node: Any) -> None:
        self._one_of([*node.body, *node.orelse], *([handler] for handler in node.handlers), node.finalbody)

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._in_order(node.type, ast.Name(node.name, ast.Store()) if node.name else None, *node.body)

    def visit_Match(self, node: ast.Match) -> None:
        self.visit(node.subject)
        self._one_of(*([case] for case in node.cases), ())

    def _visit_scope(self, node: ast.stmt | ast.expr) -> None:
        statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
        code = compile(ast.Module([statement], []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        runs_later = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef))
        for name in code_names(code).reads:
            self._read(name, now=not runs_later)
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            self._bind(node.name)

    visit_AsyncFor = visit_For
    visit_TryStar = visit_Try
    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _visit_scope
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_scope
