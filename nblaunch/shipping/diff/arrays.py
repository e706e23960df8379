"""Changes to the memory of arrays and tensors, and to gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.shipping.arrays import alias, autograd_fields, extent_of, is_dense, is_in_memory, view_bytes
from nblaunch.shipping.changes import Change, Kind, Mark
from nblaunch.shipping.diff.aspect import Aspect, Identities
from nblaunch.shipping.diff.containers import differences
from nblaunch.shipping.memory import Block, Extent, ExtentIndex, Incoming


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


class _Remembered(NamedTuple):
    geometry: _Geometry | None
    writeable: bool
    extent: Extent | None  # its owner stays on this memory, whatever becomes of the array
    summary: object
    memory: Incoming | None  # held for as long as there is something to compare with it


class Data(Aspect):
    """Arrays that lie where they arrived are compared with their parcel. Others are hashed."""

    def __init__(self, identities: Identities) -> None:
        super().__init__(identities)
        self.parcels: weakref.WeakSet[Incoming] = weakref.WeakSet()
        self.pristine: Incoming | None = None  # the one that has just arrived, so that no code can have written to it
        self.last_used: Incoming | None = None
        self._index: ExtentIndex[Any] | None = None

    def watch(self, values: list[Any]) -> None:
        self._index = None if values else self._index
        super().watch(values)

    def forget(self, keys: set[int]) -> None:
        self._index = self._index if self.values.keys().isdisjoint(keys) else None
        super().forget(keys)

    def summarize(self, extent: Extent) -> object:
        """Something that is the same for as long as the memory's content is."""
        memory, block = self._block_at(extent.start)
        if block and (memory is self.pristine or not block.differs(extent.start, extent.stop)):
            self.last_used = memory
            return extent[1:3]
        return extent.digest()

    def overlapping(self, extent: Extent) -> Iterator[tuple[Extent, Any]]:
        """The watched arrays that shared this memory when they were remembered."""
        if self._index is None:
            pairs = ((each.extent, self.values[key]) for key, each in self._before.items() if each.extent)
            self._index = ExtentIndex(pairs)
        return self._index.overlapping(extent)

    def as_remembered(self, value: Any) -> Any:
        """The array on the memory that it had then."""
        remembered = self._before.get(id(value))
        return remembered.extent.owner if remembered and remembered.extent else value

    def _remember(self, values: list[Any]) -> Iterable[_Remembered]:
        return map(self._remember_one, values)

    def _remember_one(self, value: Any) -> _Remembered:
        writeable, self.last_used = torch.is_tensor(value) or value.flags.writeable, None
        extent = extent_of(alias(value)) if is_in_memory(value) else None
        return _Remembered(_geometry(value), writeable, extent, extent and self.summarize(extent), self.last_used)

    def _compare(self, value: Any, before: _Remembered) -> Iterator[Change]:
        now, writeable = _geometry(value), torch.is_tensor(value) or value.flags.writeable
        extent = before.extent
        # A tensor's storage may have been resized or freed under all of its views.
        is_there = extent is not None and extent_of(extent.owner)[:3] == extent[:3]
        is_written = extent is not None and is_there and self.summarize(extent) != before.summary
        if extent and is_written:
            yield Change(Kind.ELEMENTS, value, [(Mark.ALL, alias(extent.owner))])
        if writeable != before.writeable:
            yield Change(Kind.FIELDS, value, [("writeable", writeable)])
        if now == before.geometry and (now is None or now.start >= 0):
            return
        if isinstance(value, np.ndarray) and extent and extent_of(value)[:3] == extent[:3] and value.flags.c_contiguous:
            yield Change(Kind.LAYOUT, value, [(Mark.ALL, (value.dtype, value.shape))])
        elif isinstance(value, np.ndarray) or now is None:
            self._identities.replace(value)
        elif is_written or not self._only_moved(value, before):
            yield Change(Kind.LAYOUT, value, [(Mark.ALL, value.detach())])

    def _block_at(self, start: int) -> tuple[Incoming | None, Block | None]:
        for memory in self.parcels:
            if block := memory.block_at(start):
                return memory, block
        return None, None

    def _only_moved(self, tensor: torch.Tensor, before: _Remembered) -> bool:
        """As with a frozen layer after `model.to(device)`."""
        geometry = before.geometry
        block = before.memory.block_at(geometry.start) if before.memory and geometry else None
        if not (block and geometry) or tensor.device == block.bytes.device:
            return False
        if (tensor.dtype, tensor.shape) != (geometry.dtype, geometry.shape):
            return False
        original = view_bytes(torch.from_numpy(block.original), geometry.start - block.start, *geometry[1:])
        return torch.equal(original, tensor.detach().cpu())


class Autograd(Aspect):
    def _remember(self, values: list[torch.Tensor]) -> Iterable[dict[str, Any]]:
        return map(autograd_fields, values)

    def _compare(self, value: torch.Tensor, before: dict[str, Any]) -> Iterator[Change]:
        if updates := differences(before, autograd_fields(value), self._identities):
            yield Change(Kind.FIELDS, value, updates)
