"""Where ranks wait for each other: collectives on Python values, the joining of shards, and who sends what."""

from __future__ import annotations

from collections import defaultdict

from nblaunch import events, phrases
from nblaunch.errors import PeerLeft
from nblaunch.run.state import Phase, RankState

Answers = list[tuple[int, events.Answer]]
# A rank that waited for longer might be the one that the first is waiting for in a collective.
_PATIENCE_S = 0.25


class Meetings:
    """Each method returns the answers that have become due."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[int, tuple[int, events.Meeting]] = {}
        self._deposits: dict[int, events.Parcel | None] = {}
        self._collectors: list[tuple[int, int]] = []
        self._left: set[int] = set()

    def arrive(self, rank: int, ticket: int, meeting: events.Meeting) -> Answers:
        self._waiting[rank] = ticket, meeting
        return self._settle()

    def deposit(self, rank: int, shards: events.Parcel | None) -> Answers:
        """None says that the rank has gone. Its deposit, if it made one, stands."""
        self._deposits.setdefault(rank, shards)
        return self._hand_out()

    def collect(self, rank: int, ticket: int) -> Answers:
        self._collectors.append((rank, ticket))
        return self._hand_out()

    def _hand_out(self) -> Answers:
        deposits = [shards for _, shards in sorted(self._deposits.items())]
        if all(deposits) and len(deposits) < self._size:
            return []
        collectors, self._collectors = self._collectors, []
        return [(rank, events.Answer(ticket, deposits if all(deposits) else PeerLeft())) for rank, ticket in collectors]

    def leave(self, rank: int) -> Answers:
        self._left.add(rank)
        self._waiting.pop(rank, None)
        return self._settle()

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


class Offers:
    """Of the ranks that made the same change, one sends it. The first rank sends all of its own."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[int, set[bytes], float]] = {}
        self._taken: set[bytes] = set()
        self._has_lead_offered = False

    def add(self, rank: int, ticket: int, digests: set[bytes], now: float) -> None:
        self._waiting[rank] = ticket, digests, now

    def answers(self, lead: RankState, now: float) -> Answers:
        self._has_lead_offered |= lead.rank in self._waiting or lead.replied or lead.phase is Phase.GONE
        due = []
        for rank, (ticket, digests, since) in sorted(self._waiting.items()):
            if self._has_lead_offered or (lead.phase < Phase.REPLYING and now - since > _PATIENCE_S):
                due.append((rank, events.Answer(ticket, set() if rank == lead.rank else digests & self._taken)))
                self._taken |= digests
                del self._waiting[rank]
        return due
