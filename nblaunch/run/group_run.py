"""A function or a cell on one group of ranks."""

from __future__ import annotations

import time

from nblaunch import events, phrases
from nblaunch.errors import LaunchError
from nblaunch.run import diagnosis
from nblaunch.run.handle import Failure, Run, Setting
from nblaunch.run.session import Session
from nblaunch.run.supervisors import Team
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.parcel import OBJECT_GROWTH, fits_in_memory
from nblaunch.shipping.randomness import restore_random_state
from nblaunch.shipping.reply import Answer
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Call, Cell
from nblaunch.shipping.write_back import WriteBack


class GroupRun(Run):
    def __init__(
        self, setting: Setting, shipment: Shipment, baseline: Baseline, stay: events.Stay | None = None
    ) -> None:
        super().__init__(setting)
        # Both go once they have served, since the run may outlive what they hold by far.
        self._pending: tuple[Shipment, Baseline] | None = shipment, baseline
        self._answers: dict[int, Answer] | None = None
        self._task = events.Task(
            shipment.parcel, str(self._shared.folder.path), self.plan.options.debug, stay=stay, division=self._division
        )
        self._replies: dict[int, events.Parcel] = {}
        self._unsent: dict[int, events.Unsent] = {}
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
                self._replies, self._unsent = session.replies, session.unsent
                if attempt == options.max_restarts or not state.failed or state.stop_reason not in (None, "failure"):
                    break
                with self._shared.guard:
                    why = diagnosis.headline(state, None)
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

    @property
    def _ranks(self) -> list[int]:
        return [rank.rank for rank in self._state.own_ranks]

    def _collect(self) -> None:
        if self._pending is None or self._answers is not None:
            return
        shipment, baseline = self._pending
        self._open("They are kept until the next launch: free some memory, and call nblaunch.last_run().wait().")
        if isinstance(shipment.work, Call):  # nothing of a function is applied, so nothing has to wait
            write_back = WriteBack(baseline)
            write_back.of_function(self._answers or {}, self._ranks)
            self._finish(write_back)

    def _open(self, advice: str) -> dict[int, Answer]:
        assert self._pending
        shipment, baseline = self._pending
        needed = OBJECT_GROWTH * sum(reply.size - reply.index_offset for reply in self._replies.values())
        if not fits_in_memory(needed):
            raise LaunchError(
                f"The results need about {phrases.size(needed)} of memory, which the kernel doesn't have. {advice}"
            )
        self._answers = answers = baseline.open_all(self._replies)
        self._hide_secrets(answers, in_values=isinstance(shipment.work, Cell))
        for rank, answer in answers.items():
            self._results[rank], self._errors[rank] = answer.value, answer.error
        if self._division:  # the one value stands for every rank
            self._results[1:] = self._results[:1] * (len(self._results) - 1)
        return answers

    def _apply(self) -> None:
        if self._pending is None or self._answers is None:
            return
        (shipment, baseline), answers, lead = self._pending, self._answers, self._ranks[0]
        assert isinstance(shipment.work, Cell)
        write_back = WriteBack(baseline)
        write_back.of_cell(shipment.work, answers, self._ranks)
        if lead not in answers and self._state.running_since:
            self._note([f"Rank {lead} couldn't answer, so the notebook's variables are as they were before the cell."])
        # Beside a background run the notebook has drawn numbers of its own, and must not be wound back.
        elif lead in answers and (random_state := answers[lead].summary.random_state) and not self._drawer:
            restore_random_state(random_state)
        self._finish(write_back)

    def _finish(self, write_back: WriteBack) -> None:
        assert self._pending
        self._pending[1].close()
        self._pending, self._answers, self._changed = None, None, write_back.changed
        self._note(write_back.notes)
