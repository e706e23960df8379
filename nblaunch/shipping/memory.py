"""The bytes of arrays and tensors: written once into a parcel's file, and mapped privately by each reader.

Memory is known by address, so whatever overlaps here overlaps there: views, tied weights, and a
tensor made from an array.
"""

from __future__ import annotations

import bisect
import ctypes
import io
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash

from nblaunch.shipping.pages import map_file
from nblaunch.system import libc

T = TypeVar("T")

CPU = "cpu"
PRIVATE = "private"  # CPU memory that is copied on its own, whatever it overlaps

_ALIGNMENT = 64
_LARGEST_ITEM = 16
_CHUNK = 64 * 2**20
_PAGE_MAP = "/proc/self/pagemap"


class Extent(NamedTuple):
    """The addresses that one array covers."""

    space: str  # CPU, PRIVATE or a GPU's name
    start: int
    stop: int
    owner: Any  # keeps the memory alive

    @property
    def on_gpu(self) -> bool:
        return self.space not in (CPU, PRIVATE)

    def lies_within(self, other: Extent | None) -> bool:
        return other is not None and self.space == other.space and other.start <= self.start <= self.stop <= other.stop

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.digest()

    def chunks(self) -> Iterator[memoryview]:
        for start in range(self.start, self.stop, _CHUNK):
            size = min(_CHUNK, self.stop - start)
            if self.on_gpu:
                whole = storage_bytes(self.owner)
                yield whole[start - whole.data_ptr() :][:size].cpu().numpy().data
            else:
                yield memoryview((ctypes.c_ubyte * size).from_address(start))


class ExtentIndex(Generic[T]):
    """Finds values by the memory that they cover."""

    def __init__(self, pairs: Iterable[tuple[Extent, T]]) -> None:
        self._pairs = sorted(pairs, key=lambda pair: (pair[0].space, pair[0].start, -pair[0].stop))
        self._reached = list(accumulate(((extent.space, extent.stop) for extent, _ in self._pairs), max))

    def overlapping(self, extent: Extent) -> Iterator[tuple[Extent, T]]:
        for index in range(bisect.bisect_right(self._reached, (extent.space, extent.start)), len(self._pairs)):
            other, value = self._pairs[index]
            if (other.space, other.start) >= (extent.space, extent.stop):
                return
            if other.stop > extent.start:
                yield other, value


class Span(NamedTuple):
    """A stretch of the file that holds a set of overlapping extents."""

    offset: int
    size: int
    on_gpu: bool


class Layout(NamedTuple):
    spans: list[Span]
    places: list[tuple[int, int]]  # for each extent: its span, and its offset in it

    @property
    def size(self) -> int:
        return self.spans[-1].offset + self.spans[-1].size if self.spans else 0


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def address(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


def address_range(array: np.ndarray[Any, Any]) -> tuple[int, int]:
    start = address(array)
    if array.flags.forc or not array.size:
        return start, start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    back, forward = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return start + back, start + forward + array.itemsize


def bytes_of(array: Any) -> tuple[torch.Tensor, int]:
    """Bytes that start where their storage does, and the offset in them of the array's or tensor's lowest address."""
    if isinstance(array, torch.Tensor):
        return storage_bytes(array), int(array.storage_offset()) * array.element_size()
    start, stop = address_range(array)
    interface = {"data": (start, False), "shape": (stop - start,), "typestr": "|u1", "version": 3}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, base=array))), 0


