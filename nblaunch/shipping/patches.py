"""State that the notebook put into imported code, which importing it afresh in a rank would lose."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from nblaunch.modules import file_of, is_users_own, notebook_sources, source_of
from nblaunch.shipping.definitions import is_importable
from nblaunch.shipping.history import ANY_ATTRIBUTE, Target, parse_quietly
from nblaunch.shipping.kinds import is_stateful

_PATCHING = re.compile(r"@(\w+\.)*patch(_to)?\b|\bpatch(\.object)?\(|\bsetattr\(")

_MACHINERY = ("typing", "logging", "dataclasses", "__future__")
_BOOKKEEPING = ("__", "_abc_", "_field", "_is_protocol", "_is_runtime_protocol")
# What a module computes with one of these, each rank must compute for itself.
_ASKS_THE_PROCESS = frozenset(
    {"getpid", "get_rank", "get_world_size", "nblaunch", "is_initialized", "is_available", "device_count"}
    | {"current_device", "xla_device", "torch_xla", "Accelerator", "PartialState"}
)


class Patch(NamedTuple):
    root: Any  # something that pickles by name
    target: Target
    value: Any
    # Variables that importing computes the value from, as the notebook has them. If a rank's differ, so does its value.
    environment: tuple[tuple[str, str | None], ...] = ()

    def apply(self) -> None:
        attributes, key = self.target.attributes, self.target.key
        if any(os.environ.get(name) != value for name, value in self.environment):
            return
        if key:
            functools.reduce(getattr, attributes, self.root)[key[0]] = self.value
        else:
            setattr(functools.reduce(getattr, attributes[:-1], self.root), attributes[-1], self.value)


def assigned_by_notebook(targets: Iterable[Target], namespace: dict[str, Any], by_name: Any) -> Iterator[Patch]:
    """The present value of everything imported that a cell has a statement to assign to."""
    for target in targets:
        root = namespace.get(target.variable)
        imported = (
            isinstance(root, ModuleType) or id(root) in by_name or (isinstance(root, type) and is_importable(root))
        )
        # `sys` and the environment describe a process, and a rank has its own.
        if not imported or root is sys or root is os.environ or "environ" in target.attributes:
            continue
        with contextlib.suppress(Exception):  # the statement may never have run
            yield from list(_present_values(root, target))


@functools.lru_cache(maxsize=20_000)
def _has_cue(source: str) -> bool:
    return _PATCHING.search(source) is not None


def placed_by_helpers(namespace: dict[str, Any]) -> Iterator[Patch]:
    """The notebook's functions that something like `@patch` put on imported code. The search is slow, hence the cue."""
    if not any(map(_has_cue, notebook_sources())):
        return
    for name, module in list(sys.modules.items()):
        members = dict(vars(module)) if file_of(module) and name != "__main__" else {}
        classes = (each for each in members.values() if issubclass(type(each), type) and each.__module__ == name)
        for owner, attributes in ((module, members), *((cls, vars(cls)) for cls in classes)):
            for attribute, value in attributes.items():
                if type(value) is FunctionType and value.__globals__ is namespace:
                    yield Patch(owner, Target(owner.__name__, (attribute,)), value)


def _present_values(root: Any, target: Target) -> Iterator[Patch]:
    if target.key:
        yield Patch(root, target, functools.reduce(getattr, target.attributes, root)[target.key[0]])
        return
    *parents, last = target.attributes
    owner = functools.reduce(getattr, parents, root)
    for name in _data_names(owner) if last == ANY_ATTRIBUTE else [last]:
        # A class's own dict has the descriptor, such as a staticmethod, that getattr() would unwrap.
        value = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        yield Patch(root, target._replace(attributes=(*parents, name)), value)


def _data_names(owner: object) -> list[str]:
    own = is_users_own(owner.__name__ if isinstance(owner, ModuleType) else owner.__module__)
    return [
        name
        for name, value in vars(owner).items()
        if getattr(value, "__module__", None) == "__main__"
        or (own and not name.startswith("_") and not isinstance(value, (ModuleType, type, FunctionType)))
    ]


