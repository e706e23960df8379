"""What a rank has been sent, over one task or many, and what it sends back of it."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch

from nblaunch import events
from nblaunch.ranks.context import Context
from nblaunch.shipping.arrival import Arrival, unpack
from nblaunch.shipping.reply import Reply
from nblaunch.shipping.side_effects import add_side_effects
from nblaunch.shipping.watching.baseline import Baseline
from nblaunch.shipping.work import Call, Cell
from nblaunch.shipping.write_back import add_last_value, add_write_back, bound_names
from nblaunch.training.parameters import Slot
from nblaunch.training.whole import plain_and_whole, slots_of
from nblaunch.worker.recovery import obstacle_to_recovery


class Holdings:
    def __init__(self, context: Context) -> None:
        self._context, self._namespace = context, context.namespace
        self._objects: dict[int, Any] = {}
        self._parameters: dict[Slot, torch.nn.Parameter] = {}
        self._baseline: Baseline | None = None  # rank 0's, as only its changes go back
        self._changed: set[int] = set()  # by id, what kept ranks changed and the notebook hasn't got

    def take(self, task: events.Task) -> Arrival:
        with task.shipment.file:
            arrival = unpack(task.shipment, self._namespace, self._context.device, self._objects)
        self._work, self._free_number = arrival.work, arrival.free_number
        self._objects.update(arrival.objects)
        self._parameters.update(slots_of(arrival.objects.values()))
        context_names = self._define_context_names(task.fold)
        if self._context.reports:
            self._baseline = self._baseline or Baseline(self._namespace, arrival.memory)
            self._baseline.watch(arrival.objects)
            self._agree_on(self._baseline, [*arrival.delivered, *context_names], arrival.updated)
        return arrival

    def _define_context_names(self, fold: int) -> tuple[str, ...]:
        cell, me = self._work, self._context
        if not isinstance(cell, Cell):
            return ()
        device = me.device.type if cell.device_as_text else me.device
        values = {
            "rank": me.rank,
            "local_rank": me.local_rank,
            "world_size": me.world_size,
            "device": device,
            "fold": fold,
        }
        self._namespace.update({name: values[name] for name in cell.context_names})
        return cell.context_names

    def _agree_on(self, baseline: Baseline, names: list[str], objects: list[Any]) -> None:
        """The notebook and this rank now have the same in these."""
        for name in names:
            baseline.variables.pop(name, None)
        baseline.variables.update({name: self._namespace[name] for name in names if name in self._namespace})
        baseline.renew(objects)
        self._changed -= set(map(id, objects))

    def reply(self, task: events.Task, value: object, error: BaseException | None) -> events.Parcel:
        work, reply = self._work, Reply(self._namespace, self._objects, self._free_number)
        is_asked = value is not None if isinstance(work, Call) else bool(work.gather) and work.folds is None
        # Kept ranks join their shards only when a cell asks for something.
        joins = not task.stays or (isinstance(work, Cell) and bool(work.out or work.gather))
        variables = [each for _, each in sorted(self._namespace.items())]
        with plain_and_whole(
            chain(self._objects.values(), variables, [value]),
            self._parameters,
            self._context.reports or is_asked,
            joins,
        ):
            if isinstance(work, Call):
                self._add_call(reply, work, value)
            elif work.folds is not None:
                self._add_fold(reply, work, value)
            else:
                self._add_cell(reply, work, value, task.stays)
            if error:
                reply.add(reply.copier(), ("error",), error, count_losses=False)
            if task.stays:
                reply.summary.unfit = obstacle_to_recovery(self._context)
            return reply.parcel(self._context.spill_folder)

    def _add_call(self, reply: Reply, call: Call, value: object) -> None:
        if self._baseline or call.folds is None:
            reply.add_returned(value)
        if self._baseline:
            add_side_effects(reply, self._baseline, {**self._namespace, **call.arguments()}, value)

    def _add_fold(self, reply: Reply, cell: Cell, value: object) -> None:
        if self._baseline:
            names = bound_names(cell, self._baseline, self._namespace)
            wanted = names if cell.out is None else cell.out
            reply.add_copies("gather", dict.fromkeys([*wanted, *cell.gather]))
            add_last_value(reply, reply.copier(), value)
            shipped = {
                name: each for name, each in self._baseline.variables.items() if name not in (*names, *cell.gather)
            }
            add_side_effects(reply, self._baseline, shipped, None)

    def _add_cell(self, reply: Reply, cell: Cell, value: object, stays: bool) -> None:
        if baseline := self._baseline:
            sent = add_write_back(reply, cell, baseline, value)
            if stays:
                adopted = {number: reply.numbered[number] for number in reply.summary.adopted}
                self._objects.update(adopted)
                baseline.watch(adopted)
                self._agree_on(baseline, [*(cell.out or ()), *cell.gather], [change.target for change in sent])
                self._report_differences(reply, baseline)
        reply.add_copies("gather", cell.gather, same_definitions=cell.out is None)

    def _report_differences(self, reply: Reply, baseline: Baseline) -> None:
        self._changed |= {id(change.target) for change in baseline.changes(skipping=self._changed)}
        # FSDP and XLA train stand-ins, and leave the parameters that the notebook knows as they were.
        stood_in_for = {
            id(each) for (module, name), each in self._parameters.items() if getattr(module, name, None) is not each
        }
        changed = (self._changed | stood_in_for) & baseline.numbers.keys()
        reply.summary.changed_numbers = {baseline.numbers[key] for key in changed}
        deleted = [name for name in baseline.variables if name not in self._namespace]
        reply.summary.bound_names = [*baseline.rebound_names(self._namespace), *deleted]
