"""The live panel, from widgets that ipywidgets 7 and 8 both have, with no JavaScript of ours.

The kernel hears nothing from the page while a cell runs, so choosing a rank is done by CSS alone.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import ipywidgets

from nblaunch.run import diagnosis
from nblaunch.run.state import RunState
from nblaunch.view import chart, overview
from nblaunch.view.budget import Budget
from nblaunch.view.live_log import LiveLog

_STYLE = files(__package__).joinpath("panel.css").read_text(encoding="utf-8")
_OVERVIEW_INTERVAL_S = 0.3
_CHART_INTERVAL_S = 1.0


class Panel:
    def __init__(self, state: RunState, budget: Budget, stop: Callable[..., None] | None = None) -> None:
        self._budget = budget
        self._name = f"nbl-{secrets.token_hex(4)}"
        self._log, self._has_output = LiveLog(), False
        self._widgets: list[Any] = []
        self._layout = self._own(ipywidgets.Layout())
        self._style = self._own(ipywidgets.HTML.style.klass())
        self._overview_at = self._chart_at = self._charted = 0.0
        self._log.update(state, time.monotonic())
        self._overview, self._chart, self._tabs = (
            self._html(overview.draw(state)),
            self._html(),
            self._html(self._tabs_html(state)),
        )
        self._chunks = [self._html(text) for text in self._log.chunks]
        self._column = self._box(self._chunks)
        css = self._css(min(len(state.ranks), overview.MOST_TILES))
        parts = [self._html(css), self._overview, self._chart, self._tabs]
        if stop:
            style = self._own(ipywidgets.ButtonStyle())
            button = self._own(
                ipywidgets.Button(description="Stop", layout=self._layout, style=style, _dom_classes=["nbl-stop"])
            )
            button.on_click(stop)
            parts.append(button)
        self._root = self._box([*parts, self._box([self._column], "nbl-scroll")], "nbl", self._name)

    def bundle(self, title: str) -> dict[str, Any]:
        view = {"version_major": 2, "version_minor": 0, "model_id": self._root.model_id}
        return {"text/plain": title, "application/vnd.jupyter.widget-view+json": view}

    def draw(self, state: RunState, urgent: bool) -> None:
        now = time.monotonic()
        # The slow parts go first when due, or a flood of lines would use up every turn.
        if urgent or now - self._overview_at >= _OVERVIEW_INTERVAL_S:
            self._overview_at = now
            self._set(self._overview, overview.draw(state))
            self._set(self._tabs, self._tabs_html(state))
        if len(state.metrics) > self._charted and state.curves and now - self._chart_at >= _CHART_INTERVAL_S:
            self._chart_at, self._charted = now, len(state.metrics)
            self._set(self._chart, chart.draw(state.curves, state.noun))
        self._log.update(state, now)
        for widget, text in zip(self._chunks, self._log.chunks, strict=False):
            self._set(widget, text)
        if added := self._log.chunks[len(self._chunks) :]:
            self._chunks += map(self._html, added)
            self._column.children = self._chunks
            self._budget.spend(80 * len(self._chunks))

    def close(self) -> None:
        for widget in reversed(self._widgets):
            widget.close()

    def _own(self, widget: Any) -> Any:
        self._widgets.append(widget)
        return widget

    def _html(self, text: str = "") -> Any:
        self._budget.spend(len(text))
        return self._own(ipywidgets.HTML(text, layout=self._layout, style=self._style))

    def _box(self, children: list[Any], *classes: str) -> Any:
        return self._own(ipywidgets.VBox(children, layout=self._layout, _dom_classes=classes))

    def _set(self, widget: Any, text: str) -> None:
        if widget.value != text:
            widget.value = text
            self._budget.spend(len(text.encode()))

    def _css(self, size: int) -> str:
        hidden = ",".join(
            f'.{self._name}:has([value="{rank}"]:checked) .nbl-chunk div:not(.all,.r{rank})' for rank in range(size)
        )
        return f"<style>{_STYLE}{hidden}{{display:none}}</style>"

    def _tabs_html(self, state: RunState) -> str:
        """It changes only at the first output and at a failure, since redrawing it undoes the reader's choice."""
        self._has_output |= any(self._log.chunks)
        if not 1 < len(state.ranks) <= overview.MOST_TILES or not self._has_output:
            return ""
        failed = diagnosis.culprit(state)
        word = f"{state.noun} " if len(state.ranks) <= 8 else ""
        choices = {
            "all": f"All {state.noun}s",
            **{str(rank.rank): f"{'✗ ' * (rank is failed)}{word}{rank.rank}" for rank in state.ranks},
        }
        chosen = str(failed.rank) if failed else "all"
        labels = (
            f'<label><input type="radio" name="{self._name}" value="{value}"{" checked" * (value == chosen)}>'
            f"{label}</label>"
            for value, label in choices.items()
        )
        return f'<div class="nbl-tabs" role="radiogroup" aria-label="Whose log to show">{"".join(labels)}</div>'
