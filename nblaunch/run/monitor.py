"""The thread that attends a run: it reads events, answers ranks, and stops and restarts them.

Interrupts land on the main thread, so they never cut a message in half.
"""

from __future__ import annotations

import codecs
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from nblaunch import events
from nblaunch.planning.options import Options
from nblaunch.run import diagnosis
from nblaunch.run.folder import RunFolder
from nblaunch.run.meetings import Meetings
from nblaunch.run.secrets import Secrets
from nblaunch.run.servers import Supervisor
from nblaunch.run.state import Phase, RunState
from nblaunch.run.stopping import Stopping
from nblaunch.system import signal_group

_TICK_S = 0.05


class Monitor:
    def __init__(
        self,
        state: RunState,
        options: Options,
        folder: RunFolder,
        task: events.Task,
        start_group: Callable[[int], Supervisor],
    ) -> None:
        self.lock = threading.RLock()  # guards the state
        self.finished = threading.Event()
        self.interrupts = 0
        self.secrets = Secrets(options.env or {})
        self.replies: dict[int, events.Parcel] = {}
        self._state, self._options, self._folder = state, options, folder
        self._task, self._start_group = task, start_group
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in state.ranks]
        self._supervisor: Supervisor | None = None
        self.thread = threading.Thread(target=self._run, name="nblaunch-run", daemon=True)

    def start(self) -> None:
        if self.thread.ident is None:
            self.thread.start()

    def send(self, commands: Iterable[tuple[int | None, object]]) -> None:
        with self.lock:
            if self._supervisor:
                for command in commands:
                    self._supervisor.channel.send(command)

    def _run(self) -> None:
        state = self._state
        try:
            for attempt in range(self._options.max_restarts + 1):
                if attempt:
                    self._restart(attempt)
                self._attend(self._start_group(attempt))
                if self.interrupts or not state.failed or state.stop_reason not in (None, "failure"):
                    break
        except BaseException:
            state.broke = f"nblaunch failed while attending the run:\n{traceback.format_exc()}"
        finally:
            self._task.shipment.file.close()
            self._folder.close()
            with self.lock:
                if failure := self._folder.failure:
                    state.note(f"The logs in {self._folder.path} are incomplete: {failure.strerror}.")
                state.stop_reason = "interrupt" if self.interrupts else state.stop_reason
                if not state.failed and any(rank.interrupted for rank in state.ranks):
                    state.stop_reason = state.stop_reason or "interrupt"
                state.ended_at, state.notice = time.monotonic(), ""
            self.finished.set()

    def _restart(self, attempt: int) -> None:
        with self.lock:
            why = self.secrets.hide(diagnosis.headline(self._state, None))
            line = f"Restart {attempt} of {self._options.max_restarts}, after {why}"
            self._state.note(line)
            self._state.restart()
            self.replies.clear()
            for rank in self._state.ranks:
                self._write(rank.rank, f"--- {line}\n".encode(), time.monotonic())

    def _attend(self, supervisor: Supervisor) -> None:
        self._meetings = Meetings(len(self._state.ranks))
        self._has_task = self._closed = False
        stopping = Stopping(self._state, self._options.timeout)
        try:
            while not self._closed and (self._has_task or not self.interrupts):
                batch = supervisor.receive(_TICK_S)
                with self.lock:
                    self._supervisor = supervisor
                    for rank, event in batch:
                        self._handle(rank, event, time.monotonic())
                    if self._has_task:
                        self.send(stopping.commands(time.monotonic(), self.interrupts))
                del batch
        except EOFError:
            self._state.broke = "The process that starts and watches the ranks died."
        finally:
            self._let_go(supervisor)

    def _let_go(self, supervisor: Supervisor) -> None:
        with self.lock:
            self._supervisor = None
            if self._state.broke and not self._has_task:
                self._state.broke += f"\n{supervisor.last_words()}"
            for rank in self._state.ranks:
                if rank.phase is not Phase.GONE:
                    if rank.joined and not self._closed:
                        signal_group(rank.joined.process_group, signal.SIGKILL)
                    rank.killed = True
                    self._handle(rank.rank, events.Exited(None), time.monotonic())
            self._meetings = Meetings(0)  # lets go of its files
        supervisor.close()

    def _handle(self, rank: Any, event: object, now: float) -> None:
        state = self._state
        match event:
            case events.Output(data):
                self._write(rank, data, now)
                return
            case events.Closed():
                self._closed = True
                return
            case events.Broke(reason):
                state.broke = reason
                return
            case events.Question():
                self._answer(rank, event)
            case events.Released(lock):
                self.send(self._meetings.release(rank, lock))
            case events.Replied(reply):
                self.replies[rank] = reply
                self.send(self._meetings.deposit(rank, None))
            case events.Deposited(shards):
                self.send(self._meetings.deposit(rank, shards))
            case events.Exited():
                self._write(rank, b"", now, final=True)
                self.send(self._meetings.deposit(rank, None))
            case events.Displayed(data):
                hidden = {
                    kind: self.secrets.hide(each) if isinstance(each, str) else each for kind, each in data.items()
                }
                event = event._replace(data=hidden)
        state.apply(rank, event, now)
        if isinstance(event, (events.CodeEnded, events.Exited)):
            self.send(self._meetings.leave(rank))
        elif isinstance(event, events.Joined) and all(each.joined for each in state.ranks) and not self.interrupts:
            self._has_task = True
            self.send([(None, self._task)])

    def _write(self, rank: int, data: bytes, now: float, final: bool = False) -> None:
        if text := self.secrets.hide_in_stream(rank, self._decoders[rank].decode(data, final), final):
            self._folder.write(rank, text)
            self._state.write(rank, text, now)

    def _answer(self, rank: int, question: events.Question) -> None:
        state, (ticket, about) = self._state, question
        match about:
            case events.Meeting():
                self.send(self._meetings.arrive(rank, ticket, about))
            case events.Collect():
                state.ranks[rank].collecting = True
                self.send(self._meetings.collect(rank, ticket))
            case events.Acquire(lock):
                self.send(self._meetings.acquire(rank, ticket, lock))
            case events.Prompt():
                state.prompts.append((rank, ticket, about))
            case events.MayDebug():
                state.ranks[rank].debugging = not state.stop_reason and diagnosis.culprit(state) is state.ranks[rank]
                self.send([(rank, events.Answer(ticket, state.ranks[rank].debugging))])
