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
from nblaunch.shipping.work import Cell, Fetch
from nblaunch.shipping.workspace import Workspace
from nblaunch.system import watching_environment
from nblaunch.worker.fold_inputs import FoldInputs
from nblaunch.worker.imports import find_off_the_path
from nblaunch.worker.once import Once
from nblaunch.worker.prompts import post_mortem
from nblaunch.worker.recovery import recover
from nblaunch.worker.replying import Replier
from nblaunch.worker.usage import UsageReporter


@dataclass
class _Outcome:
    arrived: bool = False
    value: Any = None
    error: BaseException | None = None


class Worker:
    """One for each rank, over all of its tasks."""

    def __init__(self, context: Context, interactive: bool) -> None:
        self._context, self._interactive, self._usage = context, interactive, UsageReporter(context)
        self._workspace = Workspace(context.namespace, context.device, context.reports)
        self._replier = Replier(context, self._workspace)

    def run(self, task: events.Task) -> None:
        context, link = self._context, self._context.link
        self._usage.start()
        context.spill_folder = task.spill_folder
        link.tell(events.Started())
        once = Once(context, task.division) if task.division else None
        if once and once.is_helper:
            return self._help(task, once)
        inputs = FoldInputs() if task.is_saved else None
        with watching_environment(inputs.note_read) if inputs else contextlib.nullcontext():
            outcome = self._run(task, once)
        if once:
            once.close()
        if outcome.error and not isinstance(outcome.error, KeyboardInterrupt):
            report_error(outcome.error, context, debug=task.debug)
        if self._interactive:
            sys.modules["nblaunch.worker.shell"].end_cell()
        self._usage.stop()
        link.tell(events.CodeEnded(interrupted=isinstance(outcome.error, KeyboardInterrupt)))
        if outcome.error and task.runs_code and context.default_group:
            context.default_group.release_peers()
        replied = self._reply(task, outcome, inputs) if outcome.arrived else events.Replied(None)
        with replied.reply.file if replied.reply else contextlib.nullcontext():
            link.tell(replied)
        return None

    def _help(self, task: events.Task, once: Once) -> None:
        """Interrupts are for rank 0, whose end is the helper's too."""
        try:
            # For the notebook's settings, patches and setup cells. Its tensors stay off the device.
            with task.shipment.file:
                Workspace(self._context.namespace, torch.device("cpu"), leads=False).receive(task.shipment, stays=False)
            once.help()
        finally:
            once.close()
        self._usage.stop(was_needed=False)
        self._context.link.tell(events.CodeEnded(interrupted=False))
        self._context.link.tell(events.Replied(None))

    def _run(self, task: events.Task, once: Once | None) -> _Outcome:
        context, outcome = self._context, _Outcome()
        try:
            # Kept ranks must all take what is sent, or they would no longer agree on what they have.
            with contextlib.nullcontext() if task.stay else context.link.interruptible():
                self._receive(task)
                outcome.arrived = True
            if isinstance(work := self._workspace.work, Fetch):
                return outcome
            with once.dividing() if once else contextlib.nullcontext(), context.link.interruptible():
                outcome.value = work.run(context.namespace, context.rank, task.fold)
                if context.device.type == "cuda":
                    torch.cuda.synchronize()  # queued kernels may yet fail, and peers may need them
        except SystemExit as exit:
            outcome.error = exit if exit.code else None
        except BaseException as error:
            outcome.error = error
        return outcome

    def _receive(self, task: events.Task) -> None:
        me, workspace = self._context, self._workspace
        with task.shipment.file:
            if task.stay:
                workspace.confirm(task.stay.was_taken)
                _catch_up(task.stay, me)
            random_state = workspace.receive(task.shipment, task.stays)
        self._replier.note_parameters()
        if random_state:
            start_from(random_state, me.device)
        if isinstance(cell := workspace.work, Cell):
            values = {
                "rank": me.rank,
                "local_rank": me.local_rank,
                "world_size": me.world_size,
                "device": me.device.type if cell.device_as_text else me.device,
                "fold": task.fold,
            }
            workspace.provide({name: values[name] for name in cell.context_names})

    def _reply(self, task: events.Task, outcome: _Outcome, inputs: FoldInputs | None) -> events.Replied:
        unsent = None
        try:
            unsent = self._replier.unsent() if task.stays else None
            return events.Replied(self._replier.reply(task, outcome.value, outcome.error, inputs), unsent)
        except Exception as error:  # a full disk, say, which must not cost a kept rank what it holds
            report_error(error, self._context)
            return events.Replied(None, unsent)


def _catch_up(stay: events.Stay, context: Context) -> None:
    for name, value in stay.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if stay.folder:
        os.chdir(stay.folder)
    sys.path += [entry for entry in stay.import_path if entry not in sys.path]
    find_off_the_path(stay.own_modules)
    if stay.regroup:
        recover(context)


def report_error(error: BaseException, context: Context, *, debug: bool = False) -> None:
    lost_peer = is_lost_peer(error)
    context.link.tell(events.Raised(trace_of(error), lost_peer))
    if debug and not lost_peer and context.link.ask(events.MayDebug()):
        with contextlib.suppress(KeyboardInterrupt, RuntimeError), context.link.interruptible():
            post_mortem(error)
