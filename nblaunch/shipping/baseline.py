"""Remember each object that arrived, shallowly, and later say which ones changed and how.

Every shipped object has a number that both sides know. So an object only has to compare its own
fields: what they hold is either numbered, and watched in its own right, or new.
"""

from __future__ import annotations

import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from nblaunch.shipping import changes
from nblaunch.shipping.arrays import extent_of, file_mapping, gradient, is_dense, view_bytes
from nblaunch.shipping.changes import SEQUENCES, Change, attributes_of
from nblaunch.shipping.definitions import cell_contents, fill_cell, is_scope
from nblaunch.shipping.kinds import holds_only_attributes, is_stateful
from nblaunch.shipping.memory import Block, Extent, Incoming
from nblaunch.shipping.placeholders import Supplied
from nblaunch.shipping.returning import ReturningPickler
from nblaunch.system import collection_paused

# Python adds these to a class or module by itself.
_BOOKKEEPING = frozenset({"__slotnames__", "__warningregistry__", "__annotations__", "_abc_impl"})


class _Aspect(NamedTuple):
    """One way in which an object can change."""

    remember: Callable[[Baseline, Any], Any]
    compare: Callable[[Baseline, Any, Any], Iterable[Change]]


class _Geometry(NamedTuple):
    start: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _geometry(value: Any) -> _Geometry | None:
    if not is_dense(value):
        return None
    if isinstance(value, np.ndarray):
        return _Geometry(extent_of(value).start, value.dtype, value.shape, value.strides)
    start = value.data_ptr() if value.is_cpu or value.is_cuda else -1
    return _Geometry(start, value.dtype, tuple(value.shape), value.stride())


