"""A rank from start to end."""

from __future__ import annotations

import builtins
import io
import os
import socket
import sys
import threading
from importlib import invalidate_caches
from types import ModuleType
from typing import NamedTuple

import torch

from nblaunch.channel import Channel
from nblaunch.events import Group, Release, Task, Waiting
from nblaunch.ranks import context
from nblaunch.ranks.group import DefaultGroup
from nblaunch.ranks.link import Link
from nblaunch.worker import process
from nblaunch.worker.prompts import route_prompts_to_notebook
from nblaunch.worker.rehearsal import rehearse
from nblaunch.worker.task import Worker, report_error
from nblaunch.worker.threads import limit_threads


class CheckIn(NamedTuple):
    """What a rank hands to its supervisor."""

    rank: int
    pid: int
    process_group: int
    thread: int | None  # set where the process has several ranks
    channel: Channel
    output: io.FileIO
    stacks: io.FileIO


class _Process:
    """What the ranks of one process share. It is one rank, except for XLA's replica threads."""

    lock = threading.Lock()
    stacks: io.FileIO | None = None
    ranks_ended = 0


def live(rank: int, group: Group, door: socket.socket, device: torch.device, ranks_in_process: int = 1) -> None:
    me = _check_in(rank, group, door, device, threaded=ranks_in_process > 1)
    try:
        worker = Worker(me, group.interactive)
        _get_ready(me, group, ranks_in_process)
        task = _next_task(me)
        _take_device(me, group)
        worker.run(task)
        while task.stays:
            worker.run(task := _next_task(me))
    except EOFError:  # the notebook had no task for us
        pass
    except BaseException as error:
        report_error(error, me)
    with _Process.lock:
        _Process.ranks_ended += 1
        if _Process.ranks_ended == ranks_in_process:
            process.run_exit_hooks(wait_for_threads=threading.current_thread() is threading.main_thread())
    me.link.close()


def _check_in(rank: int, group: Group, door: socket.socket, device: torch.device, threaded: bool) -> context.Context:
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    read_end, write_end = os.pipe()
    with _Process.lock:
        if _Process.stacks is None:
            process.capture_output(write_end, per_thread=threaded)
            _Process.stacks = process.record_stacks(all_threads=threaded)
            _set_up_interpreter(group)
            sys.modules["__main__"] = main
    near, far = Channel.pair()
    me = context.Context(
        rank,
        group.placement.world_size,
        Link(near),
        vars(main),
        process.unbuffered_text(write_end),
        device,
        threaded,
        rank - group.placement.first_rank,
        group.placement.independent,
    )
    context.enter(me)
    entrance, thread = Channel(os.dup(door.fileno())), threading.get_ident() if threaded else None
    with io.FileIO(read_end) as output:
        entrance.send(CheckIn(rank, os.getpid(), os.getpgrp(), thread, far, output, _Process.stacks))
    entrance.close()
    far.close()
    return me


def _set_up_interpreter(group: Group) -> None:
    route_prompts_to_notebook()
    if group.interactive:
        from nblaunch.worker.shell import start_shell

        start_shell()


def _get_ready(me: context.Context, group: Group, ranks_in_process: int) -> None:
    """All that needs no device, since the ranks may have been started ahead of their task."""
    limit_threads(group.threads)
    if ranks_in_process == 1:  # threads share the environment and the default group, so they get neither
        os.environ.update(_torchrun_variables(me.rank, group))
        _refresh_libraries(me.rank)
        me.default_group = DefaultGroup(me.rank, group, me.device)
        me.link.unstick_with(me.default_group.abandon)
        if group.backend == "gloo":
            me.default_group.start()
    if group.ahead:
        rehearse()
        me.link.tell(Waiting())


def _next_task(me: context.Context) -> Task:
    while not isinstance(message := me.link.receive(), Task):
        if isinstance(message, Release) and me.default_group:
            me.default_group.release_peers()
    me.link.start_task()
    with _Process.lock:
        invalidate_caches()  # a module may have been written meanwhile
    return message


def _take_device(me: context.Context, group: Group) -> None:
    os.chdir(group.folder)  # it may have been made anew since the rank started
    if me.device.type == "cuda":
        torch.cuda.set_device(me.device)
    if me.default_group and group.backend != "gloo":
        me.default_group.start()


def _torchrun_variables(rank: int, group: Group) -> dict[str, str]:
    place = group.placement
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), place.world_size),
        "LOCAL_RANK": rank - place.first_rank,
        "LOCAL_WORLD_SIZE": group.size,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": place.node_count,
        "ROLE_NAME": "default",
        "MASTER_ADDR": place.address,
        "MASTER_PORT": place.port,
    }
    return {name: str(value) for name, value in variables.items()}


def _refresh_libraries(rank: int) -> None:
    """Correct what libraries concluded about the world before this process was a rank."""
    for name in ("lightning_utilities.core.rank_zero", "torchmetrics.utilities.prints"):
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = rank
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        for name in (f"{package}.trainer.connectors.accelerator_connector", f"{package}.connector"):
            if name in sys.modules:
                vars(sys.modules[name])["_IS_INTERACTIVE"] = False
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
