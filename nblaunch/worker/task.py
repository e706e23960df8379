"""Run one task in a rank, and reply however it ends."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from nblaunch import events
from nblaunch.shipping.arrival import Arrival, unpack
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.randomness import start_from
from nblaunch.shipping.reply import Reply
from nblaunch.shipping.work import Cell
from nblaunch.training.parameters import Slot
from nblaunch.training.whole import plain_and_whole, slots_of
from nblaunch.worker.context import Context
from nblaunch.worker.prompts import post_mortem
from nblaunch.worker.traces import is_lost_peer, trace_of
from nblaunch.worker.usage import UsageReporter


@dataclass
class _Outcome:
    arrival: Arrival | None = None
    baseline: Baseline | None = None
    parameters: dict[Slot, torch.nn.Parameter] = field(default_factory=dict)
    value: Any = None
    error: BaseException | None = None


def run_task(task: events.Task, context: Context, *, interactive: bool) -> None:
    link, usage = context.link, UsageReporter(context)
    context.spill_folder = task.spill_folder
    link.tell(events.Started())
    outcome = _run(task, context)
    if outcome.error and not isinstance(outcome.error, KeyboardInterrupt):
        report_error(outcome.error, context, debug=task.debug)
    if interactive:
        sys.modules["nblaunch.worker.shell"].end_cell()
    usage.stop()
    link.tell(events.CodeEnded(interrupted=isinstance(outcome.error, KeyboardInterrupt)))
    if outcome.error:
        context.release_peers()
    if outcome.arrival:
        link.tell(events.Replied(_reply(outcome.arrival, outcome, context)))


def _reply(arrival: Arrival, outcome: _Outcome, context: Context) -> events.Parcel:
    work, reply = arrival.work, Reply(arrival, outcome.baseline)
    needed = context.rank == 0 or (bool(work.gather) if isinstance(work, Cell) else outcome.value is not None)
    values = [*arrival.objects.values(), *(value for _, value in sorted(arrival.namespace.items())), outcome.value]
    with plain_and_whole(values, outcome.parameters, needed):
        reply.add_outcome(outcome.value)
        if outcome.error:
            reply.add_error(outcome.error)
        return reply.parcel(context.spill_folder)


def _run(task: events.Task, context: Context) -> _Outcome:
    outcome = _Outcome()
    try:
        with context.link.interruptible():
            with task.shipment.file:
                arrival = unpack(task.shipment, context.namespace, context.device)
            if isinstance(arrival.work, Cell):
                _define_context_names(arrival.work, context)
            outcome.baseline = Baseline(arrival) if context.rank == 0 else None
            outcome.parameters = slots_of(arrival.objects.values())
            start_from(arrival.random_state, context.device)
            outcome.arrival = arrival
            outcome.value = arrival.work.run(context.namespace, context.rank)
            if context.device.type == "cuda":
                torch.cuda.synchronize()  # queued kernels may yet fail, and peers may need them
    except SystemExit as exit:
        outcome.error = exit if exit.code else None
    except BaseException as error:
        outcome.error = error
    return outcome


def _define_context_names(cell: Cell, context: Context) -> None:
    device = context.device.type if cell.device_as_text else context.device
    values = {
        "rank": context.rank,
        "local_rank": context.rank,
        "world_size": context.world_size,
        "device": device,
    }
    context.namespace.update({name: values[name] for name in cell.context_names})


def report_error(error: BaseException, context: Context, *, debug: bool = False) -> None:
    lost_peer = is_lost_peer(error)
    context.link.tell(events.Raised(trace_of(error), lost_peer))
    if debug and not lost_peer and context.link.ask(events.MayDebug()):
        with contextlib.suppress(KeyboardInterrupt, RuntimeError), context.link.interruptible():
            post_mortem(error)
