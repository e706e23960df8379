"""Map a parcel's file on huge pages. With small ones, faults and unmapping cost a reader more than its reading."""

from __future__ import annotations

import ctypes
import io
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nblaunch.system import libc, usable_cores

_HUGE_BYTES = 2 * 2**20
_WORTHWHILE_BYTES = 16 * 2**20
_MOST_THREADS = 4
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # a parcel on disk may be larger than memory
_MADV_COLLAPSE = 25

Bytes = np.ndarray[tuple[int, ...], np.dtype[np.uint8]]


def map_file(file: io.FileIO, size: int, *, private: bool) -> Bytes:
    """At an address that huge pages can serve, which mmap.mmap can't be asked for. It holds no descriptor."""
    room = np.frombuffer(mmap.mmap(-1, size + 2 * _HUGE_BYTES, mmap.MAP_SHARED | _MAP_NORESERVE), np.uint8)
    aligned = room[-room.ctypes.data % _HUGE_BYTES :][:size]
    flags = _MAP_FIXED | _MAP_NORESERVE | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
    where = ctypes.c_void_p(aligned.ctypes.data), ctypes.c_size_t(size)
    if libc.mmap(*where, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), ctypes.c_long(0)) == -1:
        raise MemoryError(f"{size:,} bytes of arrays couldn't be mapped.")
    return aligned


def reserve_huge_pages(file: io.FileIO, size: int) -> None:
    """Before the file is written. Linux 6.1 and later do it for a file in memory; elsewhere nothing happens."""
    if sys.platform != "linux" or size < _WORTHWHILE_BYTES:
        return
    file.truncate(size)
    memory = map_file(file, size, private=False)

    def collapse(start: int) -> bool:
        memory[start].item()  # there must be one page to begin with
        return bool(
            libc.madvise(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(_HUGE_BYTES), _MADV_COLLAPSE) == 0
        )

    def collapse_all(starts: range) -> bool:
        return all(map(collapse, starts))

    starts, threads = range(0, size - _HUGE_BYTES + 1, _HUGE_BYTES), min(_MOST_THREADS, usable_cores())
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(collapse_all, (starts[index::threads] for index in range(threads))))
