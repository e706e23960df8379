"""A parcel's file: array memory first, then an index of named pickles."""

from __future__ import annotations

import contextlib
import io
import math
import mmap
import pickle
import tempfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import torch

from nblaunch.events import Parcel
from nblaunch.shipping import placeholders
from nblaunch.shipping.memory import Incoming, Outgoing, write_extents
from nblaunch.shipping.pages import reserve_huge_pages
from nblaunch.shipping.pickler import Pickled
from nblaunch.system import anonymous_file, collection_paused, free_memory

_ALWAYS_FITS_BYTES = 16 * 2**20
_PAGE_BYTES = 4096
# Python objects take several times the room of their pickle.
OBJECT_GROWTH = 3


def fits_in_memory(byte_count: int) -> bool:
    return byte_count < _ALWAYS_FITS_BYTES or byte_count < 0.9 * free_memory()


def file_for(spill_folder: str) -> Callable[[int, int], io.FileIO]:
    """Memory if there is room for the parcel and for a copy made from it, else the disk."""

    def open_file(array_bytes: int, object_bytes: int) -> io.FileIO:
        if fits_in_memory(2 * (array_bytes + object_bytes)):
            return anonymous_file()
        return _file_in(spill_folder)

    return open_file


def _file_in(folder: str) -> io.FileIO:
    Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryFile(buffering=0, dir=folder)


def moved_to_disk(parcel: Parcel, folder: str) -> Parcel:
    """It stays where it is if the disk won't take it."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(_file_in(folder))
        with _mapped(parcel) as whole, open(file.fileno(), "wb", closefd=False) as writer:
            writer.write(whole)
        on_failure.pop_all()
        parcel.file.close()
        return parcel._replace(file=file)
    return parcel


def write_parcel(
    pickles: Mapping[Any, Pickled], memory: Outgoing, open_file: Callable[[int, int], io.FileIO]
) -> Parcel:
    layout, writes = memory.lay_out()
    file = open_file(layout.size, sum(len(pickled.body) for pickled in pickles.values()))
    reserve_huge_pages(file, layout.size)
    with open(file.fileno(), "wb", closefd=False) as writer:
        write_extents(writer, writes)
        index_offset = writer.tell()
        pickle.dump((layout, dict(pickles)), writer, protocol=5)
        return Parcel(file, index_offset, writer.tell())


class Reader:
    """Loads a parcel's pickles, which may refer by number to what was `shipped` and to each other's objects."""

    def __init__(
        self,
        parcel: Parcel,
        namespace: dict[str, Any],
        shipped: dict[int, Any] | None = None,
        *,
        device: torch.device | None = None,
        shared: bool = False,
    ) -> None:
        """Tensors from a GPU go to `device`. If `shared`, arrays are mapped even when a copy would fit."""
        self.objects: dict[int, Any] = {}
        self._shipped = {} if shipped is None else shipped
        self._namespace = namespace
        self.skips_effects = False
        self.defined: Mapping[str, Any] = namespace
        layout, self.pickles = pickle.loads(_read(parcel))
        mapped = shared or not fits_in_memory(layout.size)
        self.memory = Incoming(parcel.file, layout, device or torch.device("cpu"), _PAGE_BYTES if mapped else math.inf)

    @collection_paused()
    def load(self, key: Hashable) -> Any:
        pickled: Pickled = self.pickles.pop(key)
        effect = _skip if self.skips_effects else _call
        supplied = {"MEMORY": self.memory, "NAMESPACE": self._namespace, "DEFINED": self.defined, "EFFECT": effect}
        buffers = (self.memory.buffer(*buffer) for buffer in pickled.buffers)
        unpickler = _Unpickler(io.BytesIO(pickled.body), buffers=buffers)
        unpickler.supplied, unpickler.shipped, unpickler.objects = supplied, self._shipped, self.objects
        value = unpickler.load()
        self.objects.update((pickled.first_number + index, each) for index, each in unpickler.memo.copy().items())
        return value


def _call(function: Callable[..., object], *arguments: object) -> None:
    function(*arguments)


def _skip(*_: object) -> None:
    pass


def _mapped(parcel: Parcel) -> mmap.mmap:
    # Not read, because every rank holds the same open file, and so the same position in it.
    return mmap.mmap(parcel.file.fileno(), parcel.size, access=mmap.ACCESS_READ)


def _read(parcel: Parcel) -> bytes:
    with _mapped(parcel) as whole:
        return whole[parcel.index_offset :]


class _Unpickler(pickle.Unpickler):
    supplied: dict[str, Any]
    shipped: dict[int, Any]
    objects: dict[int, Any]
    memo: Any

    def find_class(self, module: str, name: str) -> Any:
        if module == placeholders.__name__ and name in self.supplied:
            return self.supplied[name]
        return super().find_class(module, name)

    def persistent_load(self, number: int) -> Any:
        if number in self.shipped:
            return self.shipped[number]
        if number not in self.objects:
            raise pickle.UnpicklingError("a part of it belongs to another value that didn't load")
        return self.objects[number]
