"""One way in which objects can change, and the objects that are watched for it."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any

from nblaunch.shipping.changes import Change

_BATCH = 256


class Identities:
    """An object that can't be updated in place loses its number, and from then on counts as new."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}  # by id
        self.replaced: set[int] = set()

    def replace(self, value: object) -> None:
        self.replaced.add(id(value))
        self.numbers.pop(id(value), None)

    def is_same(self, before: object, now: object) -> bool:
        return before is now and id(now) not in self.replaced

    def all_same(self, before: Iterable[Any], now: Iterable[Any]) -> bool:
        """As far as the shorter goes."""
        return all(map(self.is_same if self.replaced else operator.is_, before, now))


class Aspect(abc.ABC):
    """It works on many objects at once, since a data set may be a million small ones and few of them change."""

    def __init__(self, identities: Identities) -> None:
        self._identities = identities
        self.values: dict[int, Any] = {}  # by id
        self._before: dict[int, Any] = {}

    @abc.abstractmethod
    def _remember(self, values: list[Any]) -> Iterable[Any]: ...

    @abc.abstractmethod
    def _compare(self, value: Any, before: Any) -> Iterable[Change]: ...

    def _surely_untouched(self, values: list[Any], before: list[Any]) -> bool:
        return False

    def watch(self, values: list[Any]) -> None:
        keys = list(map(id, values))
        self._before.update(zip(keys, self._remember(values), strict=True))
        self.values.update(zip(keys, values, strict=True))

    def forget(self, keys: set[int]) -> None:
        for key in self.values.keys() & keys:
            del self.values[key], self._before[key]

    def changes(self, is_wanted: Callable[[int], bool] | None) -> Iterator[Change]:
        all_values, all_before = list(self.values.values()), list(self._before.values())
        if is_wanted:
            wanted = list(map(is_wanted, self.values))
            all_values, all_before = list(compress(all_values, wanted)), list(compress(all_before, wanted))
        for start in range(0, len(all_values), _BATCH):
            values, before = all_values[start : start + _BATCH], all_before[start : start + _BATCH]
            if not self._surely_untouched(values, before):
                for value, remembered in zip(values, before, strict=True):
                    yield from self._compare(value, remembered)
