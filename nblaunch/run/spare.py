"""Ranks started ahead of time, on the bet that the next launch is like the last.

They have no task and no device. They are used only if all that they were started from is still the same.
"""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any

from nblaunch.events import Group
from nblaunch.node.interpreter import Warmth
from nblaunch.run.servers import server, start_group
from nblaunch.run.supervisors import Team

if TYPE_CHECKING:
    from nblaunch.planning.plan import Plan

_MOST_RANKS = 16


class _Spare:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._plan: Plan | None = None
        self._ready: tuple[tuple[Group, Warmth], Team] | None = None

    def expect(self, plan: Plan) -> None:
        holds_something = plan.accelerator == "tpu" or plan.options.use_port or plan.options.env or plan.placement
        is_cheap = plan.start_method == "forkserver" and plan.num_processes <= _MOST_RANKS
        self._plan = plan if is_cheap and not holds_something else None

    def refresh(self, namespace: dict[str, Any]) -> None:
        """Bring the server, and the spare ranks if a launch is expected, up to date with the notebook."""
        warmth = server.warmth(dict(os.environ), namespace)
        with self._lock:
            server.warm(warmth)
            if self._plan is None:
                self.discard()
                return
            from nblaunch.planning.group import describe_group

            origin = describe_group(self._plan), warmth
            if not self._ready or self._ready[0] != origin:
                self.discard()
                self._ready = origin, start_group(origin[0]._replace(ahead=True), warmth)

    def take(self, group: Group, warmth: Warmth) -> Team | None:
        with self._lock:
            if not self._ready or self._ready[0] != (group, warmth) or not self._ready[1].is_intact():
                self.discard()
                return None
            (_, team), self._ready = self._ready, None
            return team

    def forget(self) -> None:
        self._plan = None
        self.discard()

    def discard(self) -> None:
        with self._lock:
            if self._ready:
                self._ready[1].close()
            self._ready = None


spare = _Spare()
