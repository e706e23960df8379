"""A run in a notebook: a live panel while it lasts, and then ordinary outputs in the panel's place."""

from __future__ import annotations

import secrets
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nblaunch import phrases
from nblaunch.run.state import Display, RunState
from nblaunch.view import saved
from nblaunch.view.budget import Budget

if TYPE_CHECKING:
    from nblaunch.view.panel import Panel

# A run that is over by then shows no panel at all.
_PANEL_DELAY_S = 0.15
_BACKGROUND_DISPLAYS = 4  # the latest ones


class NotebookView:
    tail_lines = 1500

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._name = secrets.token_hex(8)
        self._budget = Budget()
        self._panel: Panel | None = None
        self._places: set[str] = set()
        self._versions: dict[int, int] = {}

    def begin(self, state: RunState, stop: Callable[..., None] | None) -> None:
        from nblaunch.view.panel import Panel

        self._panel = Panel(state, self._budget, stop)
        self._show("top", self._panel.bundle(state.title))
        self._budget.forgive()

    def draw(self, state: RunState, urgent: bool = False) -> None:
        if not self._panel and (urgent or time.monotonic() - state.started_at >= _PANEL_DELAY_S):
            self.begin(state, None)
        if self._panel and (urgent or self._budget.available):
            self._panel.draw(state, urgent)
            changed = (each for each in enumerate(state.displays) if self._versions.get(each[0]) != each[1].version)
            # Those never shown come first and in order; then the one that has waited longest.
            for index, display in sorted(changed, key=lambda each: self._turn(each[0]))[:2]:
                self._show_display(index, display, "", state)

    def finish(self, state: RunState) -> None:
        if self._panel or not state.is_follow_up or state.status != "done":
            self._show("top", saved.summary(state))
        if self._panel:
            self._panel.close()
        entries = saved.log_entries(state)
        for index, display in enumerate(state.displays):
            count = next((count for count, entry in enumerate(entries) if entry.at > display.at), len(entries))
            self._show_display(index, display, saved.log_text(entries[:count], state), state)
            del entries[:count]
        self._print(saved.log_text(entries, state))
        if state.curves:
            self._show("curves", saved.curves(state))

    def tell(self, notes: list[str]) -> None:
        self._print("".join(f"nblaunch: {note}\n" for note in notes), to_stderr=True)

    def _turn(self, index: int) -> int:
        return list(self._versions).index(index) if index in self._versions else -1

    def _show_display(self, index: int, display: Display, lines_before: str, state: RunState) -> None:
        """Each has a place above it for its label, where the lines printed before it go in the end."""
        text = (lines_before + (saved.label(display.ranks, state) if display.content else "")).rstrip()
        self._show(f"before-{index}", {"text/plain": text} if text else {})
        if self._versions.pop(index, None) != display.version:
            self._show(str(index), *(display.content[:2] if display.content else ({},)))
        self._versions[index] = display.version

    def _show(self, place: str, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        # ipywidgets 7 would drop the display id, so even the panel is published by hand.
        transient = {"display_id": f"{self._name}-{place}"}
        self._shell.display_pub.publish(data, metadata or {}, transient=transient, update=place in self._places)
        self._places.add(place)
        self._budget.spend(sum(len(each) for each in data.values() if isinstance(each, (str, bytes))))

    def _print(self, text: str, to_stderr: bool = False) -> None:
        if text:
            (sys.stderr if to_stderr else sys.stdout).write(text)


class BackgroundView(NotebookView):
    """A new output would land in whichever cell is running by then, so every place is made at the start."""

    _PLACES = (
        "log",
        *(f"{kind}{index}" for index in range(_BACKGROUND_DISPLAYS) for kind in ("before-", "")),
        "curves",
    )

    def begin(self, state: RunState, stop: Callable[..., None] | None) -> None:
        super().begin(state, stop)
        for place in self._PLACES:
            self._show(place, {})
        self._budget.forgive()

    def _show_display(self, index: int, display: Display, lines_before: str, state: RunState) -> None:
        if index >= len(state.displays) - _BACKGROUND_DISPLAYS:
            self._show(f"before-{index % _BACKGROUND_DISPLAYS}", {"text/plain": saved.label(display.ranks, state)})
            self._show(str(index % _BACKGROUND_DISPLAYS), *(display.content[:2] if display.content else ({},)))
        self._versions.pop(index, None)
        self._versions[index] = display.version

    def finish(self, state: RunState) -> None:
        self._show("top", saved.summary(state))
        if self._panel:
            self._panel.close()
        for index, display in enumerate(state.displays):
            self._show_display(index, display, "", state)
        failed = [rank.rank for rank in state.ranks if rank.status == "failed"]
        failure = (
            f"{phrases.ranks(failed, state.noun)} failed. Call .wait() on the run for the error." if failed else ""
        )
        text = saved.log_text(saved.log_entries(state), state) + failure
        self._show("log", {"text/plain": text} if text else {})
        self._show("curves", saved.curves(state) if state.curves else {})
