"""The state of a run: a fold over its events, with no I/O."""

from __future__ import annotations

import enum
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nblaunch import events
from nblaunch.run.curves import Curve
from nblaunch.run.screen import Screen

_MOST_DISPLAYS = 200

StopReason = Literal["interrupt", "timeout", "failure"]


class Phase(enum.IntEnum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    UNWINDING = enum.auto()  # interrupted, and in its `finally` blocks
    REPLYING = enum.auto()
    GONE = enum.auto()


@dataclass
class RankState:
    rank: int
    screen: Screen
    phase: Phase = Phase.STARTING
    joined: events.Joined | None = None
    raised: events.Raised | None = None
    interrupted: bool = False
    killed: bool = False
    debugging: bool = False
    collecting: bool = False  # the others' shards
    replied: bool = False
    is_helper: bool = False  # rank 0 can do without it
    verdict: str | None = None  # a fold's status, where its events don't tell
    exit_code: int | None = None
    ended_at: float = math.inf  # when its code raised, returned or died
    stack: tuple[events.Frame, ...] = ()
    stack_at: float = 0
    usage: events.Usage | None = None
    evidence: dict[str, bytes] = field(default_factory=dict)
    next_step: float = 0
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def died(self) -> bool:
        return self.phase is Phase.GONE and not (
            self.verdict or self.replied or self.raised or self.interrupted or self.killed
        )

    @property
    def failed(self) -> bool:
        return not self.is_helper and (self.verdict == "failed" or self.died or self.raised is not None)

    @property
    def succeeded(self) -> bool:
        return self.replied and not (self.raised or self.interrupted)

    @property
    def status(self) -> str:
        if self.verdict:
            return self.verdict
        if self.debugging:
            return "debugging"
        if self.died or (self.raised and not self.raised.lost_peer):
            return "failed"
        if self.interrupted or self.raised or (self.killed and not self.replied):
            return "stopped"
        return {Phase.STARTING: "starting", Phase.RUNNING: "running", Phase.UNWINDING: "stopping"}.get(
            self.phase, "done"
        )


@dataclass
class Display:
    at: float
    ranks: list[int]
    content: events.Displayed | None  # None once cleared
    version: int = 0


class PendingPrompt(NamedTuple):
    text: str
    secret: bool
    asker: RunState
    answer: Callable[[object], None]


class RunState:
    def __init__(self, title: str, size: int, now: float, tail_lines: int, noun: str = "rank") -> None:
        """With the noun "fold", each of `ranks` stands for a fold."""
        self.title, self.noun = title, noun
        self.is_follow_up = False  # on ranks that an earlier cell launched
        self.started_at = self.active_at = now
        self.running_since: float | None = None
        self.ended_at: float | None = None
        self._tail_lines = tail_lines
        self.ranks = [RankState(rank, Screen(tail_lines)) for rank in range(size)]
        self.stop_reason: StopReason | None = None
        self.broke: str | None = None
        self.notice = ""  # holds for now, and isn't saved
        self.notes: list[str] = []
        self.metrics: list[dict[str, Any]] = []
        self.divided: list[str] = []
        self.curves: dict[str, dict[int, Curve]] = {}
        self.displays: list[Display] = []
        self.prompts: deque[PendingPrompt] = deque()
        self._clear_due: set[int] = set()

    @property
    def status(self) -> str:
        if self.ended_at is None:
            return "stopping" if self.stop_reason else "running" if self.running_since else "starting"
        if self.stop_reason in ("interrupt", "timeout"):
            return "interrupted" if self.stop_reason == "interrupt" else "timed out"
        return "failed" if self.failed else "done"

    @property
    def failed(self) -> bool:
        return self.broke is not None or any(rank.failed for rank in self.ranks)

    @property
    def own_ranks(self) -> list[RankState]:
        return [rank for rank in self.ranks if rank.verdict != "elsewhere"]

    def leave_to_other_commands(self, own: range) -> None:
        for rank in self.ranks:
            if rank.rank not in own:
                rank.phase, rank.verdict = Phase.GONE, "elsewhere"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def restart(self) -> None:
        self.ranks = [RankState(rank.rank, rank.screen) for rank in self.ranks]
        self.stop_reason = self.broke = None
        self.notice = ""

    def write(self, number: int, text: str, now: float) -> None:
        if text:
            self._clear_if_due(number)
            self.ranks[number].screen.feed(text, now)
            self.active_at = now

    def apply(self, number: int, event: object, now: float) -> None:
        rank = self.ranks[number]
        match event:
            case events.Logged():
                self._log(rank, event)
                self.active_at = now
            case events.Joined():
                rank.joined = event
            case events.Started():
                rank.phase, self.running_since, self.active_at = Phase.RUNNING, self.running_since or now, now
            case events.Usage():
                rank.usage = event
            case events.Displayed():
                self._display(number, event, now)
                self.active_at = now
            case events.Cleared(wait):
                self._clear_due.add(number)
                if not wait:
                    self._clear_if_due(number)
            case events.Divided(name) if name not in self.divided:
                self.divided.append(name)
            case events.Noted(text):
                self.note(text)
            case events.NotedIfAllAgree(text, evidence):
                rank.evidence.setdefault(text, evidence)
                if all(each.evidence.get(text) == evidence for each in self.ranks):
                    self.note(text)
            case events.Stack(frames):
                rank.stack, rank.stack_at = frames, now
            case events.Unwinding():
                rank.phase = Phase.UNWINDING
            case events.Raised():
                rank.raised, rank.ended_at = rank.raised or event, min(rank.ended_at, now)
                rank.phase = Phase.REPLYING
            case events.CodeEnded(interrupted):
                rank.phase, rank.interrupted, rank.debugging = Phase.REPLYING, interrupted, False
                rank.ended_at = min(rank.ended_at, now)
            case events.Replied():
                rank.replied = True
            case events.Exited(code):
                rank.phase, rank.exit_code, rank.debugging = Phase.GONE, code, False
                rank.ended_at = min(rank.ended_at, now)
                rank.screen.close()

    def _log(self, rank: RankState, event: events.Logged) -> None:
        step = rank.next_step if event.step is None else event.step
        rank.next_step = step + 1
        rank.metrics.update(event.metrics)
        self.metrics.append({"rank": 0, self.noun: rank.rank, "step": step, **event.metrics})
        for name, value in event.metrics.items():
            if isinstance(value, (int, float)) and math.isfinite(step):
                curves = self.curves.setdefault(name, {})
                (curves.get(rank.rank) or curves.setdefault(rank.rank, Curve())).add(step, value)

    def _clear_if_due(self, number: int) -> None:
        if number not in self._clear_due:
            return
        self._clear_due.remove(number)
        self.ranks[number].screen = Screen(self._tail_lines)
        for display in self.displays:
            if number in display.ranks:
                display.ranks.remove(number)
                display.content, display.version = (display.content if display.ranks else None, display.version + 1)

    def _display(self, number: int, event: events.Displayed, now: float) -> None:
        if event.update:
            for display in self.displays:
                if display.ranks == [number] and display.content and display.content.display_id == event.display_id:
                    display.content, display.version = event, display.version + 1
            return
        self._clear_if_due(number)
        same = [each for each in self.displays if each.content == event and number not in each.ranks]
        if same and not event.display_id:
            display = same[0]
            display.ranks.append(number)
        else:
            display = self._place_for_display()
            display.at, display.ranks, display.content = now, [number], event
        display.version += 1

    def _place_for_display(self) -> Display:
        # A loop that clears and draws again uses the same place each time.
        if vacant := [each for each in self.displays if each.content is None]:
            return vacant[0]
        if len(self.displays) < _MOST_DISPLAYS:
            self.displays.append(Display(0, [], None))
        else:
            self.note(f"Only the first {_MOST_DISPLAYS - 1} figures and displays, and the last, are shown.")
        return self.displays[-1]
