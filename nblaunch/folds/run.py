"""A queue of folds over the free places. Each fold is a session of its own, on a fresh group of ranks."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nblaunch import events, phrases
from nblaunch.folds.results import ByName, FoldResults, scalars_of
from nblaunch.folds.store import FoldStore
from nblaunch.planning.options import FoldOptions
from nblaunch.run import diagnosis
from nblaunch.run.handle import Failure, Run, Setting
from nblaunch.run.machines import Place
from nblaunch.run.session import Session
from nblaunch.run.state import RunState
from nblaunch.run.supervisors import Team
from nblaunch.shipping.baseline import Baseline
from nblaunch.shipping.changes import Change
from nblaunch.shipping.merge import significant
from nblaunch.shipping.parcel import moved_to_disk
from nblaunch.shipping.reply import Answer
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Cell
from nblaunch.shipping.write_back import WriteBack

_SHOWN = (events.Started, events.Logged, events.Displayed, events.Cleared, events.Noted, events.Usage, events.Divided)
_LAST_LINES = 30
# Changes are held until every fold has finished, and each fold may have trained a whole model.
_HELD_IN_MEMORY_BYTES = 8 * 2**20


class FoldRun(Run):
    def __init__(
        self,
        setting: Setting,
        shipment: Shipment,
        baseline: Baseline,
        places: list[Place],
        options: FoldOptions,
        store: FoldStore,
    ) -> None:
        super().__init__(setting)
        self._shipment: Shipment | None = shipment
        self._baseline: Baseline | None = baseline
        self._places, self._options, self._store = places, options, store
        self._members = {fold: store.names(fold) for fold in store.reused}  # of each finished fold
        self._changes: dict[int, list[Change]] = store.reused
        self._is_collected = False
        self._unsaved: dict[int, dict[str, Any]] = {}  # what the disk wouldn't take
        self._failures: dict[int, Failure] = {}
        self._interrupted: list[RunState] = []
        self._queue: deque[tuple[int, int]] = deque()  # fold and attempt
        self._loading = threading.Lock()
        for row in self._state.ranks:
            row.verdict = "reused" if row.rank in store.reused else "queued"
            if row.verdict == "queued":
                self._queue.append((row.rank, 0))

    def _attend(self) -> None:
        assert self._shipment
        with self._shipment.parcel.file, ThreadPoolExecutor(len(self._places), "nblaunch-fold") as pool:
            for _ in range(2):  # a place that was lost may have left a retry behind for the others
                list(pool.map(self._work, self._places))
        self._places = []
        if self._shared.interrupts:
            self._state.stop_reason = "interrupt"
        elif self._queue:
            self._state.broke = (
                f"Lost contact with every machine, with {phrases.count(len(self._queue), 'fold')} to go."
            )

    def _work(self, place: Place) -> None:
        ahead: list[Team] = []

        def start_next() -> None:
            # A TPU replica takes its chip as it starts, so it can't start early.
            if self._queue and not ahead and self.plan.accelerator != "tpu":
                ahead.extend(filter(None, [place(True)]))

        try:
            while self._queue and not self._shared.interrupts:
                if ahead and not ahead[0].is_intact():
                    ahead.pop().close()
                if not ahead:
                    ahead.extend(filter(None, [place(False)]))
                if not ahead or not (turn := self._next_turn()):
                    return
                fold, attempt = turn
                if not self._run_fold(fold, attempt, ahead.pop(), start_next) and attempt < self._options.retries:
                    self._queue.appendleft((fold, attempt + 1))
        finally:
            for team in ahead:
                team.close()

    def _next_turn(self) -> tuple[int, int] | None:
        with self._shared.guard:
            return self._queue.popleft() if self._queue and not self._shared.interrupts else None

    def _run_fold(self, fold: int, attempt: int, team: Team, when_started: Callable[[], None]) -> bool:
        shipment, options, row = self._shipment, self.plan.options, self._state.ranks[fold]
        assert shipment
        state = RunState(f"fold {fold}", self._options.ranks_per_fold, time.monotonic(), _LAST_LINES)
        state.prompts, row.verdict = self._state.prompts, "running"
        task = events.Task(
            shipment.parcel,
            str(self._shared.folder.path),
            options.debug,
            fold,
            is_saved=bool(self._options.resume),
            division=self._division,
        )
        log_name, echo = functools.partial(_log_name, fold), functools.partial(self._echo, fold, state, when_started)
        session = Session(self._shared, state, team, task, options.timeout, log_name=log_name, echo=echo)
        if attempt:
            with self._shared.guard:
                why = self._failures[fold].report.splitlines()[0]
                self._state.note(f"Fold {fold} was run again, after {why}")
                session.write(0, f"--- Retry {attempt} of {self._options.retries}\n".encode(), time.monotonic())
        session.attend()
        with self._loading:  # one at a time, so that memory holds one fold's results
            answers = self._open(session.replies, isinstance(shipment.work, Cell))
            finished = all(rank.succeeded or rank.is_helper for rank in state.ranks) and 0 in answers
            if finished:
                self._keep(fold, answers)
        with self._shared.guard:
            row.screen.close()
            row.verdict = "done" if finished else "stopped" if state.stop_reason == "interrupt" else "failed"
            self._record_ending(fold, state, answers)
        return finished

    def _open(self, replies: dict[int, events.Parcel], is_cell: bool) -> dict[int, Answer]:
        assert self._baseline
        is_large = sum(reply.index_offset for reply in replies.values()) > _HELD_IN_MEMORY_BYTES
        for rank, reply in replies.items() if is_large else ():
            replies[rank] = moved_to_disk(reply, str(self._shared.folder.path))
        answers = self._baseline.open_all(replies, mapped=is_large)
        self._hide_secrets(answers, in_values=is_cell)
        return answers

    def _record_ending(self, fold: int, state: RunState, answers: dict[int, Answer]) -> None:
        verdict = self._state.ranks[fold].verdict
        if verdict == "done":
            self._failures.pop(fold, None)
        elif verdict == "stopped":
            self._interrupted.append(state)
            self._shared.interrupts = max(1, self._shared.interrupts)
        else:
            culprit = diagnosis.culprit(state)
            cause = answers[culprit.rank].error if culprit and culprit.rank in answers else None
            report = diagnosis.explain(state, self.plan.options.timeout, self._gpu_held)
            self._failures[fold] = Failure(report, culprit.rank if culprit else None, cause)
            self._state.notice = f"Fold {fold} failed: {report.splitlines()[0]}"

    def _echo(
        self, fold: int, state: RunState, when_started: Callable[[], None], rank: int, event: object, now: float
    ) -> None:
        if isinstance(event, events.Started):
            when_started()
        if rank == 0 and isinstance(event, str):
            self._state.write(fold, event, now)
        elif rank == 0 and isinstance(event, _SHOWN):
            self._state.apply(fold, event, now)
        if isinstance(event, events.Stack) and not state.stop_reason:
            self._state.notice = f"Fold {fold} has been silent for long.\n{diagnosis.whereabouts(state)}"

    def _keep(self, fold: int, answers: dict[int, Answer]) -> None:
        assert self._baseline
        lead, write_back = answers[0], WriteBack(self._baseline)
        members = {"value": lead.value, **{f"bound/{name}": value for name, value in lead.gathered.items()}}
        changes = write_back.of_one_fold(answers)
        if self._options.resume:  # a model left in eval mode would be another input, and so keep a rerun from resuming
            changes = [each for each in map(significant, changes) if each]
        try:
            self._store.save(fold, members, changes, lead.summary)
        except Exception as error:
            self._unsaved[fold] = members
            self._note([f"A fold couldn't be saved, and is only in memory ({error})."] * bool(self._options.resume))
        with self._shared.guard:
            self._members[fold], self._changes[fold] = list(members), changes
            self._state.ranks[fold].metrics.update(self._shared.secrets.hide(scalars_of(lead.value)))
        self._note(write_back.notes)

    def _load(self, fold: int, member: str) -> Any:
        if member not in self._members.get(fold, ()):
            return None
        return self._unsaved[fold][member] if fold in self._unsaved else self._store.load(fold, member)

    def _bound(self) -> ByName:
        members = (member.partition("/") for fold in sorted(self._members) for member in self._members[fold])
        names = dict.fromkeys(name for kind, _, name in members if kind == "bound")
        return ByName(list(names), lambda name: [self._load(row.rank, f"bound/{name}") for row in self._state.ranks])

    def _collect(self) -> None:
        if self._shipment and not self._is_collected:
            work = self._shipment.work
            self.values = FoldResults([self._load(row.rank, "value") for row in self._state.ranks], work.folds or ())
            self._results, self._is_collected = self._bound() if isinstance(work, Cell) else self.values, True

    def _apply(self) -> None:
        if not (self._shipment and self._baseline):
            return
        work, write_back = self._shipment.work, WriteBack(self._baseline)
        names = (*work.gather, *(work.out or ())) if isinstance(work, Cell) else ()
        write_back.of_folds(
            [self._changes.get(row.rank, []) for row in self._state.ranks],
            are_complete=len(self._members) == len(self._state.ranks),
            gathered={name: self._results[name] for name in names if name in self._results},
        )
        self._baseline.close()
        self._shipment, self._baseline, self._changed = None, None, write_back.changed
        self._changes.clear()
        self._note(write_back.notes)

    def _failure(self) -> Failure | None:
        if self._state.broke or not self._failures:
            return Failure(self._state.broke, None, None) if self._state.broke else None
        first = min(self._failures)
        report, rank, cause = self._failures[first]
        heading = f"{phrases.ranks(self._failures, 'fold')} of {len(self._state.ranks)} failed"
        others = [
            f"In fold {fold}, {self._failures[fold].report.splitlines()[0]}" for fold in sorted(self._failures)[1:6]
        ]
        kept = "The other folds' values are in nblaunch.last_run().results." if self._members else ""
        return Failure(
            "\n\n".join(filter(None, [f"{heading}. In fold {first}, {report}", "\n".join(others), kept])), rank, cause
        )

    def _whereabouts(self, running: list[RunState]) -> str:
        return "\n".join(f"{state.title}, {diagnosis.whereabouts(state)}" for state in running)

    def _interruption(self) -> str:
        kept = f"{phrases.count(len(self._members), 'finished fold')} in nblaunch.last_run().results."
        return f"{self._whereabouts(self._interrupted)}\n\n{kept}"


def _log_name(fold: int, rank: int) -> str:
    return f"fold{fold}.rank{rank}" if rank else f"fold{fold}"
