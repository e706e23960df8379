"""Attend one task on one group of ranks: read events, answer questions, and stop the ranks when due.

It runs off the main thread. Interrupts land there, so they never cut a message in half.
"""

from __future__ import annotations

import codecs
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nblaunch import events
from nblaunch.run import diagnosis
from nblaunch.run.folder import RunFolder
from nblaunch.run.locks import Locks
from nblaunch.run.meetings import Meetings, Offers
from nblaunch.run.secrets import Secrets
from nblaunch.run.state import PendingPrompt, Phase, RunState
from nblaunch.run.stopping import Stopping
from nblaunch.run.supervisors import Team

_TICK_S = 0.05


@dataclass
class Shared:
    """What the sessions of a run have in common with each other and with the main thread."""

    folder: RunFolder
    secrets: Secrets
    guard: threading.RLock = field(default_factory=threading.RLock)  # of every state
    interrupts: int = 0
    signal: int = signal.SIGINT  # what an interrupt sends to the ranks
    locks: Locks = field(default_factory=Locks)
    sessions: list[Session] = field(default_factory=list)


class Session:
    def __init__(
        self,
        shared: Shared,
        state: RunState,
        team: Team,
        task: events.Task,
        timeout_s: float | None,
        *,
        log_name: Callable[[int], str] = "rank{}".format,
        echo: Callable[[int, object, float], None] | None = None,
    ) -> None:
        """`echo` gets each event too, and each piece of output as text."""
        self.state = state
        self.replies: dict[int, events.Parcel] = {}
        self.unsent: dict[int, events.Unsent] = {}
        self._shared, self._team, self._task = shared, team, task
        self._log_name, self._echo = log_name, echo
        self._stays = task.stays
        self._stopping = Stopping(state, timeout_s, keeps_ranks=self._stays, runs_code=task.runs_code)
        self._offers = Offers()
        self._meetings = Meetings(len(state.ranks))
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in state.ranks]
        self.has_task = self._closed = False
        for rank in state.ranks[1:] if task.division else ():
            rank.is_helper = True

    def send(self, commands: Iterable[tuple[int | None, object]]) -> None:
        with self._shared.guard:
            for rank, command in commands if self in self._shared.sessions else ():
                self._team.send(rank, command)

    def write(self, rank: int, data: bytes, now: float, final: bool = False) -> None:
        name, decoded = self._log_name(rank), self._decoders[rank].decode(data, final)
        if text := self._shared.secrets.hide_in_stream(name, decoded, final):
            self._shared.folder.write(name, text)
            self.state.write(rank, text, now)
            if self._echo:
                self._echo(rank, text, now)

    def attend(self) -> None:
        shared = self._shared
        shared.sessions.append(self)
        try:
            for rank in self._team.exited:  # of kept ranks, before this task
                self.state.ranks[rank].killed = True
            self._take([*self._team.joined.items(), *self._team.exited.items()])
            while not self._is_over():
                self._take(self._team.receive(_TICK_S))
        finally:
            with shared.guard:
                shared.sessions.remove(self)
                self._wind_up()
            if not self._stays:
                self._team.close()

    def _is_over(self) -> bool:
        if self._closed or (not self.has_task and (self._shared.interrupts or self.state.failed)):
            return True
        return self._stays and all(rank.replied or rank.phase is Phase.GONE for rank in self.state.ranks)

    def _take(self, batch: list[tuple[Any, object]]) -> None:
        with self._shared.guard:
            for rank, event in batch:
                self._handle(rank, event, time.monotonic())
            if self.has_task:
                self.send(self._offers.answers(self.state.own_ranks[0], time.monotonic()))
                self.send(self._stopping.commands(time.monotonic(), self._shared.interrupts, self._shared.signal))
            elif all(rank.joined for rank in self.state.own_ranks) and not (
                self._shared.interrupts or self.state.failed
            ):
                self.has_task = True
                self.send([(None, self._task)])

    def _wind_up(self) -> None:
        state, now = self.state, time.monotonic()
        for rank in state.ranks:
            if rank.phase is not Phase.GONE and not self._stays:
                rank.killed = True
                self._handle(rank.rank, events.Exited(None), now)
            self.write(rank.rank, b"", now, final=True)
            rank.screen.close()
            self._shared.folder.close(self._log_name(rank.rank))
        if self._shared.interrupts or (not state.failed and any(rank.interrupted for rank in state.ranks)):
            state.stop_reason = "interrupt" if self._shared.interrupts else state.stop_reason or "interrupt"
        self._meetings = Meetings(0)  # lets go of its files

    def _handle(self, rank: Any, event: object, now: float) -> None:
        if isinstance(event, events.Output):
            return self.write(rank, event.data, now)
        if not isinstance(event, events.Replied):
            event = self._shared.secrets.hide(event)
        match event:
            case events.Closed():
                self._closed = True
                return None
            case events.Broke(reason):
                self.state.broke = self.state.broke or reason
                return None
            case events.Question():
                self._answer(rank, event)
            case events.Released(name):
                self._shared.locks.release(name, (self, rank))
            case events.Deposited(shards):
                self.send(self._meetings.deposit(rank, shards))
            case events.Replied(reply, unsent):
                self.replies.update({rank: reply} if reply else {})
                self.unsent.update({rank: unsent} if unsent else {})
            case events.Exited(code):
                self.state.ranks[rank].killed |= code is None and self.state.broke is not None
                self.write(rank, b"", now, final=True)
        self.state.apply(rank, event, now)
        if self._echo:
            self._echo(rank, event, now)
        if isinstance(event, events.Exited) and (helper := self.state.ranks[rank]).is_helper:
            if not self.has_task:  # rank 0 would wait for it to join their group
                helper.is_helper = False
            elif helper.died or helper.raised:
                self._handle(0, events.Noted(f"A helper has ended: {diagnosis.what_happened([helper])}"), now)
        if isinstance(event, (events.Replied, events.Exited)):
            self.send(self._meetings.deposit(rank, None))
        if isinstance(event, (events.CodeEnded, events.Exited)):
            self._shared.locks.release_all((self, rank))
            self.send(self._meetings.leave(rank))
        return None

    def _answer(self, rank: int, question: events.Question) -> None:
        state, (ticket, about) = self.state, question

        def answer(value: object) -> None:
            self.send([(rank, events.Answer(ticket, value))])

        match about:
            case events.Meeting():
                self.send(self._meetings.arrive(rank, ticket, about))
            case events.Collect():
                state.ranks[rank].collecting = True
                self.send(self._meetings.collect(rank, ticket))
            case events.Offer(digests):
                self._offers.add(rank, ticket, digests, time.monotonic())
            case events.Acquire(name):
                self._shared.locks.acquire(name, (self, rank), functools.partial(answer, None))
            case events.Prompt(text, secret):
                label = state.title if self._echo else f"rank {rank}"
                state.prompts.append(PendingPrompt(f"[{label}] {text}", secret, state, answer))
            case events.MayDebug():
                state.ranks[rank].debugging = not state.stop_reason and diagnosis.culprit(state) is state.ranks[rank]
                answer(state.ranks[rank].debugging)
