"""What nblaunch asks of the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

libc = ctypes.CDLL(None)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CUDA_ERROR_NOT_INITIALIZED = 3
_CGROUP = Path("/sys/fs/cgroup")


def anonymous_file() -> io.FileIO:
    """A file with no name, which goes when its last holder does. It doesn't count against /dev/shm."""
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("nblaunch"), "r+")
    return tempfile.TemporaryFile(buffering=0)


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For making many objects that all stay, which Python would otherwise search for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def die_with_parent() -> None:
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that even a daemon can be found and ended."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def volunteer_for_oom_kill() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def signal_group(leader: int, number: int) -> None:
    # macOS answers EPERM for a group of zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def free_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that can be had before the machine or the container runs out."""
    import psutil

    free: int = psutil.virtual_memory().available
    for folder, limit, usage, cache in (
        (cgroup, "memory.max", "memory.current", "inactive_file"),
        (cgroup / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        with contextlib.suppress(OSError, ValueError, KeyError):
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, room + int(stats[cache]))
    return free


def cuda_driver_started() -> bool:
    """Whether anything here called cuInit, as `torch.cuda.is_available()` does. Forks can't use CUDA then."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _CUDA_ERROR_NOT_INITIALIZED)


_decoded: tuple[dict[Any, Any], dict[str, str]] = {}, {}


def environment() -> dict[str, str]:
    """`dict(os.environ)`, which a launch needs several times, and which is slow to decode each time."""
    global _decoded
    if (raw := getattr(os.environ, "_data", os.environ)) != _decoded[0]:
        _decoded = dict(raw), dict(os.environ)
    return dict(_decoded[1])