class Baseline:
    def __init__(self, namespace: dict[str, Any], memory: Incoming | None = None) -> None:
        """Arrays that lie in `memory` are compared with their parcel. Others are hashed."""
        self.variables: dict[str, Any] = {}
        self.import_path = list(sys.path)
        self.numbers: dict[int, int] = {}
        self._memory = memory
        self._pickler = ReturningPickler(namespace, self._summarize, self.numbers)
        self._aspects: dict[type, tuple[_Aspect, ...]] = {}
        self._written: dict[int, bool] | None = None
        self._replaced: set[int] = set()
        self._holders: dict[int, tuple[Any, _Geometry]] = {}
        self._tuples: list[Any] = []
        self._watched: dict[int, tuple[Any, tuple[_Aspect, ...], list[Any]]] = {}

    @collection_paused()
    def watch(self, objects: dict[int, Any]) -> None:
        """The caller keeps the objects alive."""
        for number, value in objects.items():
            if _has_identity(value):
                self.numbers.setdefault(id(value), number)
        self._tuples += [value for value in objects.values() if isinstance(value, (tuple, frozenset))]
        self.renew(value for value in objects.values() if id(value) not in self._watched and is_stateful(value))

    def renew(self, values: Iterable[Any]) -> None:
        """Take these objects as they are now for unchanged."""
        self._written = None if self._written is None else {}
        for value in values:
            aspects = self._aspects_of(value)
            self._watched[id(value)] = value, aspects, [aspect.remember(self, value) for aspect in aspects]

    @collection_paused()
    def changes(self, skipping: Container[int] = ()) -> list[Change]:
        """What has happened since. An object that can't be updated in place loses its number, and counts as new."""
        self._written = {}
        while True:
            replaced = len(self._replaced)
            found = [
                change
                for key, (value, aspects, remembered) in self._watched.items()
                if key not in skipping
                for aspect, before in zip(aspects, remembered, strict=True)
                for change in aspect.compare(self, value, before)
            ]
            for each in self._tuples if self._replaced else ():
                if not self._replaced.isdisjoint(map(id, each)):
                    self._replace(each)
            if len(self._replaced) == replaced:
                return [change for change in found if id(change.target) not in self._replaced]

    def rebound_names(self, namespace: dict[str, Any]) -> list[str]:
        before = self.variables
        return [
            name
            for name, value in namespace.items()
            if not name.startswith("__") and (name not in before or not self.is_same(before[name], value))
        ]

    def is_same(self, before: object, now: object) -> bool:
        return before is now and id(now) not in self._replaced

    def holder_of(self, extent: Extent) -> tuple[Any, int] | None:
        """A shipped array that covers this new view, and the view's offset in it."""
        block = self._block_at(extent.start)
        if block is None or block.start not in self._holders:
            return None
        holder, geometry = self._holders[block.start]
        covers = geometry.start <= extent.start and extent.stop <= geometry.start + holder.nbytes
        compatible = isinstance(extent.owner, torch.Tensor) or not block.span.on_gpu
        usable = covers and compatible and _geometry(holder) == geometry and id(holder) in self.numbers
        return (holder, extent.start - geometry.start) if usable else None

    def _replace(self, value: object) -> None:
        self._replaced.add(id(value))
        self.numbers.pop(id(value), None)

    def _aspects_of(self, value: Any) -> tuple[_Aspect, ...]:
        if aspects := self._aspects.get(cls := type(value)):
            return aspects
        if isinstance(value, torch.Tensor):
            lazy = torch.nn.parameter.is_lazy(value)
            return (_DATA, _GRADIENT, _ATTRIBUTES) if lazy or is_dense(value) else (_STATE,)
        if isinstance(value, np.ndarray):
            return (_STATE,) if not is_dense(value) else (_DATA,) if file_mapping(value) is None else ()
        return self._aspects.setdefault(cls, _aspects_of_class(cls))

    # Containers and attributes

    def _all_same(self, before: list[Any], now: Iterable[Any]) -> bool:
        items = list(now)
        same = self.is_same if self._replaced else operator.is_
        return len(items) == len(before) and all(map(same, before, items))

    def _remember_items(self, container: Any) -> list[Any]:
        return _items(container)

    def _compare_items(self, container: Any, before: list[Any]) -> Iterator[Change]:
        now = _items(container)
        holds_numbers = not isinstance(container, (list, set, deque))
        if before != now if holds_numbers else not self._all_same(before, now):
            yield Change(changes.set_items, container, (now,))

    def _remember_mapping(self, mapping: Any) -> dict[Any, Any]:
        return _entries(mapping)

    def _is_untouched(self, before: dict[Any, Any], now: dict[Any, Any]) -> bool:
        same = self.is_same if self._replaced else operator.is_
        return len(before) == len(now) and all(map(same, before.values(), now.values())) and all(map(same, before, now))

    def _differences(self, before: dict[Any, Any], now: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
        updates = [
            (key, value) for key, value in now.items() if key not in before or not self.is_same(before[key], value)
        ]
        return updates, [key for key in before if key not in now]

    def _compare_mapping(self, mapping: Any, before: dict[Any, Any]) -> Iterator[Change]:
        now = mapping if type(mapping) is dict else _entries(mapping)
        if self._is_untouched(before, now):
            return
        kept = [key for key in before if key in now]
        if self._all_same(kept, list(now)[: len(kept)]):
            yield Change(changes.update_mapping, mapping, self._differences(before, now))
        else:
            yield Change(changes.replace_mapping, mapping, (list(now.items()),))

    def _remember_attributes(self, value: object) -> tuple[type, dict[str, Any]]:
        return type(value), dict(attributes_of(value))

    def _compare_attributes(self, value: object, before: tuple[type, dict[str, Any]]) -> Iterator[Change]:
        if type(value) is not before[0]:
            yield Change(changes.set_class, value, (type(value),))
        if self._is_untouched(before[1], now := attributes_of(value)):
            return
        updates, removed = self._differences(before[1], now)
        updates = [
            update for update in updates if update[0] not in _BOOKKEEPING and not _is_submodule(value, update[1])
        ]
        if updates or removed:
            yield Change(changes.update_attributes, value, (updates, removed))

    def _remember_cell(self, cell: CellType) -> list[Any]:
        return cell_contents(cell)

    def _compare_cell(self, cell: CellType, before: list[Any]) -> Iterator[Change]:
        if not self._all_same(before, cell_contents(cell)):
            yield Change(fill_cell, cell, (cell_contents(cell),))

    # Arrays and tensors

    def _block_at(self, start: int) -> Block | None:
        return self._memory.block_at(start) if self._memory else None

    def _remember_data(self, value: Any) -> tuple[_Geometry | None, object]:
        geometry = _geometry(value)
        if geometry is None or geometry.start <= 0:  # lazy, empty, or on an XLA device
            return geometry, None
        solid = value.is_contiguous() if torch.is_tensor(value) else value.flags.forc and value.flags.writeable
        if solid and (block := self._block_at(geometry.start)):
            holder = self._holders.get(block.start)
            if holder is None or holder[0].nbytes < value.nbytes:
                self._holders[block.start] = value, geometry
        return geometry, self._summarize(extent_of(value))

    def _compare_data(self, value: Any, remembered: tuple[_Geometry | None, object]) -> Iterator[Change]:
        (before, summary), now = remembered, _geometry(value)
        block = self._block_at(before.start) if before and not isinstance(summary, bytes) else None
        if now == before and (now is None or now.start >= 0):
            if summary is None or not (torch.is_tensor(value) or value.flags.writeable):
                return
            if self._was_written(block) if block else self._summarize(extent_of(value)) != summary:
                contents = value.detach() if torch.is_tensor(value) else value.view(np.ndarray)
                yield Change(changes.write_memory, value, (contents,))
        elif isinstance(value, np.ndarray) or now is None:
            self._replace(value)
        elif not (before and block and self._only_moved(value, before, block)):
            yield Change(changes.set_data, value, (value.detach(),))

    def _was_written(self, block: Block) -> bool:
        if self._written is None or not self._memory:  # nothing has run yet
            return False
        if block.start not in self._written:
            self._written[block.start] = self._memory.was_written(block)
        return self._written[block.start]

    def _only_moved(self, tensor: torch.Tensor, before: _Geometry, block: Block) -> bool:
        """As with a frozen layer after `model.to(device)`."""
        if tensor.device == block.bytes.device or (tensor.dtype, tensor.shape) != (
            before.dtype,
            before.shape,
        ):
            return False
        assert self._memory
        original = view_bytes(self._memory.original(block), before.start - block.start, *before[1:])
        return torch.equal(original, tensor.detach().cpu())

    def _remember_gradient(self, tensor: torch.Tensor) -> tuple[bool, torch.Tensor | None]:
        return tensor.requires_grad and tensor.is_leaf, gradient(tensor)

    def _compare_gradient(self, tensor: torch.Tensor, before: tuple[bool, Any]) -> Iterator[Change]:
        now = self._remember_gradient(tensor)
        if not self._all_same(list(before), now):
            yield Change(changes.set_gradient, tensor, now)

    # Anything else is known only by how it pickles

    def _summarize(self, extent: Extent) -> object:
        block = self._block_at(extent.start)
        return extent[1:3] if block and not self._was_written(block) else extent.digest()

    def _reduce(self, value: object) -> tuple[tuple[Any, ...], tuple[bytes, ...]] | None:
        """How the object would be built and its state, and a digest of each."""
        try:
            reduction = self._pickler.reduction(value)
            if isinstance(reduction, str):
                return None
            make, arguments, state, items, entries, setter = (*reduction, None, None, None, None)[:6]
            parts = (make, arguments, list(items or ()), list(entries or ())), state
            return (make, arguments, state, setter, items or entries), tuple(map(self._digest, parts))
        except Exception:
            return None

    def _digest(self, value: object) -> bytes:
        pickled = self._pickler.pickled(value)
        return xxhash.xxh3_128_digest(pickled.body + repr(pickled.buffers).encode())

    def _remember_state(self, value: object) -> tuple[bytes, ...] | None:
        reduced = self._reduce(value)
        return reduced[1] if reduced else None

    def _compare_state(self, value: Any, before: tuple[bytes, ...] | None) -> Iterator[Change]:
        reduced = self._reduce(value) if before and id(value) not in self._replaced else None
        if before is None or (reduced and reduced[1] == before):
            return
        if reduced is None:
            self._replace(value)
            return
        (make, arguments, state, setter, has_items), digests = reduced
        is_array = isinstance(value, np.ndarray)
        if digests[0] == before[0] and state is not None and not is_array:
            yield Change(changes.set_state, value, (state, setter))
        elif not has_items and (is_array or holds_only_attributes(type(value))):
            yield Change(changes.become, value, (make, arguments, state, setter))
        else:
            self._replace(value)


def _has_identity(value: object) -> bool:
    # An unpickled None, 5 or () is every None, 5 or (), whatever it was in the notebook.
    if type(value) in (tuple, frozenset) and not value:
        return False
    if value is None or isinstance(value, (int, Incoming, Supplied)) or is_scope(value):
        return False
    return type(value) not in (str, bytes) or len(value) > 256  # type: ignore[arg-type]


def _items(container: Any) -> list[Any]:
    base: Any = next(base for base in (*SEQUENCES, set) if isinstance(container, base))
    return list(base.__iter__(container))


def _entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    if type(mapping) is dict:
        return mapping.copy()
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return {key: dict.__getitem__(mapping, key) for key in base.__iter__(mapping)}


def _is_submodule(owner: object, value: object) -> bool:
    return isinstance(owner, ModuleType) and isinstance(value, ModuleType)


_ITEMS = _Aspect(Baseline._remember_items, Baseline._compare_items)
_MAPPING = _Aspect(Baseline._remember_mapping, Baseline._compare_mapping)
_ATTRIBUTES = _Aspect(Baseline._remember_attributes, Baseline._compare_attributes)
_CELL = _Aspect(Baseline._remember_cell, Baseline._compare_cell)
_DATA = _Aspect(Baseline._remember_data, Baseline._compare_data)
_GRADIENT = _Aspect(Baseline._remember_gradient, Baseline._compare_gradient)
_STATE = _Aspect(Baseline._remember_state, Baseline._compare_state)


def _aspects_of_class(cls: type) -> tuple[_Aspect, ...]:
    attributes = (_ATTRIBUTES,) if cls.__dictoffset__ else ()
    if issubclass(cls, dict):
        return _MAPPING, *attributes
    if issubclass(cls, (*SEQUENCES, set)):
        return _ITEMS, *attributes
    if cls is CellType:
        return (_CELL,)
    if issubclass(
        cls, (type, FunctionType, ModuleType, SimpleNamespace, torch.optim.Optimizer)
    ) or _pickles_its_attributes(cls):
        return attributes
    return (_STATE,)


def _pickles_its_attributes(cls: Any) -> bool:
    base: Any = torch.nn.Module if issubclass(cls, torch.nn.Module) else object
    hooks = ["__reduce_ex__", "__reduce__", "__getstate__", *(["__setstate__"] if base is object else [])]
    unchanged = all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in hooks)
    return unchanged and holds_only_attributes(cls) and not issubclass(cls, torch.jit.ScriptModule)
