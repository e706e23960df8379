"""Ranks started ahead of time, on the bet that the next launch is like the last, or else a typical first one.

They have no task and no device. They are used only if all that they were started from is still the same.
"""

from __future__ import annotations

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from nblaunch.events import Group
from nblaunch.node.interpreter import Warmth
from nblaunch.run.servers import server, standby, start_group
from nblaunch.run.supervisors import Team
from nblaunch.system import environment

if TYPE_CHECKING:
    from nblaunch.planning.plan import Plan

_MOST_RANKS = 16


def _can_start_ahead(plan: Plan) -> bool:
    holds_something = plan.accelerator == "tpu" or plan.options.use_port or plan.options.env or plan.placement
    return plan.start_method == "forkserver" and plan.num_processes <= _MOST_RANKS and not holds_something


class _Spare:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._plan: Plan | None = None
        self._refreshed_for: object = None
        self._ready: tuple[tuple[Group, Warmth], Team] | None = None

    def expect(self, plan: Plan | None) -> None:
        self._plan, self._refreshed_for = plan, None

    def refresh(self, namespace: dict[str, Any]) -> None:
        """Bring the server, and the spare ranks if a launch is expected, up to date with the notebook."""
        # This runs after every cell, so it only glances. What it overlooks costs a launch time, as that looks closely.
        glance = len(sys.modules), len(namespace), len(os.environ), os.getcwd(), len(sys.path)
        if glance == self._refreshed_for:
            return
        self._refreshed_for, warmth = glance, server.warmth(environment(), namespace)
        with self._lock:
            if sys.platform == "linux" and not os.environ.get("COLAB_TPU_ADDR"):
                server.warm(warmth)
            if self._plan and self._plan.start_method == "spawn" and not self._plan.placement:
                standby.warm(warmth)
            else:
                standby.stop()
            if not (self._plan and _can_start_ahead(self._plan)):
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
        self.expect(None)
        self.discard()
        standby.stop()

    def discard(self) -> None:
        with self._lock:
            if self._ready:
                self._ready[1].close()
            self._ready = None


spare = _Spare()
