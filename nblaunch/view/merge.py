"""Several ranks' lines as one log, in which a line that they have in common stands once."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nblaunch.run.screen import Line
from nblaunch.view.bars import without_timing


class Entry(NamedTuple):
    at: float
    text: str
    ranks: tuple[int, ...]


def merge(lines: Mapping[int, Sequence[Line]]) -> list[Entry]:
    """Each rank's lines keep their order. Its n-th line with some text pairs with the others' n-th."""
    queues: dict[int, deque[tuple[Line, tuple[str, int]]]] = {}
    holders: Counter[tuple[str, int]] = Counter()
    for rank, own in lines.items():
        seen: Counter[str] = Counter()
        queues[rank] = deque()
        for line in own:
            seen[text := without_timing(line.text)] += 1
            queues[rank].append((line, (text, seen[text])))
        holders.update(key for _, key in queues[rank])

    # The lines that are next for some rank: when the first rank printed each, and which ranks are at it.
    fronts: defaultdict[tuple[str, int], list[tuple[Line, int]]] = defaultdict(list)

    def advance(rank: int) -> None:
        if queues[rank]:
            line, key = queues[rank].popleft()
            fronts[key].append((line, rank))

    for rank in queues:
        advance(rank)
    entries = []
    while fronts:
        # If no line has all of its ranks at it, they printed in different orders, and the earliest goes alone.
        key = min(fronts, key=lambda key: (len(fronts[key]) < holders[key], min(fronts[key])))
        front = fronts.pop(key)
        holders[key] -= len(front)
        entries.append(Entry(*min(front)[0], tuple(sorted(rank for _, rank in front))))
        for _, rank in front:
            advance(rank)
    return entries