def users_modules(names: Iterable[str]) -> list[ModuleType]:
    """Those of the named modules that are the user's own, and the user's modules that they import."""
    found: dict[str, ModuleType] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in found and is_users_own(name):
            module = found[name] = sys.modules[name]
            pending += _outline(module).imports
            for value in list(vars(module).values()):
                if isinstance(value, (ModuleType, type, FunctionType)):
                    pending.append(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return [found[name] for name in sorted(found)]


def held_by_modules(modules: list[ModuleType]) -> Iterator[Patch]:
    """What the user's modules hold that can change after import: mutable values, and names declared global."""
    mutable: set[int] = set()
    for module in modules:
        outline, variables = _outline(module), vars(module)
        for name in outline.assigned:
            if _can_change(variables.get(name)):
                mutable.add(id(variables[name]))
        for name in sorted(outline.declared_global & variables.keys()):
            yield Patch(module, Target(module.__name__, (name,)), variables[name])
        for class_name, name in outline.class_attributes:
            if isinstance(cls := variables.get(class_name), type) and _can_change(vars(cls).get(name)):
                yield Patch(module, Target(module.__name__, (class_name, name)), vars(cls)[name])
    for module in modules:  # under every name, since `from config import settings` makes another
        for name, value in list(vars(module).items()):
            if id(value) in mutable:
                yield Patch(module, Target(module.__name__, (name,)), value)


def other_data_of(modules: list[ModuleType]) -> Iterator[Patch]:
    """The rest of what the user's modules and their classes hold, since any of it may have been set after import."""
    for module in modules:
        outline = _outline(module)
        origins = [vars(sys.modules[name]) for name in outline.imports if file_of(sys.modules.get(name))]
        for name, value in list(vars(module).items()):
            if issubclass(type(value), type) and value.__module__ == module.__name__ and is_importable(value):
                if value.__qualname__ == name and not issubclass(value, enum.Enum):
                    for attribute, each in list(vars(value).items()):
                        yield from _datum(value, Target(f"{module.__name__}.{name}", (attribute,)), each, outline)
            elif name not in outline.imported:
                is_starred = name not in outline.assigned and any(each.get(name, each) is value for each in origins)
                yield from () if is_starred else _datum(module, Target(module.__name__, (name,)), value, outline)


def _datum(owner: Any, target: Target, value: Any, outline: _Outline) -> Iterator[Patch]:
    name = target.attributes[0]
    place = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
    words, texts = outline.computed_from.get(place, (frozenset(), frozenset()))
    if issubclass(type(value), (type, FunctionType)):
        is_data = value.__qualname__ != place and (value.__module__ == "__main__" or is_importable(value))
    else:  # a bare object() is a sentinel, which the module's functions know by identity
        is_plain = type(value).__module__ not in _MACHINERY and not hasattr(type(value), "__get__")
        is_data = is_plain and type(value) not in (ModuleType, object)
    if is_data and not name.startswith(_BOOKKEEPING) and _ASKS_THE_PROCESS.isdisjoint(words):
        read = sorted(texts) if words & {"environ", "getenv"} else ()
        yield Patch(owner, target, value, tuple((each, os.environ.get(each)) for each in read if each.isidentifier()))


def _can_change(value: Any) -> bool:
    if isinstance(value, (ModuleType, type, FunctionType)) or hasattr(type(value), "__get__"):
        return False
    return is_stateful(value) and type(value).__module__ not in _MACHINERY


class _Outline(NamedTuple):
    assigned: list[str]
    class_attributes: list[tuple[str, str]]
    declared_global: set[str]
    imports: list[str]
    imported: set[str]  # the names that import statements bind
    computed_from: dict[str, tuple[frozenset[str], frozenset[str]]]  # by `name` or `Class.name`: identifiers and texts


def _outline(module: ModuleType) -> _Outline:
    return _outline_source(source_of(module), vars(module).get("__package__") or "")


@functools.lru_cache(maxsize=4096)
def _outline_source(source: str, package: str) -> _Outline:
    tree = parse_quietly(source)
    outline = _Outline(list(_assigned(tree)), [], set(), [], set(), {})
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            outline.class_attributes.extend((node.name, name) for name in _assigned(node))
            for statement in node.body:
                _trace(statement, f"{node.name}.", outline)
        else:
            _trace(node, "", outline)
    for each in ast.walk(tree):
        if isinstance(each, ast.Global):
            outline.declared_global.update(each.names)
        elif isinstance(each, ast.Import):
            outline.imports.extend(alias.name for alias in each.names)
        elif isinstance(each, ast.ImportFrom) and (package or not each.level):
            with contextlib.suppress(ImportError):  # more dots than there are packages
                origin = resolve_name("." * each.level + (each.module or ""), package).rstrip(".")
                outline.imports.extend([origin, *(f"{origin}.{alias.name}" for alias in each.names)])
        if isinstance(each, ast.alias):
            outline.imported.add(each.asname or each.name)
    return outline


def _trace(statement: ast.stmt, prefix: str, outline: _Outline) -> None:
    """Note what the names that this statement binds are computed from, through the module's earlier names."""
    nodes, known = list(ast.walk(statement)), outline.computed_from
    words = {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, (ast.Name, ast.Attribute))
    }
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for earlier in [each for name, each in known.items() if name.rpartition(".")[2] in words]:
        words, texts = words | earlier[0], texts | earlier[1]
    is_function = isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef))
    for name in [statement.name] if is_function else _assigned(ast.Module([statement], [])):  # type: ignore[attr-defined]
        if words & {"environ", "getenv", *_ASKS_THE_PROCESS}:
            known[prefix + name] = frozenset(words), frozenset(texts)


def _assigned(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not node.id.startswith("__"):
            yield node.id
        elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
            yield from _assigned(node)
