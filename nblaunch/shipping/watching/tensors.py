"""Changes to the memory of arrays and tensors, and to gradients."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from nblaunch.shipping import changes
from nblaunch.shipping.arrays import extent_of, gradient, is_dense, view_bytes
from nblaunch.shipping.changes import Change
from nblaunch.shipping.memory import Block, Extent, Incoming
from nblaunch.shipping.watching.aspect import Aspect, Identities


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


class Data(Aspect):
    """Arrays that lie in `memory` are compared with their parcel. Others are hashed."""

    def __init__(self, identities: Identities, memory: Incoming | None) -> None:
        super().__init__(identities)
        self._memory = memory
        self._written: dict[int, bool] | None = None  # None while no code can have run
        self._holders: dict[int, tuple[Any, _Geometry]] = {}

    def look_afresh(self, *, code_has_run: bool = False) -> None:
        if code_has_run or self._written is not None:
            self._written = {}

    def summarize(self, extent: Extent) -> object:
        block = self._block_at(extent.start)
        return extent[1:3] if block and not self._was_written(block) else extent.digest()

    def holder_of(self, extent: Extent) -> tuple[Any, int] | None:
        """A shipped array that covers this new view, and the view's offset in it."""
        block = self._block_at(extent.start)
        if block is None or block.start not in self._holders:
            return None
        holder, geometry = self._holders[block.start]
        covers = geometry.start <= extent.start and extent.stop <= geometry.start + holder.nbytes
        compatible = isinstance(extent.owner, torch.Tensor) or not block.span.on_gpu
        usable = covers and compatible and _geometry(holder) == geometry and id(holder) in self._identities.numbers
        return (holder, extent.start - geometry.start) if usable else None

    def _remember(self, values: list[Any]) -> Iterable[tuple[_Geometry | None, object]]:
        return map(self._remember_one, values)

    def _remember_one(self, value: Any) -> tuple[_Geometry | None, object]:
        geometry = _geometry(value)
        if geometry is None or geometry.start <= 0:  # lazy, empty, or on an XLA device
            return geometry, None
        solid = value.is_contiguous() if torch.is_tensor(value) else value.flags.forc and value.flags.writeable
        if solid and (block := self._block_at(geometry.start)):
            holder = self._holders.get(block.start)
            if holder is None or holder[0].nbytes < value.nbytes:
                self._holders[block.start] = value, geometry
        return geometry, self.summarize(extent_of(value))

    def _compare(self, value: Any, remembered: tuple[_Geometry | None, object]) -> Iterator[Change]:
        (before, summary), now = remembered, _geometry(value)
        block = self._block_at(before.start) if before and not isinstance(summary, bytes) else None
        if now == before and (now is None or now.start >= 0):
            if summary is None or not (torch.is_tensor(value) or value.flags.writeable):
                return
            if self._was_written(block) if block else self.summarize(extent_of(value)) != summary:
                contents = value.detach() if torch.is_tensor(value) else value.view(np.ndarray)
                yield Change(changes.write_memory, value, (contents,))
        elif isinstance(value, np.ndarray) or now is None:
            self._identities.replace(value)
        elif not (before and block and self._only_moved(value, before, block)):
            yield Change(changes.set_data, value, (value.detach(),))

    def _block_at(self, start: int) -> Block | None:
        return self._memory.block_at(start) if self._memory else None

    def _was_written(self, block: Block) -> bool:
        if self._written is None or not self._memory:
            return False
        if block.start not in self._written:
            self._written[block.start] = self._memory.was_written(block)
        return self._written[block.start]

    def _only_moved(self, tensor: torch.Tensor, before: _Geometry, block: Block) -> bool:
        """As with a frozen layer after `model.to(device)`."""
        if tensor.device == block.bytes.device or (tensor.dtype, tensor.shape) != (before.dtype, before.shape):
            return False
        assert self._memory
        original = view_bytes(self._memory.original(block), before.start - block.start, *before[1:])
        return torch.equal(original, tensor.detach().cpu())


def _training_state(tensor: torch.Tensor) -> tuple[bool, torch.Tensor | None]:
    return tensor.requires_grad and tensor.is_leaf, gradient(tensor)


class Gradients(Aspect):
    def _remember(self, values: list[torch.Tensor]) -> Iterable[tuple[bool, torch.Tensor | None]]:
        return map(_training_state, values)

    def _compare(self, value: torch.Tensor, before: tuple[bool, Any]) -> Iterator[Change]:
        if not self._identities.all_same(before, now := _training_state(value)):
            yield Change(changes.set_gradient, value, now)
