"""Run a task in a rank, and reply however it ends."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass
from typing import Any

import torch

from nblaunch import events
from nblaunch.ranks.context import Context
from nblaunch.ranks.traces import is_lost_peer, trace_of
from nblaunch.shipping.randomness import start_from
from nblaunch.worker.holdings import Holdings
from nblaunch.worker.prompts import post_mortem
from nblaunch.worker.recovery import recover
from nblaunch.worker.usage import UsageReporter


@dataclass
class _Outcome:
    arrived: bool = False
    value: Any = None
    error: BaseException | None = None


def run_task(
    task: events.Task, context: Context, holdings: Holdings, usage: UsageReporter, *, interactive: bool
) -> None:
    link = context.link
    usage.start()
    context.spill_folder = task.spill_folder
    link.tell(events.Started())
    outcome = _run(task, context, holdings)
    if outcome.error and not isinstance(outcome.error, KeyboardInterrupt):
        report_error(outcome.error, context, debug=task.debug)
    if interactive:
        sys.modules["nblaunch.worker.shell"].end_cell()
    usage.stop()
    link.tell(events.CodeEnded(interrupted=isinstance(outcome.error, KeyboardInterrupt)))
    if outcome.error and context.default_group:
        context.default_group.release_peers()
    reply = holdings.reply(task, outcome.value, outcome.error) if outcome.arrived else None
    with reply.file if reply else contextlib.nullcontext():
        link.tell(events.Replied(reply))


def _run(task: events.Task, context: Context, holdings: Holdings) -> _Outcome:
    outcome = _Outcome()
    try:
        # Kept ranks must all take what is sent, or they would no longer agree on what they have.
        with contextlib.nullcontext() if task.stay else context.link.interruptible():
            if task.stay:
                _catch_up(task.stay, context)
            arrival = holdings.take(task)
            if arrival.random_state:
                start_from(arrival.random_state, context.device)
            outcome.arrived = True
        with context.link.interruptible():
            outcome.value = arrival.work.run(context.namespace, context.rank, task.fold)
            if context.device.type == "cuda" and not (task.stay and task.stay.last):
                torch.cuda.synchronize()  # queued kernels may yet fail, and peers may need them
    except SystemExit as exit:
        outcome.error = exit if exit.code else None
    except BaseException as error:
        outcome.error = error
    return outcome


def _catch_up(stay: events.Stay, context: Context) -> None:
    for name, value in stay.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if stay.folder:
        os.chdir(stay.folder)
    sys.path += [entry for entry in stay.import_path if entry not in sys.path]
    if stay.regroup:
        recover(context)


def report_error(error: BaseException, context: Context, *, debug: bool = False) -> None:
    lost_peer = is_lost_peer(error)
    context.link.tell(events.Raised(trace_of(error), lost_peer))
    if debug and not lost_peer and context.link.ask(events.MayDebug()):
        with contextlib.suppress(KeyboardInterrupt, RuntimeError), context.link.interruptible():
            post_mortem(error)
