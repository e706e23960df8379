"""Every rank at a glance, as HTML."""

from __future__ import annotations

import html
import statistics
import time
from collections import Counter
from typing import Any

from nblaunch import phrases
from nblaunch.run.state import RankState, RunState
from nblaunch.run.tracebacks import without_colour
from nblaunch.view.bars import Progress, progress_of

_MOST_FULL_ROWS = 12
MOST_TILES = 128
_MOST_METRICS = 4
_SIGNS = {
    "starting": "○",
    "running": "▶",
    "lagging": "▼",
    "stopping": "◌",
    "debugging": "⚑",
    "done": "✓",
    "reused": "✓",
    "queued": "·",
    "failed": "✗",
    "timed out": "✗",
}


def lagging(state: RunState, bars: list[Progress | None]) -> set[int]:
    """The running ranks that are well behind the middle one."""
    steps = statistics.median_high(rank.next_step for rank in state.ranks)
    behind = {rank.rank for rank in state.ranks if 0 < rank.next_step < 0.75 * steps - 5}
    for rank, bar in zip(state.ranks, bars, strict=True):
        if (
            bar
            and bar.share < statistics.median_high(each.share for each in bars if each and each.name == bar.name) - 0.25
        ):
            behind.add(rank.rank)
    return {number for number in behind if state.ranks[number].status == "running"}


def status_line(state: RunState) -> str:
    """`done in 3.1 s`."""
    elapsed = (state.ended_at or time.monotonic()) - state.started_at
    if state.ended_at is None:
        return f"{state.status} · {phrases.duration(int(elapsed)).replace('.0', '')}"
    return f"{state.status} {'in' if state.status == 'done' else 'after'} {phrases.duration(elapsed)}"


def metrics_text(metrics: dict[str, Any]) -> str:
    shown = list(metrics.items())[:_MOST_METRICS]
    return " · ".join(f"{name} {f'{value:.4g}' if isinstance(value, float) else value}"[:40] for name, value in shown)


def _memory(rank: RankState) -> str:
    if not rank.usage:
        return ""
    device = "" if rank.usage.device_bytes is None else f"GPU {phrases.size(rank.usage.device_bytes)} · "
    waiting = "" if rank.usage.waiting_share is None else f" · waits for data {rank.usage.waiting_share:.0%}"
    return f"{device}RAM {phrases.size(rank.usage.host_bytes)}{waiting}"


def _badge(status: str) -> str:
    return f'<span class="nbl-{status.split()[0]}">{_SIGNS.get(status, "■")} {status}</span>'


def _meter(bar: Progress | None) -> str:
    return f'<span class="nbl-bar"><i style="width:{bar.share:.0%}"></i></span>' if bar else ""


def _row(noun: str, rank: RankState, status: str, bar: Progress | None) -> str:
    progress = html.escape(f"{bar.name[:24]} {bar.text[:80]}") if bar else ""
    cells = (
        f"{noun} {rank.rank}",
        _badge(status),
        _meter(bar),
        progress,
        html.escape(metrics_text(rank.metrics)),
        _memory(rank),
    )
    return f'<tr class="nbl-row-{status}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _tile(rank: RankState, status: str, bar: Progress | None) -> str:
    tip = html.escape(
        " · ".join(filter(None, [status, bar and bar.text[:40], metrics_text(rank.metrics), _memory(rank)]))
    )
    sign = f'<b class="nbl-{status}">{_SIGNS.get(status, "■")}</b>'
    return f'<span class="nbl-tile nbl-row-{status}" title="{tip}">{sign} {rank.rank}{_meter(bar)}</span>'


def draw(state: RunState) -> str:
    bars = [progress_of(rank.screen) if rank.status != "queued" else None for rank in state.ranks]
    behind = lagging(state, bars) if state.noun == "rank" else set()  # folds start at different times
    ranks = [
        (rank, "lagging" if rank.rank in behind else rank.status, bar)
        for rank, bar in zip(state.ranks, bars, strict=True)
    ]
    tiles = ""
    if len(ranks) > _MOST_FULL_ROWS:  # a tile each, and full rows for those that need a look
        counts = Counter(status for _, status, _ in ranks)
        totals = " ".join(f"{_badge(status)} {count:,} &nbsp;" for status, count in counts.items())
        tiles = (
            f'<div class="nbl-tiles">{"".join(_tile(*each) for each in ranks)}</div>'
            if len(ranks) <= MOST_TILES
            else totals
        )
        leading = ranks[:1] if state.noun == "rank" else [each for each in ranks if each[1] == "running"][:8]
        notable = sorted(
            (each for each in ranks if each[1] in ("failed", "lagging") and each not in leading),
            key=lambda each: each[1],
        )
        ranks = [*leading, *notable[:5]]
    messages = "".join(
        f'<div class="nbl-notice">{html.escape(without_colour(text))}</div>'
        for text in (state.notice, *state.notes)
        if text
    )
    elapsed = status_line(state).removeprefix(state.status)
    return (
        f'<div class="nbl-header"><b>{_badge(state.status)}</b>{elapsed}<span>{html.escape(state.title)}</span></div>'
        f'{tiles}<table class="nbl-ranks">{"".join(_row(state.noun, *each) for each in ranks)}</table>{messages}'
    )
