"""What a rank sends back: how it is packed there, and opened in the notebook.

Each value is a pickle of its own, so that one which fails to load costs nothing else.
"""

from __future__ import annotations

import pickle
from collections import ChainMap
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from types import FunctionType
from typing import Any

import torch

from nblaunch.events import Parcel
from nblaunch.shipping.changes import Change, Kind, Mark, Updates
from nblaunch.shipping.graph import find_paths, reachable
from nblaunch.shipping.kinds import has_methods, is_stateful
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.parcel import Reader, file_for, write_parcel
from nblaunch.shipping.pickler import Pickled, ReturningPickler
from nblaunch.shipping.placeholders import Unreturned, describe, is_empty_stand_in
from nblaunch.shipping.randomness import RandomState

LABELS_START = 2**62  # the numbers of what kept ranks made themselves, above those that pickling gives
_MOST_PARTS = 64
_MOST_BATCHES = 500
_MOST_NAMED = 5


@dataclass
class Summary:
    notes: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    import_path: list[str] = field(default_factory=list)
    random_state: RandomState | None = None
    next_hook_id: int = 0
    value_type: type | None = None  # of a returned tuple, list or dict, whose items travel one by one
    returned: set[int] = field(default_factory=set)  # the numbers of changed objects that the value holds
    # Of changes that were offered to the other ranks: by the target's number, a digest of all that was done to it.
    digests: dict[int, bytes] = field(default_factory=dict)
    name_digests: dict[str, bytes] = field(default_factory=dict)  # of what the cell bound, if it called split()
    # From folds that are saved: a digest for each file of the user's code, and the environment variables read.
    files: dict[str, str] = field(default_factory=dict)
    variables_read: set[str] = field(default_factory=set)
    # From kept ranks: the objects and variables that this reply brings up to date,
    settled_numbers: set[int] = field(default_factory=set)
    settled_names: list[str] = field(default_factory=list)
    # and the lasting number of each new object, with its number in this reply if it was sent.
    adopted: dict[int, int | None] = field(default_factory=dict)


class Reply:
    def __init__(self, namespace: dict[str, Any], objects: dict[int, Any], free_number: int) -> None:
        self.namespace, self.objects = namespace, objects
        self.memory = Outgoing()
        self.summary = Summary()
        self.roots: dict[str, Any] = {}  # for naming what is lost
        self.losses: list[object] = []
        self._numbered: list[object] = []  # what has been sent; held, so that its ids stay its own
        self._pickles: dict[Hashable, Pickled] = {}
        self._next_number = free_number

    def parcel(self, spill_folder: str) -> Parcel:
        if self.losses:
            self.summary.notes.append(self._describe_losses())
        pickles = {("summary",): Pickled(pickle.dumps(self.summary), [], self._next_number), **self._pickles}
        return write_parcel(pickles, self.memory, file_for(spill_folder))

    def copier(self) -> ReturningPickler:
        """For values that are to be copies. Only their code is the notebook's own."""
        return ReturningPickler(self.namespace, self.memory.refer, dict(self._numbers_of_code))

    @cached_property
    def _numbers_of_code(self) -> dict[int, int]:
        classes = {cls for cls in set(map(type, self.objects.values())) if issubclass(cls, (type, FunctionType))} | {
            object
        }
        return {id(value): number for number, value in self.objects.items() if type(value) in classes}

    def add_returned(self, value: Any) -> None:
        if _has_few_parts(value):
            self.summary.value_type, copier = type(value), self.copier()
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self.add_named(copier, ("part", key), f"result[{key!r}]", item)
        elif value is not None:
            self.add_named(self.copier(), ("value",), "result", value)

    def add_last_value(self, pickler: ReturningPickler, value: object) -> None:
        if not self.add(pickler, ("value",), value, count_losses=False) or pickler.losses:
            self.add(pickler, ("value",), Unreturned(describe(value), text=repr(value)))

    def add_gathered(self, names: Iterable[str], same_definitions: Container[str] = ()) -> None:
        """Copies of those of the variables that exist."""
        if present := [name for name in names if name in self.namespace]:
            copier = self.copier()
            copier.same_definitions = same_definitions
            for name in present:
                self.add_named(copier, ("gather", name), name, self.namespace[name])

    def add_changes(self, pickler: ReturningPickler, changes: list[Change]) -> None:
        size = len(changes) // _MOST_BATCHES + 1
        for start in range(0, len(changes), size):
            batch = changes[start : start + size]
            targets = tuple(pickler.numbers[id(change.target)] for change in batch)
            if self.add(pickler, ("changes", targets, self._next_number), batch):
                continue
            if len(batch) > 1:
                self.add_changes(pickler, batch)
            elif len(updates := batch[0].updates) > 1:
                self.add_changes(pickler, [batch[0]._replace(updates=[update]) for update in updates])
            else:
                self.losses.append(batch[0].target)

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
                self._numbered.append(each)
        self._next_number += len(memo)
        self.losses += pickler.losses if count_losses else []
        return True

    def add_named(self, pickler: ReturningPickler, key: Hashable, name: str, value: object) -> None:
        self.roots[name] = value
        if not self.add(pickler, key, value):
            self.add(pickler, key, Unreturned(describe(value)))
            self.losses.append(value)

    def _describe_losses(self) -> str:
        losses = {id(value): value for value in self.losses}
        paths = find_paths(self.losses, self.roots, self.namespace)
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


