"""Where a launch's ranks come from. Here that is this machine; the remote package has the other kinds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from nblaunch.events import Group
from nblaunch.planning import obstacles
from nblaunch.planning.group import describe_group, notebook_environment
from nblaunch.planning.hardware import detect
from nblaunch.planning.options import FoldOptions
from nblaunch.planning.places import places_for
from nblaunch.planning.plan import Plan
from nblaunch.run.servers import server, start_group
from nblaunch.run.session import Shared
from nblaunch.run.spare import spare
from nblaunch.run.state import RunState
from nblaunch.run.supervisors import Team
from nblaunch.shipping.shipment import Shipment
from nblaunch.system import usable_cores

# Starts a group for a fold. The argument says whether that is ahead of its turn. A lost machine gives None.
Place = Callable[[bool], Team | None]


class Machines:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.outlives_runs = False

    def get_ready(self, namespace: dict[str, Any]) -> None:
        """Take the notebook's surroundings as they are now. The server can import while we pickle."""
        obstacles.refuse_obstacles(self.plan)
        self._group = describe_group(self.plan)
        self._warmth = server.warmth(notebook_environment(self.plan.options), namespace)
        if self.plan.start_method == "forkserver":
            server.warm(self._warmth)

    def check(self, shipment: Shipment) -> None:
        """Refuse a shipment that couldn't be loaded there."""

    def start_team(self, attempt: int) -> Team:
        group = self._group._replace(attempt=attempt)
        return spare.take(group, self._warmth) or start_group(group, self._warmth)

    def places(self, options: FoldOptions, fold_count: int) -> list[Place]:
        def start(group: Group, ahead: bool) -> Team:
            return start_group(group._replace(ahead=ahead), self._warmth)

        plans = places_for(self.plan, options, fold_count, detect(), usable_cores())
        return [functools.partial(start, describe_group(plan)) for plan in plans]

    @contextlib.contextmanager
    def attending(self, state: RunState, shared: Shared) -> Iterator[None]:
        """Around a run, on its thread."""
        try:
            yield
        finally:
            if not self.outlives_runs:
                self.close()

    def close(self) -> None:
        pass
