"""Locks among all the ranks of a run, whichever fold or machine they are in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable


class Locks:
    def __init__(self) -> None:
        # The first in each queue holds the lock.
        self._queues: defaultdict[str, list[tuple[Hashable, Callable[[], None]]]] = defaultdict(list)

    def acquire(self, name: str, owner: Hashable, grant: Callable[[], None]) -> None:
        self._queues[name].append((owner, grant))
        if len(self._queues[name]) == 1:
            grant()

    def release(self, name: str, owner: Hashable) -> None:
        """Also takes an owner that is still waiting out of the queue."""
        before = self._queues[name]
        after = self._queues[name] = [entry for entry in before if entry[0] != owner]
        if after and after[0] is not before[0]:
            after[0][1]()

    def release_all(self, owner: Hashable) -> None:
        for name in list(self._queues):
            self.release(name, owner)
