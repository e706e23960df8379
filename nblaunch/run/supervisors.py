"""The notebook's end of the supervisors of one group: one for each machine."""

from __future__ import annotations

import contextlib
import io
import os
import select
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nblaunch import events
from nblaunch.channel import Channel
from nblaunch.system import signal_group

Batch = list[tuple[Any, object]]


@dataclass(eq=False)
class Supervisor:
    channel: Channel
    errors: io.FileIO  # what it printed before any rank could capture it
    reap: Callable[[], object] = lambda: None
    is_local: bool = True

    def close(self) -> None:
        self.channel.close()
        self.errors.close()
        with contextlib.suppress(ChildProcessError):
            self.reap()

    def last_words(self) -> str:
        size = os.fstat(self.errors.fileno()).st_size
        return os.pread(self.errors.fileno(), 2000, max(0, size - 2000)).decode(errors="replace").strip()


@dataclass
class Team:
    """It ends with one `Closed`, however its supervisors do."""

    joined: dict[int, events.Joined] = field(default_factory=dict)
    exited: dict[int, events.Exited] = field(default_factory=dict)
    _ranks: dict[Supervisor, range] = field(default_factory=dict)
    _running: list[Supervisor] = field(default_factory=list)
    _backlog: Batch = field(default_factory=list)
    _is_broken: bool = False
    # Starts the other machines, once the first has said which port its store is on.
    when_first_joins: Callable[[int], None] | None = None

    def add(self, supervisor: Supervisor, ranks: range) -> Team:
        self._ranks[supervisor] = ranks
        self._running.append(supervisor)
        return self

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def send(self, rank: int | None, command: object) -> None:
        for supervisor in self._running:
            if rank is None or rank in self._ranks[supervisor]:
                supervisor.channel.send((rank, command))

    def receive(self, timeout_s: float) -> Batch:
        batch, self._backlog = self._backlog, []
        return batch or self._read(timeout_s)

    def is_intact(self) -> bool:
        """For one that has been left alone: whether all of it is still there."""
        while self._running and (batch := self._read(0)):
            self._backlog += [each for each in batch if not isinstance(each[1], events.Joined)]  # `joined` has those
        return self.is_running and not self.exited and not self._is_broken

    def close(self, wait: bool = False) -> None:
        """Each supervisor then ends whatever is left."""
        for supervisor in self._running if wait else ():
            supervisor.channel.finish_sending()
        while wait and self._running:
            self._read(1)
        ranks, self._ranks, self._running = self._ranks, {}, []
        for supervisor in ranks:
            supervisor.close()

    def _read(self, timeout_s: float) -> Batch:
        poll = select.poll()
        for supervisor in self._running:
            poll.register(supervisor.channel, select.POLLIN)
        ready = dict(poll.poll(timeout_s * 1000))
        batch = [
            each
            for supervisor in list(self._running)
            if supervisor.channel.fileno() in ready
            for each in self._read_one(supervisor)
        ]
        if self.joined and self.when_first_joins:
            start_others, self.when_first_joins = self.when_first_joins, None
            start_others(next(iter(self.joined.values())).port)
        return batch if self._running else [*batch, (None, events.Closed())]

    def _read_one(self, supervisor: Supervisor) -> Batch:
        try:
            batch: Batch = supervisor.channel.receive()
        except EOFError:
            batch = self._after_death(supervisor)
        for rank, event in batch:
            if isinstance(event, events.Joined):
                self.joined[rank] = event
            elif isinstance(event, events.Exited):
                self.exited[rank] = event
            self._is_broken |= isinstance(event, events.Broke)
        if not isinstance(batch[-1][1], events.Closed):
            return batch
        self._running.remove(supervisor)
        unaccounted = {rank: events.Exited(None) for rank in self._ranks[supervisor] if rank not in self.exited}
        self.exited.update(unaccounted)
        return [*batch[:-1], *unaccounted.items()]

    def _after_death(self, supervisor: Supervisor) -> Batch:
        """It couldn't end what its ranks had started."""
        for rank in self._ranks[supervisor] if supervisor.is_local else ():
            if rank in self.joined and rank not in self.exited:
                signal_group(self.joined[rank].process_group, signal.SIGKILL)
        reason = f"The process that starts and watches the ranks died.\n{supervisor.last_words()}".strip()
        return [(None, events.Broke(reason)), (None, events.Closed())]
