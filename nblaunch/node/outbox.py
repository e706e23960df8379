"""A supervisor's events on their way to the notebook. They wait here, so that ranks never wait for a busy one."""

from __future__ import annotations

from collections import deque

from nblaunch import events
from nblaunch.channel import Channel

_MOST_PER_MESSAGE = 200  # each may hold a descriptor


class Outbox:
    def __init__(self, notebook: Channel) -> None:
        self._notebook = notebook
        self._waiting: deque[tuple[int | None, object]] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def put(self, rank: int | None, event: object) -> None:
        self._waiting.append((rank, event))

    def send_what_fits(self) -> None:
        while self._waiting and self._notebook.writable():
            self._send_batch()

    def close(self) -> None:
        self.put(None, events.Closed())
        while self._waiting:
            self._send_batch()

    def _send_batch(self) -> None:
        self._notebook.send([self._waiting.popleft() for _ in range(min(len(self._waiting), _MOST_PER_MESSAGE))])
