"""Recognize progress bars in a rank's text."""

from __future__ import annotations

import re
from typing import NamedTuple

from nblaunch.run.screen import Screen
from nblaunch.run.tracebacks import without_colour

# tqdm's `name: 40%|██  | 4/10 [00:01<00:02, 3.0it/s]`, and rich's `name ━━━╸ 4/10 0:00:01 • 0:00:02 3.0it/s`.
_BAR = re.compile(
    r"(?P<name>.*?):?\s*(?:(?P<percent>\d+)%\|[^|]*\||[━╸╺]{4,})\s*(?P<done>[\d.]+\w?)/(?P<total>[\d.]+\w?)(?P<rest>.*)"
)
_TIMING = re.compile(r"\s*\[[\d:]+<(?P<left>[\d:?]+),\s*(?P<rate>[^,\]]+)(?P<more>[^\]]*)\]")


class Progress(NamedTuple):
    name: str
    share: float
    text: str


def read_bar(line: str) -> Progress | None:
    bar = _BAR.match(without_colour(line[:1000])) if "%|" in line or "━" in line else None
    if not bar:
        return None
    counted = bar["done"].isdecimal() and bar["total"].isdecimal() and int(bar["total"])
    share = int(bar["done"]) / int(bar["total"]) if counted else int(bar["percent"] or 0) / 100
    rest = bar["rest"].strip()
    if timing := _TIMING.match(bar["rest"]):
        left = f" · {timing['left']} left" if share < 1 and timing["left"] != "?" else ""
        rest = f"{timing['rate']}{left}{timing['more']}"
    return Progress(bar["name"].strip(), min(share, 1), f"{bar['done']}/{bar['total']} · {rest}")


def progress_of(screen: Screen) -> Progress | None:
    """The innermost bar, or the last one."""
    lines = [*screen.lines_from(max(0, screen.count - 3), 3), *screen.open_lines()]
    return next(filter(None, (read_bar(line.text) for line in reversed(lines))), None)


def without_timing(line: str) -> str:
    """What two ranks' bars must share to count as the same line."""
    return _TIMING.sub(r"\g<more>", line) if "%|" in line else line
