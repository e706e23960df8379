"""The default process group, made on the supervisor's store."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import socket
import stat
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nblaunch.events import Group
from nblaunch.ranks.context import note

_init_process_group = dist.init_process_group


class DefaultGroup:
    def __init__(self, rank: int, group: Group, device: torch.device) -> None:
        self._rank, self._group, self._device = rank, group, device
        self._size = group.placement.world_size
        self.store = dist.TCPStore(group.placement.address, group.placement.port, is_master=False)
        self._connections: set[tuple[int, int]] = set()
        self._generations = itertools.count()
        self._hidden: Any = None

    def start(self) -> None:
        """Make the group, and let the user's own init_process_group() find or remake it."""

        @functools.wraps(_init_process_group)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._on_users_call(**inspect.signature(_init_process_group).bind(*args, **kwargs).arguments)

        if dist.is_initialized():  # the kernel's own, inherited through a fork
            dist.distributed_c10d._world = dist.distributed_c10d._World()
            dist.GroupMember.WORLD = None
        self._make(self._group.backend)
        dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group

    def _make(self, backend: str, **options: Any) -> None:
        store = dist.PrefixStore(f"nblaunch/{next(self._generations)}", self.store)
        if backend == "nccl":
            options["device_id"] = self._device
        before = _sockets()
        with _stdout_discarded():  # in some versions, gloo announces each rank there
            _init_process_group(backend, store=store, rank=self._rank, world_size=self._size, **options)
        self._connections = _sockets() - before if backend != "nccl" else set()
        # Otherwise a rank that ends at once could break a peer's handshake.
        if store.add("arrived", 1) == self._size:
            store.set("ready", "")
        store.wait(["ready"])

    def hide(self) -> tuple[Any, str]:
        """Take the group and its back end, and leave this process without a default group."""
        self._hidden, dist.GroupMember.WORLD = dist.group.WORLD, None
        dist.init_process_group = dist.distributed_c10d.init_process_group = _init_process_group
        return self._hidden, self._group.backend

    def remake(self) -> None:
        backend = str(dist.get_backend()) if dist.is_initialized() else self._group.backend
        if dist.is_initialized() and backend == "nccl":  # destroying it would wait for collectives that never complete
            dist.distributed_c10d._abort_process_group()
        elif dist.is_initialized():
            dist.destroy_process_group()
        self._make(backend)

    def abandon(self) -> None:
        """From another thread: make a collective return that this rank is stuck in."""
        self.release_peers(socket.SHUT_RDWR)
        if self._hidden and self._group.backend == "nccl":
            self._hidden.abort()
        elif dist.is_initialized() and dist.get_backend() == "nccl" and self._size > 1:
            note("A collective was cut short, so the last optimizer step may have used incomplete gradients.")
            dist.distributed_c10d._abort_process_group()

    def release_peers(self, how: int = socket.SHUT_WR) -> None:
        """Break our connections, as exiting would, so that ranks waiting for this one in a collective return."""
        for descriptor, _ in self._connections & _sockets():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                connection.getpeername()  # not the listener
                connection.shutdown(how)

    def _on_users_call(self, backend: str | None = None, rank: int = -1, world_size: int = -1, **options: Any) -> None:
        if rank not in (-1, self._rank) or world_size not in (-1, self._size):
            raise ValueError(
                f"init_process_group() was given rank={rank} and world_size={world_size}, but this is rank "
                f"{self._rank} of {self._size}. Leave both out, or use nblaunch.rank() and world_size()."
            )
        chosen = str(backend or self._group.backend).lower()
        if "nccl" in chosen and self._group.backend == "gloo":
            chosen = "gloo"
        # The address, port and store that they name give way to ours, which can't clash.
        kept = {name: options[name] for name in ("timeout", "pg_options") if options.get(name) is not None}
        if dist.is_initialized():
            if chosen == dist.get_backend() and not kept:
                return
            dist.destroy_process_group()
        self._make(chosen, **kept)


@contextlib.contextmanager
def _stdout_discarded() -> Iterator[None]:
    with open(os.dup(1), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)


def _sockets() -> set[tuple[int, int]]:
    """Descriptor and inode of each that is open."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
