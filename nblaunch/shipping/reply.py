"""Pack what a rank sends back.

Each value is a pickle of its own, so that one which fails to load costs nothing else.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from types import FunctionType
from typing import Any

from nblaunch.events import Parcel
from nblaunch.shipping.changes import Change
from nblaunch.shipping.graph import find_paths
from nblaunch.shipping.kinds import is_stateful
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.parcel import file_for, write_parcel
from nblaunch.shipping.pickler import Pickled
from nblaunch.shipping.placeholders import Unreturned, describe
from nblaunch.shipping.randomness import RandomState
from nblaunch.shipping.returning import ReturningPickler

_MOST_PARTS = 64
_MOST_BATCHES = 500
_MOST_NAMED = 5


@dataclass
class Summary:
    notes: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    import_path: list[str] = field(default_factory=list)
    random_state: RandomState | None = None
    value_type: type | None = None  # of a returned tuple, list or dict, whose items travel one by one
    # From kept ranks: what the notebook isn't up to date with, and the numbers of what it was just sent.
    changed_numbers: set[int] = field(default_factory=set)
    bound_names: list[str] = field(default_factory=list)
    adopted: set[int] = field(default_factory=set)
    unfit: str = ""  # why they can't go on after a failure


class Reply:
    def __init__(self, namespace: dict[str, Any], objects: dict[int, Any], free_number: int) -> None:
        self.namespace, self.objects = namespace, objects
        self.memory = Outgoing()
        self.summary = Summary()
        self.roots: dict[str, Any] = {}  # for naming what is lost
        self.numbered: dict[int, object] = {}  # what has been sent; held, so that its ids stay its own
        self._pickles: dict[Hashable, Pickled] = {}
        self._next_number = free_number
        self._losses: list[object] = []

    def parcel(self, spill_folder: str) -> Parcel:
        if self._losses:
            self.summary.notes.append(self._describe_losses())
        pickles = {("summary",): Pickled(pickle.dumps(self.summary), [], self._next_number), **self._pickles}
        return write_parcel(pickles, self.memory, file_for(spill_folder))

    def copier(self) -> ReturningPickler:
        """For values that are to be copies. Only their code is the notebook's own."""
        numbers = {
            id(value): number
            for number, value in self.objects.items()
            if isinstance(value, (type, FunctionType)) or type(value) is object
        }
        return ReturningPickler(self.namespace, self.memory.refer, numbers)

    def add_returned(self, value: Any) -> None:
        if _has_few_parts(value):
            self.summary.value_type, copier = type(value), self.copier()
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.add_named(copier, ("part", key), f"result[{key!r}]", item)
        elif value is not None:
            self.add_named(self.copier(), ("value",), "result", value)

    def add_copies(self, kind: str, names: Iterable[str], same_definitions: bool = False) -> None:
        """Of those of the variables that exist."""
        present = [name for name in names if name in self.namespace]
        if present:
            copier = self.copier()
            copier.same_definitions = same_definitions
            for name in present:
                self.add_named(copier, (kind, name), name, self.namespace[name])

    def add_changes(self, pickler: ReturningPickler, found: list[Change]) -> None:
        size = len(found) // _MOST_BATCHES + 1
        for start in range(0, len(found), size):
            batch = found[start : start + size]
            targets = tuple(pickler.numbers[id(change.target)] for change in batch)
            if self.add(pickler, ("changes", targets, self._next_number), batch):
                continue
            if len(batch) == 1:
                self._losses.append(batch[0].target)
            else:
                self.add_changes(pickler, batch)

    def add(self, pickler: ReturningPickler, key: Hashable, value: object, count_losses: bool = True) -> bool:
        extent_count = len(self.memory.extents)
        pickler.losses.clear()
        try:
            pickled = pickler.pickled(value)
        except Exception:
            del self.memory.extents[extent_count:]
            return False
        self._pickles[key] = pickled._replace(first_number=self._next_number)
        memo = pickler.memo.copy()
        for index, each in sorted(memo.values(), key=itemgetter(0)):
            if is_stateful(each) or (isinstance(each, tuple) and not pickler.numbers.keys().isdisjoint(map(id, each))):
                pickler.numbers[id(each)] = self._next_number + index
                self.numbered[self._next_number + index] = each
        self._next_number += len(memo)
        self._losses += pickler.losses if count_losses else []
        return True

    def add_named(self, pickler: ReturningPickler, key: Hashable, name: str, value: object) -> None:
        self.roots[name] = value
        if not self.add(pickler, key, value):
            self.add(pickler, key, Unreturned(describe(value)))
            self._losses.append(value)

    def _describe_losses(self) -> str:
        losses = {id(value): value for value in self._losses}
        paths = find_paths(self._losses, self.roots, self.namespace)
        by_variable = {paths[key].variable if key in paths else "": key for key in reversed(losses)}
        named = [
            f"`{paths[key].text}` ({describe(losses[key])})" if key in paths else describe(losses[key])
            for key in reversed(by_variable.values())
        ]
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        return f"Couldn't come back from the ranks: {', '.join(named[:_MOST_NAMED])}{more}."


def _has_few_parts(value: Any) -> bool:
    if type(value) not in (tuple, list, dict) or len(value) > _MOST_PARTS:
        return False
    return not isinstance(value, dict) or all(type(key) is str for key in value)
