"""The panel's log, as chunks of HTML. A chunk that is full never changes, so reading it isn't disturbed."""

from __future__ import annotations

from collections.abc import Iterable

from nblaunch import phrases
from nblaunch.run.screen import Line, Screen
from nblaunch.run.state import RunState
from nblaunch.view import ansi
from nblaunch.view.bars import read_bar
from nblaunch.view.merge import Entry, merge

MOST_CHUNKS = 100
_FULL_AT_LINES = 10
_MOST_NEW_LINES = 120
_LONGEST_LINE = 400
# How long a line stays open for the other ranks to print it too.
_MERGE_WINDOW_S = 1.0
_LAST = 2**30


class LiveLog:
    """`chunks` has a fixed place for each piece of HTML. Places are reused, and CSS puts them in order."""

    def __init__(self) -> None:
        self.chunks = ["", ""]  # the first is for the rows that are still being redrawn
        self._screens: list[Screen] = []

    def update(self, state: RunState, now: float) -> None:
        screens = [rank.screen for rank in state.ranks]
        if screens != self._screens:  # at the start, and after clear_output()
            self._screens, self._number = screens, 0
            self._seen = [0] * len(screens)
            self._pending: dict[int, list[Line]] = {rank: [] for rank in range(len(screens))}
            self.chunks = [""] * len(self.chunks)
        talking = [rank for rank, screen in enumerate(screens) if screen.count > self._seen[rank]]
        for rank in talking:
            self._pending[rank] += screens[rank].lines_from(self._seen[rank], max(2, _MOST_NEW_LINES // len(talking)))
            self._seen[rank] = screens[rank].count
        if talking:
            self._write(merge(self._pending), now)
        self.chunks[0] = self._html(merge({rank: _open_lines(screen) for rank, screen in enumerate(screens)}), _LAST)

    def _write(self, entries: list[Entry], now: float) -> None:
        unsettled = (len(each.ranks) < len(self._screens) and now - each.at < _MERGE_WINDOW_S for each in entries)
        settled = next((index for index, is_unsettled in enumerate(unsettled) if is_unsettled), len(entries))
        if len(entries) > _MOST_NEW_LINES // 2:
            settled = len(entries)
        if settled >= _FULL_AT_LINES:
            self._put(entries[:settled])
            for rank in (rank for entry in entries[:settled] for rank in entry.ranks):
                del self._pending[rank][0]
            self._number, entries = self._number + 1, entries[settled:]
        if entries:
            self._put(entries)

    def _put(self, entries: list[Entry]) -> None:
        place = 1 + self._number % MOST_CHUNKS
        self.chunks += [""] * (place + 1 - len(self.chunks))
        self.chunks[place] = self._html(entries, self._number)

    def _html(self, entries: Iterable[Entry], order: int) -> str:
        lines = "".join(map(self._line, entries))
        return f'<div class="nbl-chunk" style="order:{order}">{lines}</div>' if lines else ""

    def _line(self, entry: Entry) -> str:
        text = entry.text[:_LONGEST_LINE] + " …" * (len(entry.text) > _LONGEST_LINE)
        if len(entry.ranks) == len(self._screens):
            return f'<div class="all" data-ranks="{"all" if len(entry.ranks) > 1 else 0}">{ansi.to_html(text)}</div>'
        classes = " ".join(f"r{rank}" for rank in entry.ranks)
        return f'<div class="{classes}" data-ranks="{phrases.ranges(entry.ranks)}">{ansi.to_html(text)}</div>'


def _open_lines(screen: Screen) -> list[Line]:
    """Without the bar that the overview shows, whose coming and going would make the log jump."""
    lines = screen.open_lines()
    return lines[:-1] if lines and read_bar(lines[-1].text) else lines
