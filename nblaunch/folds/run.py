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
from nblaunch.folds import identity
from nblaunch.folds.merge import merge
from nblaunch.folds.results import ByName, FoldResults, scalars_of
from nblaunch.folds.store import FoldStore
from nblaunch.planning.options import FoldOptions
from nblaunch.run import diagnosis
from nblaunch.run.handle import Failure, Run, Setting
from nblaunch.run.machines import Place
from nblaunch.run.session import Session
from nblaunch.run.state import RunState
from nblaunch.run.supervisors import Team
from nblaunch.shipping.pickler import Pickler
from nblaunch.shipping.receipt import Receipt, receive
from nblaunch.shipping.shipment import Shipment
from nblaunch.shipping.work import Cell

_SHOWN = (events.Started, events.Logged, events.Displayed, events.Cleared, events.Noted, events.Usage)
_LAST_LINES = 30


class FoldRun(Run):
    def __init__(
        self, setting: Setting, shipment: Shipment, places: list[Place], options: FoldOptions, store: FoldStore
    ) -> None:
        super().__init__(setting)
        self._shipment: Shipment | None = shipment
        self._places, self._options, self._store = places, options, store
        self._members: dict[int, list[str]] = {}  # of each finished fold
        self._unsaved: dict[int, dict[str, Any]] = {}  # what the disk wouldn't take
        self._failures: dict[int, Failure] = {}
        self._interrupted: list[RunState] = []
        self._queue: deque[tuple[int, int]] = deque()  # fold and attempt
        self._loading = threading.Lock()
        for row in self._state.ranks:
            row.verdict = "reused" if options.resume and store.has(row.rank) else "queued"
            if row.verdict == "reused":
                self._members[row.rank] = store.names(row.rank)
            else:
                self._queue.append((row.rank, 0))
        self._note_reused()

    def _note_reused(self) -> None:
        by_time: dict[str, list[int]] = {}
        for fold in self._members:
            by_time.setdefault(f"{self._store.saved_at(fold):%Y-%m-%d %H:%M}", []).append(fold)
        if by_time:
            listed = [f"{phrases.ranks(folds, 'fold')} of {when}" for when, folds in by_time.items()]
            listed[5:-1] = ["..."] if len(listed) > 7 else listed[5:-1]
            self._state.note(f"Reused from {self._options.resume}: {', '.join(listed)}.")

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
        task = events.Task(shipment.parcel, str(self._shared.folder.path), options.debug, fold)
        log_name, echo = functools.partial(_log_name, fold), functools.partial(self._echo, fold, state, when_started)
        session = Session(self._shared, state, team, task, options.timeout, log_name=log_name, echo=echo)
        if attempt:
            with self._shared.guard:
                why = self._failures[fold].report.splitlines()[0]
                self._state.note(f"Fold {fold} was run again, after {why}")
                session.write(0, f"--- Retry {attempt} of {self._options.retries}\n".encode(), time.monotonic())
        session.attend()
        with self._loading:  # one at a time, so that memory holds one fold's results
            receipts = {rank: receive(session.replies.pop(rank), shipment) for rank in sorted(session.replies)}
            finished = all(rank.succeeded for rank in state.ranks) and 0 in receipts
            if finished:
                self._keep(fold, receipts[0])
        with self._shared.guard:
            row.screen.close()
            row.verdict = "done" if finished else "stopped" if state.stop_reason == "interrupt" else "failed"
            self._record_ending(fold, state, receipts)
        return finished

    def _record_ending(self, fold: int, state: RunState, receipts: dict[int, Receipt]) -> None:
        verdict = self._state.ranks[fold].verdict
        if verdict == "done":
            self._failures.pop(fold, None)
        elif verdict == "stopped":
            self._interrupted.append(state)
            self._shared.interrupts = max(1, self._shared.interrupts)
        else:
            culprit = diagnosis.culprit(state)
            cause = receipts[culprit.rank].error if culprit and culprit.rank in receipts else None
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

    def _keep(self, fold: int, receipt: Receipt) -> None:
        members = {
            "value": receipt.value,
            **{f"bound/{name}": value for name, value in receipt.gathered.items()},
            **{f"changed/{name}": value for name, value in receipt.changed.items()},
        }
        problem = None
        try:
            self._store.save(fold, members)
        except Exception as error:
            self._unsaved[fold], problem = members, error
        with self._shared.guard:
            self._members[fold] = list(members)
            self._state.ranks[fold].metrics.update(scalars_of(receipt.value))
            notes = (
                [f"A fold couldn't be saved, and is only in memory ({problem})."]
                if problem and self._options.resume
                else []
            )
            for note in (*receipt.summary.notes, *notes):
                self._state.note(note)

    def _load(self, fold: int, member: str) -> Any:
        if member not in self._members.get(fold, ()):
            return None
        return self._unsaved[fold][member] if fold in self._unsaved else self._store.load(fold, member)

    def _by_name(self, kind: str, leaving_out: Any = ()) -> ByName:
        members = (member.partition("/") for fold in sorted(self._members) for member in self._members[fold])
        names = dict.fromkeys(name for found, _, name in members if found == kind and name not in leaving_out)
        return ByName(list(names), lambda name: [self._load(row.rank, f"{kind}/{name}") for row in self._state.ranks])

    def _collect(self) -> None:
        shipment = self._shipment
        if shipment is None:
            return
        work, namespace = shipment.work, shipment.namespace
        self.values = FoldResults([self._load(row.rank, "value") for row in self._state.ranks], work.folds or ())
        self._results = self._by_name("bound") if isinstance(work, Cell) else self.values
        self._shipment = None
        if isinstance(work, Cell):
            namespace.update(
                {name: self._results[name] for name in (*work.gather, *(work.out or ())) if name in self._results}
            )
        merged = [name for name in self._by_name("changed") if self._merge(name, shipment)]
        self._changed = self._by_name("changed", merged)
        if self._changed:
            complete = len(self._members) == len(self._state.ranks)
            why = "in ways that can't be merged" if complete else "and not all of them finished"
            self._state.note(
                f"Folds changed {phrases.quoted(self._changed)} {why}, so the notebook's copy is as it was. "
                "Return such values instead; each fold's is in nblaunch.last_run().changed."
            )

    def _merge(self, name: str, shipment: Shipment) -> bool:
        # Half of a merge would change the inputs, and so keep a rerun from resuming.
        if len(self._members) < len(self._state.ranks) or name not in shipment.variables:
            return False
        pickler, member = Pickler(shipment.namespace, lambda _: None), f"changed/{name}"
        copies = (self._load(fold, member) for fold in sorted(self._members) if member in self._members[fold])
        return merge(
            shipment.variables[name], copies, lambda *pair: len({identity.digest(pickler, each) for each in pair}) == 1
        )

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