@dataclass
class Answer:
    """An opened reply. Nothing of it has been applied."""

    summary: Summary
    size: int
    value: Any = None
    error: BaseException | None = None
    bound: dict[str, Any] = field(default_factory=dict)
    gathered: dict[str, Any] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    withheld: list[Change] = field(default_factory=list)  # they would put a broken part into a working object
    unloadable: list[tuple[list[Any], Exception]] = field(default_factory=list)  # targets, and why
    new_objects: dict[int, Any] = field(default_factory=dict)


def open_reply(
    parcel: Parcel,
    namespace: dict[str, Any],
    objects: dict[int, Any],
    as_sent: Callable[[Any], Any],
    lead_bound: Mapping[str, Any],
    *,
    mapped: bool = False,
) -> Answer:
    """`lead_bound` is what the first rank bound: every rank's instances of a class of the cell belong to its class."""
    with parcel.file:
        reader = Reader(parcel, namespace, objects, shared=mapped)
    answer, parts = Answer(reader.load(("summary",)), parcel.size), dict[Any, Any]()
    reader.memory.as_sent, reader.defined = as_sent, ChainMap(answer.bound, dict(lead_bound), namespace)
    for key in list(reader.pickles):
        kind, *details = key
        try:
            value = reader.load(key)
        except Exception as error:
            if kind == "changes":
                answer.unloadable.append(([objects[number] for number in details[0]], error))
            elif kind not in ("error", "allocations"):
                name = {"part": f"result[{key[-1]!r}]", "value": "result"}.get(kind, key[-1])
                problem = f"{type(error).__name__}: {error}"
                answer.summary.notes.append(f"`{name}` couldn't be rebuilt in the notebook ({problem}).")
            value = [] if kind == "changes" else Unreturned("a value that failed to load")
        if kind == "changes":
            answer.changes += value
        elif kind == "error":
            answer.error = value if isinstance(value, BaseException) else None
        elif kind == "value":
            answer.value = value
        elif kind != "allocations":
            {"part": parts, "gather": answer.gathered, "name": answer.bound}[kind][details[0]] = value
    if value_type := answer.summary.value_type:
        answer.value = parts if value_type is dict else value_type(parts.values())
    answer.new_objects = reader.objects
    if stand_ins := {id(each) for each in reader.objects.values() if type(each) is Unreturned}:
        pairs = [_without_stand_ins(change, stand_ins) for change in answer.changes]
        answer.changes = [change for change, _ in pairs if change.updates]
        answer.withheld = [change for _, change in pairs if change.updates]
    return answer


def _without_stand_ins(change: Change, stand_ins: set[int]) -> tuple[Change, Change]:
    """An object keeps its old value for what can't come back. The second change has what was of some use."""
    is_machine = has_methods(change.target)

    def is_lost(value: Any) -> bool:
        if type(value) in (list, tuple, dict) and is_machine and value:
            return all(map(is_lost, value.values() if type(value) is dict else value))
        return id(value) in stand_ins and is_empty_stand_in(value)

    def is_broken(value: Any) -> bool:
        parts = reachable(value) if is_machine and type(value) not in (list, tuple, dict) else {}
        is_a_result = any(issubclass(type(each), torch.nn.Module) for each in parts.values())
        return not (is_a_result or stand_ins.isdisjoint(parts))

    kept: Updates = []
    withheld: Updates = []
    for place, value in change.updates:
        if change.kind is Kind.ITEMS and isinstance(place, Mark):
            kept.append((place, [item for item in value if not is_lost(item)]))
        elif not (is_lost(value) or is_lost(place)):
            (withheld if is_broken(value) else kept).append((place, value))
    if is_machine and len(kept) < len(change.updates):  # it may have let go of what the lost handle replaces
        kept = [(place, value) for place, value in kept if value is not None and value is not Mark.REMOVED]
    return change._replace(updates=kept), change._replace(updates=withheld)
