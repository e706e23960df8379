"""What the notebook's cells imported, and what they assigned to, read from their source."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import sys
import warnings
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any, NamedTuple

from nblaunch.modules import is_library, is_users_own, notebook_sources, running_shell, source_of, users_module_names


class Target(NamedTuple):
    """`variable.attributes[0]. ... .attributes[-1]`, and then `[key]` if `key` has one."""

    variable: str
    attributes: tuple[str, ...]
    key: tuple[object, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.variable, *self.attributes)) + "".join(f"[{key!r}]" for key in self.key)


class Import(NamedTuple):
    module: str
    name: str | None


ANY_ATTRIBUTE = "*"  # setattr() with a name that the source doesn't show


def statements() -> list[Target | Import]:
    return list(dict.fromkeys(found for source in notebook_sources() for found in _scan(source)))


def imported_modules(found: list[Target | Import]) -> list[str]:
    """The modules that these import statements have loaded."""
    imports = [each for each in found if isinstance(each, Import)]
    names = (name for each in imports for name in (each.module, f"{each.module}.{each.name}"))
    return [name for name in dict.fromkeys(names) if is_library(name) or is_users_own(name)]


def libraries_in_use(namespace: dict[str, Any]) -> list[str]:
    """The installed modules that the notebook and the user's modules have imported, or hold something of."""
    own_sources = (source_of(sys.modules.get(name)) for name in users_module_names())
    names = imported_modules([*statements(), *(found for source in own_sources for found in _scan(source))])
    hidden = getattr(running_shell(), "user_ns_hidden", ())
    values = [value for name, value in list(namespace.items()) if name not in hidden]
    classes = {value if issubclass(type(value), type) else type(value) for value in values}
    return [
        name for name in dict.fromkeys([*names, *sorted({str(cls.__module__) for cls in classes})]) if is_library(name)
    ]


def parse_quietly(source: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)
    return ast.Module([], [])


def digest_of_code_file(path: str) -> str:
    """Comments and layout don't count. It is empty if the file can't be read."""
    try:
        content = Path(path).read_bytes()
        code = ast.dump(parse_quietly(decode_source(content))).encode() if path.endswith(".py") else content
    except (OSError, ValueError, SyntaxError):
        return ""
    return hashlib.sha256(code).hexdigest()


@functools.lru_cache(maxsize=20_000)
def _scan(source: str) -> tuple[Target | Import, ...]:
    return tuple(found for node in ast.walk(parse_quietly(source)) for found in _found_in(node))


def _found_in(node: ast.AST) -> Iterator[Target | Import]:
    match node:
        case ast.Import(names=aliases):
            yield from (Import(alias.name, None) for alias in aliases)
        case ast.ImportFrom(module=str(module), names=aliases, level=0):
            yield from (Import(module, alias.name) for alias in aliases)
        case ast.Attribute(ctx=ast.Store()):
            yield from _target(node)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key), ctx=ast.Store()):
            yield from (target._replace(key=(key,)) for target in _target(owner))
        case ast.Call(func=ast.Name(id="setattr"), args=[owner, name, _]):
            yield from _target(
                ast.Attribute(owner, str(name.value) if isinstance(name, ast.Constant) else ANY_ATTRIBUTE)
            )
        case ast.Call(func=ast.Attribute(attr="run_cell_magic"), args=[_, _, ast.Constant(value=str(body))]):
            with contextlib.suppress(SyntaxError):
                yield from _scan(running_shell().transform_cell(body) if running_shell() else body)


def _target(node: ast.expr) -> Iterator[Target]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield Target(node.id, tuple(attributes))
