"""What was sent, and the difference between that and what a process holds now."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from types import CellType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.arrays import extent_of, file_mapping, is_dense, is_in_memory, object_base
from nblaunch.shipping.changes import SEQUENCES, Change, Kind, Updates
from nblaunch.shipping.definitions import is_scope
from nblaunch.shipping.diff.arrays import Autograd, Data
from nblaunch.shipping.diff.aspect import Aspect, Identities
from nblaunch.shipping.diff.containers import (
    Attributes,
    Cells,
    Entries,
    Fields,
    Holder,
    Items,
    Members,
    differences,
    field_names,
)
from nblaunch.shipping.diff.opaque import Pickles
from nblaunch.shipping.graph import Reach
from nblaunch.shipping.kinds import DEFINITIONS, has_no_native_fields, is_stateful
from nblaunch.shipping.memory import Extent, Incoming
from nblaunch.shipping.placeholders import Step, Supplied
from nblaunch.system import collection_paused

_LONGEST_PLAIN_TEXT = 256


class Snapshot:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._identities = identities = Identities()
        self.numbers, self.is_same, self.replace = identities.numbers, identities.is_same, identities.replace
        self._data, self._autograd = Data(identities), Autograd(identities)
        self.as_sent = self._data.as_remembered
        self._pickles = Pickles(identities, self._data, namespace)
        self.counterparts = self._pickles.counterparts
        self._holders: dict[tuple[Any, type], Holder] = {}
        self._tuples: dict[int, Any] = {}

    @property
    def unreadable(self) -> list[object]:
        """The objects of which the latest `changes` couldn't tell, because they can no longer be pickled."""
        return self._pickles.unreadable

    @collection_paused()
    def watch(self, objects: dict[int, Any], memory: Incoming | None = None) -> None:
        """`memory` is where they have just arrived. The caller keeps the objects alive."""
        by_class: defaultdict[type, list[int]] = defaultdict(list)
        for number, value in objects.items():
            by_class[type(value)].append(number)
        new = {cls: self._give_numbers(cls, numbers, objects) for cls, numbers in by_class.items()}
        self._data.parcels.update(filter(None, [memory]))
        self._data.pristine = memory
        for cls, values in new.items():
            if renumbered := self._identities.replaced.intersection(
                map(id, values) if self._identities.replaced else ()
            ):
                self._identities.replaced -= renumbered
                self._unwatch(renumbered)
            self._watch(cls, values)
        self._data.pristine = self._data.last_used = None

    def renew(self, values: Iterable[Any]) -> None:
        """Take these objects as they are now for unchanged. What is new in them must be watched first."""
        known = {id(value): value for value in values if id(value) in self.numbers}
        by_class: defaultdict[type, list[Any]] = defaultdict(list)
        for value in known.values():
            by_class[type(value)].append(value)
        self._unwatch(set(known))  # its class may have changed
        for cls, group in by_class.items():
            self._watch(cls, group)

    def forget(self, keys: set[int]) -> None:
        """By id."""
        self._unwatch(keys)
        self._identities.replaced -= keys
        for key in keys:
            self.numbers.pop(key, None)

    def forget_counterparts(self, keys: set[int], changed: Container[int]) -> None:
        """By id. What holds one pickles differently from now on, which is no change."""
        for key in keys:
            self.counterparts.pop(key, None)
        holders = (key for key in self._pickles.values if not keys.isdisjoint(map(id, self._pickles.parts_of(key))))
        self.renew([self._pickles.values[key] for key in holders if key not in changed])

    @collection_paused()
    def changes(self, is_wanted: Callable[[int], bool] | None = None) -> list[Change]:
        """What has happened since, to all objects or to those whose id is wanted."""
        replaced = self._identities.replaced
        while True:  # whatever holds a replaced object has changed too
            count = len(replaced)
            self.unreadable.clear()
            found = [change for aspect in self._aspects() for change in aspect.changes(is_wanted)]
            for each in self._tuples.values() if replaced else ():
                if not replaced.isdisjoint(map(id, each)):
                    self.replace(each)
            if len(replaced) == count:
                return [change for change in found if id(change.target) not in replaced]

    def reach(self, namespace: dict[str, Any] | None = None) -> Reach:
        return Reach(namespace, self._pickles.parts_of)

    def written_by(self, changes: Iterable[Change]) -> list[Any]:
        """The frames and arrays that these changes fill, and the other views of that memory."""
        targets = [each.target for each in changes if each.kind in (Kind.ELEMENTS, Kind.FRAME)]
        return [*targets, *self.sharing_memory(targets).values()]

    def vacated(self, changes: Iterable[Change]) -> list[Any]:
        """For tensors that got new `.data`, the memory that they had. Other views may still be on it."""
        moved = (each.target for each in changes if each.kind is Kind.LAYOUT and torch.is_tensor(each.target))
        pairs = ((tensor, self.as_sent(tensor)) for tensor in moved)
        return [old for tensor, old in pairs if old is not tensor and old.device == tensor.device]

    def rebound(self, before: dict[str, Any], now: dict[str, Any]) -> Updates:
        """The variables that were bound or deleted."""
        return [update for update in differences(before, now, self._identities) if not update[0].startswith("__")]

    def holder_of(self, extent: Extent, excluding: Container[int] = ()) -> tuple[Any, int] | None:
        """A watched array that covers this memory, and the offset in it."""
        covering = (pair for pair in self.overlapping(extent, excluding) if extent.lies_within(pair[0]))
        return next(((holder, extent.start - held.start) for held, holder in covering), None)

    def overlapping(self, extent: Extent, excluding: Container[int] = ()) -> Iterator[tuple[Extent, Any]]:
        pairs = self._data.overlapping(extent)
        return (pair for pair in pairs if id(pair[1]) in self.numbers and id(pair[1]) not in excluding)

    def sharing_memory(self, values: Iterable[Any]) -> dict[int, Any]:
        """By id, the watched arrays that overlap one of these, or each other in a chain from one."""
        found: dict[int, Any] = {}
        arrays = (each for each in values if issubclass(type(each), (torch.Tensor, np.ndarray)))
        pending = [extent_of(each) for array in arrays for each in (array, self.as_sent(array)) if is_in_memory(each)]
        searched = None
        while pending:
            if not (extent := pending.pop()).lies_within(searched):  # or many views of one array would take long
                searched = extent
                fresh = [(held, each) for held, each in self._data.overlapping(extent) if id(each) not in found]
                found.update({id(each): each for _, each in fresh})
                pending += sorted((held for held, _ in fresh), key=lambda held: held.stop - held.start)
        return found

    def _aspects(self) -> tuple[Aspect, ...]:
        return self._data, self._autograd, *self._holders.values(), self._pickles

    def _unwatch(self, keys: set[int]) -> None:
        for aspect in self._aspects() if keys else ():
            aspect.forget(keys)
        for key in keys:
            self._tuples.pop(key, None)

    def _give_numbers(self, cls: type, numbers: list[int], objects: dict[int, Any]) -> list[Any]:
        """Returns the objects that had none. An unpickled None, 5 or () is every None, 5 or (), and gets none."""
        if issubclass(cls, (NoneType, int, Incoming, Supplied, Step)):
            return []
        if cls in (str, bytes, tuple, frozenset):
            longest = _LONGEST_PLAIN_TEXT if cls in (str, bytes) else 0
            numbers = [number for number in numbers if len(objects[number]) > longest]
        elif cls is dict:
            numbers = [number for number in numbers if not is_scope(objects[number])]
        known = self.numbers
        return [objects[number] for number in numbers if known.setdefault(id(objects[number]), number) == number]

    def _watch(self, cls: type, values: list[Any]) -> None:
        if issubclass(cls, (tuple, frozenset)):
            self._tuples.update(zip(map(id, values), values, strict=True))
        elif issubclass(cls, (torch.Tensor, np.ndarray)):
            self._watch_arrays(cls, values)
        elif issubclass(cls, DEFINITIONS):
            self._watch_holders(cls, list(filter(is_stateful, values)))
        elif values and is_stateful(values[0]):
            self._watch_holders(cls, values)

    def _watch_holders(self, cls: type, values: list[Any]) -> None:
        kinds = _holder_kinds(cls)
        if kinds is None:
            self._pickles.watch(values)
        for kind in kinds or ():
            self._holder(kind, cls).watch(values)

    def _watch_arrays(self, cls: type, values: list[Any]) -> None:
        dense = list[Any]()
        for value in values:
            if is_dense(value) or torch.nn.parameter.is_lazy(value):
                dense.append(value)
            elif cls is not np.ndarray or value.dtype != object:
                self._pickles.watch([value])
            elif object_base(value) is value:
                self._holder(Cells, cls).watch([value])
        if issubclass(cls, np.ndarray):
            self._data.watch(dense := [value for value in dense if file_mapping(value) is None])
        else:
            self._data.watch(dense)
            self._autograd.watch(dense)
        if cls.__dictoffset__:
            self._holder(Attributes, cls).watch(dense)

    def _holder(self, kind: type[Holder], cls: type) -> Holder:
        if (kind, cls) not in self._holders:
            self._holders[kind, cls] = kind(self._identities, cls)
        return self._holders[kind, cls]


def _holder_kinds(cls: type) -> list[type[Holder]] | None:
    """None if an instance is more than what it visibly holds."""
    kinds: list[type[Holder]] = [Attributes] if cls.__dictoffset__ else []
    if field_names(cls) and not issubclass(cls, type):
        kinds.append(Fields)
    for bases, kind in ((dict, Entries), (set, Members), (SEQUENCES, Items)):
        if issubclass(cls, bases):
            return [kind, *kinds]
    is_plain = issubclass(cls, (*DEFINITIONS, CellType, SimpleNamespace, torch.optim.Optimizer))
    return kinds if is_plain or _pickles_what_it_holds(cls) else None


def _pickles_what_it_holds(cls: Any) -> bool:
    base: Any = torch.nn.Module if issubclass(cls, torch.nn.Module) else object
    hooks = ["__reduce_ex__", "__reduce__", "__getstate__", *(["__setstate__"] if base is object else [])]
    unchanged = all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)
    return unchanged and has_no_native_fields(cls) and not issubclass(cls, torch.jit.ScriptModule)