class Outgoing:
    """The extents that a pickler has met."""

    def __init__(self) -> None:
        self.extents: list[Extent] = []

    def refer(self, extent: Extent) -> object:
        """What to pickle in place of the bytes."""
        self.extents.append(extent)
        return len(self.extents) - 1

    def lay_out(self) -> tuple[Layout, list[tuple[int, Extent]]]:
        """Where everything goes, and the writes that put it there."""
        layout = Layout([], [(0, 0)] * len(self.extents))
        writes: list[tuple[int, Extent]] = []
        space, origin, reached, offset = "", 0, 0, 0
        for index, extent in sorted(enumerate(self.extents), key=lambda item: item[1][:2]):
            if extent.space != space or extent.start >= reached or space == PRIVATE:
                offset = -(-layout.size // _ALIGNMENT) * _ALIGNMENT
                # Padded so that an offset within the span is a whole number of items of any type.
                space, origin, reached = (extent.space, extent.start - extent.start % _LARGEST_ITEM, extent.start)
                layout.spans.append(Span(offset, extent.stop - origin, extent.on_gpu))
            if extent.stop > reached:
                writes.append((offset + reached - origin, extent._replace(start=reached)))
                reached = extent.stop
                layout.spans[-1] = Span(offset, reached - origin, extent.on_gpu)
            layout.places[index] = len(layout.spans) - 1, extent.start - origin
        return layout, writes


def write_extents(file: io.BufferedWriter, writes: list[tuple[int, Extent]]) -> None:
    position = 0
    for offset, extent in writes:
        file.write(bytes(offset - position))
        position = offset + sum(map(file.write, extent.chunks()))


@dataclass
class Block:
    """A span, in a reader's memory."""

    span: Span
    bytes: torch.Tensor
    start: int
    mapped: bool
    original: np.ndarray[Any, Any]  # as it arrived

    def differs(self, start: int, stop: int) -> bool:
        """Whether these addresses hold something else than what arrived."""
        if self.bytes.untyped_storage().data_ptr() != self.start or stop > self.start + self.span.size:
            return True
        if self.mapped and stop - start > 2**20 and not _has_private_pages(start, stop):
            return False
        before = address(self.original) + start - self.start
        for chunk in Extent("cuda" if self.bytes.is_cuda else CPU, start, stop, self.bytes).chunks():
            now = address(np.frombuffer(chunk, np.uint8))
            if libc.memcmp(ctypes.c_void_p(now), ctypes.c_void_p(before), ctypes.c_size_t(chunk.nbytes)):
                return True
            before += chunk.nbytes
        return False


class Incoming:
    """Gives the memory of a parcel's arrays, span by span, as it is asked for."""

    def __init__(self, file: io.FileIO, layout: Layout, device: torch.device, copy_up_to: float) -> None:
        self.device = device
        self.as_sent: Callable[[Any], Any] = lambda array: array  # for an array that may have moved since
        self._layout = layout
        self._copy_up_to = copy_up_to
        self._blocks: dict[int, Block] = {}
        if layout.size:
            self._private = map_file(file, layout.size, private=True)
            self._pristine = map_file(file, layout.size, private=False)

    def locate(self, reference: Any) -> tuple[torch.Tensor, int]:
        """For what `refer` gave: bytes that start where their storage does, and the extent's offset in them."""
        if not isinstance(reference, int):
            data, start = bytes_of(self.as_sent(reference[0]))
            return data, start + reference[1]
        index, offset = self._layout.places[reference]
        if index not in self._blocks:
            self._blocks[index] = self._load(self._layout.spans[index])
        return self._blocks[index].bytes, offset

    def buffer(self, reference: object, size: int) -> memoryview:
        if not size:
            return memoryview(bytearray())
        data, offset = self.locate(reference)
        return data.numpy()[offset : offset + size].data

    def _load(self, span: Span) -> Block:
        data = shared = torch.from_numpy(self._private[span.offset : span.offset + span.size])
        if span.on_gpu and self.device.type == "cuda":
            data = shared.to(self.device)
        elif span.size <= self._copy_up_to:
            data = shared.clone()  # unlike a mapping, a copy can be resized
        return Block(span, data, data.data_ptr(), data is shared, self._pristine[span.offset :][: span.size])

    def block_at(self, start: int) -> Block | None:
        """The block that holds this address. Only for use once loading is over."""
        starts, blocks = self._by_address
        index = bisect.bisect_right(starts, start) - 1
        return blocks[index] if index >= 0 and start < starts[index] + blocks[index].span.size else None

    @cached_property
    def _by_address(self) -> tuple[list[int], list[Block]]:
        blocks = sorted(self._blocks.values(), key=lambda block: block.start)
        return [block.start for block in blocks], blocks


def _has_private_pages(start: int, stop: int) -> bool:
    """A write to a private mapping leaves a page that is no longer the file's. Linux says which those are."""
    if not os.access(_PAGE_MAP, os.R_OK):
        return True
    first, last = start // mmap.PAGESIZE, (stop - 1) // mmap.PAGESIZE
    with open(_PAGE_MAP, "rb") as page_map:
        page_map.seek(first * 8)
        flags = np.frombuffer(page_map.read((last - first + 1) * 8), np.uint64) >> np.uint64(61)
    untouched, file_page = 0b000, 0b101  # the bits are: present, swapped, backed by a file
    return bool(((flags != untouched) & (flags != file_page)).any())
