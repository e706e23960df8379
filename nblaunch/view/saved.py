"""What a finished run leaves in the notebook: ordinary outputs, which need no widget state and no kernel."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterable
from typing import Any

from nblaunch import phrases
from nblaunch.run.state import RunState
from nblaunch.view import chart, overview
from nblaunch.view.merge import Entry, merge

_MOST_CHARACTERS = 150_000
_MOST_LINES = 6000
_ESCAPE, _RESET = "\x1b", "\x1b[0m"
_LONGEST_LINE_IN_A_FLOOD = 300


def summary(state: RunState) -> dict[str, str]:
    line = f"{state.title} · {overview.status_line(state)}"
    return {"text/plain": line, "text/html": f'<small style="color:#858585">{html.escape(line)}</small>'}


def curves(state: RunState) -> dict[str, Any]:
    image = chart.draw(state.curves, state.noun)
    latest = "\n".join(
        f"{label([rank.rank], state)}{overview.metrics_text(rank.metrics)}" for rank in state.ranks[:8] if rank.metrics
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.encode()).decode()}"
    # An untrusted notebook shows no SVG output, but its sanitizer lets an <img> through.
    return {
        "text/plain": latest,
        "text/html": f'<img src="{source}" alt="{html.escape(latest)}">',
        "image/svg+xml": image,
    }


def label(ranks: Iterable[int], state: RunState) -> str:
    return f"[{phrases.ranks(ranks, state.noun)}] " if len(state.ranks) > 1 else ""


def log_entries(state: RunState) -> list[Entry]:
    """The merged log, with each rank's head and tail cut until all of it is of a readable size."""
    talking = [rank for rank in state.ranks if rank.screen.count]
    most = max(3, min(1500, _MOST_LINES // max(1, len(talking))))
    while True:
        entries = merge({rank.rank: rank.screen.head_and_tail(most) for rank in talking})
        if sum(len(entry.text) + 12 for entry in entries) <= _MOST_CHARACTERS:
            return entries
        if most <= 3:
            return [entry._replace(text=entry.text[:_LONGEST_LINE_IN_A_FLOOD]) for entry in entries]
        most = max(3, most // 2)


def log_text(entries: Iterable[Entry], state: RunState) -> str:
    # Colours end with their line, or one rank's would spill into another's.
    return "".join(f"{label(each.ranks, state)}{each.text}{_RESET * (_ESCAPE in each.text)}\n" for each in entries)
