"""Walks over what objects hold: to see what a variable reaches, and to name a value by its path."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.modules import is_users_own
from nblaunch.shipping.arrays import gradient, object_base
from nblaunch.shipping.definitions import is_importable, is_scope
from nblaunch.shipping.kinds import DEFINITIONS, is_stateful
from nblaunch.shipping.names import code_names, sql_tables

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), *weakref.ProxyTypes})
# These lead to the whole process, and hold no data of the user's.
_DEAD_ENDS = (logging.Logger, logging.Handler, weakref.ref, FrameType, CodeType)
_MACHINERY = ("IPython.", "ipykernel.", "asyncio.", "zmq.", "nblaunch.run.", "nblaunch.folds.run")


@functools.lru_cache(maxsize=4096)
def _is_dead_end(cls: type) -> bool:
    return issubclass(cls, _DEAD_ENDS) or str(cls.__module__).startswith(_MACHINERY)


def _hidden_members(value: Any) -> list[Any]:
    """What an array or tensor holds, which the garbage collector doesn't list."""
    if isinstance(value, torch.Tensor):
        return [gradient(value)]
    return [object_base(value), *value.view(np.ndarray).flat] if value.dtype == object else []


class Reach:
    """Everything that some values hold. With a namespace, it is also what their code may read."""

    def __init__(
        self, namespace: dict[str, Any] | None = None, also_held: Callable[[int], list[Any]] | None = None
    ) -> None:
        """`also_held` gives more of what the object with an id holds."""
        self.objects: dict[int, Any] = {}  # by id
        self.names: set[str] = set()  # of variables, bound or not
        self.is_open_ended = False  # the code finds variables by a text that it computes
        self._namespace, self._also_held = namespace, also_held

    def add(self, values: Iterable[Any]) -> Reach:
        level, is_first = list(values), True
        while level:
            plain, following = [], []
            for key, value in {id(each): each for each in level if type(each) not in ATOMS}.items():
                cls: Any = type(value)
                if key in self.objects or _is_dead_end(cls) or is_scope(value):
                    continue
                if issubclass(cls, DEFINITIONS):
                    if self._namespace is None and not is_first:
                        continue
                    following += self._held_by_definition(value)
                else:
                    plain.append(value)
                    following += self._also_held(key) if self._also_held else ()
                    following += _hidden_members(value) if issubclass(cls, (torch.Tensor, np.ndarray)) else ()
                self.objects[key] = value
            level, is_first = following + gc.get_referents(*plain), False
        return self

    def add_code(self, code: CodeType) -> Reach:
        return self.add(self._read_by(code))

    def add_names(self, names: Iterable[str]) -> Reach:
        return self.add(self._look_up(names))

    def _look_up(self, names: Iterable[str]) -> list[Any]:
        namespace, fresh = self._namespace or {}, set(names) - self.names
        self.names |= fresh
        values = [namespace[name] for name in fresh if name in namespace]
        tables = [name for value in values if type(value) is str for name in sql_tables(value)]
        return values + (self._look_up(tables) if tables else [])

    def _read_by(self, code: CodeType) -> list[Any]:
        names = code_names(code)
        self.is_open_ended |= names.looks_up_data or names.sees_all
        imported = [sys.modules[name] for name in names.imports if is_users_own(name)]
        return imported + self._look_up((*names.reads, *names.mentions, *names.binds))

    def _held_by_definition(self, value: Any) -> list[Any]:
        if not isinstance(value, FunctionType):
            bases = value.__bases__ if isinstance(value, type) else ()
            return [*vars(value).values(), *bases] if is_stateful(value) else []
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if value.__globals__ is self._namespace:
            return held + self._read_by(value.__code__)
        if is_users_own(value.__module__):
            return [*held, sys.modules[value.__module__]]
        return [] if is_importable(value) else held


def reachable(*roots: object) -> dict[int, Any]:
    """By id, the roots and the data that they hold. The walk enters no code but the roots."""
    return Reach().add(roots).objects


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `value` holds, each with the text that selects it."""
    cls = type(value)
    if issubclass(cls, dict):
        items = ((key, item) for key, item in dict.items(value) if type(item) not in ATOMS)
        yield from ((f"[{key!r}]" if type(key) in ATOMS else "[...]", item) for key, item in items)
    elif issubclass(cls, (list, tuple, deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value) if type(item) not in ATOMS)
    elif cls is MethodType:
        yield from ((".__self__", value.__self__), ("", value.__func__))
    elif issubclass(cls, (torch.Tensor, np.ndarray)):
        step = ".grad" if issubclass(cls, torch.Tensor) else "[...]"
        yield from ((step, item) for item in _hidden_members(value) if type(item) not in ATOMS)
    with contextlib.suppress(AttributeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if issubclass(cls, torch.nn.Module):
            parts = *value.named_children(), *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
            yield from ((f".{name}", item) for name, item in parts)
        yield from ((f".{name}", item) for name, item in attributes.items() if type(item) not in ATOMS)
    if not issubclass(cls, DEFINITIONS) and cls not in (list, tuple):
        held = (item for item in gc.get_referents(value) if type(item) not in ATOMS)
        yield from (("" if issubclass(type(item), type) or cls is CellType else "...", item) for item in held)


class Path(NamedTuple):
    """`trainer.writer.lock`, reached through `train()` and `step()`."""

    text: str
    variable: str  # the root, or the global that one of the functions on the way reads
    through: tuple[str, ...]
    name: str  # with which the text starts: `variable`, or else one that a function closes over
    holders: list[Any]  # the objects on the way, from the value of `name` to the one that was looked for


class _Node(NamedTuple):
    value: Any
    step: str
    parent: _Node | None
    starts: str = ""  # "variable" or "closure", where the step is a name of its own


def find_paths(wanted: Iterable[object], roots: Mapping[str, Any], namespace: dict[str, Any]) -> dict[int, Path]:
    """By id, the shortest path from one of `roots` to each wanted object that they reach."""
    missing, found = set(map(id, wanted)), {}
    queue = deque(_Node(value, name, None, "variable") for name, value in roots.items())
    seen: dict[int, object] = {}
    while queue and missing:
        node = queue.popleft()
        if id(value := node.value) in seen:
            continue
        seen[id(value)] = value
        if id(value) in missing:
            missing.remove(id(value))
            found[id(value)] = _path_to(node)
        if type(value) is FunctionType and (value.__globals__ is namespace or not is_importable(value)):
            queue.extend(_variables_of(node, namespace))
        elif (
            type(value) in ATOMS or is_scope(value) or (issubclass(type(value), DEFINITIONS) and not is_stateful(value))
        ):
            continue
        queue.extend(_Node(member, step, node) for step, member in members(value))
    return found


def _variables_of(node: _Node, namespace: dict[str, Any]) -> Iterator[_Node]:
    function = node.value
    names = code_names(function.__code__)
    for name in (*names.reads, *names.mentions) if function.__globals__ is namespace else ():
        if name in namespace:
            yield _Node(namespace[name], name, node, "variable")
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield _Node(cell, name, node, "closure")
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    for name, default in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield _Node(default, name, node, "closure")


def _path_to(last: _Node) -> Path:
    nodes = [last]
    while parent := nodes[-1].parent:
        nodes.append(parent)
    nodes.reverse()
    starts = [index for index, node in enumerate(nodes) if node.starts]
    own = nodes[starts[-1] :]
    return Path(
        "".join(node.step for node in own),
        next(node.step for node in reversed(nodes) if node.starts == "variable"),
        tuple(f"{nodes[index - 1].value.__qualname__}()" for index in starts[1:]),
        own[0].step,
        [node.value for node in own],
    )
