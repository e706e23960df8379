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
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

libc = ctypes.CDLL(None)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CUDA_ERROR_NOT_INITIALIZED = 3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SAFE_DEPTH = 5_000
_GREATEST_DEPTH = 1_000_000
_STACK_BYTES_PER_LEVEL = 1024
_ENVIRONMENT_HELPERS = ("os", "posixpath", "collections.abc", "_collections_abc")
_CGROUP = Path("/sys/fs/cgroup")


def anonymous_file() -> io.FileIO:
    """A file with no name, which goes when its last holder does. It doesn't count against /dev/shm."""
    if hasattr(os, "memfd_create"):
        return io.FileIO(os.memfd_create("nblaunch"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def require_descriptors(count: int) -> None:
    """Raises OSError unless this many more files can be open."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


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


def with_enough_stack(function: Callable[[], T]) -> T:
    """For pickling. Before Python 3.12, only the recursion limit keeps it from overflowing the C stack."""
    limit = sys.getrecursionlimit()
    if limit <= _SAFE_DEPTH or sys.version_info >= (3, 12):
        return function()
    try:
        sys.setrecursionlimit(_SAFE_DEPTH)
        try:
            return function()
        except Exception as error:
            if not isinstance(error.__cause__ or error, RecursionError):
                raise
        depth = min(limit, _GREATEST_DEPTH)
        sys.setrecursionlimit(depth)
        with ThreadPoolExecutor(1) as pool:
            usual = threading.stack_size(depth * _STACK_BYTES_PER_LEVEL // 2**20 * 2**20 + 2**23)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(usual)
        return future.result()
    finally:
        sys.setrecursionlimit(limit)


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it died before we asked
            os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, so that even a daemon can be found and ended."""
    if sys.platform == "linux":
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)


def keep_freed_memory() -> None:
    """glibc would return each step's activations to the system, and the next step would fault them in again."""
    if mallopt := getattr(libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it takes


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


@contextlib.contextmanager
def watching_environment(on_read: Callable[[str, FrameType], None]) -> Iterator[None]:
    """`on_read` gets the name of each variable that is looked up, and the frame of the code that asked."""
    environ: Any = type(os.environ)
    look_up = environ.__getitem__

    def watched(mapping: object, name: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _ENVIRONMENT_HELPERS:
            frame = frame.f_back
        on_read(os.fsdecode(name), frame)
        return look_up(mapping, name)

    environ.__getitem__ = watched
    try:
        yield
    finally:
        environ.__getitem__ = look_up


_decoded: tuple[dict[Any, Any], dict[str, str]] = {}, {}


def environment() -> dict[str, str]:
    """`dict(os.environ)`, which a launch needs several times, and which is slow to decode each time."""
    global _decoded
    if (raw := getattr(os.environ, "_data", os.environ)) != _decoded[0]:
        _decoded = dict(raw), dict(os.environ)
    return dict(_decoded[1])
