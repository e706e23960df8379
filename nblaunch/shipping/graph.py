"""Walks over what objects hold: to name a value by its path, and to see what a variable reaches."""

from __future__ import annotations

import contextlib
import gc
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.shipping.arrays import gradient
from nblaunch.shipping.definitions import cell_contents, is_importable, is_scope
from nblaunch.shipping.names import code_names

_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})


class Path(NamedTuple):
    """`trainer.writer.lock`, reached through `train()` and `step()`."""

    text: str
    variable: str
    through: tuple[str, ...] = ()


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds, each with the text that selects it."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]" if type(key) in _ATOMS else "[...]", item) for key, item in dict.items(value))
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, MethodType):
        yield from ((".__self__", value.__self__), ("", value.__func__))
    elif isinstance(value, torch.Tensor):
        yield ".grad", gradient(value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from (("[...]", item) for item in value.flat)
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__") if not isinstance(value, type) else vars(value)
        if isinstance(value, torch.nn.Module):
            parts = *value.named_children(), *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
            yield from ((f".{name}", item) for name, item in parts)
        yield from ((f".{name}", item) for name, item in attributes.items())
    if not isinstance(value, (type, FunctionType)) and type(value) not in (list, tuple):
        yield from (("" if isinstance(item, type) else "...", item) for item in gc.get_referents(value))


def _is_boundary(value: object) -> bool:
    importable = isinstance(value, (type, FunctionType)) and is_importable(value)
    return importable or isinstance(value, ModuleType) or is_scope(value)


def find_paths(wanted: Iterable[object], roots: Mapping[str, Any], namespace: dict[str, Any]) -> dict[int, Path]:
    """By id, the shortest path from one of `roots` to each wanted object that they reach."""
    missing, found = set(map(id, wanted)), {}
    queue = deque((value, Path(name, name)) for name, value in roots.items())
    seen: dict[int, object] = {}
    while queue and missing:
        value, path = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if id(value) in missing:
            missing.remove(id(value))
            found[id(value)] = path
        if isinstance(value, FunctionType) and value.__globals__ is namespace:
            queue.extend(_variables_of(value, (*path.through, f"{value.__qualname__}()")))
        elif _is_boundary(value):
            continue
        for step, member in _members(value):
            if type(member) not in _ATOMS:
                queue.append((member, path._replace(text=path.text + step)))
        if isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            held = [(name, item) for name, cell in cells for item in cell_contents(cell)]
            held += [("a default argument", item) for item in (value.__defaults__, value.__kwdefaults__)]
            through = (*path.through, f"{value.__qualname__}()")
            queue.extend((item, Path(name, path.variable, through)) for name, item in held)
    return found


def _variables_of(function: FunctionType, through: tuple[str, ...]) -> Iterator[tuple[Any, Path]]:
    names = code_names(function.__code__)
    for name in (*names.reads, *names.mentions):
        if name in function.__globals__:
            yield function.__globals__[name], Path(name, name, through)


def reachable(*roots: object) -> dict[int, Any]:
    """By id, the roots and the data that they hold. The walk doesn't enter code."""
    found = {id(root): root for root in roots}
    pending = [root for root in roots if not isinstance(root, ModuleType)]
    while pending:
        value = pending.pop()
        members = gc.get_referents(value)
        if isinstance(value, (torch.Tensor, np.ndarray, type)):
            members = [member for _, member in _members(value)]
        for member in members:
            if type(member) in _ATOMS or id(member) in found:
                continue
            if not isinstance(member, (type, FunctionType, ModuleType, CellType)) and not is_scope(member):
                found[id(member)] = member
                pending.append(member)
    return found
