"""Which objects are watched for which changes."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Container, Iterable
from types import CellType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from nblaunch.shipping.arrays import file_mapping, is_dense
from nblaunch.shipping.changes import COLLECTIONS, Change
from nblaunch.shipping.definitions import is_scope
from nblaunch.shipping.kinds import holds_only_attributes, is_stateful
from nblaunch.shipping.memory import Incoming
from nblaunch.shipping.placeholders import Supplied
from nblaunch.shipping.returning import ReturningPickler
from nblaunch.shipping.watching.aspect import Aspect, Identities
from nblaunch.shipping.watching.containers import Attributes, Bodies, Cells, Entries, Items
from nblaunch.shipping.watching.opaque import Pickles
from nblaunch.shipping.watching.tensors import Data, Gradients
from nblaunch.system import collection_paused

_DEFINITIONS = (type, FunctionType, ModuleType)
_LONGEST_PLAIN_TEXT = 256


class Baseline:
    def __init__(self, namespace: dict[str, Any], memory: Incoming | None = None) -> None:
        self.variables: dict[str, Any] = {}
        self.import_path = list(sys.path)
        self._identities = identities = Identities()
        self.numbers, self.is_same = identities.numbers, identities.is_same
        self._data, self._gradients = Data(identities, memory), Gradients(identities)
        self.holder_of = self._data.holder_of
        self._pickles = Pickles(identities, ReturningPickler(namespace, self._data.summarize, self.numbers))
        self._holders: dict[tuple[Any, type], Aspect] = {}
        self._tuples: list[Any] = []

    @collection_paused()
    def watch(self, objects: dict[int, Any]) -> None:
        """The caller keeps the objects alive."""
        by_class: defaultdict[type, list[int]] = defaultdict(list)
        for number, value in objects.items():
            by_class[type(value)].append(number)
        new = {cls: self._give_numbers(cls, numbers, objects) for cls, numbers in by_class.items()}
        self._data.look_afresh()
        for cls, values in new.items():
            if issubclass(cls, (tuple, frozenset)):
                self._tuples += values
            elif issubclass(cls, _DEFINITIONS):
                self._watch(cls, list(filter(is_stateful, values)))
            elif values and is_stateful(values[0]):
                self._watch(cls, values)

    def renew(self, values: Iterable[Any]) -> None:
        """Take these objects as they are now for unchanged."""
        by_class: defaultdict[type, list[Any]] = defaultdict(list)
        for value in values:
            by_class[type(value)].append(value)
        keys = {id(value) for group in by_class.values() for value in group}
        for aspect in self._aspects() if keys else ():
            aspect.forget(keys)  # its class may have changed
        self._data.look_afresh()
        for cls, group in by_class.items():
            self._watch(cls, group)

    @collection_paused()
    def changes(self, skipping: Container[int] = ()) -> list[Change]:
        """What has happened since."""
        self._data.look_afresh(code_has_run=True)
        replaced = self._identities.replaced
        while True:  # whatever holds a replaced object has changed too
            count = len(replaced)
            found = [change for aspect in self._aspects() for change in aspect.changes(skipping)]
            for each in self._tuples if replaced else ():
                if not replaced.isdisjoint(map(id, each)):
                    self._identities.replace(each)
            if len(replaced) == count:
                return [change for change in found if id(change.target) not in replaced]

    def rebound_names(self, namespace: dict[str, Any]) -> list[str]:
        before = self.variables
        return [
            name
            for name, value in namespace.items()
            if not name.startswith("__") and (name not in before or not self.is_same(before[name], value))
        ]

    def _aspects(self) -> tuple[Aspect, ...]:
        return self._data, self._gradients, *self._holders.values(), self._pickles

    def _give_numbers(self, cls: type, numbers: list[int], objects: dict[int, Any]) -> list[Any]:
        """Returns the objects that had none. An unpickled None, 5 or () is every None, 5 or (), and gets none."""
        if issubclass(cls, (NoneType, int, Incoming, Supplied)):
            return []
        if cls in (str, bytes, tuple, frozenset):
            longest = _LONGEST_PLAIN_TEXT if cls in (str, bytes) else 0
            numbers = [number for number in numbers if len(objects[number]) > longest]
        elif cls is dict:
            numbers = [number for number in numbers if not is_scope(objects[number])]
        known = self.numbers
        return [objects[number] for number in numbers if known.setdefault(id(objects[number]), number) == number]

    def _watch(self, cls: type, values: list[Any]) -> None:
        if issubclass(cls, (torch.Tensor, np.ndarray)):
            self._watch_arrays(cls, values)
            return
        kinds = _holder_kinds(cls)
        if kinds is None:
            self._pickles.watch(values)
        for kind in kinds or ():
            self._holder(kind, cls).watch(values)

    def _watch_arrays(self, cls: type, values: list[Any]) -> None:
        dense, opaque = list[Any](), list[Any]()
        for value in values:
            (dense if is_dense(value) or torch.nn.parameter.is_lazy(value) else opaque).append(value)
        self._pickles.watch(opaque)
        if issubclass(cls, np.ndarray):
            self._data.watch([value for value in dense if file_mapping(value) is None])
            return
        for aspect in (self._data, self._gradients, self._holder(Attributes, cls)):
            aspect.watch(dense)

    def _holder(self, kind: Any, cls: type) -> Aspect:
        return self._holders.setdefault((kind, cls), kind(self._identities, cls))


def _holder_kinds(cls: type) -> tuple[type[Aspect], ...] | None:
    """None if an instance is more than what it visibly holds."""
    attributes = (Attributes,) if cls.__dictoffset__ else ()
    if issubclass(cls, dict):
        return Entries, *attributes
    if issubclass(cls, COLLECTIONS):
        return Items, *attributes
    if cls is CellType:
        return (Cells,)
    if cls is FunctionType:
        return Bodies, Attributes
    is_plain = issubclass(cls, (type, ModuleType, SimpleNamespace, torch.optim.Optimizer)) or _pickles_its_attributes(
        cls
    )
    return attributes if is_plain else None


def _pickles_its_attributes(cls: Any) -> bool:
    base: Any = torch.nn.Module if issubclass(cls, torch.nn.Module) else object
    hooks = ["__reduce_ex__", "__reduce__", "__getstate__", *(["__setstate__"] if base is object else [])]
    unchanged = all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)
    return unchanged and holds_only_attributes(cls) and not issubclass(cls, torch.jit.ScriptModule)
