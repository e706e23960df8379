"""A function or a cell on one group of ranks."""

from __future__ import annotations

import time
from typing import Any

from nblaunch import events, phrases
from nblaunch.errors import LaunchError
from nblaunch.run import diagnosis
from nblaunch.run.handle import Failure, Run, Setting
from nblaunch.run.session import Session
from nblaunch.run.supervisors import Team
from nblaunch.shipping.parcel import OBJECT_GROWTH, fits_in_memory
from nblaunch.shipping.randomness import restore_random_state
from nblaunch.shipping.receipt import Receipt, receive
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Cell


class GroupRun(Run):
    def __init__(self, setting: Setting, shipment: Shipment, stay: events.Stay | None = None) -> None:
        super().__init__(setting)
        self._shipment: Shipment | None = shipment
        self._task = events.Task(shipment.parcel, str(self._shared.folder.path), self.plan.options.debug, stay=stay)
        self._replies: dict[int, events.Parcel] = {}
        self._errors: dict[int | None, BaseException | None] = {}

    def _attend(self) -> None:
        state, options, announcement = self._state, self.plan.options, ""
        with self._task.shipment.file:
            for attempt in range(options.max_restarts + 1):
                session = Session(self._shared, state, self._start_team(attempt), self._task, options.timeout)
                with self._shared.guard:
                    for rank in state.ranks if announcement else ():
                        session.write(rank.rank, f"--- {announcement}\n".encode(), time.monotonic())
                session.attend()
                self._replies = session.replies
                if attempt == options.max_restarts or not state.failed or state.stop_reason not in (None, "failure"):
                    break
                with self._shared.guard:
                    why = self._shared.secrets.hide(diagnosis.headline(state, None))
                    state.note(announcement := f"Restart {attempt + 1} of {options.max_restarts}, after {why}")
                    state.restart()

    def _start_team(self, attempt: int) -> Team:
        return self._machines.start_team(attempt)

    def _failure(self) -> Failure | None:
        if self._state.status == "done":
            return None
        culprit = diagnosis.culprit(self._state) if self._state.stop_reason != "timeout" else None
        rank = culprit.rank if culprit else None
        return Failure(
            diagnosis.explain(self._state, self.plan.options.timeout, self._gpu_held), rank, self._errors.get(rank)
        )

    def _collect(self) -> None:
        shipment, replies = self._shipment, self._replies
        if shipment is None:
            return
        needed = OBJECT_GROWTH * sum(reply.size - reply.index_offset for reply in replies.values())
        if not fits_in_memory(needed):
            raise LaunchError(
                f"The results need about {phrases.size(needed)} of memory, which the kernel doesn't have. They are "
                "kept until the next launch: free some memory, and call nblaunch.last_run().wait()."
            )
        self._shipment = None
        self._take({rank: self._receive(replies.pop(rank), shipment) for rank in sorted(replies)}, shipment)

    def _receive(self, reply: events.Parcel, shipment: Shipment) -> Receipt:
        receipt = receive(reply, shipment)
        # Beside a background run the notebook has drawn numbers of its own, and must not be wound back.
        if receipt.summary.random_state and not self._drawer:
            restore_random_state(receipt.summary.random_state)
        return receipt

    def _take(self, receipts: dict[int, Receipt], shipment: Shipment) -> None:
        for rank, receipt in receipts.items():
            self._results[rank], self._errors[rank] = receipt.value, receipt.error
            self._changed = {**self._changed, **receipt.changed}
            for note in receipt.summary.notes:
                self._state.note(note)
        if isinstance(shipment.work, Cell):
            self._gather(shipment.work, shipment.namespace, receipts)
        if self._changed:
            self._state.note(
                f"The function changed {phrases.quoted(self._changed)} without returning the result, so the "
                "notebook's copy is as it was. Rank 0's is in nblaunch.last_run().changed."
            )

    def _gather(self, cell: Cell, namespace: dict[str, Any], receipts: dict[int, Receipt]) -> None:
        ranks = [rank.rank for rank in self._state.own_ranks]
        gathered = {rank: receipts[rank].gathered if rank in receipts else {} for rank in ranks}
        for name in cell.gather:
            missing = [rank for rank in ranks if name not in gathered[rank]]
            if len(missing) < len(ranks):
                namespace[name] = [each.get(name) for each in gathered.values()]
            if 0 < len(missing) < len(ranks) or (missing and self._state.status == "done"):
                outcome = "has None there" if len(missing) < len(ranks) else "wasn't gathered"
                self._state.note(f"`{name}` didn't come from {phrases.ranks(missing)}, so it {outcome}.")
        if ranks[0] not in receipts and self._state.running_since:
            self._state.note(
                f"Rank {ranks[0]} couldn't answer, so the notebook's variables are as they were before the cell."
            )
