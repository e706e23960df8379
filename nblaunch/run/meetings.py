"""Where ranks wait for each other: collectives on Python values, and locks."""

from __future__ import annotations

from collections import defaultdict

from nblaunch import events, phrases
from nblaunch.errors import PeerLeft

Answers = list[tuple[int, events.Answer]]


class Meetings:
    """Each method returns the answers that have become due."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[int, tuple[int, events.Meeting]] = {}
        self._left: set[int] = set()
        self._queues: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)  # the first holds the lock

    def arrive(self, rank: int, ticket: int, meeting: events.Meeting) -> Answers:
        self._waiting[rank] = ticket, meeting
        return self._settle()

    def acquire(self, rank: int, ticket: int, lock: str) -> Answers:
        self._queues[lock].append((rank, ticket))
        return [(rank, events.Answer(ticket, None))] if len(self._queues[lock]) == 1 else []

    def release(self, rank: int, lock: str) -> Answers:
        before = self._queues[lock]
        after = self._queues[lock] = [entry for entry in before if entry[0] != rank]
        return [(after[0][0], events.Answer(after[0][1], None))] if after and after[0] != before[0] else []

    def leave(self, rank: int) -> Answers:
        self._left.add(rank)
        self._waiting.pop(rank, None)
        return [answer for lock in list(self._queues) for answer in self.release(rank, lock)] + self._settle()

    def _settle(self) -> Answers:
        operations = defaultdict(list)
        for rank, (_, meeting) in sorted(self._waiting.items()):
            operations[meeting.operation].append(rank)
        value: object
        if self._left and operations:
            value = PeerLeft(f"nblaunch.{next(iter(operations))} can't complete without {phrases.ranks(self._left)}.")
        elif len(operations) > 1:
            calls = ", ".join(f"{phrases.ranks(ranks)} in {operation}" for operation, ranks in operations.items())
            value = RuntimeError(f"The ranks are in different collectives: {calls}. Each must make the same calls.")
        elif len(self._waiting) == self._size:
            value = [meeting.contribution for _, (_, meeting) in sorted(self._waiting.items())]
        else:
            return []
        waiting, self._waiting = self._waiting, {}
        return [(rank, events.Answer(ticket, value)) for rank, (ticket, _) in waiting.items()]
