"""Changes to what an object holds: its items, members, entries, attributes or fields."""

from __future__ import annotations

import abc
import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from nblaunch.shipping.changes import OF_NUMBERS, Change, Kind, Mark, Updates, builtin_base
from nblaunch.shipping.definitions import CLASS_CACHES, is_launchers
from nblaunch.shipping.diff.aspect import Aspect, Identities
from nblaunch.shipping.kinds import slot_names
from nblaunch.shipping.rules.libraries import added_by_preparing

_BOOKKEEPING = frozenset({*CLASS_CACHES, "__warningregistry__", "__annotations__"})
_flatten = chain.from_iterable


def differences(before: dict[Any, Any], now: dict[Any, Any], identities: Identities) -> Updates:
    is_same = identities.is_same
    updates = [(key, value) for key, value in now.items() if key not in before or not is_same(before[key], value)]
    return [*((key, Mark.REMOVED) for key in before if key not in now), *updates]


class Holder(Aspect):
    """For the instances of one class. Each is remembered as a list or a dict."""

    def __init__(self, identities: Identities, cls: type) -> None:
        super().__init__(identities)
        self._class = cls

    def _surely_untouched(self, values: list[Any], before: list[Any]) -> bool:
        now, all_same = list(self._remember(values)), self._identities.all_same
        if list(map(len, before)) != list(map(len, now)) or not all_same(_flatten(before), _flatten(now)):
            return False
        return type(now[0]) is list or all_same(_flatten(map(dict.values, before)), _flatten(map(dict.values, now)))

    def _compare(self, value: Any, before: Any) -> Iterable[Change]:
        if self._surely_untouched([value], [before]):
            return ()
        return (change for change in self._describe(value, before, *self._remember([value])) if change.updates)

    @abc.abstractmethod
    def _describe(self, value: Any, before: Any, now: Any) -> Iterator[Change]: ...


class Items(Holder):
    def _remember(self, values: list[Any]) -> Iterable[list[Any]]:
        return map(list, map(builtin_base(self._class).__iter__, values))

    def _describe(self, value: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
        is_same = operator.eq if isinstance(value, OF_NUMBERS) else self._identities.is_same
        updates: Updates = [(Mark.ALL, now)]
        if len(now) >= len(before):
            updates = [(index, now[index]) for index, old in enumerate(before) if not is_same(old, now[index])]
            updates += [(Mark.TAIL, now[len(before) :])] * (len(now) > len(before))
        yield Change(Kind.ITEMS, value, updates, len(before))


class Cells(Holder):
    """Of an array of objects."""

    def _remember(self, values: list[Any]) -> Iterable[list[Any]]:
        return (list(each.view(np.ndarray).flat) for each in values)

    def _describe(self, value: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
        if len(before) == len(now):
            yield Change(
                Kind.CELLS, value, differences(dict(enumerate(before)), dict(enumerate(now)), self._identities)
            )
        else:
            self._identities.replace(value)


class Members(Holder):
    def _remember(self, values: list[Any]) -> Iterable[list[Any]]:
        return map(list, map(set.__iter__, values))

    def _describe(self, value: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
        yield Change(Kind.MEMBERS, value, differences(dict.fromkeys(before), dict.fromkeys(now), self._identities))


class Entries(Holder):
    def _remember(self, values: list[Any]) -> Iterable[dict[Any, Any]]:
        if self._class is dict:
            return map(dict.copy, values)
        base = builtin_base(self._class)
        return ({key: dict.__getitem__(each, key) for key in base.__iter__(each)} for each in values)

    def _describe(self, value: Any, before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[Change]:
        updates = [update for update in differences(before, now, self._identities) if not is_launchers(update[1])]
        if not self._identities.all_same([key for key in before if key in now], now):
            updates.append((Mark.ORDER, list(now)))
        yield Change(Kind.ENTRIES, value, updates)


class Attributes(Holder):
    def _remember(self, values: list[Any]) -> Iterable[dict[str, Any]]:
        return map(dict, map(object.__getattribute__, values, repeat("__dict__")))

    def _surely_untouched(self, values: list[Any], before: list[Any]) -> bool:
        return set(map(type, values)) == {self._class} and super()._surely_untouched(values, before)

    def _describe(self, value: Any, before: dict[str, Any], now: dict[str, Any]) -> Iterator[Change]:
        if type(value) is not self._class:
            yield Change(Kind.FIELDS, value, [("__class__", type(value))])
        ignored = _BOOKKEEPING | (added_by_preparing(now) - added_by_preparing(before))
        updates = [
            (name, each)
            for name, each in differences(before, now, self._identities)
            if name not in ignored and not (isinstance(value, ModuleType) and isinstance(each, ModuleType))
        ]
        yield Change(Kind.ATTRIBUTES, value, updates)


def field_names(cls: type) -> list[str]:
    """What an instance holds outside its __dict__, as far as it can be set."""
    if cls is FunctionType:  # %autoreload changes these in place
        return ["__code__", "__defaults__", "__kwdefaults__"]
    if cls is CellType:
        return ["cell_contents"]
    return slot_names(cls) + ["default_factory"] * issubclass(cls, defaultdict)


class Fields(Holder):
    def _remember(self, values: list[Any]) -> Iterable[dict[str, Any]]:
        names = field_names(self._class)
        return (dict(_present(each, names)) for each in values)

    def _describe(self, value: Any, before: dict[str, Any], now: dict[str, Any]) -> Iterator[Change]:
        yield Change(Kind.FIELDS, value, differences(before, now, self._identities))


def _present(value: object, names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            yield name, object.__getattribute__(value, name)
