"""Tensors between rank 0 and its helpers, with only the operations that NCCL and gloo both have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

_BUCKET_BYTES = 8 * 2**20


class Wire:
    def __init__(self, group: Any, backend: str, device: torch.device) -> None:
        self._group, self.device, self._is_lead = group, device, group.rank() == 0
        self._medium = device if backend == "nccl" else torch.device("cpu")  # where the back end can read

    def _carrier(self, tensor: torch.Tensor, filled: bool) -> torch.Tensor:
        """The tensor's own memory, if that will do."""
        if tensor.device == self._medium and tensor.is_contiguous():
            return tensor.detach()
        carrier = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._medium)
        return carrier.copy_(tensor.detach()) if filled else carrier

    def send(self, tensors: list[torch.Tensor], rank: int) -> None:
        for tensor in (each for each in tensors if each.numel()):
            self._group.send([_as_bytes(self._carrier(tensor, filled=True))], rank, 0).wait()

    def receive(self, tensors: list[torch.Tensor], rank: int) -> list[torch.Tensor]:
        for tensor in (each for each in tensors if each.numel()):
            self._group.recv([_as_bytes(carrier := self._carrier(tensor, filled=False))], rank, 0).wait()
            if carrier.data_ptr() != tensor.data_ptr():
                tensor.copy_(carrier)
        return tensors

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Rank 0's values. Like a write to `.data`, it doesn't count as a change for autograd."""
        for bucket in _buckets(tensors):
            flat = self._flat(bucket, filled=self._is_lead)
            self._group.broadcast(_as_bytes(flat), 0).wait()
            if not self._is_lead:
                _unflatten(flat, bucket)

    def reduce(self, tensors: list[torch.Tensor]) -> None:
        """Rank 0's become the sums. The others' are spoiled."""
        for bucket in _buckets(tensors):
            flat = self._flat(bucket, filled=True)
            self._group.reduce(torch.view_as_real(flat) if flat.is_complex() else flat, 0).wait()
            if self._is_lead:
                _unflatten(flat, bucket)

    def _flat(self, bucket: list[torch.Tensor], filled: bool) -> torch.Tensor:
        if len(bucket) == 1:
            return self._carrier(bucket[0], filled).view(-1)
        if filled:
            return torch.cat([each.detach().reshape(-1).to(self._medium) for each in bucket])
        return torch.empty(sum(each.numel() for each in bucket), dtype=bucket[0].dtype, device=self._medium)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _unflatten(flat: torch.Tensor, bucket: list[torch.Tensor]) -> None:
    for tensor, values in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
        if values.data_ptr() != tensor.data_ptr():
            tensor.data.copy_(values.view(tensor.shape))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Small tensors of one type go together, since each operation has its latency."""
    filling, sizes = defaultdict[torch.dtype, list[torch.Tensor]](list), defaultdict[torch.dtype, int](int)
    for tensor in (each for each in tensors if each.numel()):
        if tensor.nbytes >= _BUCKET_BYTES // 4:
            yield [tensor]
            continue
        filling[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= _BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
    yield from filling.values()
