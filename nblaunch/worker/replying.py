"""A rank's reply, where it depends on the other ranks: shards are joined, and replicas are sent once."""

from __future__ import annotations

from typing import Any

import torch

from nblaunch import events, phrases
from nblaunch.ranks.context import Context
from nblaunch.shipping.work import Call, Cell
from nblaunch.shipping.workspace import Peers, Workspace
from nblaunch.training.parameters import Slot
from nblaunch.training.whole import Training, is_stand_in, parts_of, plain_and_whole
from nblaunch.worker.fold_inputs import FoldInputs
from nblaunch.worker.recovery import obstacle_to_recovery

_JOINABLE = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor)


class Replier:
    def __init__(self, context: Context, workspace: Workspace) -> None:
        self._context, self._workspace = context, workspace
        self._originals: dict[Slot, torch.nn.Parameter] = {}  # as the notebook knows them

    def note_parameters(self) -> None:
        """After each arrival, before any code has run."""
        slots = Training(self._workspace.instances_of(torch.nn.Module)).slots
        self._originals.update({slot: each for slot, each in slots.items() if not is_stand_in(each)})

    def _training(self, *values: object) -> Training:
        variables = [each for _, each in sorted(self._context.namespace.items())]
        shipped = self._workspace.instances_of(torch.nn.Module, torch.optim.Optimizer)
        return Training([*self._context.prepared_models, *shipped, *variables, *values])

    def _parts_of(self, owners: list[Any]) -> set[int]:
        parts = set(map(id, parts_of(owners)))
        return parts | {id(each) for (module, _), each in self._originals.items() if id(module) in parts}

    def _left_to_the_lead(self, training: Training) -> set[int]:
        me = self._context
        return set() if me.reports else self._parts_of(training.replicated(me.prepared_models))

    def unsent(self) -> events.Unsent:
        training, workspace = self._training(), self._workspace
        stand_ins = training.stand_ins() if self._context.reports else []
        unsent = workspace.unsent(self._parts_of(stand_ins), self._left_to_the_lead(training))
        sharded = workspace.numbers_of(map(id, stand_ins))
        return unsent._replace(sharded=sharded, unfit=obstacle_to_recovery(self._context))

    def reply(
        self, task: events.Task, value: object, error: BaseException | None, inputs: FoldInputs | None
    ) -> events.Parcel:
        me, workspace, work = self._context, self._workspace, self._workspace.work
        gathers = isinstance(work, Cell) and bool(work.gather) and work.folds is None
        sends_values = me.reports or gathers or (isinstance(work, Call) and value is not None)
        # Kept ranks join their shards only when something that may be one is asked for.
        asked_for = workspace.asked_for() if task.stay and not gathers else None
        training = self._training(value)
        if asked_for is not None and not any(issubclass(type(each), _JOINABLE) for each in asked_for.values()):
            is_a_part = asked_for and not self._parts_of(training.stand_ins()).isdisjoint(asked_for)
            training = training if is_a_part else Training(())
        left_out = self._left_to_the_lead(training)
        with plain_and_whole(training, self._originals, sends_values):
            sharded = training.sharded() if me.reports else []
            offer = self._offer if me.world_size > 1 else None
            reply = workspace.reply(
                value, error, Peers(offer, me.has_split, left_out | self._parts_of(sharded)), task.stays
            )
            if workspace.numbers_of(keys := set(map(id, sharded))):
                names = phrases.quoted(name for name, each in reply.roots.items() if id(each) in keys) or "a model"
                reply.summary.notes.append(
                    f"The ranks' copy of {names} was still sharded, so the notebook's is as it was."
                )
            if inputs:
                reply.summary.files, reply.summary.variables_read = inputs.files(), inputs.variables
            return reply.parcel(me.spill_folder)

    def _offer(self, digests: set[bytes]) -> set[bytes]:
        taken: set[bytes] = self._context.link.ask(events.Offer(digests))
        return taken
