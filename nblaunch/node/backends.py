"""Start a group's ranks, with torch.multiprocessing or xmp.spawn."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback
from collections.abc import Iterator
from multiprocessing.process import BaseProcess

import torch
from torch.multiprocessing.spawn import start_processes

from nblaunch.channel import Channel
from nblaunch.events import Broke, Group
from nblaunch.worker.life import live
from nblaunch.worker.process import adopt_surroundings, die_with_starter

# xmp.spawn pickles its arguments even under fork, so replicas inherit these instead.
_xla_launch: tuple[Group, socket.socket]


def start_ranks(group: Group, door: socket.socket) -> list[BaseProcess]:
    """Ranks check in through `door`. xmp.spawn blocks, so it gets one process to be called in."""
    entry, count = (_xla_host, 1) if group.accelerator == "tpu" else (_torch_rank, group.size)
    # Under "forkserver" this process is already the server's fork.
    method = "spawn" if group.start_method == "spawn" else "fork"
    started = start_processes(entry, (group, door), count, join=False, start_method=method)
    return list(started.processes)


def _torch_rank(local_rank: int, group: Group, door: socket.socket) -> None:
    with _reporting(door):
        adopt_surroundings(group)
        device = (
            torch.device("cuda", local_rank % group.gpu_count) if group.accelerator == "cuda" else torch.device("cpu")
        )
        live(group.placement.first_rank + local_rank, group, door, device)


def _xla_host(_: int, group: Group, door: socket.socket) -> None:
    global _xla_launch
    with _reporting(door):
        adopt_surroundings(group)
        _xla_launch = group, door
        import torch_xla.distributed.xla_multiprocessing as xmp

        # It takes no count but 1. Its replicas can be forked, since no runtime has started here.
        xmp.spawn(_xla_replica, nprocs=1 if group.size == 1 else None, start_method="fork")


def _xla_replica(ordinal: int) -> None:
    import torch_xla
    import torch_xla.runtime as xr

    group, door = _xla_launch
    die_with_starter()
    if xr.world_size() != group.size:
        raise RuntimeError(f"torch_xla found {xr.world_size()} cores, but {group.size} were planned.")
    in_process = 1 if group.size == 1 else xr.addressable_runtime_device_count()
    live(ordinal, group, door, torch_xla.device(), in_process)


@contextlib.contextmanager
def _reporting(door: socket.socket) -> Iterator[None]:
    """Ends the process, without the destructors in which an open process group can abort or hang."""
    try:
        yield
    except BaseException:
        Channel(door.detach()).send(Broke(f"The ranks couldn't be run:\n{traceback.format_exc()[-3000:]}"))
    finally:
        os._exit(0)
