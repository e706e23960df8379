"""A run as lines of text, each behind its rank: for scripts, terminals and notebooks that nobody is watching."""

from __future__ import annotations

import string
import sys
import time
from typing import Any

from nblaunch.run.screen import Line, Screen
from nblaunch.run.state import RunState
from nblaunch.run.tracebacks import without_colour
from nblaunch.view import overview, saved

_FIRST_BAR_S = 1
_BAR_INTERVAL_S = 15
_NOTEBOOK_LINES_PER_S = 400
_NOTEBOOK_BURST_LINES = 2000


class TextView:
    def __init__(self, prefix_template: str | None, notebook_shell: Any = None) -> None:
        """A notebook's shell gets figures too, and only as many lines as its file can bear."""
        self.tail_lines = _NOTEBOOK_BURST_LINES if notebook_shell else 500_000
        self._shell = notebook_shell
        self._prefix = string.Template(prefix_template or "[${noun} ${rank}] ")
        self._seen: dict[int, tuple[Screen, int]] = {}
        self._open_lines: dict[int, list[Line]] = {}
        self._said: set[str] = set()
        self._displays_shown: dict[int, object] = {}
        self._bars_due_at = 0.0
        self._lines_due_at = 0.0

    def begin(self, state: RunState, stop: object) -> None:
        self._say(state.title)

    def tell(self, notes: list[str]) -> None:
        for note in notes:
            self._say(note)

    def draw(self, state: RunState, urgent: bool = False) -> None:
        now = time.monotonic()
        self._say(state.title)
        self._noun = state.noun
        if urgent or now >= self._lines_due_at:
            count = self._print_lines(state, now, urgent)
            if self._shell:
                earned_at = max(self._lines_due_at, now - _NOTEBOOK_BURST_LINES / _NOTEBOOK_LINES_PER_S)
                self._lines_due_at = earned_at + count / _NOTEBOOK_LINES_PER_S
        self._show_displays(state, final=False)
        for message in (*state.notes, state.notice):
            self._say(without_colour(message))

    def finish(self, state: RunState) -> None:
        self.draw(state, urgent=True)
        self._show_displays(state, final=True)
        if state.curves and self._shell:
            self._shell.display_pub.publish(saved.curves(state))
        elif state.curves:
            self._write([(rank.rank, overview.metrics_text(rank.metrics)) for rank in state.ranks if rank.metrics])

    def _say(self, message: str) -> None:
        if message and message not in self._said:
            self._said.add(message)
            print(f"nblaunch: {message}", file=sys.stdout if self._shell else sys.stderr, flush=True)

    def _print_lines(self, state: RunState, now: float, urgent: bool) -> int:
        bars_due = now >= self._bars_due_at
        lines: list[tuple[int, Line]] = []
        for rank in state.ranks:
            screen, seen = self._seen.get(rank.rank, (None, 0))
            most = self.tail_lines // (len(state.ranks) if self._shell else 1)
            new = rank.screen.lines_from(seen if screen is rank.screen else 0, most)
            self._seen[rank.rank] = rank.screen, rank.screen.count
            already_shown = self._open_lines.get(rank.rank, [])
            # A young one is probably just half of a print().
            open_lines = [line for line in rank.screen.open_lines() if urgent or now - line.at > _FIRST_BAR_S]
            if open_lines and (urgent or bars_due):
                new, self._open_lines[rank.rank] = new + open_lines, open_lines
                self._bars_due_at = now + _BAR_INTERVAL_S
            lines += [(rank.rank, line) for line in new if line not in already_shown]
        self._write([(rank, line.text) for rank, line in sorted(lines, key=lambda each: each[1].at)])
        return len(lines)

    def _write(self, lines: list[tuple[int, str]]) -> None:
        prefixes = {
            rank: self._prefix.safe_substitute(role_name="default", noun=self._noun, rank=rank, local_rank=rank)
            for rank in dict(lines)
        }
        if lines:
            print("".join(f"{prefixes[rank]}{text}\n" for rank, text in lines), end="", flush=True)

    def _show_displays(self, state: RunState, final: bool) -> None:
        """One that was redrawn is shown again at the end."""
        for index, display in enumerate(state.displays):
            shown = self._displays_shown.get(index)
            if display.content and (shown is None or (final and shown is not display.content)):
                self._displays_shown[index] = display.content
                if self._shell:
                    print(saved.label(display.ranks, state), flush=True)
                    self._shell.display_pub.publish(*display.content[:2])
                else:
                    self._write(
                        [(display.ranks[0], line) for line in display.content.data.get("text/plain", "").splitlines()]
                    )
