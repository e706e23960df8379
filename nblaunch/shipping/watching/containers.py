"""Changes to what an object holds: its items, entries or attributes."""

from __future__ import annotations

import abc
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from types import CellType, FunctionType, ModuleType
from typing import Any

from nblaunch.shipping import changes
from nblaunch.shipping.changes import Change
from nblaunch.shipping.definitions import CLASS_CACHES, cell_contents, fill_cell
from nblaunch.shipping.watching.aspect import Aspect, Identities

_BOOKKEEPING = frozenset({*CLASS_CACHES, "__warningregistry__", "__annotations__"})
_flatten = chain.from_iterable


class _Holder(Aspect):
    """For the instances of one class. Each is remembered as a list or a dict."""

    def __init__(self, identities: Identities, cls: type) -> None:
        super().__init__(identities)
        self._class = cls

    def _surely_untouched(self, values: list[Any], before: list[Any]) -> bool:
        now, all_same = list(self._remember(values)), self._identities.all_same
        if list(map(len, before)) != list(map(len, now)) or not all_same(_flatten(before), _flatten(now)):
            return False
        return type(now[0]) is list or all_same(_flatten(map(dict.values, before)), _flatten(map(dict.values, now)))

    def _differences(self, before: dict[Any, Any], now: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
        is_same = self._identities.is_same
        updates = [(key, value) for key, value in now.items() if key not in before or not is_same(before[key], value)]
        return updates, [key for key in before if key not in now]

    def _compare(self, value: Any, before: Any) -> Iterable[Change]:
        if self._surely_untouched([value], [before]):
            return ()
        return self._describe(value, before, *self._remember([value]))

    @abc.abstractmethod
    def _describe(self, value: Any, before: Any, now: Any) -> Iterator[Change]: ...


class Items(_Holder):
    def _remember(self, values: list[Any]) -> Iterable[list[Any]]:
        return map(list, map(changes.builtin_base(self._class).__iter__, values))

    def _describe(self, value: Any, before: list[Any], now: list[Any]) -> Iterator[Change]:
        if not (isinstance(value, changes.OF_NUMBERS) and before == now):
            yield Change(changes.set_items, value, (now,))


class Entries(_Holder):
    def _remember(self, values: list[Any]) -> Iterable[dict[Any, Any]]:
        if self._class is dict:
            return map(dict.copy, values)
        base: Any = OrderedDict if issubclass(self._class, OrderedDict) else dict
        return ({key: dict.__getitem__(each, key) for key in base.__iter__(each)} for each in values)

    def _describe(self, value: Any, before: dict[Any, Any], now: dict[Any, Any]) -> Iterator[Change]:
        if self._identities.all_same([key for key in before if key in now], now):
            yield Change(changes.update_mapping, value, self._differences(before, now))
        else:
            yield Change(changes.replace_mapping, value, (list(now.items()),))


class Attributes(_Holder):
    def _remember(self, values: list[Any]) -> Iterable[dict[str, Any]]:
        return map(dict, map(object.__getattribute__, values, repeat("__dict__")))

    def _surely_untouched(self, values: list[Any], before: list[Any]) -> bool:
        return set(map(type, values)) == {self._class} and super()._surely_untouched(values, before)

    def _describe(self, value: Any, before: dict[str, Any], now: dict[str, Any]) -> Iterator[Change]:
        if type(value) is not self._class:
            yield Change(changes.set_class, value, (type(value),))
        updates, removed = self._differences(before, now)
        updates = [
            (name, each)
            for name, each in updates
            if name not in _BOOKKEEPING and not (isinstance(value, ModuleType) and isinstance(each, ModuleType))
        ]
        if updates or removed:
            yield Change(changes.update_attributes, value, (updates, removed))


class Cells(_Holder):
    def _remember(self, values: list[CellType]) -> Iterable[list[Any]]:
        return map(cell_contents, values)

    def _describe(self, value: CellType, before: list[Any], now: list[Any]) -> Iterator[Change]:
        yield Change(fill_cell, value, (now,))


class Bodies(_Holder):
    """Of functions, which %autoreload changes in place."""

    def _remember(self, values: list[FunctionType]) -> Iterable[list[Any]]:
        return ([each.__code__, each.__defaults__, each.__kwdefaults__] for each in values)

    def _describe(self, value: FunctionType, before: list[Any], now: list[Any]) -> Iterator[Change]:
        yield Change(changes.set_body, value, tuple(now))
