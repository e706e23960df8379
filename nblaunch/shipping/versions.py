"""`run.changed`: copies of the notebook's variables, with changes that weren't applied to the variables themselves."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, ModuleType, SimpleNamespace
from typing import Any

from nblaunch.shipping.changes import Change, Kind, Mark, apply_changes
from nblaunch.shipping.definitions import cell_contents
from nblaunch.shipping.graph import reachable
from nblaunch.shipping.kinds import DEFINITIONS, is_stateful
from nblaunch.shipping.memory import Outgoing
from nblaunch.shipping.parcel import OBJECT_GROWTH, Reader, fits_in_memory, write_parcel
from nblaunch.shipping.pickler import ReturningPickler
from nblaunch.system import anonymous_file


class Versions(Mapping[str, Any]):
    """By name, the one worker's version, or a list by worker with None for those that changed nothing of it.

    Copies are made on first access, since each fold's may be a whole model.
    """

    def __init__(
        self, variables: dict[str, Any], namespace: dict[str, Any], workers: Sequence[list[Change]], as_list: bool
    ) -> None:
        self._namespace, self._workers, self._as_list = namespace, workers, as_list
        self._start = {name: _data_of(value) for name, value in variables.items()}
        # By id, what stands in `_start` for each of the notebook's objects, where that isn't the object itself.
        self._counterparts = {id(value): self._start[name] for name, value in variables.items() if is_stateful(value)}
        self._counterparts[id(namespace)] = self._start
        self._originals: list[Any] = list(variables.values())  # held, so that their ids stay their own

    def freeze(self) -> Versions:
        """From here on, what the notebook does to its variables doesn't show in the copies."""
        with contextlib.suppress(Exception):  # for lack of memory, say; it is tried again on access
            self._start, self._counterparts, originals = self._copy_of_start()
            self._originals += originals
        return self

    def _copy_of_start(self) -> tuple[dict[str, Any], dict[int, Any], list[Any]]:
        start, pairs = _copy(self._start, self._namespace, {})
        copies = {id(original): copy for original, copy in pairs}
        copies.update({key: copies[id(each)] for key, each in self._counterparts.items() if id(each) in copies})
        return start, copies, [original for original, _ in pairs]

    def _version(self, changes: list[Change]) -> dict[str, Any]:
        variables, copies, _alive = self._copy_of_start()
        own = [change for change in changes if id(change.target) in copies]
        # A class stands for itself in values, though its changes go to a namespace of its data.
        known = {key: each for key, each in copies.items() if type(each) is not _ClassData}
        updates, _ = _copy([change.updates for change in own], self._namespace, known)
        changes = [
            Change(each.kind, copies[id(each.target)], new, each.detail) for each, new in zip(own, updates, strict=True)
        ]
        rebound = {name for change in changes if change.target is variables for name, _ in change.updates}
        targets = {id(change.target) for change in changes}
        changed = [name for name, value in variables.items() if not targets.isdisjoint(reachable(value))]
        apply_changes(map(_as_the_worker_had_it, changes))
        found = {name: variables[name] for name in (*changed, *rebound) if name in variables}
        return {
            name: [*cell_contents(each), None][0] if type(each) is CellType else each for name, each in found.items()
        }

    @functools.cached_property
    def _versions(self) -> list[dict[str, Any]]:
        return [self._version(changes) if changes else {} for changes in self._workers]

    def __getitem__(self, name: str) -> Any:
        if name not in self._start:
            raise KeyError(name)
        versions = [each.get(name) for each in self._versions]
        return versions if self._as_list else versions[0]

    def __contains__(self, name: object) -> bool:
        return name in self._start

    def __iter__(self) -> Iterator[str]:
        return iter(self._start)

    def __len__(self) -> int:
        return len(self._start)

    def __repr__(self) -> str:
        return f"<changed: {', '.join(self)}>"


def _class_data(cls: type | ModuleType) -> dict[str, Any]:
    """The settings of a `class CFG:` or of a config module."""
    data = {name: each for name, each in vars(cls).items() if not name.startswith("__")}
    return {
        name: each for name, each in data.items() if not (hasattr(type(each), "__get__") or type(each) is ModuleType)
    }


class _ClassData(SimpleNamespace):
    pass


def _data_of(value: Any) -> Any:
    return _ClassData(**_class_data(value)) if issubclass(type(value), (type, ModuleType)) else value


def _as_the_worker_had_it(change: Change) -> Change:
    """Without the items that others have appended since."""
    if change.kind is not Kind.ITEMS or any(place is Mark.ALL for place, _ in change.updates):
        return change
    return change._replace(updates=[(Mark.ALL, list(change.target)[: change.detail]), *change.updates])


class _Copier(ReturningPickler):
    def __init__(self, namespace: dict[str, Any], memory: Outgoing, counterparts: dict[int, Any]) -> None:
        self.counterparts = dict(counterparts)
        super().__init__(namespace, memory.refer, {})

    def persistent_id(self, value: object) -> int | None:
        if issubclass(type(value), DEFINITIONS) or type(value) is object:
            self.counterparts.setdefault(id(value), value)
        return id(value) if id(value) in self.counterparts else None


def _file_if_it_fits(array_bytes: int, object_bytes: int) -> io.FileIO:
    if not fits_in_memory(2 * array_bytes + OBJECT_GROWTH * object_bytes):
        raise MemoryError("There isn't enough free memory for a copy of the changed variables.")
    return anonymous_file()


def _copy(value: Any, namespace: dict[str, Any], counterparts: dict[int, Any]) -> tuple[Any, list[tuple[Any, Any]]]:
    """A copy that holds `counterparts` in place of the objects with those ids, and each part paired with its copy."""
    memory = Outgoing()
    pickler = _Copier(namespace, memory, counterparts)
    try:
        parcel = write_parcel({"value": pickler.pickled(value)}, memory, _file_if_it_fits)
        with parcel.file:
            reader = Reader(parcel, namespace, pickler.counterparts)
        copy, numbered = reader.load("value"), pickler.memo.copy().values()
        return copy, [(each, reader.objects[index]) for index, each in numbered if is_stateful(each)]
    finally:
        pickler.forget()
